"""Runs CUDA source on the CPU, through the host's C++ compiler and headers that supply CUDA's names."""

from gpuflow.backends.cpu.host.module import HostModule

__all__ = ["HostModule"]
