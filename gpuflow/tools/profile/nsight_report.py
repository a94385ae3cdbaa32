"""Reads each step's time from the SQLite export of an Nsight Systems report.

A kernel or copy leads to the call that queued it, and that call lies inside its step's range. One from a
graph leads instead to the moment when its graph node was made, inside the range that was open during capture.
"""

from __future__ import annotations

import bisect
import contextlib
import sqlite3
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow import tracing
from gpuflow.errors import RunError

_DOMAIN_CREATED = 75
_ACTIVITIES = ("KERNEL", "MEMCPY", "MEMSET")
#: One runs just before each loop or branch in a graph.
_DECIDING_KERNELS = ("gpuflow_loop_begin", "gpuflow_choose")
_KINDS = dict(enumerate(tracing.COLOURS, 1))
#: Ranges of these kinds are no step, even where a node has the same name.
_NOT_STEPS = ("decode", "phase", "item", "graph")


class Range(NamedTuple):
    start: int
    end: int
    name: str
    kind: str
    #: The item's number, on the executor's own ranges.
    number: int | None


class Activity(NamedTuple):
    start: int
    end: int
    #: When the host queued it; and the same, or for a graph's work, when it was captured.
    queued: int
    described: int


class _Nest:
    """Ranges that lie inside each other or apart."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self._ranges = sorted(ranges, key=lambda each: (each.start, -each.end))
        self._parents: list[int] = []
        for index, each in enumerate(self._ranges):
            self._parents.append(self._open_at(each.start, index - 1))

    def _open_at(self, time: int, index: int) -> int:
        while index >= 0 and self._ranges[index].end < time:
            index = self._parents[index]
        return index

    def around(self, time: int) -> Iterator[Range]:
        """Innermost first."""
        index = self._open_at(time, bisect.bisect_right(self._ranges, time, key=lambda each: each.start) - 1)
        while index >= 0:
            yield self._ranges[index]
            index = self._parents[index]


def step_times(
    database: Path, phases: Sequence[str], on_gpu: bool, uneven: Collection[str]
) -> list[dict[str, float]]:
    """For each phase, each step's median time in an item, in microseconds; the mean of ``uneven`` ones."""
    try:
        with contextlib.closing(sqlite3.connect(database)) as connection:
            ranges = read_ranges(connection)
            activities = list(read_activities(connection)) if on_gpu else []
    except sqlite3.Error as error:
        raise RunError(f"cannot read the report of this version of Nsight Systems: {error}") from None
    if on_gpu and not activities:
        raise RunError("Nsight Systems recorded no work on the GPU; it may be older than the driver")
    steps = [each for each in ranges if each.kind not in _NOT_STEPS and each.number is None]
    by_step = _Nest(steps)
    if on_gpu:
        work = [(step.name, each) for each in activities for step in by_step.around(each.described)]
    else:
        work = [(step.name, Activity(step.start, step.end, step.start, step.start)) for step in steps]

    by_item = _Nest(each for each in ranges if each.kind == "item")
    by_phase = _Nest(each for each in ranges if each.kind == "phase")
    found: dict[str, dict[str, dict[Range, list[Activity]]]] = {name: defaultdict(dict) for name in phases}
    for name, activity in work:
        for phase in by_phase.around(activity.queued):
            for item in by_item.around(activity.queued) if phase.name in found else ():
                found[phase.name][name].setdefault(item, []).append(activity)
    return [_typical(found[phase], uneven) for phase in phases]


def _typical(
    steps: Mapping[str, Mapping[Range, list[Activity]]], uneven: Collection[str]
) -> dict[str, float]:
    items = len({item for own in steps.values() for item in own})
    times = {name: [_busy(work) / 1e3 for work in own.values()] for name, own in steps.items()}
    return {
        name: sum(own) / items if name in uneven else statistics.median(own) for name, own in times.items()
    }


def _busy(activities: Iterable[Activity]) -> int:
    total = reached = 0
    for start, end, *_ in sorted(activities):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def read_ranges(connection: sqlite3.Connection) -> list[Range]:
    """Those of gpuflow's domain."""
    rows = connection.execute(
        """SELECT start, end, coalesce(text, value), category, coalesce(int64Value, uint64Value)
        FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id
        WHERE end IS NOT NULL
        AND domainId IN (SELECT domainId FROM NVTX_EVENTS WHERE eventType = ? AND text = ?)
        """,
        (_DOMAIN_CREATED, tracing.DOMAIN),
    )
    return [Range(start, end, name, _KINDS.get(kind, ""), number) for start, end, name, kind, number in rows]


def _rows(connection: sqlite3.Connection, table: str, *columns: str) -> list[Any]:
    """The export leaves out tables with no rows, and its versions differ in their columns."""
    present = {row[1] for row in connection.execute(f"PRAGMA table_info({table})")}
    listed = ", ".join(column if column in present else "NULL" for column in columns)
    return connection.execute(f"SELECT {listed} FROM {table}").fetchall() if present else []


def read_activities(connection: sqlite3.Connection) -> Iterator[Activity]:
    """Without those of the decoder's threads, which may fall within any step's range."""
    threads: dict[str, set[int]] = defaultdict(set)
    for kind, thread in _rows(connection, "NVTX_EVENTS", "category", "globalTid"):
        threads[_KINDS.get(kind, "")].add(thread)
    decoding = threads["decode"] - threads["item"]
    runtime = _rows(connection, "CUPTI_ACTIVITY_KIND_RUNTIME", "correlationId", "start", "globalTid")
    calls = {call: start for call, start, thread in runtime if thread not in decoding}
    made: dict[int, int] = {}
    originals: dict[int, int] = {}
    nodes = _rows(connection, "CUDA_GRAPH_NODE_EVENTS", "start", "graphNodeId", "originalGraphNodeId")
    for start, node, original in nodes:
        made[node] = min(made.get(node, start), start)
        if original and original != node:
            originals[node] = original
    columns = "start", "end", "correlationId", "graphNodeId", "shortName"
    rows = [row for kind in _ACTIVITIES for row in _rows(connection, f"CUPTI_ACTIVITY_KIND_{kind}", *columns)]
    names = dict(_rows(connection, "StringIds", "id", "value"))
    loop_of: dict[int, Activity] = {}
    for start, end, call, node, name in sorted(rows, key=lambda row: row[0]):
        graph = (node or 0) >> 32
        while node in originals:  # instantiating a graph clones its nodes
            node = originals[node]
        if call in calls:
            yield (activity := Activity(start, end, calls[call], made.get(node, calls[call])))
            if names.get(name) in _DECIDING_KERNELS:
                loop_of[graph] = activity
        elif graph in loop_of:
            # The body of a conditional node is tied to no call and no captured node, only to its graph.
            yield loop_of[graph]._replace(start=start, end=end)
