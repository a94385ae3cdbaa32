"""Layer normalisation on a GPU. PyTorch's own gives each row a block, and is slow on narrow ones."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from gpuflow.driver import device
from gpuflow.driver.api import call, cu
from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.model import Module, Source

TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16", torch.float32: "float"}
#: Wider rows would not stay in registers.
MOST_WIDTH = 2048
ROWS_A_BLOCK = 4
_PARAMETERS = (*[ctypes.c_void_p] * 6, ctypes.c_longlong, ctypes.c_int, ctypes.c_float)


def layer_norm(
    x: Any, residual: Any, gain: Any, shift: Any, epsilon: float, keeps_sum: bool
) -> tuple[Any, Any]:
    """``x + residual``, and that normalised along the last axis, whose length is a multiple of four."""
    given = [None if it is None else _aligned(it) for it in (x, residual, gain, shift)]
    results = x.new_empty(x.shape) if keeps_sum else None, x.new_empty(x.shape)
    if rows := x.numel() // len(gain):
        function = _function(x.device.index, x.dtype, len(gain))
        addresses = (0 if it is None else it.data_ptr() for it in (*given, *results))
        values, stream = (*addresses, rows, len(gain) // 4, epsilon), torch.cuda.current_stream(x.device)
        grid, block = (-(-rows // ROWS_A_BLOCK), 1, 1), (32 * ROWS_A_BLOCK, 1, 1)
        call(cu.cuLaunchKernel, function, *grid, *block, 0, stream.cuda_stream, (values, _PARAMETERS), 0)
    return results


def module_for(dtype: Any, width: int, arch: str) -> tuple[Module, str]:
    path, name = Path(__file__).with_suffix(".cu"), f"gpuflow_layer_norm<{TYPES[dtype]}, {-(-width // 128)}>"
    return compile_module(Source(path.read_text(), path, compiler="nvrtc"), [name], arch), name


def _aligned(tensor: Any) -> Any:
    is_usable = tensor.is_contiguous() and tensor.data_ptr() % (4 * tensor.itemsize) == 0
    return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)


@functools.cache
def _function(ordinal: int, dtype: Any, width: int) -> Any:
    """Like the context, it lasts as long as the process."""
    module, name = module_for(dtype, width, device.device(ordinal).arch)
    loaded = call(cu.cuModuleLoadData, module.cubin)
    return call(cu.cuModuleGetFunction, loaded, module.kernels[name].symbol.encode())
