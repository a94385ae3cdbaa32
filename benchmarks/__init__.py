"""gpuflow against hand-written glue. Run with ``python -m benchmarks``."""
