"""Compiles CUDA text for the CPU, and launches it on NumPy arrays."""

import numpy as np

from gpuflow.backends.cpu.host import HostModule
from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.model import Source


def load(text, *functions, **settings):
    return HostModule(compile_module(Source(text, **settings), functions, "sm_90"))


def pack(argument):
    """Arrays go as pointers, Python's numbers as int and float, and bytes as they are."""
    if isinstance(argument, np.ndarray):
        return np.uintp(argument.ctypes.data).tobytes()
    if type(argument) in (int, float):
        argument = (np.int32 if type(argument) is int else np.float32)(argument)
    return bytes(argument.tobytes() if isinstance(argument, np.generic) else argument)


def prepare(module, function, grid, block, *arguments, shared=0):
    grid, block = ((*np.atleast_1d(sizes).tolist(), 1, 1)[:3] for sizes in (grid, block))
    return module.prepare(function, grid, block, shared, [pack(argument) for argument in arguments])


def launch(module, function, grid, block, *arguments, shared=0):
    prepare(module, function, grid, block, *arguments, shared=shared)()
