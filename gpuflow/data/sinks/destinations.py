"""What ``-o NAME=DEST`` means."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Literal

from gpuflow.data import registry
from gpuflow.data.sinks.folder import FolderSink
from gpuflow.data.sinks.protocol import Destination, Sink
from gpuflow.data.sinks.stacked import RawStdoutSink, StackedSink
from gpuflow.errors import UsageError, abridged, notice
from gpuflow.ports import Port


def parse(text: str, port: Port, final: bool) -> Destination:
    if not text:
        raise UsageError(f"output '{port.name}' is bound to nothing; expected a file, a folder or '-'")
    if text == "-":
        return Destination(port, "stdout", "stdout", Path(text), ".raw", port.name, final, RawStdoutSink)
    place, key = registry.split_key(os.path.expanduser(text))
    if key and os.sep in key and registry.is_table(place):  # the colon is in a folder's name
        place, key = f"{place}:{key}", None
    suffix, folder = registry.suffix_of(place), None
    if place.endswith(os.sep) or os.path.isdir(place):
        suffix, folder = ".npy", _resolve(place)
    elif os.path.splitext(os.path.basename(place))[0] == "*":
        folder = _resolve(os.path.dirname(place))
    if folder and final:
        plain_name = re.sub(r"[^\w-]", "_", port.name)[:60]
        place = os.path.join(folder, plain_name + suffix)
    path = folder if folder and not final else _resolve(place)
    kind: Literal["file", "folder", "stdout"] = "folder" if path is folder else "file"
    found = Destination(port, text, kind, path, suffix, key or port.name, final, StackedSink, folder)
    if suffix not in registry.OUTPUT_SUFFIXES:
        others = (_as_type(found, it) for it in registry.OUTPUT_SUFFIXES)
        fitting = (it.suffix for it in others if not it.sink.objection(it))
        found.refuse(f"{registry.unknown_format(text, fitting)}, a folder that ends in '/', or '-'")
    found = _as_type(found, suffix)
    if objection := found.sink.objection(found):
        found.refuse(objection)
    return (
        dataclasses.replace(found, kind="stdout") if found.sink.is_text and place == f"-{suffix}" else found
    )


def takers(text: str, ports: Sequence[Port], final: Container[str]) -> list[str]:
    """Of the outputs that have no place of their own, those that suit this one; or all, to be refused."""

    def suits(port: Port) -> bool:
        try:
            place = parse(text, port, port.name in final)
        except UsageError:
            return False
        return place.sink.takes_unnamed(place)

    suited = list(filter(suits, ports))
    if registry.is_table(text):  # a row is of a piece, or of a whole file
        suited = [it for it in suited if not it.join] or suited
    names = [port.name for port in suited or ports]
    if others := [port.name for port in ports if port.name not in names]:
        notice(f"{text} is left without {abridged(others, 8)}; for that, give -o {others[0]}=DEST")
    return names


def _as_type(place: Destination, suffix: str) -> Destination:
    found = registry.TYPES[suffix]
    sink: type[Sink] = FolderSink if place.kind == "folder" and found.format else registry.load(found.sink)
    return dataclasses.replace(place, suffix=suffix, sink=sink)


def _resolve(place: str) -> Path:
    return Path(os.path.realpath(place))
