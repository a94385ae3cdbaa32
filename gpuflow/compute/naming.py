"""Finds the function or constant that a name such as ``np.linalg.norm`` stands for, or says why none does."""

from __future__ import annotations

import re
from collections.abc import Collection, Container

import numpy as np

from gpuflow.errors import SpecError, did_you_mean

SEE_MANUAL = "; docs/compute.md lists what there is"
_PACKAGES = ("np", "numpy", "math", "scipy")
_MODULES = ("fft", "linalg", "random", "ndimage", "signal", "special")
#: What the table's names leave out.
_PREFIX = re.compile(r"((np|numpy|math|scipy)\.)?((fft|special|lib\.stride_tricks)\.)?")
#: NumPy's functions that the table lacks, and what to write.
_INSTEAD = {
    "nonzero": "flatnonzero", "argwhere": "flatnonzero", "ptp": "max(x) - min(x)",
    "average": "sum(w * x) / sum(w)", "digitize": "searchsorted(bins, x, side='right')",
    "unique": "s[diff(s, prepend=s[0] - 1) != 0], after s = sort(x)",
    "histogram2d": "add.at(grid, (i, j), 1)",
    "random.exponential": "-scale * log1p(-random.random(shape))", "signal.medfilt": "ndimage.median_filter",
    "ndimage.uniform_filter": "ndimage.convolve", "ndimage.gaussian_filter1d": "ndimage.gaussian_filter",
    "signal.butter": "its coefficients as lists or params",
    "relu": "maximum(x, 0)", "norm": "linalg.norm",
    "random.rand": "random.random(shape)", "random.randn": "random.standard_normal(shape)",
    "random.permutation": "random.choice(n, n, replace=False)",
    "random.seed": "'seed' at the top of the pipeline",
    "random.default_rng": "random.normal and the like, and 'seed' at the top of the pipeline",
}  # fmt: skip


def is_module(path: str, taken: Container[str], constants: Container[str], may_be_array: bool) -> bool:
    """A ufunc counts as one, as in ``add.at``. ``taken`` has the user's own names."""
    root, *_ = parts = path.split(".")
    if root in taken or not all(it.isidentifier() and it not in constants for it in parts):
        return False
    is_part = root in _MODULES or isinstance(vars(np).get(root), np.ufunc)
    return root in _PACKAGES or (is_part and not may_be_array)


def function_named(written: str, known: Collection[str]) -> str:
    name = _PREFIX.sub("", written, count=1)
    if name in known and (name == written or name != "resize"):  # NumPy's `resize` is another function
        return name
    hint = f"; write {_INSTEAD[name]}" if name in _INSTEAD else SEE_MANUAL
    if _is_elsewhere(name):
        raise SpecError(f"unknown function '{written}': it is missing from compute{hint}")
    near = "" if name in _INSTEAD else did_you_mean(name, known)
    raise SpecError(f"unknown function '{written}'{near or hint}")


def _is_elsewhere(name: str) -> bool:
    """In NumPy or SciPy, so that it is no slip of the pen."""
    module, _, own = name.rpartition(".")
    if module in ("linalg", "random"):
        return hasattr(getattr(np, module), own)
    return bool(module) or any(
        own in dir(it) for it in (np, np.fft, np.linalg, np.random, np.lib.stride_tricks)
    )
