"""Finds CUDA's compilers and headers, in NVIDIA's wheels or an installed toolkit, without loading them."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
from pathlib import Path

from gpuflow.driver.device import needs_cuda_12

#: The package's own headers: the type probe, and the C and C++ library for NVRTC.
OWN_HEADERS = Path(__file__).parent / "include"
_CUDA_12_WHEELS = ("cuda_runtime", "cuda_cccl", "cuda_nvcc")


@functools.cache
def wheel_roots() -> tuple[Path, ...]:
    """The ``nvidia`` folders that wheels install into."""
    spec = importlib.util.find_spec("nvidia")
    return tuple(map(Path, spec.submodule_search_locations or ())) if spec else ()


def _toolkit_roots() -> list[Path]:
    roots = [Path(value) for name in ("CUDA_HOME", "CUDA_PATH") if (value := os.environ.get(name))]
    if conda := os.environ.get("CONDA_PREFIX"):
        roots += sorted(Path(conda).glob("targets/*-linux"))
    if on_path := shutil.which("nvcc"):
        roots.append(Path(on_path).resolve().parent.parent)
    return [*roots, Path("/usr/local/cuda")]


def include_folders(major: int) -> list[Path]:
    """CUDA's headers for NVRTC ``major``. 12 has a folder for each wheel; 13 has one, with CCCL inside."""
    parts = _CUDA_12_WHEELS if major == 12 else (f"cu{major}",)
    folders = [root / part / "include" for root in wheel_roots() for part in parts]
    if not any((folder / "cuda_fp16.h").exists() for folder in folders):
        installed = (root / "include" for root in _toolkit_roots())
        folders = [folder for folder in installed if (folder / "cuda_fp16.h").exists()][:1]
    return [path for folder in folders for path in (folder / "cccl", folder) if path.is_dir()]


def library_12(place: str) -> Path | None:
    """A library of CUDA 12's wheels, which may be installed beside those of 13."""
    paths = (root / place for root in wheel_roots())
    return next((path for path in paths if path.is_file()), None)


def find_nvcc() -> Path | None:
    """The wheel's comes first, as it matches the NVRTC and headers beside it. But CUDA 12 has no wheel."""
    wheels = [path for root in wheel_roots() for path in sorted(root.glob("cu[0-9]*/bin/nvcc"))[::-1]]
    candidates = []
    if on_path := shutil.which("nvcc"):
        candidates.append(Path(on_path).absolute())
    candidates += [Path(home, "bin/nvcc") for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.getenv(name))]
    candidates = [*candidates, *wheels] if needs_cuda_12() else [*wheels, *candidates]
    return next((path for path in candidates if os.access(path, os.X_OK)), None)
