"""Lanes whose items run on a Ray cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Item, Origin, Record, Rows
from gpuflow.data.values import FileSlice
from gpuflow.errors import GpuflowError, UsageError, notice
from gpuflow.plan.options import Options
from gpuflow.plan.planner import make_plan
from gpuflow.runtime import machines
from gpuflow.runtime.definition import Definition
from gpuflow.runtime.inputs import Prepared, Preparer, detached
from gpuflow.runtime.lanes import spread
from gpuflow.runtime.lanes.buckets.lanes import window
from gpuflow.runtime.lanes.protocol import Lanes
from gpuflow.runtime.lanes.ray import shipping
from gpuflow.runtime.lanes.ray.connection import connected
from gpuflow.runtime.lanes.ray.pool import CALLS_A_WORKER, Pool, Task
from gpuflow.runtime.lanes.ray.worker import Chunk, Delegate, Order
from gpuflow.runtime.results import Piece
from gpuflow.tensor import Array
from gpuflow.version import __version__

_CHUNK_BYTES = 32 * 2**20
_CHUNK_ITEMS = 1024
#: A kernel has all of a node's cores, so the second is there to read and write meanwhile.
_CPU_WORKERS_A_NODE = 2


class Assignment(Rows):
    """Items of a job, for the workers' `Delegate`. They have no values if that reads them."""

    __slots__ = ("delegate", "origin", "send_back")

    def __init__(
        self, rows: Rows, origin: Origin, delegate: list[Any], send_back: Callable[[], bool]
    ) -> None:
        super().__init__(rows.arrays, rows.count, rows.shared)
        self.origin, self.delegate, self.send_back = origin, delegate, send_back

    def part(self, start: int, stop: int) -> Assignment:
        return Assignment(super().part(start, stop), self.origin.after(start), self.delegate, self.send_back)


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
        program, batch = pipeline.program, pipeline.program.most_rows
        self.plan = make_plan(program, options)
        self.preparer, self.decoder = Preparer(program, None, None), Decoder(defers=True)
        self.prepare = self._prepare
        regions = [program.endpoints[name].region for name in (*program.inputs, *program.outputs)]
        affordable = _CHUNK_BYTES // max(sum(region.nbytes for region in regions), 1)
        # The last batches of a chunk's buckets are not full, so it had better be long.
        most_tasks = max(1, min(affordable, _CHUNK_ITEMS // batch), window(program) // 2)
        shipment = shipping.pack(pipeline)
        with contextlib.ExitStack() as cleanup:
            self._ray = cleanup.enter_context(connected(address))
            self.backend, count, resources = _workforce(self._ray, backend)
            target = program.target if self.backend == "cpu" else None
            interface = spread.interface_of(program)
            order = Order(__version__, shipment, target, self.backend, options, decode, interface)
            self._pool = Pool(self._ray, order, resources, batch, most_tasks, self.decoder)
            cleanup.callback(self._pool.close)
            cleanup.callback(self.decoder.close)
            facts = self._pool.start(count)
            self._cleanup = cleanup.pop_all()
        self.description = spread.describe_all(each.description for each in facts) + " on Ray"
        self.engines = facts[0].engines
        self._chunks = count * CALLS_A_WORKER + 1
        launched = [0]
        self.lanes = [_RayLane(self._pool, launched) for _ in range(self._chunks * most_tasks)]

    @property
    def depth(self) -> int:  # type: ignore[override]
        return self._chunks * self._pool.chunk_tasks

    def share(self, delegate: Delegate) -> list[Any]:
        """For the `Assignment`s of one job."""
        return [self._ray.put(delegate)]

    @property
    def exhausted(self) -> int:
        return self._pool.exhausted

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

    def _prepare(self, item: Item, decode: bool = True) -> Prepared:
        return detached(self.preparer.prepare(item))


class _RayLane:
    def __init__(self, pool: Pool, launched: list[int]) -> None:
        self._pool, self._launched = pool, launched
        #: By their first row.
        self._rows: dict[int, Prepared | Rows] = {}
        self._task = Task("")

    def fill(self, inputs: Prepared | Rows, row: int) -> None:
        if not row:
            self._rows = {}
        self._rows[row] = inputs

    def unload(self, rows: int) -> list[Prepared | Rows]:
        return [inputs for row, inputs in self._rows.items() if row < rows]

    def launch(self, rows: int, alone: bool) -> None:
        number, self._launched[0] = self._launched[0], self._launched[0] + rows
        records = [
            Record(it.origin if isinstance(it, Assignment) else Origin(number + row), _for_sending(it))
            for row, it in self._rows.items()
            if row < rows
        ]
        first, self._rows = self._rows[0], {}
        job = (first.delegate, first.send_back()) if isinstance(first, Assignment) else (None, True)
        self._task = Task(Chunk(records, *job))
        self._pool.submit(self._task)

    def done(self) -> bool:
        return self._task.values is not None

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        pieces = [failure] * rows if failure else self._pool.wait(self._task)
        return [next(iter(it)) if isinstance(it, Rows) and it.count == 1 else it for it in pieces]


def _for_sending(inputs: Prepared | Rows) -> Prepared | Rows:
    """With nothing that only this machine can read."""
    if not isinstance(inputs, Rows):
        return dict(inputs)
    arrays = {name: it.load() if isinstance(it, FileSlice) else it for name, it in inputs.arrays.items()}
    if inputs.count > 1:
        return Rows(arrays, inputs.count, inputs.shared)
    return dict(detached(next(iter(Rows(arrays, 1, inputs.shared)))))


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
