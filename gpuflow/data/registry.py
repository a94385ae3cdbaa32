"""The types of file, by suffix. The module behind each is imported when the first such file is met."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpuflow.casting import recover
from gpuflow.data.formats.base import Format, Stored
from gpuflow.data.images.picture import HEIC_REMEDY
from gpuflow.errors import InputError, suggest
from gpuflow.ports import Port, is_for_sound


class FileType(NamedTuple):
    """Each part is ``MODULE:NAME`` within this package, or empty where the type has none."""

    kind: Literal["array", "image", "audio", "video", "table"]
    #: The `Format` of a file that holds whole arrays.
    format: str = ""
    #: What opens a `Source` on a selection of such files; and the `Sink` for one of them.
    source: str = "sources.opening:open_arrays"
    sink: str = "sinks.stacked:StackedSink"
    #: The `Table` that reads its rows.
    table: str = ""


def _table(suffixes: str, reader: str, sink: str = "") -> dict[str, FileType]:
    """Only the first of the suffixes is also written."""
    first, *others = suffixes.split()
    found = FileType("table", source="", sink="", table=f"tables.{reader}")
    return {first: found._replace(sink=sink and f"sinks.{sink}"), **dict.fromkeys(others, found)}


_SOUND = FileType("audio", "formats.audio:OTHER", "sources.opening:open_sounds")
_CLIP = FileType("video", source="sources.clips:Clips", sink="")
TYPES: dict[str, FileType] = {
    ".npy": FileType("array", "formats.npy:FORMAT"),
    ".npz": FileType("array", "formats.npz:FORMAT"),
    ".safetensors": FileType("array", "formats.safetensors:FORMAT"),
    **dict.fromkeys((".bin", ".raw"), FileType("array", "formats.raw:FORMAT")),
    ".cf32": FileType("array", "formats.raw:COMPLEX"),
    **dict.fromkeys((".h5", ".hdf5"), FileType("array", "formats.hdf5:FORMAT")),
    ".png": FileType("image", "formats.image:PNG"),
    **dict.fromkeys((".jpg", ".jpeg", ".jfif"), FileType("image", "formats.image:JPEG")),
    **dict.fromkeys((".tif", ".tiff"), FileType("image", "formats.image:TIFF")),
    **dict.fromkeys((".ppm", ".pgm"), FileType("image", "formats.image:PPM")),
    ".bmp": FileType("image", "formats.image:BMP"),
    ".gif": FileType("image", "formats.image:GIF"),
    ".avif": FileType("image", "formats.image:AVIF"),
    ".webp": FileType("image", "formats.image:WEBP"),
    ".wav": _SOUND._replace(format="formats.audio:WAV"),
    ".flac": _SOUND._replace(format="formats.audio:FLAC"),
    **dict.fromkeys((".aiff", ".aif", ".mp3", ".m4a", ".m4b", ".aac", ".wma"), _SOUND),
    **dict.fromkeys((".ogg", ".oga", ".opus", ".mka", ".weba"), _SOUND),
    **_table(".parquet", "parquet:Parquet", "tables:ParquetSink"),
    **_table(".tar .tar.gz .tgz", "shards:Shard"),
    **_table(".jsonl .jsonl.gz .ndjson", "lines:JsonLines", "lines:LinesSink"),
    **_table(".csv .csv.gz .tsv .tsv.gz", "delimited:Delimited", "tables:CsvSink"),
    **_table(".txt .txt.gz", "lines:TextLines"),
    **dict.fromkeys((".mp4", ".mkv"), _CLIP._replace(sink="sinks.video:VideoSink")),
    **dict.fromkeys((".mov", ".m4v", ".3gp", ".webm", ".avi", ".flv", ".wmv"), _CLIP),
    **dict.fromkeys((".ts", ".mts", ".m2ts", ".mpg", ".mpeg"), _CLIP),
}


def suffixes_of(*kinds: str) -> tuple[str, ...]:
    return tuple(suffix for suffix, found in TYPES.items() if found.kind in kinds)


IMAGE_SUFFIXES = suffixes_of("image")
INPUT_SUFFIXES = tuple(suffix for suffix, found in TYPES.items() if found.source or found.table)
OUTPUT_SUFFIXES = tuple(suffix for suffix, found in TYPES.items() if found.sink)
HEIC_SUFFIXES = (".heic", ".heif")


@functools.cache
def load(part: str) -> Any:
    module, _, name = part.partition(":")
    return getattr(importlib.import_module(f"gpuflow.data.{module}"), name)


def format_for(suffix: str) -> Format | None:
    return load(found.format) if (found := TYPES.get(suffix)) and found.format else None


def type_of(suffix: str, port: Port) -> FileType | None:
    """To a port for sound, a clip is a sound."""
    found = TYPES.get(suffix)
    return _SOUND if found and found.kind == "video" and is_for_sound(port) else found


def kind_of(path: str, port: Port) -> str | None:
    return found.kind if (found := type_of(suffix_of(path), port)) else None


def suffix_of(path: str | Path) -> str:
    stem, suffix = os.path.splitext(os.fspath(path).lower())
    return inner if suffix == ".gz" and (inner := os.path.splitext(stem)[1] + suffix) in TYPES else suffix


def is_table(path: str) -> bool:
    return bool((found := TYPES.get(suffix_of(path))) and found.table)


def unknown_format(path: str | Path, suffixes: Iterable[str] = INPUT_SUFFIXES) -> str:
    if suffix_of(path) in HEIC_SUFFIXES:
        return HEIC_REMEDY
    found = f"unknown format '{suffix_of(path)}'" if suffix_of(path) else "its name has no suffix"
    return f"{found}; expected one of {' '.join(suffixes)}"


def split_key(spec: str) -> tuple[str, str | None]:
    """``F.npz:KEY`` or ``F.csv:COLUMN`` as its path and key. Both may hold colons of their own."""
    if not os.path.lexists(spec):
        for position, character in enumerate(spec):
            path = spec[:position] if character == ":" else ""
            if is_table(path) or ((found := format_for(suffix_of(path))) and found.keys):
                return path, spec[position + 1 :] or None
    return spec, None


def require_file(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
        alike = INPUT_SUFFIXES if path.suffix else ("",)  # without one, a folder was meant
        near = suggest(path.name, [name for name in neighbours if suffix_of(name) in alike][:5000])
        raise InputError("it is a broken link" if path.is_symlink() else f"no such file{near}") from None
    if stat.S_ISDIR(mode):
        raise InputError("it is a folder; expected one file")
    if not stat.S_ISREG(mode):
        raise InputError("it is a pipe or a device; expected a file, or '-' for raw items on stdin")


def inspect(path: Path, key: str | None, port: Port) -> Stored:
    """The header of one array. Call it inside `reading`, which names the file."""
    require_file(path)
    if not (found := type_of(suffix_of(path), port)):
        raise InputError(unknown_format(path))
    if not found.format:
        raise InputError(f"it is a {found.kind}, which is many items; expected one array or image")
    stored: Stored = load(found.format).inspect(path, key, port)
    if stored.dtype == port.dtype:
        return stored
    return dataclasses.replace(stored, dtype=recover(stored.dtype, port.dtype))
