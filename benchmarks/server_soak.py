"""A million requests, good and bad, each held against its own answer; and then three times too many."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import json
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tokenizers
import uvloop

import gpuflow
from benchmarks import files, servers

BACKEND, REQUESTS, PROCESSES, CONNECTIONS, OVERLOAD_SECONDS = "cuda", 1_000_000, 4, 48, 10
#: A path, a body, and what says whether a status and a reply are right.
Case = tuple[str, bytes, Callable[[int, Any], bool]]
WORDS = [f"w{it}" for it in range(500)]
#: About 2 ms for a batch of four.
SLOW = """__global__ void slow(const int* x, int* y) {
  for (long long start = clock64(); clock64() - start < 4000000;) {}
  y[threadIdx.x] = x[threadIdx.x] + 1;
}"""


def _pipelines(root: Path) -> list[Path]:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({it: n for n, it in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(root / "tokenizer.json"))
    x, tokenizer = {"allocate": "x", "dtype": "int32"}, {"file": "tokenizer.json", "mask": "mask"}
    nodes: dict[str, list[Any]] = {
        "rows": [x | {"shape": [64, 2]}, "assert x[:, 1] >= 0, 'negative'\ny = x[:, 0] * arange(9)[x[:, 1]]"],
        "photos": [
            x | {"shape": [32, 64, 64, 3], "dtype": "uint8", "fit": "crop"},
            "y = x.astype(int32).sum((1, 2))",
        ],
        "texts": [
            x | {"shape": [64, "length"], "tokenizer": tokenizer},
            {"allocate": "mask", "like": "x"},
            "y = sum(x * mask * arange(1, length + 1), 1)",
        ],
        "slow": [
            x | {"shape": [4]},
            {"allocate": "y", "like": "x"},
            {"kernel": "slow", "code": SLOW, "grid": [1], "block": [4], "args": ["x", "y"]},
        ],
    }
    for name, own in nodes.items():
        listed = [{"compute": "work", "do": it} if isinstance(it, str) else it for it in own]
        params = {"length": {"buckets": [4, 16, 32]}} if name == "texts" else {}
        spec = {
            "version": 1,
            "params": params,
            "batch": True,
            "inputs": ["x"],
            "outputs": ["y"],
            "nodes": listed,
        }
        (root / f"{name}.yaml").write_text(json.dumps(spec))
    return [root / f"{it}.yaml" for it in nodes]


def _case(chooser: random.Random, photos: list[tuple[bytes, list[int]]]) -> Case:
    def gives(y: Any) -> Callable[[int, Any], bool]:
        return lambda status, reply: (
            status == 200 and (reply["y"] if "y" in reply else reply["outputs"][0]["data"]) == y
        )

    def refuses(words: str) -> Callable[[int, Any], bool]:
        return lambda status, reply: status == 400 and words in reply["error"]

    kind, is_bad, number = chooser.randrange(4), chooser.random() < 0.15, chooser.randrange(10**8)
    if kind == 0:
        photo, sums = chooser.choice(photos)
        return ("/photos", photo[:2000], refuses("truncated")) if is_bad else ("/photos", photo, gives(sums))
    if kind == 1:
        ids = chooser.choices(range(1, 500), k=40 if is_bad else chooser.randrange(32))
        right = refuses("40 tokens") if is_bad else gives(sum(at * it for at, it in enumerate(ids, 1)))
        return "/texts", " ".join(WORDS[it] for it in ids).encode(), right
    if kind == 2 and is_bad:
        return "/rows", chooser.choice([b'{"x": [1, 2', b'{"x": [1]}', b'{"x": [1.5, 2]}']), refuses("")
    rows = [[number + it, chooser.randrange(9)] for it in range(chooser.randint(1, 12))]
    right = gives([a * b for a, b in rows])
    if is_bad:
        at, index = chooser.randrange(len(rows)), chooser.choice([-1, 9 + number])
        rows[at][1], right = index, refuses("negative" if index < 0 else str(index))
    tensor = {"name": "x", "datatype": "INT32", "shape": [len(rows), 2], "data": rows}
    return "/v2/models/rows/infer", json.dumps({"inputs": [tensor]}).encode(), right


def _request(path: str, body: bytes) -> bytes:
    return b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(body), body)


async def _ask(connection: Any, path: str, body: bytes) -> tuple[int, Any]:
    connection[1].write(_request(path, body))
    head = await connection[0].readuntil(b"\r\n\r\n")
    length = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0])
    return int(head[9:12]), json.loads(await connection[0].readexactly(length))


async def _mixed(port: int, photos: list[Any], seed: int) -> collections.Counter[str]:
    found, chooser, numbers = (
        collections.Counter[str](),
        random.Random(seed),
        iter(range(REQUESTS // PROCESSES)),
    )

    async def client() -> None:
        connection = await asyncio.open_connection("127.0.0.1", port)
        for number in numbers:
            path, body, is_right = _case(chooser, photos)
            status, reply = await _ask(connection, path, body)
            found[f"right ({status})" if is_right(status, reply) else f"WRONG: {path} {status} {reply}"] += 1
            if not number % 200:
                connection[1].write(_request(*_case(chooser, photos)[:2]))
                connection[1].close()
                connection = await asyncio.open_connection("127.0.0.1", port)
                found["left"] += 1

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))
    return found


async def _offered(port: int, rate: float, seconds: float, seed: int) -> list[tuple[int, float]]:
    """At that rate, whatever comes back. Each status with its time; 0 for a wrong result."""
    idle, found, start = list[Any](), [], time.perf_counter()

    async def one(number: int) -> None:
        connection, since = (
            idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port),
            time.perf_counter(),
        )
        status, reply = await _ask(connection, "/slow", b'{"x": %d}' % number + b" " * 8000)
        found.append(
            (0 if status == 200 and reply != {"y": number + 1} else status, time.perf_counter() - since)
        )
        idle.append(connection)

    async with asyncio.TaskGroup() as tasks:
        for number in range(int(rate * seconds)):
            if (early := start + number / rate - time.perf_counter()) > 0.001:
                await asyncio.sleep(early)
            tasks.create_task(one(number * PROCESSES + seed))
    return found


def _in_a_loop(function: Any, *arguments: Any) -> Any:
    return uvloop.run(function(*arguments))


def _memory(pid: int) -> int:
    """In MiB, of the server's processes on the host."""
    return (
        sum(it.memory_info().rss for it in (psutil.Process(pid), *psutil.Process(pid).children(True))) >> 20
    )


