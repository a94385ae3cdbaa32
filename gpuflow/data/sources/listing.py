"""The files of a folder or a glob, and their order."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Collection, Iterator

from gpuflow.data.formats.base import reading
from gpuflow.data.images.picture import HEIC_REMEDY
from gpuflow.data.registry import (
    HEIC_SUFFIXES,
    IMAGE_SUFFIXES,
    INPUT_SUFFIXES,
    TYPES,
    suffix_of,
    suffixes_of,
)
from gpuflow.errors import InputError, abridged, notice
from gpuflow.ports import Port, is_for_sound

_NUMBER = re.compile(r"0*([0-9]+)")
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)


def is_glob(text: str) -> bool:
    """A file that is really called ``scan[1].npy`` is not a pattern."""
    return any(mark in text for mark in "*?[") and not os.path.lexists(text)


def list_folder(folder: str, port: Port, recursive: bool) -> list[str]:
    is_folder = dict(_entries(folder, recursive, ()))
    paths = _in_order(is_folder, len(folder))
    return _data_files(paths, set(filter(is_folder.get, paths)), port, folder, "the folder is empty")


def split_glob(pattern: str) -> tuple[str, str]:
    """A leading folder that exists is meant literally, even if it has brackets in its name."""
    root = os.path.dirname(pattern)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    return root, pattern[len(root) :].lstrip(os.sep)


def list_glob(root: str, pattern: str, port: Port, recursive: bool) -> list[str]:
    _require_readable(root, pattern.split(os.sep))
    is_folder = {path: os.path.isdir(path) for path in _matches(root, pattern)}
    for folder in [it for it in is_folder if is_folder[it]] if recursive or "**" in pattern else ():
        del is_folder[folder]
        is_folder.update(_entries(folder, True, ()) if recursive else ())
    paths, source = _in_order(is_folder, 0), os.path.join(root, pattern)
    return _data_files(paths, set(filter(is_folder.get, paths)), port, source, "no file matches this pattern")


def _matches(root: str, pattern: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(root), pattern), recursive=True)


def _require_readable(root: str, parts: list[str]) -> None:
    """``glob`` passes over the folders that it cannot look into."""
    for depth, part in enumerate(parts):
        above = os.path.join(*parts[: depth + (part == "**")], "")
        for folder in _matches(root, above) if above else [root]:
            if not os.access(folder or os.curdir, os.X_OK | os.R_OK * glob.has_magic(part)):
                raise InputError(f"cannot read the folder {folder}: Permission denied")


def _entries(folder: str, recursive: bool, above: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """Each path that is not hidden, and whether it is a folder. Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    with reading(folder), os.scandir(folder) as entries:
        found = [(entry.path, entry.is_dir()) for entry in entries if not entry.name.startswith(".")]
    for path, is_folder in found:
        yield from _entries(path, True, (*above, real)) if is_folder and recursive else [(path, is_folder)]


def _in_order(paths: Collection[str], start: int) -> list[str]:
    """Names that differ only in their digits, as most data sets have them, sort rightly as plain text."""
    if len(set(os.fsencode("\0".join(paths)).translate(_DIGITS_ALIKE).split(b"\0"))) == 1:
        return sorted(paths)
    return sorted(paths, key=lambda path: _natural_key(path[start:]))


def _natural_key(path: str) -> str:
    """Folder by folder, numbers by value and letters whatever their case. As text, it takes little memory."""
    stem = (path.rpartition(".")[0] or path).casefold().replace(os.sep, "\1")
    return _NUMBER.sub(lambda number: f"\2{chr(len(number[1]))}{number[1]}", stem) + "\0" + path


def _preferences(port: Port, present: set[str | None]) -> list[set[str]]:
    """The suffixes that are taken together, the most wanted first. A README beside a table is no table."""
    readers = dict.fromkeys(it.table for it in TYPES.values() if it.table)
    tables = [{suffix for suffix, it in TYPES.items() if it.table == reader} for reader in readers]
    if port.tokenizer:
        return [*tables, set(suffixes_of("array"))]
    return [*(set(suffixes_of(*it)) for it in _kinds(port, present)), *tables]


def _kinds(port: Port, present: set[str | None]) -> tuple[tuple[str, ...], ...]:
    sounds, stills = ("audio", "video"), ("array", "image")
    if not is_for_sound(port) or present.isdisjoint(suffixes_of(*sounds)):
        return stills, ("video",), ("audio",)
    return (sounds,) if port.sample_rate else (("array",), sounds)


def _suffixes(paths: list[str], folders: Collection[str]) -> list[str | None]:
    """None for a folder, and for an image that has the stem of a clip, since it is its thumbnail."""
    suffixes = [None if path in folders else sys.intern(path[path.rfind(".") :].lower()) for path in paths]
    if ".gz" in suffixes:
        suffixes = [suffix_of(path) if it == ".gz" else it for path, it in zip(paths, suffixes, strict=True)]
    if (videos := set(suffixes_of("video"))).isdisjoint(suffixes):
        return suffixes
    stems = [path.rpartition(".")[0] for path in paths]
    each = zip(paths, stems, suffixes, strict=True)
    clips = {name for path, stem, suffix in each if suffix in videos for name in (path, stem)}
    return [
        None if stem in clips and suffix in IMAGE_SUFFIXES else suffix
        for stem, suffix in zip(stems, suffixes, strict=True)
    ]


def _data_files(
    paths: list[str], folders: Collection[str], port: Port, source: str, when_empty: str
) -> list[str]:
    suffixes = _suffixes(paths, folders)
    kinds = _preferences(port, set(suffixes))
    taken = next((kind for kind in kinds if not kind.isdisjoint(suffixes)), ())
    found: list[str] = []
    strays: list[str] = []
    for path, suffix in zip(paths, suffixes, strict=True):
        (found if suffix in taken else strays).append(path)
    shown = abridged(map(os.path.basename, strays), 3)
    heic = f". {HEIC_REMEDY}" * any(suffix_of(path) in HEIC_SUFFIXES for path in strays)
    nested = "; --recursive looks into subfolders" * bool(folders)
    if not found and not strays:
        raise InputError(f"{when_empty}; expected one file an item")
    if not found:
        raise InputError(
            f"found only {shown}; expected files that end in {' '.join(INPUT_SUFFIXES)}{nested}{heic}"
        )
    if strays:
        known = {suffix_of(path) for path in strays if path not in folders}.intersection(INPUT_SUFFIXES)
        reason = "not being data files"
        if known:
            own = TYPES[suffix := suffix_of(found[0])]
            reason = f"as it takes {suffix if own.table else own.kind} files"
            reason += ", but no image with the stem of a clip" * bool(known.intersection(taken))
        notice(f"{source}: skipped {len(strays)} of {len(paths)} entries, {reason}: {shown}{nested}{heic}")
    return found
