"""Small transfers: one round trip, and a scattered gather."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver as cu

import gpuflow
from benchmarks.by_hand import BLOCK, KERNELS, floats, node, pinned
from benchmarks.measure import Comparison, compare, repeated
from gpuflow.driver import compat

N = 1024


def latency() -> Iterator[Comparison]:
    nodes = [floats("x", N), floats("y", N), node("scale", "scale", "x", "y", N)]
    pipeline = gpuflow.load({"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": nodes})
    data = np.random.default_rng(0).random(N, np.float32)

    owner = cupy.cuda.Stream(non_blocking=True)
    raw = cupy.RawKernel(KERNELS.read_text(), "scale")
    stream, function = cu.CUstream(owner.ptr), cu.CUfunction(raw.kernel.ptr)
    staged_in, staged_out, both = pinned(N), pinned(N), cupy.empty((2, N), np.float32)
    source, result = staged_in.ctypes.data, staged_out.ctypes.data
    x, y = (cu.CUdeviceptr(row.data.ptr) for row in both)
    values = ctypes.c_void_p(int(x)), ctypes.c_void_p(int(y)), ctypes.c_int(N)
    pointers = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
    arguments = ctypes.addressof(pointers)

    def by_hand(array: Any) -> Any:
        staged_in[...] = array
        cu.cuMemcpyHtoDAsync(x, source, 4 * N, stream)
        cu.cuLaunchKernel(function, N // BLOCK, 1, 1, BLOCK, 1, 1, 0, stream, arguments, 0)
        cu.cuMemcpyDtoHAsync(result, y, 4 * N, stream)
        cu.cuStreamSynchronize(stream)
        return staged_out.copy()

    with pipeline.compile("cuda") as executor:
        np.testing.assert_array_equal([executor.run({"x": data})["y"], by_hand(data)], [2 * data + 1] * 2)
        contenders = repeated(executor.run, 3000, {"x": data}), repeated(by_hand, 3000, data)
        yield compare("latency, 4 KiB in and out", "async calls on pinned staging", 1.0, *contenders, 3000)


def gather() -> Iterator[Comparison]:
    rows = np.random.default_rng(0).permutation(4 * N)[:N].tolist()
    copies = [{"from": f"table[{row}]", "to": f"out[{place}]"} for place, row in enumerate(rows)]
    nodes = [
        floats("table", 4 * N, N, memory="pinned", init={"random": "uniform"}),
        floats("out", N, N, init=0),
        {"copy": "gather", "items": copies},
    ]
    with gpuflow.load({"version": 1, "nodes": nodes}).compile("cuda") as executor:
        owner = cupy.cuda.Stream(non_blocking=True)
        stream, table, out = cu.CUstream(owner.ptr), pinned(4 * N, N), cupy.empty((N, N), np.float32)
        table[...] = executor.read("table")
        sources = [cu.CUdeviceptr(table[row].ctypes.data) for row in rows]
        destinations = [cu.CUdeviceptr(row.data.ptr) for row in out]
        sizes, attributes = [4 * N] * N, cu.CUmemcpyAttributes()
        attributes.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM

        def by_hand() -> None:
            compat.copy_batch(destinations, sources, sizes, [attributes], [0], stream)
            cu.cuStreamSynchronize(stream)

        contenders = repeated(executor.run, 50), repeated(by_hand, 50)
        yield compare("gather of 1,024 x 4 KiB", "`cuMemcpyBatchAsync`", 8, *contenders, 50)
        np.testing.assert_array_equal([executor.read("out"), out.get()], [table[rows]] * 2)
