"""Edges from reads and writes, each with its reason."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuflow import ops
from gpuflow.overlap import RegionIndex
from gpuflow.plan.model import Hazard, Needs, Reason


class _Tracker:
    """Remembers each region's last writer and its readers since."""

    def __init__(self) -> None:
        self._writers: RegionIndex[int] = RegionIndex()
        self._readers: RegionIndex[list[int]] = RegionIndex()

    def add(self, index: int, uses: Iterable[ops.Use]) -> Needs:
        needs: Needs = {}

        def need(earlier: int, hazard: Hazard, subject: str) -> None:
            if earlier != index and (reason := Reason(hazard, subject)) not in needs.setdefault(earlier, []):
                needs[earlier].append(reason)

        for region, access in sorted(uses, key=lambda use: use.access.writes):
            for written, writer in list(self._writers.overlapping(region)):
                need(writer, "read after write" if access.reads else "write after write", region.label)
                if access.writes and region.covers(written):
                    self._writers.remove(written)
            if not access.writes:
                readers = self._readers.get(region)
                if readers is None:
                    self._readers.put(region, readers := [])
                readers.append(index)
                continue
            for read, readers in list(self._readers.overlapping(region)):
                for reader in readers:
                    need(reader, "write after read", region.label)
                if region.covers(read):
                    self._readers.remove(read)
            self._writers.put(region, index)
        return needs


def within_item(program: Sequence[ops.BaseOp]) -> list[Needs]:
    tracker = _Tracker()
    named: dict[str, int] = {}
    last_on: dict[str, int] = {}
    found = []
    for index, op in enumerate(program):
        needs = tracker.add(index, op.uses)
        for earlier in dict.fromkeys(named[name] for name in op.after if name in named):
            needs.setdefault(earlier, []).append(Reason("after"))
        if op.stream is not None:
            if op.stream in last_on:
                needs.setdefault(last_on[op.stream], []).append(Reason("stream", op.stream))
            last_on[op.stream] = index
        named.update(dict.fromkeys(op.names, index))
        found.append(needs)
    return found


def between_items(program: Sequence[ops.Op]) -> list[Needs]:
    """For each op, the ops of the previous item that it must follow, because they share written state."""
    uses = [[use for use in op.uses if use.region.buffer.role == "state"] for op in program]
    tracker = _Tracker()
    for index, own in enumerate(uses):
        tracker.add(index, own)
    later = (tracker.add(index, own) for index, own in enumerate(uses, len(program)))
    return [{earlier: why for earlier, why in needs.items() if earlier < len(program)} for needs in later]
