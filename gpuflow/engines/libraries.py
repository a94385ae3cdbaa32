"""Optional libraries: whether they are there, and what to install when they are not."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from typing import Any

from gpuflow import garbage
from gpuflow.driver.device import needs_cuda_12
from gpuflow.errors import UsageError

#: For each module, what to give pip, and the distributions that may hold it.
_LIBRARIES = {
    "tensorrt": ("tensorrt", ("tensorrt", "tensorrt-cu13", "tensorrt-cu12")),
    "tensorrt_rtx": ("tensorrt-rtx", ("tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12")),
    "onnxruntime": ("'gpuflow[onnx-gpu]'", ("onnxruntime-gpu", "onnxruntime")),
    "torch": ("torch", ("torch",)),
    "onnx": ("onnx", ("onnx",)),
    "cupy": ("cupy-cuda13x", ("cupy-cuda13x", "cupy-cuda12x")),
    "nvmath": ("'gpuflow[math]'", ("nvmath-python",)),
    "transformers": ("'gpuflow[transformers]'", ("transformers",)),
    "tokenizers": ("'gpuflow[text]'", ("tokenizers",)),
    "h5py": ("'gpuflow[hdf5]'", ("h5py",)),
    "pyarrow": ("'gpuflow[tables]'", ("pyarrow",)),
    "onnxscript": ("'gpuflow[export]'", ("onnxscript",)),
    **{
        module: ("'gpuflow[serve]'", (module.replace("_", "-"),))
        for module in ("aiohttp", "grpc", "prometheus_client", "uvloop")
    },
    "huggingface_hub": ("huggingface-hub", ("huggingface-hub",)),
}
_FOR_CUDA_12 = {
    "tensorrt": "'gpuflow[tensorrt-cu12]'",
    "tensorrt_rtx": "tensorrt-rtx-cu12",
    "onnxruntime": "'gpuflow[onnx-gpu-cu12]'",
    "torch": "'gpuflow[torch-cu12]'",
    "cupy": "cupy-cuda12x",
    "nvmath": "'gpuflow[math-cu12]'",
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


def package(module: str, on_gpu: bool = False) -> str:
    """What to give pip for a build that this machine can run."""
    if module == "onnxruntime" and not on_gpu:
        return module
    return _FOR_CUDA_12[module] if module in _FOR_CUDA_12 and needs_cuda_12() else _LIBRARIES[module][0]


def require(module: str, purpose: str, on_gpu: bool = False) -> Any:
    remedy = f"pip install {package(module, on_gpu)}"
    if not installed(module):
        raise UsageError(f"{purpose} needs {module}, which is not installed: {remedy}")
    try:
        with garbage.collection_paused():
            return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise UsageError(f"{purpose} needs {module}, which fails to load ({error}): {remedy}") from error


def require_transformers(purpose: str) -> None:
    """Imports nothing."""
    for module in ("transformers", "torch"):
        if not installed(module):
            remedy = f"pip install {package('transformers')}"
            raise UsageError(f"{purpose} needs {module}, which is not installed: {remedy}")


def give_cublas_a_workspace() -> None:
    """Else ONNX Runtime's allocates inside a recording, which no conditional node may hold. Read once."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def require_torch(purpose: str, device: int | None) -> Any:
    if device is not None and installed("onnxruntime"):
        give_cublas_a_workspace()
    torch = require("torch", purpose)
    if device is not None and not torch.cuda.is_available():
        raise UsageError(
            f"{purpose} needs PyTorch on the GPU, and torch {torch.__version__} cannot use it: install a "
            f"CUDA build that the driver supports (pip uninstall torch; pip install {package('torch')}), "
            "or use --backend cpu"
        )
    return torch
