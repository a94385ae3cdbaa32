"""Ray actors that share out tasks. A dead one is replaced, and its tasks go to whichever is free."""

from __future__ import annotations

import functools
import pickle
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Cutter, count_of
from gpuflow.errors import RunError, notice
from gpuflow.runtime.lanes.ray.worker import Chunk, Facts, Order, Reply, SentError, Worker
from gpuflow.threads import Job, JobThread, Sleepers

#: One that runs, and one that is ready to.
CALLS_A_WORKER = 2
#: A chunk grows until it takes this long to run, so that the cost of sending it is small.
_CHUNK_SECONDS = 0.1
_MOST_DEATHS = 3
#: How long the first worker may take before the user is told, and how long it waits for the others.
_PATIENCE_SECONDS = 30.0
_MOST_NOTICES = 1000


@dataclass(eq=False, slots=True)
class Task:
    """One item or one batch, as a chunk of its own; or the name of some state to read."""

    work: Chunk | str
    #: The items' results, alone or in blocks, and a ``SentError`` for each that has none.
    values: list[Any] | None = None
    deaths: int = 0

    @property
    def items(self) -> int:
        return self.work.items if isinstance(self.work, Chunk) else 1

    def fail(self, failure: SentError) -> None:
        self.values = [failure] * self.items


class _Call(NamedTuple):
    #: None of them while the worker starts.
    tasks: list[Task]
    #: What it is about, for messages.
    subject: str
    reference: Any
    reply: Future[bytes]


@dataclass(eq=False)
class _Actor:
    handle: Any
    #: How many in turn have died before it while they started.
    deaths: int
    calls: deque[_Call] = field(default_factory=deque)
    facts: Facts | None = None

    def can_take(self, task: Task) -> bool:
        """A dying worker can lose the reply to the call before, so a suspect has a worker to itself."""
        suspects = task.deaths or any(call.tasks[0].deaths for call in self.calls if call.tasks)
        return bool(self.facts) and len(self.calls) < (1 if suspects else CALLS_A_WORKER)


