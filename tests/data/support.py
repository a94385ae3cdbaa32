import io
import sys

import numpy as np

from gpuflow.data.outputs import open_outputs
from gpuflow.data.sources import open_inputs
from gpuflow.data.values import FileSlice
from gpuflow.ports import Port
from gpuflow.tensor import DTYPES


def port(shape, dtype="float32", name="x", **options):
    return Port(name, tuple(shape), DTYPES[dtype], **options)


def ramp(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(DTYPES[dtype])


def value_of(item):
    return item.load() if isinstance(item, FileSlice) else item.array


def read(source, into, limit=None, indexes=None):
    with open_inputs({"x": str(source)}, {"x": into}, limit) as inputs:
        return [value_of(item["x"]) for item in inputs.items(indexes)]


def copy(source, destination, through, limit=None, **options):
    """Runs a pipeline that does nothing, and gives the indexes of the items that it did."""
    with (
        open_inputs({"x": source}, {"x": through}, limit) as inputs,
        open_outputs({"x": destination}, {"x": through}, (), inputs, **options) as outputs,
    ):
        pending, done = outputs.pending(), []
        for position, item in enumerate(inputs.items(pending)):
            done.append(position if pending is None else pending[position])
            outputs.write(done[-1], {"x": value_of(item["x"])})
    return done


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)
