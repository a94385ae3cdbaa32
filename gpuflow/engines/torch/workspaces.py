"""PyTorch keeps a cuBLAS workspace of some 34 MiB for every stream that it has ever multiplied on.

It can only drop them all at once. That does no harm to gpuflow's graphs, whose workspaces lie in pools that
their runners hold. A graph of the program's own would be left with a dangling address.
"""

from __future__ import annotations

import gc
import threading
import weakref
from typing import Any

#: The runners that are open on a GPU.
users: weakref.WeakSet[Any] = weakref.WeakSet()
#: Set while a workspace may have outlived its pool. A new stream at the same address would inherit it.
_has_orphans = threading.Event()


def release(torch: Any, user: Any) -> None:
    users.discard(user)
    if _has_orphans.is_set() and users:
        return
    if any(map(_instances, _with_subclasses(torch.cuda.CUDAGraph))):
        _has_orphans.set()
    else:
        torch._C._cuda_clearCublasWorkspaces()
        _has_orphans.clear()


def _with_subclasses(kind: Any) -> list[type]:
    return [kind, *(it for child in kind.__subclasses__() for it in _with_subclasses(child))]


def _instances(kind: type) -> list[Any]:
    return [it for it in gc.get_referrers(kind) if type(it) is kind]
