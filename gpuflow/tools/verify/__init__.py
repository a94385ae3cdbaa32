"""``gpuflow verify``: checks results, each node's use of memory, and the schedule."""
