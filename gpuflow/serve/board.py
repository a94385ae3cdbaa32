"""The counters that a server's processes share. Each writes only its own rows, so counting takes no lock."""

from __future__ import annotations

import fcntl
import math
import mmap
import os
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuflow.tensor import Array

#: 499 is for a client that has left.
STATUSES = (200, 400, 401, 403, 404, 405, 408, 413, 415, 499, 500, 503)
_NANOSECONDS = tuple(int(step * 10**power) for power in range(5, 10) for step in (2.5, 5, 10))


class Histogram(NamedTuple):
    """Its cells are the sum, a count for each bound, and one for what is above."""

    start: int
    bounds: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + len(self.bounds) + 2


QUEUED, QUEUED_BYTES, SAMPLES, FAILED_NANOSECONDS, RESTARTS, NUMBERED, FIRST_STATUS = range(7)
REQUEST = Histogram(FIRST_STATUS + len(STATUSES), _NANOSECONDS)
QUEUE = Histogram(REQUEST.stop, _NANOSECONDS)
DECODE = Histogram(QUEUE.stop, _NANOSECONDS)
RUN = Histogram(DECODE.stop, _NANOSECONDS)
BATCH = Histogram(RUN.stop, tuple(1 << it for it in range(13)))
_CELLS = BATCH.stop


class Row:
    """One process's counters for one model."""

    def __init__(self, column: memoryview, step: int, process: int, lock: Callable[[int], object]) -> None:
        """The model's rows start ``step`` cells apart. ``lock`` takes the flags of ``lockf``."""
        self.cells, self._lock = column[process * step :][:_CELLS], lock
        self._queued, self._queued_bytes = column[QUEUED::step], column[QUEUED_BYTES::step]
        self._numbered = column[NUMBERED::step]

    def take_numbers(self, count: int) -> int:
        """The first of so many, which no other sample of the model gets in any process."""
        self._lock(fcntl.LOCK_EX)
        first = sum(self._numbered)
        self.cells[NUMBERED] += count
        self._lock(fcntl.LOCK_UN)
        return first

    def queued(self) -> tuple[int, int]:
        """The model's requests and their bytes, in all workers."""
        return sum(self._queued), sum(self._queued_bytes)

    def queue(self, count: int, nbytes: int) -> None:
        self.cells[QUEUED] += count
        self.cells[QUEUED_BYTES] += nbytes

    def observe(self, histogram: Histogram, value: int) -> None:
        self.cells[histogram.start] += value
        self.cells[histogram.start + 1 + bisect_left(histogram.bounds, value)] += 1

    def count(self, status: int, nanoseconds: int) -> None:
        self.cells[FIRST_STATUS + STATUSES.index(status)] += 1
        if status == 200:
            self.observe(REQUEST, nanoseconds)
        else:
            self.cells[FAILED_NANOSECONDS] += nanoseconds


class Board:
    """It has a row for each worker and then each executor, times each model and then one for no model."""

    def __init__(self, descriptor: int, workers: int, executors: int, models: int) -> None:
        self._descriptor = descriptor
        self._shape = workers + executors, models + 1, _CELLS
        os.ftruncate(descriptor, nbytes := 8 * (executors + math.prod(self._shape)))
        cells = memoryview(mmap.mmap(descriptor, nbytes)).cast("q")
        #: For each executor, whether it and all its workers take requests.
        self.ready, self._cells = cells[:executors], cells[executors:]

    @property
    def is_ready(self) -> bool:
        return all(self.ready)

    def row(self, process: int, model: int) -> Row:
        model %= self._shape[1]
        column, step = self._cells[model * _CELLS :], self._shape[1] * _CELLS
        return Row(column, step, process, lambda flags: fcntl.lockf(self._descriptor, flags, 1, model))

    def empty_queue(self, worker: int) -> None:
        """For one that is not running."""
        np.asarray(self._cells).reshape(self._shape)[worker, :, [QUEUED, QUEUED_BYTES]] = 0

    def totals(self) -> Array:
        """By model."""
        totals: Array = np.asarray(self._cells).reshape(self._shape).sum(0)
        return totals
