"""Sounds that are run together: those of a folder, of a list or of a stream. They must have one rate."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from gpuflow.data import media, registry
from gpuflow.data.decoding import Decoder, File
from gpuflow.data.formats.base import reading
from gpuflow.data.sound import samples
from gpuflow.data.sources.files import FileSource
from gpuflow.data.values import Encoded, Loaded
from gpuflow.errors import InputError
from gpuflow.ports import Port, can_hold_sound, is_for_sound

_FILES = (bytes, bytearray, PurePath)


class Rate(NamedTuple):
    rate: int
    #: The file that has it.
    name: str


def is_sound(file: File, port: Port) -> bool:
    if isinstance(file, str):
        return registry.kind_of(file, port) == "audio"
    if not (is_for_sound(port) and can_hold_sound(port)):
        return False
    if len(port.shape) == 1:
        return True
    from gpuflow.data.images.pillow import starts_as_image

    return not starts_as_image(bytes(file.data[:16]))


def load_sound(file: File, port: Port, first: Rate | None = None) -> tuple[Loaded, Rate | None]:
    """Also gives the rate that later sounds must have."""
    try:
        with _reading(file) as (content, name):
            sample, rate = samples.read(content, name, port)
            require_rate(rate, first, port)
    except InputError as error:
        return error.bare(), first
    return sample, first or (Rate(rate, name) if rate else None)


def require_rate(rate: int | None, first: Rate | None, port: Port) -> None:
    if first and rate and rate != first.rate:
        raise InputError(
            f"it has {rate:,} samples a second, and {first.name} has {first.rate:,}; "
            f"give '{port.name}' a `sample_rate`, to have them resampled"
        )


def first_rate(files: Sequence[File], port: Port) -> Rate | None:
    """Of the first that can be read, unless the port has one of its own."""
    for file in (it for it in files if not port.sample_rate and is_sound(it, port)):
        with contextlib.suppress(InputError), _reading(file) as (content, name):
            if rate := samples.rate_of(content, name, port):
                return Rate(rate, name)
    return None


class SoundSource(FileSource):
    """Some of its files are sounds."""

    def _load(self, files: Sequence[File], decoder: Decoder) -> list[Loaded]:
        port, others = self._port, super()._load
        return [
            load_sound(it, port, self._first)[0] if is_sound(it, port) else others([it], decoder)[0]
            for it in files
        ]

    @functools.cached_property
    def _first(self) -> Rate | None:
        """Whichever files are run here."""
        return first_rate(self._files, self._port)


def with_one_rate(items: Iterator[Any], ports: Mapping[str, Port]) -> Iterator[Any]:
    """The items of a program's stream, with the sounds read that have no ``sample_rate`` to go by."""
    firsts: dict[str, Rate | None] = {
        name: None for name, port in ports.items() if is_for_sound(port) and not port.sample_rate
    }

    def read(item: Any) -> Any:
        for name in firsts if isinstance(item, dict) else ():
            if isinstance(value := item.get(name), _FILES) and is_sound(
                file := as_file(value, name), ports[name]
            ):
                loaded, firsts[name] = load_sound(file, ports[name], firsts[name])
                item = {**item, name: loaded}
        return item

    return map(read, items) if firsts else items


def as_file(value: bytes | bytearray | PurePath, name: str) -> File:
    """What a program gives for the input of that name."""
    return os.fspath(value) if isinstance(value, PurePath) else Encoded(bytes(value), f"input '{name}'")


@contextlib.contextmanager
def _reading(file: File) -> Iterator[tuple[media.File, str]]:
    """Gives the file and its name."""
    with reading(file if isinstance(file, str) else file.name):
        if isinstance(file, str):
            registry.require_file(Path(file))
        yield (Path(file), file) if isinstance(file, str) else (bytes(file.data), file.name)
