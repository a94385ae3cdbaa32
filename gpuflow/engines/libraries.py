"""Optional libraries: whether they are there, and what to install when they are not."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import sys
from typing import Any

from gpuflow.errors import UsageError

#: For each module, what to give pip, and the distributions that may hold it.
_LIBRARIES = {
    "tensorrt": ("tensorrt", ("tensorrt", "tensorrt-cu13", "tensorrt-cu12")),
    "tensorrt_rtx": ("tensorrt-rtx", ("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12")),
    "onnxruntime": ("onnxruntime", ("onnxruntime-gpu", "onnxruntime")),
    "torch": ("torch", ("torch",)),
    "onnx": ("onnx", ("onnx",)),
    "cupy": ("cupy-cuda13x  (cupy-cuda12x for CUDA 12)", ("cupy-cuda13x", "cupy-cuda12x")),
    "huggingface_hub": ("huggingface-hub", ("huggingface-hub",)),
}


def installed(module: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    return importlib.util.find_spec(module) is not None


def version(module: str) -> str:
    """An installed module's version, without importing it."""
    for distribution in _LIBRARIES[module][1]:
        try:
            number = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
        return number if distribution == module.replace("_", "-") else f"{number} ({distribution})"
    return "installed"


def require(module: str, purpose: str, package: str | None = None) -> Any:
    remedy = f"pip install {package or _LIBRARIES[module][0]}"
    if not installed(module):
        raise UsageError(f"{purpose} needs {module}, which is not installed: {remedy}")
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise UsageError(f"{purpose} needs {module}, which fails to load ({error}): {remedy}") from error


def require_torch(purpose: str, device: int | None) -> Any:
    torch = require("torch", purpose)
    if device is not None and not torch.cuda.is_available():
        raise UsageError(
            f"{purpose} needs PyTorch on the GPU, and torch {torch.__version__} cannot use it: install a "
            "CUDA build that the driver supports (pip install --force-reinstall torch), or use --backend cpu"
        )
    return torch
