"""GPU pipelines from YAML.

Names are imported on first use, so that ``gpuflow --help`` loads no CUDA or array library.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gpuflow.errors import (
    BusyError,
    GpuflowError,
    InputError,
    OutOfMemoryError,
    RunError,
    SpecError,
    UsageError,
)
from gpuflow.version import __version__ as __version__

if TYPE_CHECKING:
    from gpuflow.dlpack import DeviceArray
    from gpuflow.driver.memory import pinned_empty
    from gpuflow.engines.modules.to_onnx import export_onnx
    from gpuflow.pipeline import Pipeline, load
    from gpuflow.runtime.executor import Executor

__all__ = [
    "BusyError", "DeviceArray", "Executor", "GpuflowError", "InputError", "OutOfMemoryError", "Pipeline",
    "RunError", "SpecError", "UsageError", "export_onnx", "load", "pinned_empty",
]  # fmt: skip

_HOMES = {
    "DeviceArray": "dlpack",
    "Executor": "runtime.executor",
    "Pipeline": "pipeline",
    "export_onnx": "engines.modules.to_onnx",
    "load": "pipeline",
    "pinned_empty": "driver.memory",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuflow' has no attribute '{name}'")
    return getattr(importlib.import_module(f"gpuflow.{_HOMES[name]}"), name)
