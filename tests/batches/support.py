"""Pipelines with ``batch``, from a few statements."""

import numpy as np

import gpuflow
from tests.support import buffer, load

TABLE = buffer("table", [3], "int32", init=[10, 20, 30])


def batched(*nodes, rows=4, shape=(3,), dtype="float32", outputs=("y",), **top):
    """From ``x`` to ``y``. A text stands for a ``compute`` node."""
    nodes = [{"compute": f"c{at}", "do": it} if isinstance(it, str) else it for at, it in enumerate(nodes)]
    top = {"batch": True, "inputs": ["x"], "outputs": list(outputs), **top}
    return load(buffer("x", [rows, *shape], dtype), *nodes, **top)


def together(executor, samples, dtype="float32"):
    """Each one's result or error. They share batches, in this order."""
    items = ({"x": np.asarray(it, dtype)} for it in samples)
    return list(executor.stream(items, errors="return"))


def shown(outcomes, name="y"):
    return [None if isinstance(it, gpuflow.GpuflowError) else it[name].tolist() for it in outcomes]
