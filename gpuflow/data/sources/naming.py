"""The names of results, and what the names of several inputs' files say about their pairing."""

from __future__ import annotations

import itertools
import os
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from gpuflow.data.sources.protocol import Selection
from gpuflow.errors import InputError

#: Leaves room for a tie-breaker and a suffix within the 255 bytes that file systems allow.
_MAX_STEM_BYTES = 230


def index_stem(index: int) -> str:
    return f"{index:06d}"


def _rename_collisions(stems: list[str], rename: Callable[[int], str]) -> bool:
    uses = Counter(stems)
    for index, stem in enumerate(stems):
        if uses[stem] > 1:
            stems[index] = rename(index)
    return len(uses) < len(stems)


def output_stems(paths: Sequence[str], mirrored: str | None = None) -> list[str]:
    """A distinct name for each path: its stem, or more of the path where stems collide.

    With ``mirrored``, the folder that they all lie below, each keeps its subfolders.
    """
    root = os.path.commonpath([os.path.dirname(path) for path in paths])

    def longer(index: int) -> str:
        if mirrored:
            return os.path.normpath(paths[index].removeprefix(mirrored)).replace(f"..{os.sep}", "")
        return os.path.relpath(paths[index], root).replace(os.sep, "_")

    names = map(longer, range(len(paths))) if mirrored else map(os.path.basename, paths)
    stems = [os.path.splitext(name)[0] for name in names]
    _rename_collisions(stems, lambda index: os.path.splitext(longer(index))[0])
    _rename_collisions(stems, longer)
    stems = list(map(_shortened, stems))
    while _rename_collisions(stems, lambda index: f"{stems[index]}~{index}"):
        pass
    return stems


def _shortened(stem: str) -> str:
    folder, slash, name = stem.rpartition(os.sep)
    return folder + slash + os.fsdecode(os.fsencode(name)[:_MAX_STEM_BYTES])


def require_aligned(selections: Mapping[str, Selection], count: int | None) -> None:
    """Refuses files that are paired out of step. The very same files may be, as frames with the next."""
    for (name, one), (other_name, other) in itertools.combinations(selections.items(), 2):
        stems = [_stems(one), _stems(other)]
        if not set(one.paths).isdisjoint(other.paths):
            continue
        for first, second in (stems, map(_without_affixes, stems)):
            if (index := _first_shift(first, second, count)) is not None:
                raise InputError(
                    f"the files of '{name}' and '{other_name}' are out of step: item {index} would pair "
                    f"{one.shown(one.paths[index])} with {other.shown(other.paths[index])}, though names "
                    "match at other places; add, remove or rename files, so that partners sort alike"
                )


def without_partner(selections: Mapping[str, Selection]) -> str:
    """For a message: the first file that has no namesake among another input's, though others have."""
    for (_, one), (name, other) in itertools.permutations(selections.items(), 2):
        own, theirs = _stems(one), set(_stems(other))
        lone = [path for path, stem in zip(one.paths, own, strict=True) if stem not in theirs]
        if 0 < len(lone) < len(own):
            return f". {one.shown(lone[0])} has no partner in '{name}'"
    return ""


def _stems(selection: Selection) -> list[str]:
    return [os.path.splitext(path.removeprefix(selection.root))[0] for path in selection.paths]


def _first_shift(first: list[str], second: list[str], count: int | None) -> int | None:
    """The first pair that differs, where one of it has a namesake elsewhere, or most pairs are alike."""
    common, pairs = set(first) & set(second), list(zip(first, second, strict=False))
    mostly_alike = 2 * sum(one == other for one, other in pairs) > len(pairs)
    odd = (
        at
        for at, (one, other) in enumerate(pairs[:count])
        if one != other and (mostly_alike or {one, other} & common)
    )
    return next(odd, None)


def _without_affixes(stems: list[str]) -> list[str]:
    """``scan_07_left`` as ``7``, if all its neighbours are ``scan_*_left``."""
    before = _shared_start(stems)
    after = _shared_start([it[before:][::-1] for it in stems])
    return [it[before : len(it) - after].lstrip("0") for it in stems]


def _shared_start(stems: list[str]) -> int:
    """Its length, without any digits at its end."""
    return len(os.path.commonprefix(stems).rstrip(string.digits))  # noqa: RUF071
