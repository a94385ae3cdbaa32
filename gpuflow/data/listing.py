"""The files of a folder or a glob, their order, and the names of their results."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from gpuflow.data.formats import (
    AUDIO_SUFFIXES,
    FORMATS,
    HEIC_SUFFIXES,
    INPUT_SUFFIXES,
    VIDEO_SUFFIXES,
    suffix_of,
)
from gpuflow.data.images.picture import HEIC_REMEDY
from gpuflow.errors import InputError, abridged, notice

_NUMBER = re.compile(r"0*([0-9]+)")
#: Leaves room for a tie-breaker and a suffix within the 255 bytes that file systems allow.
_MAX_STEM_BYTES = 230


def is_glob(text: str) -> bool:
    """A file that is really called ``scan[1].npy`` is not a pattern."""
    return any(mark in text for mark in "*?[") and not os.path.lexists(text)


def list_folder(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        visible = {entry.name: entry.is_dir() for entry in entries if not entry.name.startswith(".")}
    folders = {os.path.join(folder, name) for name, is_folder in visible.items() if is_folder}
    start = os.path.join(folder, "")
    paths = [start + name for name in sorted(visible, key=natural_key)]
    return _data_files(paths, folders, folder, "the folder is empty")


def list_glob(pattern: str) -> list[str]:
    # A leading folder that exists is meant literally, even if it has brackets in its name.
    root = os.path.dirname(pattern)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    paths = glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True)
    paths.sort(key=natural_key)
    return _data_files(paths, set(filter(os.path.isdir, paths)), pattern, "no file matches this pattern")


def natural_key(path: str) -> str:
    """Folder by folder, numbers by value and letters whatever their case. As text, it takes little memory."""
    stem = (path.rpartition(".")[0] or path).casefold().replace(os.sep, "\1")
    return _NUMBER.sub(lambda number: f"\2{chr(len(number[1]))}{number[1]}", stem) + "\0" + path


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


def _data_files(paths: list[str], folders: Collection[str], source: str, when_empty: str) -> list[str]:
    """Video or audio is taken only where there is nothing else to take."""
    suffixes = [None if path in folders else sys.intern(path[path.rfind(".") :].lower()) for path in paths]
    kinds = FORMATS.keys() - AUDIO_SUFFIXES, set(VIDEO_SUFFIXES), set(AUDIO_SUFFIXES)
    taken = next((kind for kind in kinds if not kind.isdisjoint(suffixes)), ())
    found: list[str] = []
    strays: list[str] = []
    for path, suffix in zip(paths, suffixes, strict=True):
        if suffix is not None or "**" not in source:
            (found if suffix in taken else strays).append(path)
    shown = abridged(map(os.path.basename, strays), 3)
    heic = f". {HEIC_REMEDY}" * any(suffix_of(path) in HEIC_SUFFIXES for path in strays)
    if not found and not strays:
        raise InputError(f"{when_empty}; expected one file an item")
    if not found:
        known = " ".join(INPUT_SUFFIXES)
        nested = "; a glob such as 'DIR/**/*.jpg' looks into subfolders" * any(map(os.path.isdir, strays))
        raise InputError(f"found only {shown}; expected files that end in {known}{nested}{heic}")
    if strays:
        mixed = any(suffix_of(path) in INPUT_SUFFIXES for path in strays if path not in folders)
        reason = (
            "as video and audio need a folder or a glob of their own" if mixed else "not being data files"
        )
        notice(f"{source}: skipped {len(strays)} of {len(paths)} entries, {reason}: {shown}{heic}")
    start = "" if os.path.isabs(source) else os.path.join(os.getcwd(), "")
    return [start + path for path in found]
