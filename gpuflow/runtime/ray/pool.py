"""Ray actors that share out tasks. A dead one is replaced, and its tasks go to whichever is free."""

from __future__ import annotations

import pickle
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from gpuflow.errors import RunError, UsageError, notice
from gpuflow.runtime.ray.worker import Facts, Failure, Order, Reply, Worker

#: One that runs, and one that is ready to.
TASKS_A_WORKER = 2
_MOST_DEATHS = 3
_POLL_SECONDS = 0.25
#: How long the first worker may take before the user is told, and how long it waits for the others.
_PATIENCE_SECONDS = 30.0
_MOST_NOTICES = 1000


@dataclass(eq=False)
class Task:
    method: str
    arguments: tuple[Any, ...]
    #: What it is about, for messages.
    subject: str
    reply: Reply | None = None
    deaths: int = 0


@dataclass(eq=False)
class _Actor:
    handle: Any
    #: Its tasks with their references, in the order in which it does them.
    queue: deque[tuple[Task, Any]] = field(default_factory=deque)
    facts: Facts | None = None


class Pool:
    """It has no thread: things move on while some caller waits. Any thread may call."""

    def __init__(self, ray: Any, order: Order, resources: dict[str, Any]) -> None:
        self._ray = ray
        self._class = ray.remote(Worker).options(**resources)
        self._order = ray.put(order)
        self._lock = threading.RLock()
        self._actors: list[_Actor] = []
        self._waiting: deque[Task] = deque()
        self._told: set[str] = set()
        self._closed = False
        #: Why the last worker that could not start could not.
        self._refusal: Failure | None = None

    def start(self, count: int) -> list[Facts]:
        """Gives the facts of the workers that are ready. Late ones join when they are."""
        for _ in range(count):
            self._hire(deaths=0)
        due = time.monotonic() + _PATIENCE_SECONDS
        while len(ready := [actor.facts for actor in self._actors if actor.facts]) < count:
            if self._refusal:
                raise self._refusal.error()
            if time.monotonic() > due:
                self._tell(
                    f"{len(ready)} of {count} workers are ready; the rest are loading, or wait for Ray"
                )
                if ready:
                    break
            self._advance(_POLL_SECONDS)
        return ready

    def submit(self, task: Task) -> Task:
        with self._lock:
            self._waiting.append(task)
            self._hand_out()
        return task

    def is_done(self, task: Task) -> bool:
        self._advance(0)
        return task.reply is not None

    def wait(self, task: Task) -> Reply:
        while task.reply is None:
            self._advance(_POLL_SECONDS)
        return task.reply

    def withdraw(self, task: Task) -> None:
        """One that a worker has already is left to finish."""
        with self._lock:
            if task in self._waiting:
                self._waiting.remove(task)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._waiting.clear()
            while self._actors and self._ray.is_initialized():
                self._ray.kill(self._actors.pop().handle)

    def check_open(self) -> None:
        if self._closed:
            raise UsageError("the executor is closed")

    def _hire(self, deaths: int) -> None:
        actor = _Actor(self._class.remote())
        self._actors.append(actor)
        self._give(actor, Task("start", (self._order,), "loading the pipeline", deaths=deaths))

    def _give(self, actor: _Actor, task: Task) -> None:
        actor.queue.append((task, getattr(actor.handle, task.method).remote(*task.arguments)))

    def _hand_out(self) -> None:
        while self._waiting:
            free = [actor for actor in self._actors if actor.facts and len(actor.queue) < TASKS_A_WORKER]
            if not free:
                return
            self._give(min(free, key=lambda actor: len(actor.queue)), self._waiting.popleft())

    def _advance(self, seconds: float) -> None:
        with self._lock:
            self.check_open()
            if self._refusal and not self._actors:
                raise self._refusal.error()
            busy = {actor.queue[0][1]: actor for actor in self._actors if actor.queue}
            for reference in self._ray.wait(list(busy), timeout=seconds)[0]:
                self._receive(busy[reference])
            self._hand_out()

    def _receive(self, actor: _Actor) -> None:
        task, reference = actor.queue[0]
        errors = self._ray.exceptions
        try:
            reply = pickle.loads(self._ray.get(reference))
        except errors.RayError as error:
            if isinstance(error, errors.RayTaskError) and not isinstance(error, errors.RayActorError):
                reply = _failed(f"a worker failed while {task.subject}: {error}")
            else:
                self._replace(actor, error)
                return
        actor.queue.popleft()
        task.reply = reply
        for message in reply.notices:
            self._tell(message)
        if actor.facts is None:
            self._welcome(actor, reply)

    def _welcome(self, actor: _Actor, reply: Reply) -> None:
        if reply.failure:
            self._dismiss(actor)
            self._refusal = reply.failure
            if any(other.facts for other in self._actors):
                self._tell(f"a worker cannot start: {reply.failure.error()}")
        else:
            actor.facts = reply.values[0]

    def _replace(self, actor: _Actor, error: Exception) -> None:
        """Only the task that was running is blamed."""
        first, *others = (task for task, _ in actor.queue)
        first.deaths += 1
        if first.deaths >= _MOST_DEATHS:
            first.reply = _failed(
                f"{first.deaths} workers in turn died while {first.subject}; check that every node has "
                f"gpuflow and enough memory, or run without Ray to see the cause. "
                f"Ray says: {error}"
            )
        if actor.facts is None and first.reply:
            self._welcome(actor, first.reply)
            return
        notice(f"a worker died while {first.subject}; starting another")
        self._dismiss(actor)
        self._hire(0 if actor.facts else first.deaths)
        if actor.facts:
            self._waiting.extendleft(task for task in reversed([first, *others]) if task.reply is None)

    def _dismiss(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        self._ray.kill(actor.handle)

    def _tell(self, message: str) -> None:
        """Once, though every worker may have the same to say."""
        if message not in self._told and len(self._told) < _MOST_NOTICES:
            self._told.add(message)
            notice(message)


def _failed(message: str) -> Reply:
    return Reply(failure=Failure(RunError, message, None, ""))
