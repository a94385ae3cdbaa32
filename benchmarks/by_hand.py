"""The pieces of the hand-written baselines: CuPy for memory and launches, the driver for the timed calls."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import cupyx
import numpy as np
from cuda.bindings import driver as cu

KERNELS = Path(__file__).with_name("kernels.cu")
BLOCK = 256


def kernel(name: str) -> Callable[[Any, Any], None]:
    """Launches on CuPy's current stream."""
    function = cupy.RawKernel(KERNELS.read_text(), name)
    return lambda x, y: function((x.size // BLOCK,), (BLOCK,), (x, y, np.int32(x.size)))


def node(name: str, function: str, x: str, y: str, n: int) -> dict[str, Any]:
    """The same launch as a gpuflow node."""
    return {"kernel": name, "function": function, "source": KERNELS, "threads": [n], "args": [x, y, n]}


def floats(name: str, *shape: int, **keys: Any) -> dict[str, Any]:
    return {"allocate": name, "shape": list(shape), "dtype": "float32", **keys}


def pinned(*shape: int) -> Any:
    return cupyx.zeros_pinned(shape, np.float32)


class Graph:
    """What ``record`` queues on a stream of its own, replayed through the driver."""

    def __init__(self, record: Callable[[Any], None], stream: Any = None) -> None:
        self.stream = stream or cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.Device().synchronize()
        with self.stream:
            record(self.stream)  # compiles the kernels
            self.stream.synchronize()
            self.stream.begin_capture()
            record(self.stream)
            self._graph = self.stream.end_capture()
        self.handle = cu.CUstream(self.stream.ptr)
        self.runnable = cu.CUgraphExec(self._graph.graphExec)

    def launch(self) -> None:
        cu.cuGraphLaunch(self.runnable, self.handle)

    def wait(self) -> None:
        cu.cuStreamSynchronize(self.handle)

    def run(self) -> None:
        cu.cuGraphLaunch(self.runnable, self.handle)
        cu.cuStreamSynchronize(self.handle)
