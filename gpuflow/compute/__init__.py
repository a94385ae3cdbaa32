"""Compiles NumPy statements to CUDA C++: text -> values -> stages -> fused kernels -> source."""
