"""An executor whose items run on a Ray cluster, a chunk at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gpuflow.data.convert import conform
from gpuflow.data.output_writers import FolderWriter
from gpuflow.data.ports import FileSlice, Item, Sample
from gpuflow.data.sources import Inputs
from gpuflow.errors import InputError, UsageError, notice
from gpuflow.plan.options import Options
from gpuflow.plan.planner import make_plan
from gpuflow.runtime import machines, spread
from gpuflow.runtime.definition import Definition
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.ray import shipping
from gpuflow.runtime.ray.connection import connected
from gpuflow.runtime.ray.pool import TASKS_A_WORKER, Pool, Task
from gpuflow.runtime.ray.worker import Chunk, Order, WorkerFiles
from gpuflow.runtime.results import Result
from gpuflow.runtime.staging import Defaults
from gpuflow.tensor import Array
from gpuflow.version import __version__

#: A chunk grows until it takes this long to run or to gather, so that the cost of sending it is small.
_CHUNK_SECONDS = 0.1
_CHUNK_BYTES = 32 * 2**20
_CHUNK_ITEMS = 1024
#: A kernel has all of a node's cores, so the second is there to read and write meanwhile.
_CPU_WORKERS_A_NODE = 2


class ClusterExecutor(Executor):
    """It owns its actors until ``close``. It has no machine of its own, so it overrides all that uses one."""

    def __init__(self, pipeline: Definition, address: str, backend: str, options: Options) -> None:
        if options.outputs_on == "device":
            raise UsageError("results from a cluster come to the host; leave out outputs_on")
        if backend != "auto":
            machines.choose_backend(backend)
        program = self._program = pipeline.program
        self.plan = make_plan(program, options)
        self.defaults = Defaults(program)
        shipment = shipping.pack(pipeline)
        with contextlib.ExitStack() as cleanup:
            self._ray = cleanup.enter_context(connected(address))
            self.backend, count, resources = _workforce(self._ray, backend)
            target = program.target if self.backend == "cpu" else None
            order = Order(__version__, shipment, target, self.backend, options, spread.interface_of(program))
            self._pool = Pool(self._ray, order, resources)
            cleanup.callback(self._pool.close)
            facts = self._pool.start(count)
            self._disband = weakref.finalize(self, cleanup.pop_all().close)
        self.description = spread.describe_all(each.description for each in facts) + " on Ray"
        self.engines = facts[0].engines
        self._window = count * TASKS_A_WORKER + 1
        regions = [program.endpoints[name].region for name in (*program.inputs, *program.outputs)]
        affordable = _CHUNK_BYTES // max(sum(region.nbytes for region in regions), 1)
        self._most_batches = max(1, min(affordable, _CHUNK_ITEMS // (program.batch or 1)))
        self._batches = 1

    def close(self) -> None:
        """Ends the workers, and the cluster if it is a private one. Results stay valid."""
        self._disband()

    def run(self, inputs: Item | None = None) -> Result:
        (result,) = self.stream([{} if inputs is None else inputs])
        return result

    def stream(self, items: Iterable[Item]) -> Iterator[Result]:
        if isinstance(items, Mapping):
            raise UsageError("stream takes an iterable of items; for one item, use run")
        self._pool.check_open()
        return self._results(enumerate(map(self._copied, items)), WorkerFiles(), lambda: True)

    def stream_files(
        self,
        inputs: Inputs,
        indexes: Sequence[int] | None,
        writer: FolderWriter | None,
        send_back: Callable[[], bool],
    ) -> Iterator[Result]:
        """As ``stream`` over ``inputs.items(indexes)``, but workers read what they can, and use ``writer``.

        Results are empty once ``send_back`` says that they are not needed here.
        """
        self._pool.check_open()
        numbers = itertools.count() if indexes is None else indexes
        if inputs.random_access:
            unread: Iterator[tuple[int, Item]] = zip(
                itertools.islice(numbers, inputs.count), itertools.repeat({})
            )
            return self._results(unread, WorkerFiles(inputs, writer), send_back)
        items = zip(numbers, map(self._copied, inputs.items(indexes)), strict=False)
        return self._results(items, WorkerFiles(None, writer), send_back)

    def read(self, name: str) -> Array:
        self._pool.check_open()
        reply = self._pool.wait(self._pool.submit(Task("read", (name,), f"reading '{name}'")))
        if reply.failure:
            raise reply.failure.error()
        state: Array = reply.values[0]
        return state

    def reset(self) -> None:
        """No state is written, so there is none to put back."""
        self._pool.check_open()

    def _copied(self, item: Any) -> Any:
        """A name that is no input goes on without its data, for the worker to refuse."""
        if not isinstance(item, Mapping):
            raise InputError(f"an item is a mapping from input names to arrays, not {type(item).__name__}")
        copied: dict[str, Sample | None] = dict.fromkeys(item)
        for name in item.keys() & set(self._program.inputs):
            value = item[name].load() if isinstance(item[name], FileSlice) else item[name]
            if not isinstance(value, Sample):
                value = conform(value, self._program.endpoints[name].port, f"input '{name}'")
            copied[name] = Sample(value.array.copy(), value.original_size)
        return copied

    def _results(
        self, items: Iterator[tuple[int, Item]], files: WorkerFiles, send_back: Callable[[], bool]
    ) -> Iterator[Result]:
        self._pool.check_open()
        stored = [self._ray.put(files)]
        tasks: deque[Task] = deque()
        problem: Exception | None = None
        more = True
        try:
            while more or tasks:
                if tasks and (not more or len(tasks) >= self._window or self._pool.is_done(tasks[0])):
                    yield from self._finish(tasks[0])
                    tasks.popleft()
                    continue
                taken: dict[int, Item] = {}
                try:
                    more = self._gather(items, taken)
                except Exception as error:
                    more, problem = False, error
                if taken:
                    chunk = Chunk(list(taken), None if files.inputs else list(taken.values()), send_back())
                    subject = f"running {_span(chunk.indexes)}"
                    tasks.append(self._pool.submit(Task("process", (chunk, stored), subject)))
            if problem:
                raise problem
        finally:
            for task in tasks:
                self._pool.withdraw(task)

    def _gather(self, items: Iterator[tuple[int, Item]], taken: dict[int, Item]) -> bool:
        """False when there are no more."""
        batch, due = self._program.batch or 1, time.monotonic() + _CHUNK_SECONDS
        size = self._batches * batch
        for index, item in items:
            taken[index] = item
            if len(taken) == size or (not len(taken) % batch and time.monotonic() > due):
                return True
        return False

    def _finish(self, task: Task) -> Iterator[Result]:
        reply = self._pool.wait(task)
        if reply.values and reply.seconds:
            batches = math.ceil(len(reply.values) / (self._program.batch or 1))
            fitting = int(batches * _CHUNK_SECONDS / reply.seconds)
            self._batches = max(1, min(fitting, 2 * self._batches, self._most_batches))
        yield from reply.values
        if reply.failure:
            raise reply.failure.error()


def _span(indexes: Sequence[int]) -> str:
    return f"item {indexes[0]}" if len(indexes) == 1 else f"items {indexes[0]} to {indexes[-1]}"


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
