"""Inputs that a program gives as a path, or as the bytes of an image file."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from gpuflow.data import formats
from gpuflow.data.arrays import load_item
from gpuflow.data.decoding import Decoder, is_image
from gpuflow.data.formats.base import reading
from gpuflow.data.values import Encoded, Item, Sample
from gpuflow.errors import InputError
from gpuflow.ports import Port

KINDS = (bytes, PurePath, Encoded)


def read(value: bytes | PurePath | Encoded, port: Port) -> Encoded | Sample | InputError:
    """A file is read at once, so that the program may then write it again."""
    if isinstance(value, bytes) and len(port.shape) < 2:
        return InputError(
            f"input '{port.name}' is no image, so it takes no bytes; give an array or a pathlib.Path"
        )
    if not isinstance(value, PurePath):
        return value if isinstance(value, Encoded) else Encoded(value, f"input '{port.name}'")
    try:
        with reading(path := Path(value)):
            if not is_image(os.fspath(path)):
                return load_item(formats.inspect(path, None, port), port)
            formats.require_file(path)
            return Encoded(path.read_bytes(), os.fspath(path))
    except InputError as error:
        return error.bare()


def decoded_by_batch(
    items: Iterator[Item], batch: int, ports: Mapping[str, Port], decoder: Decoder
) -> Iterator[Item]:
    """No item is held past the end of its batch, nor one with an array, which its source may refill."""
    held: list[dict[str, Any]] = []
    for number in itertools.count(1):
        try:
            item = next(items)
        except Exception as error:
            yield from _decoded(held, ports, decoder)
            if isinstance(error, StopIteration):
                return
            raise
        if (
            holding := isinstance(item, dict)
            and isinstance(next(iter(item.values()), None), KINDS)
            and all(isinstance(value, KINDS) and name in ports for name, value in item.items())
        ):
            held.append({name: read(value, ports[name]) for name, value in item.items()})
        if held and not (holding and number % batch):
            yield from _decoded(held, ports, decoder)
            held = []
        if not holding:
            yield item


def _decoded(items: list[dict[str, Any]], ports: Mapping[str, Port], decoder: Decoder) -> Iterator[Item]:
    for name, port in ports.items():
        if coded := [item for item in items if isinstance(item.get(name), Encoded)]:
            for item, value in zip(coded, decoder.load([it[name] for it in coded], port), strict=True):
                item[name] = value
    return iter(items)
