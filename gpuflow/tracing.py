"""NVTX ranges and stream names for Nsight Systems. With no profiler attached, nothing is wrapped."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nvtx

from gpuflow.errors import notice

DOMAIN = "gpuflow"
COLOURS = {
    "phase": 0x7F7F7F, "item": 0x17BECF, "graph": 0x8C564B, "upload": 0x1F77B4, "download": 0x9467BD,
    "copy": 0xBCBD22, "fill": 0xBCBD22, "kernel": 0x2CA02C, "infer": 0xFF7F0E, "call": 0xE377C2,
    "repeat": 0xD62728, "decode": 0xAEC7E8, "compute": 0x98DF8A, "if": 0xFF9896,
}  # fmt: skip
#: Python's nvtx cannot name a stream; these libraries of CUDA 13 and 12 can.
_NAMING_LIBRARIES = ("libnvtx3interop.so.1", "libnvToolsExt.so.1")
_NO_RANGE = contextlib.nullcontext()
_muted = contextvars.ContextVar("muted", default=False)


@functools.cache
def active() -> bool:
    domain = nvtx.get_domain(DOMAIN)
    if not isinstance(domain, nvtx.Domain):
        return False
    for kind in COLOURS:
        domain.get_category_id(kind)  # numbers them from 1 in this order, which readers of a report rely on
    return True


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Pushes no range meanwhile, so that a recording that waits for one does not start yet."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def span(name: str, kind: str = "phase", number: int | None = None) -> contextlib.AbstractContextManager[Any]:
    """NVTX keeps every name for good, so an item's number goes in the payload."""
    if not active() or _muted.get():
        return _NO_RANGE
    annotation: Any = nvtx.annotate(name, 0xFF000000 | COLOURS[kind], DOMAIN, category=kind, payload=number)
    return annotation  # type: ignore[no-any-return]


def traced(action: Callable[[], None], name: str, kind: str) -> Callable[[], None]:
    if not active():
        return action

    def within_range() -> None:
        with span(name, kind):
            action()

    return within_range


def name_stream(stream: int, name: str) -> None:
    if active() and (library := _naming_library()):
        library.nvtxNameCuStreamA(ctypes.c_void_p(stream), name.encode())


@functools.cache
def _naming_library() -> ctypes.CDLL | None:
    wheels = importlib.util.find_spec("nvidia")
    roots = map(Path, wheels.submodule_search_locations or ()) if wheels else ()
    installed = [
        str(path) for root in roots for name in _NAMING_LIBRARIES for path in root.glob(f"*/lib/{name}")
    ]
    for candidate in (*installed, *_NAMING_LIBRARIES):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(candidate)
    notice("streams stay unnamed in the profile; pip install 'cuda-toolkit[nvtx]' to name them")
    return None
