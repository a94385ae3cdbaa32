"""``compute`` on resident data, one item at a time, against torch.compile, torchvision and CuPy."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import gpuflow
from benchmarks.measure import Comparison, compare, repeated, seconds

ITEMS = 200
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Chain(NamedTuple):
    #: Each is the shape of float32 data between 0.5 and 1.5, or of pixels if it has four axes.
    inputs: dict[str, tuple[int, ...]]
    #: One for each node. They give ``y``, and perhaps ``z``.
    statements: list[str]
    in_torch: Callable[..., Any]


def _eight(x: Any) -> Any:
    return torch.clamp(torch.sqrt((x * 2 + 1).abs()) - 0.5, min=0.1) * 3 + x


def _options(s: Any, k: Any, t: Any) -> Any:
    root, now = 0.3 * torch.sqrt(t), k * torch.exp(-0.02 * t)
    d = (torch.log(s / k) + 0.065 * t) / root
    call = s * (0.5 + 0.5 * torch.erf(d * 0.5**0.5)) - now * (0.5 + 0.5 * torch.erf((d - root) * 0.5**0.5))
    return call, call - s + now


def _normalised(x: Any) -> Any:
    planes = [(x[..., c] / 255 - mean) / std for c, (mean, std) in enumerate(zip(MEAN, STD, strict=True))]
    return torch.stack(planes, 1).half()


_STEPS = [
    "a = x * 2",
    "b = a + 1",
    "c = abs(b)",
    "d = sqrt(c)",
    "e = d - 0.5",
    "f = maximum(e, 0.1)",
    "g = f * 3",
]
_OPTIONS = """root, now = 0.3 * sqrt(t), k * exp(-0.02 * t)
d = (log(s / k) + 0.065 * t) / root
y = s * (0.5 + 0.5 * erf(d * 0.5**0.5)) - now * (0.5 + 0.5 * erf((d - root) * 0.5**0.5))
z = y - s + now"""
CHAINS = {
    "eight elementwise nodes": Chain({"x": (2**24,)}, [*_STEPS, "y = g + x"], _eight),
    "Black-Scholes": Chain(dict.fromkeys("skt", (2**24,)), [_OPTIONS], _options),
    "uint8 NHWC to normalised float16 NCHW": Chain(
        {"x": (64, 640, 640, 3)},
        [f"y = ((x / 255 - {MEAN}) / {STD}).astype(float16).transpose(0, 3, 1, 2)"],
        _normalised,
    ),
    "row softmax": Chain({"x": (8192, 4096)}, ["y = softmax(x)"], lambda x: torch.softmax(x, -1)),
    "dot product": Chain(dict.fromkeys("ab", (2**24,)), ["y = a @ b"], lambda a, b: (a * b).sum()),
    "column sums of squares": Chain({"x": (8192, 4096)}, ["y = sum(x * x, 0)"], lambda x: (x * x).sum(0)),
    "five-point stencil": Chain(
        {"u": (4096, 4096)},
        ["y = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]"],
        lambda u: u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1],
    ),
}


class Job(NamedTuple):
    arrays: dict[str, Any]
    statements: list[str]
    #: An example of each.
    results: dict[str, Any]
    in_torch: Callable[..., Any]

    def tensors(self) -> list[Any]:
        return [torch.from_numpy(data).cuda() for data in self.arrays.values()]

    def resident(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return resident(self.arrays, self.statements, self.results)


@contextlib.contextmanager
def resident(
    arrays: dict[str, Any], statements: list[str], results: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """A pipeline whose data is all state, so that nothing crosses the link."""
    nodes: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        for name, data in (arrays | results).items():
            if name in arrays:
                np.save(f"{folder}/{name}.npy", data)
            init = {"file": f"{folder}/{name}.npy"} if name in arrays else 0
            nodes.append({"allocate": name, "shape": data.shape, "dtype": data.dtype, "init": init})
        nodes += [{"compute": f"step{number}", "do": text} for number, text in enumerate(statements)]
        yield {"version": 1, "nodes": nodes}


def _chain(chain: Chain) -> Job:
    random = np.random.default_rng(0)
    arrays = {
        name: random.integers(0, 256, shape, np.uint8)
        if len(shape) == 4
        else 0.5 + random.random(shape, np.float32)
        for name, shape in chain.inputs.items()
    }
    job = Job(arrays, chain.statements, {}, chain.in_torch)
    given = chain.in_torch(*job.tensors())
    for name, result in zip("yz", given if isinstance(given, tuple) else [given], strict=False):
        job.results[name] = result.cpu().numpy()
    return job


def _boxes() -> Job:
    from torchvision.ops import nms as theirs

    random = np.random.default_rng(0)
    corners = random.uniform(0, 540, (8, 1000, 2))
    boxes = np.concatenate([corners, corners + random.uniform(20, 200, corners.shape)], -1).astype(np.float32)
    return Job(
        {"boxes": boxes, "scores": random.random((8, 1000), np.float32)},
        ["kept, found = nms(boxes, scores, most=1000)"],
        {"kept": np.zeros((8, 1000), np.int32), "found": np.zeros(8, np.int32)},
        lambda boxes, scores: [theirs(*photo, 0.5) for photo in zip(boxes, scores, strict=True)],
    )


def _echoes(library: Any, signal: Any, response: Any) -> Any:
    return library.nonzero(abs(library.fft.ifft(library.fft.fft(signal) * response)) ** 2 > 30000)


def _pulses() -> Job:
    chirp = np.exp(1j * np.pi / 256 * np.arange(256) ** 2)
    received = np.random.default_rng(0).normal(0, 0.1, (256, 4096)).astype(np.complex64)
    for pulse in range(256):
        received[pulse, 13 * pulse :][:256] += chirp
    return Job(
        {"received": received, "response": np.fft.fft(chirp, 4096).conj().astype(np.complex64)},
        [
            "match = ifft(fft(received) * response)",
            "at, found = find(match.real**2 + match.imag**2 > 30000, 16)",
        ],
        {"at": np.zeros((256, 16), np.int32), "found": np.zeros(256, np.int32)},
        lambda signal, response: _echoes(torch, signal, response),
    )


NMS, MATCHED = "`nms` on 8 photos of 1,000 boxes", "matched filter on 256 x 4,096 samples"
JOBS: dict[str, Callable[[], Job]] = {name: functools.partial(_chain, it) for name, it in CHAINS.items()}
JOBS |= {NMS: _boxes, MATCHED: _pulses}


def _replayed(job: Job) -> Callable[[], None]:
    compiled, graph = torch.compile(job.in_torch, dynamic=False, fullgraph=True), torch.cuda.CUDAGraph()
    tensors, stream = job.tensors(), torch.cuda.current_stream()
    for _ in range(3):
        compiled(*tensors)
    with torch.cuda.graph(graph):
        compiled(*tensors)

    def run(_alive: object = tensors) -> None:
        graph.replay()
        stream.synchronize()

    return run


def fused() -> Iterator[Comparison | str]:
    ratios = []
    for name in CHAINS:
        job = JOBS[name]()
        with job.resident() as spec, gpuflow.load(spec).compile("cuda") as executor:
            both = repeated(executor.run, ITEMS), repeated(_replayed(job), ITEMS)
            yield (row := compare(name, "torch.compile, replayed as a graph", 0.95, *both, ITEMS))
            ratios.append(statistics.median(row.theirs) / statistics.median(row.ours))
            for result, expected in job.results.items():
                np.testing.assert_allclose(executor.read(result), expected, 2e-3, 1e-4)
    yield f"Their geometric mean is {statistics.geometric_mean(ratios):.2f}x; the target is above 1x."


def nms() -> Iterator[Comparison]:
    tensors = (job := _boxes()).tensors()

    def by_torchvision() -> Any:
        kept = job.in_torch(*tensors)
        torch.cuda.synchronize()
        return kept

    with job.resident() as spec, gpuflow.load(spec).compile("cuda") as executor:
        both = repeated(executor.run, ITEMS), repeated(by_torchvision, ITEMS)
        yield compare(NMS, "torchvision", 10, *both, ITEMS)
        for kept, found, expected in zip(*map(executor.read, job.results), by_torchvision(), strict=True):
            assert kept[:found].tolist() == expected.tolist()


def matched() -> Iterator[Comparison]:
    import cupy

    job = _pulses()
    arrays = [cupy.asarray(data) for data in job.arrays.values()]

    def by_cupy() -> Any:
        places = _echoes(cupy, *arrays)
        cupy.cuda.get_current_stream().synchronize()
        return places

    with job.resident() as spec, gpuflow.load(spec).compile("cuda") as executor:
        both = repeated(executor.run, ITEMS), repeated(by_cupy, ITEMS)
        yield compare(MATCHED, "plain CuPy", 1.5, *both, ITEMS)
        at, found = map(executor.read, job.results)
        assert at[np.arange(16) < found[:, None]].tolist() == by_cupy()[1].tolist()


def first_compile(name: str) -> None:
    """Prints both times, from the text or the function to a first result. It needs a process of its own."""
    tensors = (job := JOBS[name]()).tensors()
    with job.resident() as spec:

        def ours() -> None:
            with gpuflow.load(spec).compile("cuda") as executor:
                executor.run()

        compiled = torch.compile(job.in_torch, dynamic=False)
        print(seconds(ours), seconds(lambda: (compiled(*tensors), torch.cuda.synchronize())))


def cold() -> Iterator[Comparison]:
    for name in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            caches = ("GPUFLOW_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
            empty = os.environ | {cache: f"{folder}/{cache}" for cache in caches}
            line = [sys.executable, "-c", f"from {__name__} import first_compile; first_compile({name!r})"]
            ours, theirs = map(float, subprocess.check_output(line, env=empty).split()[-2:])
        yield Comparison(f"{name}, cold compile", "torch.compile", 1, [ours], [theirs])