def _device_memory() -> int:
    from gpuflow.driver import device

    return device.context(0).free_bytes() >> 20 if BACKEND == "cuda" else 0


def run() -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        root, port = stack.enter_context(files.scratch()), servers.free_port()
        specs, paths = _pipelines(root), files.photos(root / "photos", files.SMALL, ".jpg", files.DISTINCT)
        with gpuflow.load(specs[1]).compile(BACKEND) as executor:
            photos = [(Path(it).read_bytes(), executor.run({"x": Path(it)})["y"].tolist()) for it in paths]
        server = stack.enter_context(
            servers.serving(port, *specs, "--max-queue", 256, "--executors", 2, "--backend", BACKEND)
        )
        pool = stack.enter_context(ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")))

        def spread(*call: Any) -> tuple[list[Any], str, float]:
            start, memory = time.perf_counter(), []
            futures = [pool.submit(functools.partial(_in_a_loop, *call), it) for it in range(PROCESSES)]
            while wait(futures, 0.25).not_done:
                memory.append((_memory(server.pid), _device_memory()))
            host, free = np.array([memory[(len(memory) - 1) * it // 5] for it in range(1, 6)]).T.tolist()
            told = f"MiB after each fifth: {host} on the host, and {free} free on the GPU"
            return [it.result() for it in futures], told, time.perf_counter() - start

        counts, memory, seconds = spread(_mixed, port, photos)
        found = sum(counts, collections.Counter())
        yield f"{REQUESTS:,} requests in {seconds:.0f} s: {dict(found.most_common(9))}. {memory}."
        assert not any(it.startswith("WRONG") for it in found)

        probed = [it for own in spread(_offered, port, 4000 / PROCESSES, 2)[0] for it in own]
        carried = (sum(it == 200 for it, _ in probed) - 256) / 2
        each, memory, _ = spread(_offered, port, 3 * carried / PROCESSES, OVERLOAD_SECONDS)
        statuses, times = np.concatenate(each).T
        assert set(statuses) == {200, 503}
        median, tail = 1000 * np.percentile(times[statuses == 503], [50, 99])
        answered = sum(statuses == 200) / OVERLOAD_SECONDS
        yield f"Offered {3 * carried:,.0f} a second, it answered {answered:,.0f}, all rightly. {memory}."
        yield f"The rest got 503, in {median:.1f} ms (99th percentile: {tail:.1f})."
