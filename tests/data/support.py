import io
import itertools
import sys

import numpy as np

from gpuflow.data.record import Origin, Record
from gpuflow.data.sources.opening import open_inputs
from gpuflow.data.values import FileSlice
from gpuflow.jobs import job
from gpuflow.ports import Port
from gpuflow.tensor import DTYPES
from tests.support import buffer, load


def port(shape, dtype="float32", name="x", **options):
    return Port(name, tuple(shape), DTYPES[dtype], **options)


def ramp(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(DTYPES[dtype])


def value_of(item):
    return item.load() if isinstance(item, FileSlice) else item.array


def read(source, into, limit=None, indexes=None):
    with open_inputs({"x": str(source)}, {"x": into}, limit) as inputs:
        return [
            value_of(item["x"]) for item in inputs.items(indexes and [range(at, at + 1) for at in indexes])
        ]


def open_outputs(bindings, ports, final, inputs, **options):
    """Those of a pipeline that has these ports."""
    nodes = [buffer("count", [], "int32", init=0)]
    for name, it in ports.items():
        nodes.append(
            buffer(name, it.shape, it.dtype.name, init=0, **{"count": "count"} if it.counted else {})
        )
    pipeline = load(*nodes, outputs=[name for name in ports if name not in final], final=list(final))
    return job.open_outputs(job.Job(pipeline, {}, bindings, **options), inputs)


def put(outputs, index, results):
    outputs.write(Record(Origin(index), results))


def copy(source, destination, through, limit=None, resume=False):
    """Runs a pipeline that does nothing, and gives the indexes of the items that it did."""
    with (
        open_inputs({"x": source}, {"x": through}, limit) as inputs,
        open_outputs({"x": destination}, {"x": through}, (), inputs, resume=resume) as outputs,
    ):
        spans, done = outputs.resume() if resume else [inputs.span], []
        for index, item in zip(itertools.chain(*spans), inputs.items(spans), strict=inputs.count is not None):
            done.append(index)
            put(outputs, index, {"x": value_of(item["x"])})
    return done


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)
