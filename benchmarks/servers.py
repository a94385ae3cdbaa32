"""``gpuflow serve`` under perf_analyzer: beside Triton on JPEGs, and beside a table on texts.

``perf_analyzer`` and ``tritonserver`` must be on the PATH. For a Triton that needs setting up, set
``START_TRITON`` to a program that takes a model repository and a port.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import json
import os
import runpy
import shutil
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpuflow
from benchmarks import files, measure
from benchmarks.measure import Comparison
from gpuflow.errors import counted

SERVE = [sys.executable, "-m", "gpuflow", "serve"]
BATCHES = "[1, 8, 16, 32, 64]"
INSTANCES = (1, 3, 4, 6)
CLIENTS, TEXTS_A_REQUEST = 128, 32
START_SECONDS, STOP_SECONDS = 300, 30


class Load(NamedTuple):
    """In seconds."""

    each: float
    median: float
    tail: float


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _started(command: list[Any], port: int) -> Iterator[subprocess.Popen[bytes]]:
    url, deadline = f"http://127.0.0.1:{port}/v2/health/ready", time.monotonic() + START_SECONDS
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"{command[0]} was not ready after {START_SECONDS} s")
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(url, timeout=left).close()
                    break
                time.sleep(0.1)
            else:
                raise RuntimeError(f"{command[0]} ended with status {process.returncode}")
            yield process
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def serving(port: int, *arguments: Any) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
    return _started([*SERVE, *arguments, "--port", port], port)


def triton(port: int, root: Path) -> contextlib.AbstractContextManager[Any]:
    """With a model for each number of instances, which is named by that number."""
    import torch

    example = runpy.run_path(str(files.CLASSIFY.with_name("export.py")), run_name="example")
    model = (
        example["Logits"](example["resnet18"]()).half().cuda().eval().to(memory_format=torch.channels_last)
    )
    pixels = torch.zeros(2, 3, 224, 224, dtype=torch.float16, device="cuda")
    torch.jit.freeze(torch.jit.trace(model, pixels, strict=False)).save(root / "frozen.pt")
    for count in INSTANCES:
        (folder := root / "models" / str(count) / "1").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "model.py")
        folder.with_name("config.pbtxt").write_text(
            'backend: "python" max_batch_size: 64 dynamic_batching {}\n'
            'input {name: "photos" data_type: TYPE_STRING dims: 1}\n'
            'output {name: "classes" data_type: TYPE_INT32 dims: 5}\n'
            'output {name: "scores" data_type: TYPE_FP32 dims: 5}\n'
            f"instance_group {{count: {count} kind: KIND_GPU}}\n"
        )
    if start := os.environ.get("START_TRITON"):
        return _started([start, root / "models", port], port)
    flags = "--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"
    return _started(["tritonserver", f"--model-repository={root / 'models'}", *flags], port)


def load(port: int, model: str, data: Path, clients: int, *flags: Any) -> Load:
    """Three windows of a second. It fails if any request does."""
    report = data.with_suffix(f".{port}.csv")
    command = ["perf_analyzer", "-m", model, "-u", f"127.0.0.1:{port}", "--input-data", data, "-f", report]
    command += ["--concurrency-range", clients, "-p", 1000, "-s", 1000, *flags]
    command += ["--async", "--max-threads", 4] if clients > 1 else []
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    (row,) = csv.DictReader(report.read_text().splitlines())
    return Load(1 / float(row["Inferences/Second"]), *(int(row[f"p{it} latency"]) / 1e6 for it in (50, 99)))


def photo_data(root: Path) -> tuple[Path, list[bytes]]:
    """Each as a ``BYTES`` element."""
    photos = [
        Path(it).read_bytes() for it in files.photos(root / "photos", files.SMALL, ".jpg", files.DISTINCT)
    ]
    elements = [struct.pack("<I", len(it)) + it for it in photos]
    steps = [{"photos": {"b64": base64.b64encode(it).decode()}} for it in elements]
    (path := root / "photos.json").write_text(json.dumps({"data": steps}))
    return path, elements


def text_data(root: Path, passages: list[str]) -> Path:
    (path := root / "texts.json").write_text(json.dumps({"data": [{"text": [it]} for it in passages]}))
    return path


def _post(port: int, path: str, body: bytes, **headers: str) -> Any:
    with urllib.request.urlopen(
        urllib.request.Request(f"http://127.0.0.1:{port}{path}", body, headers)
    ) as reply:
        return json.load(reply)


def _scores(port: int, model: str, element: bytes) -> list[float]:
    tensor = {
        "name": "photos",
        "datatype": "BYTES",
        "shape": [1, 1],
        "parameters": {"binary_data_size": len(element)},
    }
    head = json.dumps({"inputs": [tensor], "outputs": [{"name": "scores"}]}).encode()
    reply = _post(
        port,
        f"/v2/models/{model}/infer",
        head + element,
        **{"Inference-Header-Content-Length": str(len(head))},
    )
    return reply["outputs"][0]["data"]


def jpegs() -> Iterator[Comparison]:
    theirs = free_port()
    with files.scratch() as root, triton(theirs, root):
        data, elements = photo_data(root)
        for count in INSTANCES:  # to warm up
            load(theirs, str(count), data, CLIENTS)
        best = str(min(INSTANCES, key=lambda it: load(theirs, str(it), data, CLIENTS).each))
        for title, params in (("batch 64", ["-p", f"batch={BATCHES}"]), ("as it comes", [])):
            with serving(ours := free_port(), files.CLASSIFY, "-p", "model=resnet18.pt2", *params):
                for element in elements[:8]:
                    np.testing.assert_allclose(
                        _scores(ours, "classify", element), _scores(theirs, "1", element), rtol=0.1
                    )
                load(ours, "classify", data, CLIENTS)
                yield from _beside(title, data, ours, theirs, best, CLIENTS)
                yield from _beside(title, data, ours, theirs, "1", 1) if params else ()


def _beside(title: str, data: Path, ours: int, theirs: int, model: str, clients: int) -> Iterator[Comparison]:
    rounds = [
        (load(ours, "classify", data, clients), load(theirs, model, data, clients))
        for _ in range(measure.ROUNDS)
    ]
    rows = (
        [("each", "a request", 1.5), ("tail", "99th percentile", 1)]
        if clients > 1
        else [("median", "median", 1)]
    )
    for field, figure, target in rows:
        sides = ([getattr(it, field) for it in side] for side in zip(*rounds, strict=True))
        name = f"`classify`, {title}, {counted(clients, 'client')}: {figure}"
        yield Comparison(name, f"Triton, {counted(int(model), 'instance')}", target, *sides)


def minilm() -> Iterator[Comparison]:
    from benchmarks import texts

    passages, port = texts.passages(250_000, 28, 0), free_port()
    pipeline = gpuflow.load(source := f"hf://{texts.MINILM}")
    table, found = texts.job(pipeline, {"body": passages})
    with files.scratch() as root, serving(port, source):
        for text, expected in zip(passages[:16], found["embedding"].to_pylist(), strict=False):
            np.testing.assert_allclose(
                _post(port, f"/{pipeline.name}", text.encode())["embedding"], expected, atol=0.01
            )
        data = text_data(root, passages[:8192])
        for clients, target in ((CLIENTS, 0.6), (16, None)):
            served = [load(port, pipeline.name, data, clients, "-b", TEXTS_A_REQUEST).each for _ in table]
            name = f"MiniLM, {TEXTS_A_REQUEST} texts a request, {clients} clients: a text"
            yield Comparison(name, "the same from Parquet to Parquet", target, served, table)
