"""CUDA C++ to cubins, with signatures."""
