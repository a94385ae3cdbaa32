"""The files of a folder or a glob, their order, and the names of their results."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence

from gpuflow.data.formats import FORMATS, HEIC_SUFFIXES, suffix_of
from gpuflow.data.images.picture import HEIC_REMEDY
from gpuflow.errors import InputError, abridged, notice

_DIGITS = re.compile(r"([0-9]+)")
#: Leaves room for a tie-breaker and a suffix within the 255 bytes that file systems allow.
_MAX_STEM_BYTES = 230


def is_glob(text: str) -> bool:
    """A file that is really called ``scan[1].npy`` is not a pattern."""
    return any(mark in text for mark in "*?[") and not os.path.lexists(text)


def list_folder(folder: str) -> list[str]:
    paths = [os.path.join(folder, name) for name in os.listdir(folder) if not name.startswith(".")]
    return _data_files(paths, folder, "the folder is empty")


def list_glob(pattern: str) -> list[str]:
    # A leading folder that exists is meant literally, even if it has brackets in its name.
    root = os.path.dirname(pattern)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    paths = glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True)
    return _data_files(paths, pattern, "no file matches this pattern")


def natural_key(path: str) -> tuple[list[list[str | int]], str]:
    """Folder by folder, numbers by value and letters whatever their case."""
    parts = [_DIGITS.split(part) for part in os.path.splitext(path)[0].casefold().split(os.sep)]
    return [[int(text) if odd % 2 else text for odd, text in enumerate(part)] for part in parts], path


def index_stem(index: int) -> str:
    return f"{index:06d}"


def output_stems(paths: Sequence[str]) -> list[str]:
    """A distinct file name for each path: its stem, or more of the path where stems collide."""
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    stems = [os.path.splitext(os.path.basename(path))[0] for path in paths]

    def flattened(index: int) -> str:
        return os.path.relpath(paths[index], root).replace(os.sep, "_")

    _rename_collisions(stems, lambda index: os.path.splitext(flattened(index))[0])
    _rename_collisions(stems, flattened)
    stems = [os.fsdecode(os.fsencode(stem)[:_MAX_STEM_BYTES]) for stem in stems]
    while _rename_collisions(stems, lambda index: f"{stems[index]}~{index}"):
        pass
    return stems


def _rename_collisions(stems: list[str], rename: Callable[[int], str]) -> bool:
    uses = Counter(stems)
    for index, stem in enumerate(stems):
        if uses[stem] > 1:
            stems[index] = rename(index)
    return len(uses) < len(stems)


def _data_files(paths: list[str], source: str, when_empty: str) -> list[str]:
    found: list[str] = []
    strays: list[str] = []
    for path in sorted(paths, key=natural_key):
        if not os.path.isdir(path):
            (found if suffix_of(path) in FORMATS else strays).append(path)
        elif "**" not in source:
            strays.append(path)
    shown = abridged(map(os.path.basename, strays), 3)
    heic = f". {HEIC_REMEDY}" * any(suffix_of(path) in HEIC_SUFFIXES for path in strays)
    if not found and not strays:
        raise InputError(f"{when_empty}; expected one file an item")
    if not found:
        nested = "; a glob such as 'DIR/**/*.jpg' looks into subfolders" * any(map(os.path.isdir, strays))
        raise InputError(f"found only {shown}; expected files that end in {' '.join(FORMATS)}{nested}{heic}")
    if strays:
        notice(
            f"{source}: skipped {len(strays)} of {len(paths)} entries, not being data files: {shown}{heic}"
        )
    return [os.path.join(os.getcwd(), path) for path in found]
