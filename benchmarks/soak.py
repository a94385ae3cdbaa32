"""A million small items: every result is checked, and memory is watched."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gpuflow
from gpuflow.driver import device

ITEMS = 1_000_000
CODE = """__global__ void fold(const unsigned* x, unsigned* total, unsigned* y) {
    y[threadIdx.x] = total[threadIdx.x] = 31 * total[threadIdx.x] + x[threadIdx.x];
}"""


def _memory() -> str:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    used = device.device(0).total_bytes - device.context(0).free_bytes()
    return f"{resident / 2**20:,.1f} MiB on the host and {used / 2**20:,.1f} MiB on the GPU"


def run() -> Iterator[str]:
    nodes = [
        {"allocate": "x", "shape": [64], "dtype": "uint32"},
        {"allocate": "total", "like": "x", "init": 0},
        {"allocate": "y", "like": "x"},
        {"kernel": "fold", "code": CODE, "grid": 1, "block": 64, "args": ["x", "total", "y"]},
    ]
    pipeline = gpuflow.load({"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": nodes})
    lanes, total = np.arange(64, dtype=np.uint32), np.zeros(64, np.uint32)
    with pipeline.compile("cuda") as executor:
        start = time.perf_counter()
        for index, result in enumerate(executor.stream({"x": lanes + index} for index in range(ITEMS))):
            total = 31 * total + lanes + index
            assert result["y"].tobytes() == total.tobytes(), f"item {index} is wrong"
            if index == ITEMS // 100:
                early = _memory()
        seconds = time.perf_counter() - start
        yield (
            f"soak: {index + 1:,} items through a recurrence in state, all right, in {seconds:.1f} s. "
            f"Memory after 1%: {early}; at the end: {_memory()}"
        )
