"""File formats by suffix. A new one is a module with a `Format`, and a line in this table."""

from __future__ import annotations

import dataclasses
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from gpuflow.casting import recover
from gpuflow.data.formats import audio, image, npy, npz, raw, safetensors
from gpuflow.data.formats.base import Format, Stored
from gpuflow.data.images.picture import HEIC_REMEDY
from gpuflow.errors import InputError, suggest
from gpuflow.ports import Port

FORMATS: dict[str, Format] = {
    ".npy": npy.FORMAT,
    ".npz": npz.FORMAT,
    ".safetensors": safetensors.FORMAT,
    **dict.fromkeys((".bin", ".raw"), raw.FORMAT),
    ".png": image.format_for("PNG"),
    **dict.fromkeys((".jpg", ".jpeg", ".jfif"), image.format_for("JPEG")),
    **dict.fromkeys((".tif", ".tiff"), image.format_for("TIFF")),
    **dict.fromkeys((".ppm", ".pgm"), image.format_for("PPM")),
    ".bmp": image.format_for("BMP"),
    ".gif": image.format_for("GIF"),
    ".avif": image.format_for("AVIF"),
    ".webp": image.format_for("WEBP"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg"), audio.FORMAT),
}
IMAGE_SUFFIXES = tuple(suffix for suffix, found in FORMATS.items() if found.kind == "image")
AUDIO_SUFFIXES = tuple(suffix for suffix, found in FORMATS.items() if found.kind == "audio")
#: A clip is no array, so it has no `Format`.
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".ts")
INPUT_SUFFIXES = (*FORMATS, *VIDEO_SUFFIXES)
HEIC_SUFFIXES = (".heic", ".heif")


def suffix_of(path: str | Path) -> str:
    return os.path.splitext(path)[1].lower()


def unknown_format(path: str | Path, suffixes: Iterable[str] = INPUT_SUFFIXES) -> str:
    if suffix_of(path) in HEIC_SUFFIXES:
        return HEIC_REMEDY
    found = f"unknown format '{suffix_of(path)}'" if suffix_of(path) else "its name has no suffix"
    return f"{found}; expected one of {' '.join(suffixes)}"


def split_key(spec: str) -> tuple[str, str | None]:
    """``F.npz:KEY`` as its path and key. Both may hold colons of their own."""
    if not os.path.lexists(spec):
        for position, character in enumerate(spec):
            if character == ":" and (found := FORMATS.get(suffix_of(spec[:position]))) and found.keys:
                return spec[:position], spec[position + 1 :] or None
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
    if suffix_of(path) in VIDEO_SUFFIXES:
        raise InputError("it is a video, which is many items; expected one array or image")
    if suffix_of(path) not in FORMATS:
        raise InputError(unknown_format(path))
    stored = FORMATS[suffix_of(path)].inspect(path, key, port)
    if stored.dtype == port.dtype:
        return stored
    return dataclasses.replace(stored, dtype=recover(stored.dtype, port.dtype))
