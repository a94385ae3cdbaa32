from pathlib import Path

import gpuflow
from gpuflow.plan.options import Options
from gpuflow.tools.workload import Workload
from tests.support import buffer

HERE = Path(__file__).parent
N = 100


def floats(name, shape=(N,), **keys):
    return buffer(name, shape, "float32", **keys)


X = floats("x", init={"random": "uniform"})


def kernel(name, function, *arguments, threads=N, **keys):
    launch = {"source": str(HERE / "kernels.cu"), "function": function, "threads": [threads]}
    return {"kernel": name, **launch, "args": list(arguments), **keys}


def function(name):
    return f"{HERE / 'functions.py'}:{name}"


def spec(*nodes, **top):
    return {"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": list(nodes), **top}


def workload(backend, source, params=None, sources=None, items=None, **options):
    ordinal = 0 if backend == "cuda" else None
    return Workload(gpuflow.load(source, params), ordinal, Options(**options), sources or {}, items)


def branches(count):
    """``count`` chains of two kernels, side by side."""
    nodes = [X, floats("y", (count, N))]
    for index in range(count):
        nodes += [
            floats(f"middle_{index}"),
            kernel(f"first_{index}", "twice", "x", f"middle_{index}", N),
            kernel(f"second_{index}", "twice", f"middle_{index}", f"y[{index}]", N),
        ]
    return spec(*nodes)
