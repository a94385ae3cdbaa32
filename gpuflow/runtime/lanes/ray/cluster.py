"""Lanes whose items run on a Ray cluster."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpuflow.data.decoding import Decoder
from gpuflow.data.output_writers import FolderWriter
from gpuflow.data.sources import Inputs
from gpuflow.data.values import Item
from gpuflow.errors import GpuflowError, UsageError, notice
from gpuflow.plan.options import Options
from gpuflow.plan.planner import make_plan
from gpuflow.runtime import machines
from gpuflow.runtime.definition import Definition
from gpuflow.runtime.inputs import Prepared, Preparer, detached
from gpuflow.runtime.lanes import spread
from gpuflow.runtime.lanes.protocol import Lanes
from gpuflow.runtime.lanes.ray import shipping
from gpuflow.runtime.lanes.ray.connection import connected
from gpuflow.runtime.lanes.ray.pool import CALLS_A_WORKER, Pool, Task
from gpuflow.runtime.lanes.ray.worker import Chunk, Order, WorkerFiles
from gpuflow.runtime.results import Outcome
from gpuflow.tensor import Array
from gpuflow.version import __version__

_CHUNK_BYTES = 32 * 2**20
_CHUNK_ITEMS = 1024
#: A kernel has all of a node's cores, so the second is there to read and write meanwhile.
_CPU_WORKERS_A_NODE = 2


class _FileItem(dict[str, Any]):
    """An item of a run from files. It is empty if the worker reads it."""

    index: int
    files: list[Any]
    send_back: bool


class RayLanes(Lanes):
    """It owns its actors until ``close``, which also ends the cluster if that is a private one."""

    launch_is_quick = remote = True

    def __init__(
        self, pipeline: Definition, address: str, backend: str, options: Options, decode: str
    ) -> None:
        if options.outputs_on == "device":
            raise UsageError("results from a cluster come to the host; leave out outputs_on")
        if backend != "auto":
            machines.choose_backend(backend)
        program, batch = pipeline.program, pipeline.program.rows
        self.plan = make_plan(program, options)
        self.preparer, self.decoder = Preparer(program, None, None), Decoder()
        self.prepare = self._prepare
        regions = [program.endpoints[name].region for name in (*program.inputs, *program.outputs)]
        affordable = _CHUNK_BYTES // max(sum(region.nbytes for region in regions), 1)
        most_tasks = max(1, min(affordable, _CHUNK_ITEMS // batch))
        shipment = shipping.pack(pipeline)
        with contextlib.ExitStack() as cleanup:
            self._ray = cleanup.enter_context(connected(address))
            self.backend, count, resources = _workforce(self._ray, backend)
            target = program.target if self.backend == "cpu" else None
            interface = spread.interface_of(program)
            order = Order(__version__, shipment, target, self.backend, options, decode, interface)
            self._pool = Pool(self._ray, order, resources, batch, most_tasks, self.decoder.count)
            cleanup.callback(self._pool.close)
            cleanup.callback(self.decoder.close)
            facts = self._pool.start(count)
            self._cleanup = cleanup.pop_all()
        self.description = spread.describe_all(each.description for each in facts) + " on Ray"
        self.engines = facts[0].engines
        self._chunks = count * CALLS_A_WORKER + 1
        numbers = itertools.count()
        self.lanes = [_RayLane(self._pool, numbers) for _ in range(self._chunks * most_tasks)]

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self._chunks * self._pool.chunk_tasks

    def items_from(
        self,
        inputs: Inputs,
        indexes: Sequence[int] | None,
        writer: FolderWriter | None,
        send_back: Callable[[], bool],
    ) -> Iterator[Item]:
        there = inputs.random_access
        files = [self._ray.put(WorkerFiles(inputs if there else None, writer))]
        items: Iterator[Item] = (
            itertools.repeat({}, inputs.count or 0)
            if there
            else inputs.items(indexes, self.decoder, raising=False)
        )
        for index, given in zip(itertools.count() if indexes is None else indexes, items, strict=False):
            item = _FileItem(detached(given) if given else ())  # type: ignore[arg-type]
            item.index, item.files, item.send_back = index, files, send_back()
            yield item

    def read(self, name: str) -> Array:
        self._pool.submit(task := Task(name))
        (state,) = self._pool.wait(task)
        if isinstance(state, Exception):
            raise state
        return state  # type: ignore[no-any-return]

    def reset(self) -> None:
        """No state is written, so there is none to put back."""

    def close(self) -> None:
        self._cleanup.close()

    def _prepare(self, item: Item) -> Prepared:
        return item if isinstance(item, _FileItem) else detached(self.preparer.prepare(item))


class _RayLane:
    def __init__(self, pool: Pool, numbers: Iterator[int]) -> None:
        self._pool, self._numbers = pool, numbers
        self._rows: list[Prepared] = []
        self._task = Task("")

    def fill(self, inputs: Prepared, row: int) -> None:
        self._rows[row:] = [inputs]

    def unload(self, rows: int) -> list[Prepared]:
        return self._rows[:rows]

    def launch(self, rows: int, alone: bool) -> None:
        items, self._rows, first = self._rows[:rows], [], self._rows[0]
        indexes = [it.index if isinstance(it, _FileItem) else next(self._numbers) for it in items]
        files, send_back = (first.files, first.send_back) if isinstance(first, _FileItem) else (None, True)
        self._task = Task(Chunk(indexes, list(map(dict, items)), files, send_back))
        self._pool.submit(self._task)

    def done(self) -> bool:
        return self._task.values is not None

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Outcome]:
        return [failure] * rows if failure else self._pool.wait(self._task)


def _workforce(ray: Any, backend: str) -> tuple[str, int, dict[str, Any]]:
    """The back end, the number of workers, and what each asks of Ray."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus and backend != "cpu":
        return "cuda", gpus, {"num_gpus": 1, "num_cpus": 0}
    if backend == "cuda":
        raise UsageError("the cuda back end needs a GPU, but the cluster has none; --backend cpu needs none")
    if backend == "auto":
        notice("running on the CPU, because the cluster has no GPU")
    count = _CPU_WORKERS_A_NODE * max(1, sum("CPU" in node for node in nodes))
    # A token share keeps workers off nodes that offer no CPU, and lets several executors use one cluster.
    return "cpu", count, {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
