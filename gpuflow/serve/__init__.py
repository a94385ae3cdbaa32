"""``gpuflow serve``. Workers speak HTTP and gRPC, and feed one process that has the executors."""
