"""The files that a run reads, each with its size and time; and what has become of an earlier run's items."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

from gpuflow.backends.copier.files import stat_files
from gpuflow.data.sinks.protocol import CHANGED, GONE, Renumber
from gpuflow.data.sources.inputs import Inputs

#: The time of a file that was not looked at, or may have changed during the run. It equals no other.
_UNKNOWN = -1


class Files(NamedTuple):
    """Of one input. Names are relative to its folder, and times in nanoseconds."""

    names: list[str]
    sizes: list[int]
    times: list[int]

    def same(self, at: int, other: Files, other_at: int) -> bool:
        if at >= len(self.names) or other_at >= len(other.names) or self.times[at] == _UNKNOWN:
            return False
        return self._entry(at) == other._entry(other_at)

    def _entry(self, at: int) -> tuple[str, int, int]:
        return self.names[at], self.sizes[at], self.times[at]


Manifest: TypeAlias = Mapping[str, Files]


def take(inputs: Inputs, started: int, whole: bool) -> Manifest:
    """Unless it is to be ``whole``, files past the last item are only named.

    The run may read a file before this looks at it, so one that has changed since it ``started`` is unknown.
    """
    manifest = {}
    for name, each in inputs.opened.items():
        paths, root = each.selection.paths, each.selection.root
        stamps = stat_files(paths if whole or each.file_holds != "item" else paths[: inputs.count])
        stamps[stamps[:, 2] >= started, 1] = _UNKNOWN
        rest = [_UNKNOWN] * (len(paths) - len(stamps))
        sizes, times = (column + rest for column in stamps[:, :2].T.tolist())
        manifest[name] = Files([path.removeprefix(root) for path in paths], sizes, times)
    return manifest


def unchanged_clips(old: Manifest, new: Manifest, inputs: Inputs) -> int:
    """How many clips, from the first on, are as they were. Those behind a change have other numbers."""
    changes = (
        at if name == inputs.leader else 0  # only the leader's items are known by their clips
        for name, each in inputs.opened.items()
        for at in range(len(old[name].names) if each.file_holds == "stretch" else 0)
        if not old[name].same(at, new[name], at)
    )
    return min(changes, default=sys.maxsize)


def renumbering(
    old: Manifest, new: Manifest, inputs: Inputs, end: int, gone: Sequence[range], draws: bool
) -> Renumber:
    """Items from ``end`` on have changed. ``gone`` are those of clips that are no longer there, in order.

    One of files may move, unless it has a row or a frame too, or ``draws`` random numbers by its own number.
    """
    holds = {name: each.file_holds for name, each in inputs.opened.items()}
    if any(kind == "all" and not old[name].same(0, new[name], 0) for name, kind in holds.items()):
        end = 0

    def is_gone(index: int) -> bool:
        at = bisect.bisect(gone, index, key=lambda it: it.start)
        return at > 0 and index in gone[at - 1]

    if not (listed := [name for name, kind in holds.items() if kind == "item"]):
        return lambda index: GONE if is_gone(index) else index if index < end else CHANGED
    names, root = old[listed[0]].names, inputs.item_files.root
    stems: Sequence[str] = inputs.stems_for([root + name for name in names])
    places = {name: at for at, name in enumerate(new[listed[0]].names)}
    movable = inputs.only_files and not draws

    def renumber(index: int) -> int:
        if is_gone(index):
            return GONE
        if index >= len(names):
            return CHANGED
        if (now := places.get(names[index])) is None:
            return GONE
        same = all(old[name].same(index, new[name], now) for name in listed)
        return (
            now
            if same and index < end and (movable or now == index) and stems[index] == inputs.stems[now]
            else CHANGED
        )

    return renumber


def gone_clips(old: Manifest, new: Manifest, inputs: Inputs, firsts: Mapping[int, int]) -> dict[str, range]:
    """The items of each clip that is no longer there. ``firsts`` has the first of those that were begun."""
    if (name := inputs.leader) is None:
        return {}
    there, starts = set(new[name].names), sorted(firsts.items())
    spans = map(range, [first for _, first in starts], [*(first for _, first in starts[1:]), sys.maxsize])
    clips = (old[name].names[clip] for clip, _ in starts)
    return {clip: span for clip, span in zip(clips, spans, strict=True) if clip not in there}


def may_share_names(one: Manifest, other: Manifest, inputs: Inputs) -> bool:
    """Whether the results of two runs may have the same names. ``inputs`` are those of one of them."""
    first, second = (
        {PurePath(name).stem for files in it.values() for name in files.names} for it in (one, other)
    )
    return not (inputs.stems and first.isdisjoint(second))