class Pool:
    """Its own thread makes every change. Tasks that wait for a worker travel together, as one chunk."""

    def __init__(
        self,
        ray: Any,
        order: Order,
        resources: dict[str, Any],
        batch: int,
        most_tasks: int,
        decoder: Decoder,
    ) -> None:
        #: It keeps the workers' counts.
        self._decoder = decoder
        self._ray, self._batch, self._most_tasks = ray, batch, most_tasks
        self._class = ray.remote(Worker).options(**resources)
        self._order = ray.put(order)
        self._actors: list[_Actor] = []
        self._waiting: deque[Task] = deque()
        self._told: set[str] = set()
        #: Why the last worker that could not start could not.
        self._refusal: SentError | None = None
        self._sleepers = Sleepers()
        self._thread = JobThread("ray")
        #: How many tasks a chunk may have now.
        self.chunk_tasks = 1
        self.exhausted = 0

    def start(self, count: int) -> list[Facts]:
        """Gives the facts of the workers that are ready. Late ones join when they are."""
        for _ in range(count):
            self._soon(functools.partial(self._hire, 0))
        due = time.monotonic() + _PATIENCE_SECONDS

        def ready() -> list[Facts]:
            return [actor.facts for actor in self._actors.copy() if actor.facts]

        self._sleepers.sleep_until(lambda: self._refusal or len(ready()) == count or time.monotonic() > due)
        if not self._refusal and len(ready()) < count:
            notice(f"{len(ready())} of {count} workers are ready; the rest are loading, or wait for Ray")
            self._sleepers.sleep_until(lambda: self._refusal or ready())
        if self._refusal:
            raise self._refusal.error()
        return ready()

    def submit(self, task: Task) -> None:
        self._soon(functools.partial(self._waiting.append, task))

    def wait(self, task: Task) -> list[Any]:
        """Its values, with each failure as an error."""
        if task.values is None:
            self._sleepers.sleep_until(lambda: task.values is not None or not self._ray.is_initialized())
        if task.values is None:
            task.fail(_failure("Ray has been shut down"))
        return [value.error() if isinstance(value, SentError) else value for value in task.values or ()]

    def close(self) -> None:
        self._thread.close()
        while self._actors and self._ray.is_initialized():
            self._ray.kill(self._actors.pop().handle)

    def _soon(self, change: Job) -> None:
        self._thread.put(functools.partial(self._make, change))

    def _make(self, change: Job) -> None:
        try:
            change()
            if self._thread.jobs.empty():
                self._hand_out()
        except Exception as error:  # Ray's have no common base
            self._give_up(_failure(f"Ray failed: {error}"))
        if self._thread.jobs.empty():
            self._sleepers.wake()

    def _give_up(self, failure: SentError) -> None:
        self._refusal = failure
        calls = (call for actor in self._actors for call in actor.calls)
        for task in (*self._waiting, *(task for call in calls for task in call.tasks)):
            task.fail(failure)
        self._waiting.clear()

    def _hire(self, deaths: int) -> None:
        self._actors.append(actor := _Actor(self._class.remote(), deaths))
        self._call(actor, [], "loading the pipeline", actor.handle.start.remote(self._order))

    def _call(self, actor: _Actor, tasks: list[Task], subject: str, reference: Any) -> None:
        actor.calls.append(call := _Call(tasks, subject, reference, reference.future()))
        call.reply.add_done_callback(lambda _: self._soon(lambda: self._receive(actor)))

    def _hand_out(self) -> None:
        if self._refusal and not self._actors:
            self._give_up(self._refusal)
        while self._waiting:
            free = [actor for actor in self._actors if actor.can_take(self._waiting[0])]
            if not free:
                return
            actor, work = min(free, key=lambda actor: len(actor.calls)), self._waiting[0].work
            if isinstance(work, str):
                tasks, subject, reference = (
                    [self._waiting[0]],
                    f"reading '{work}'",
                    actor.handle.read.remote(work),
                )
            else:
                tasks, chunk = self._gather(work)
                subject, reference = f"running {chunk.span}", actor.handle.process.remote(chunk)
            self._call(actor, tasks, subject, reference)
            for _ in tasks:
                self._waiting.popleft()

    def _gather(self, first: Chunk) -> tuple[list[Task], Chunk]:
        """A short batch ends a chunk. A task that has seen a worker die goes alone, to fail alone."""
        tasks: list[Task] = []
        chunk = Chunk([], first.delegate, first.send_back)
        for task in self._waiting:
            work = task.work
            if (
                isinstance(work, str)
                or work.delegate is not first.delegate
                or work.send_back != first.send_back
            ):
                break
            if tasks and (task.deaths or tasks[0].deaths or len(tasks) >= self.chunk_tasks):
                break
            tasks.append(task)
            chunk.records.extend(work.records)
            if work.items < self._batch:
                break
        return tasks, chunk

    def _receive(self, actor: _Actor) -> None:
        errors = self._ray.exceptions
        while actor in self._actors and actor.calls and (call := actor.calls[0]).reply.done():
            try:
                reply = pickle.loads(call.reply.result())
            except errors.RayError as error:
                if not isinstance(error, errors.RayTaskError) or isinstance(error, errors.RayActorError):
                    self._replace(actor, error)
                    return
                reply = Reply(failure=_failure(f"a worker failed while {call.subject}: {error}"))
            actor.calls.popleft()
            for message in reply.notices:
                self._tell(message)
            if actor.facts is None:
                self._welcome(actor, reply)
            else:
                self._deliver(call.tasks, reply)

    def _deliver(self, tasks: list[Task], reply: Reply) -> None:
        for processor, number in reply.decoded.items():
            self._decoder.count(processor, number)
        self._decoder.count_truncated(reply.truncated)
        self.exhausted += reply.exhausted
        values = Cutter(reply.values)
        for task in tasks:
            own = values.take(task.items)
            task.values = own + [reply.failure] * (task.items - sum(map(count_of, own)))
        if reply.seconds and not reply.failure:
            fitting = int(len(tasks) * _CHUNK_SECONDS / reply.seconds)
            self.chunk_tasks = max(1, min(fitting, 2 * self.chunk_tasks, self._most_tasks))

    def _welcome(self, actor: _Actor, reply: Reply) -> None:
        if reply.failure:
            self._dismiss(actor)
            self._refusal = reply.failure
            if any(other.facts for other in self._actors):
                self._tell(f"a worker cannot start: {reply.failure.error()}")
        else:
            actor.facts = reply.values[0]

    def _replace(self, actor: _Actor, error: Exception) -> None:
        """The first call without a reply is blamed. That is certain only if it was the worker's one call."""
        running = actor.calls[0]
        verdict = _failure(
            f"{_MOST_DEATHS} workers in turn died while {running.subject}; check that every node has "
            f"gpuflow and enough memory, or run without Ray to see the cause. Ray says: {error}"
        )
        if actor.facts is None and actor.deaths + 1 >= _MOST_DEATHS:
            self._welcome(actor, Reply(failure=verdict))
            return
        for task in running.tasks:
            task.deaths += 1
            if task.deaths >= _MOST_DEATHS:
                task.fail(verdict)
        tasks = [task for call in actor.calls for task in call.tasks if task.values is None]
        self._waiting.extendleft(reversed(tasks))
        notice(f"a worker died while {running.subject}; starting another")
        self._dismiss(actor)
        self._hire(0 if actor.facts else actor.deaths + 1)

    def _dismiss(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        self._ray.kill(actor.handle)

    def _tell(self, message: str) -> None:
        """Once, though every worker may have the same to say."""
        if message not in self._told and len(self._told) < _MOST_NOTICES:
            self._told.add(message)
            notice(message)


def _failure(message: str) -> SentError:
    return SentError(RunError, message, None, "")
