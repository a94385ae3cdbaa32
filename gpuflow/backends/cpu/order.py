"""Runs steps in a seeded, hostile order that the plan's streams and events allow."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpuflow.errors import GpuflowError, RunError
from gpuflow.plan.model import Schedule


@dataclass(eq=False)
class QueuedStep:
    action: Callable[[], None]
    #: Its place in its item's queue.
    index: int
    #: What the item's tasks have raised, by their places. They share it.
    errors: dict[int, Exception]
    after: list[QueuedStep] = field(default_factory=list)
    done: bool = False

    def run(self) -> None:
        """As on a GPU, nothing that would be queued behind a step that raised is run."""
        try:
            if all(self.index < failed for failed in self.errors):
                self.action()
        except GpuflowError as error:
            self.errors[self.index] = error
        except BaseException:
            self.errors[self.index] = RunError("the item was interrupted")
            raise
        finally:
            self.done = True
            self.after.clear()


class Shuffler:
    """Holds work back until someone waits for it, so that items in flight interleave."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._pending: list[QueuedStep] = []
        self._last_call: list[QueuedStep] = []

    def nested(self) -> Shuffler:
        return Shuffler(self._random.getrandbits(32))

    def queue(
        self, schedule: Schedule, actions: Sequence[Callable[[], None]], previous: Sequence[QueuedStep]
    ) -> list[QueuedStep]:
        """``previous`` are the tasks of the item before."""
        errors: dict[int, Exception] = {}
        tasks = [QueuedStep(action, index, errors) for index, action in enumerate(actions)]
        on_stream: dict[int, int] = {}
        for number, segment in enumerate(schedule.segments):
            earlier = [*segment.waits, *([on_stream[segment.stream]] if segment.stream in on_stream else [])]
            entry = [tasks[index] for other in earlier for index in schedule.segments[other].steps]
            on_stream[segment.stream] = number
            tails: dict[int, list[QueuedStep]] = {}
            for index in segment.steps:
                step, task = schedule.steps[index], tasks[index]
                task.after += tails.get(step.stream, entry)
                task.after += (tasks[wait] for wait in step.waits if wait in segment.steps)
                task.after += (previous[wait] for wait in step.carried if previous)
                tails[step.stream] = [task]
                if step.op.called_in_order:
                    task.after += self._last_call  # one thread calls the functions, in the order queued
                    self._last_call = [task]
        self._pending += tasks
        return tasks

    def finish(self, tasks: Sequence[QueuedStep]) -> None:
        """Runs one item's tasks, and others in between. It raises only that item's error."""
        while not all(task.done for task in tasks):
            ready = [task for task in self._pending if all(other.done for other in task.after)]
            # What was queued last is the likeliest to overtake something that it should wait for.
            task = ready[-1] if self._random.random() < 0.5 else self._random.choice(ready)
            try:
                task.run()
            finally:
                if task.done:
                    self._pending.remove(task)
        if tasks and (errors := tasks[0].errors):
            raise errors[min(errors)]
