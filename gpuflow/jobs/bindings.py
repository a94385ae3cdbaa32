"""Which input each ``-i`` is for, and which outputs each ``-o``."""

from __future__ import annotations

import os
from collections.abc import Collection, Container, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from gpuflow import ops
from gpuflow.data import registry
from gpuflow.data.formats.base import reading
from gpuflow.data.sinks.destinations import takers
from gpuflow.data.sources.opening import is_table, select
from gpuflow.data.video.feed import URL
from gpuflow.errors import InputError, UsageError, abridged, notice
from gpuflow.jobs.assignments import assignments

Place: TypeAlias = str | os.PathLike[str]
#: What the flag takes, a list of those, or places by name.
Places: TypeAlias = Place | Sequence[Place] | Mapping[str, Place] | None


def sources(given: Places, program: ops.Program) -> dict[str, str]:
    """One without a name is for the input that is left; or, if it has keys, for each of several."""
    named, bare, left = _places(given, "--input", program.inputs)
    if len(left) > 1:
        return named | {name: f"{bare}:{name}" for name in _held_in(bare, left, program)}
    return named | dict.fromkeys(left, bare)


def destinations(given: Places, program: ops.Program, dumped: Container[str]) -> dict[str, str]:
    """One without a name is for the outputs that are left, as far as they suit it."""
    results = [name for name in (*program.outputs, *program.final) if name not in dumped]
    named, bare, left = _places(given, "--output", results)
    ports = [program.endpoints[name].port for name in left]
    return named | dict.fromkeys(takers(bare, ports, program.final), bare)


def dumps(given: Places) -> dict[str, str]:
    named, bare = _split(given, "--dump")
    return named | assignments(bare, "--dump")


def kept(given: str | Sequence[str] | None) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(it, str) and it.strip() for it in names):
        raise UsageError(f"--keep takes the names of columns, as in id,title, or '*'; not {given!r}")
    return names


def _places(given: Places, flag: str, names: Sequence[str]) -> tuple[dict[str, str], str, list[str]]:
    """Those with a name; the one without; and the names that it may be for."""
    named, bare = _split(given, flag)
    if not bare:
        return named, "", []
    if len(bare) > 1:
        raise UsageError(f"only one {flag} may lack a NAME=, but '{bare[0]}' and '{bare[1]}' both do")
    if bare[0] in names and not Path(bare[0]).exists():
        raise UsageError(f"{flag} takes NAME=VALUE, and '{bare[0]}' is only the name")
    if not (left := [name for name in names if name not in named]):
        raise UsageError(f"the pipeline has no {flag[2:]} left for {flag} {bare[0]}")
    return named, bare[0], left


def _split(given: Places, flag: str) -> tuple[dict[str, str], list[str]]:
    """Only a ``str`` can start with ``NAME=``."""
    if isinstance(given, Mapping):
        return {name: _text(place, flag) for name, place in given.items()}, []
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    named = [it for it in listed if isinstance(it, str) and "=" in it and not URL.match(it)]
    return assignments(named, flag), [
        _text(it, flag) for it in listed if not any(it is other for other in named)
    ]


def _text(place: object, flag: str) -> str:
    if isinstance(place, str):
        return place
    if not isinstance(place, os.PathLike):
        remedy = "; for data in memory, use executor.map" * (flag == "--input")
        raise UsageError(f"{flag} takes a path or text, not {type(place).__name__}{remedy}")
    # A path object drops the slash that marks a folder.
    return os.fsdecode(place) + os.sep * (flag != "--input" and not Path(place).suffix)


def _held_in(source: str, names: Sequence[str], program: ops.Program) -> list[str]:
    """The inputs that it has an array or a column for. Any other is left to its ``init``."""
    keys: Collection[str]
    with reading(source):
        selection = (
            None
            if source == "-" or URL.match(source)
            else select(source, program.input_ports[names[0]], False)
        )
        if selection and is_table(selection) and not selection.key:
            if not selection.paths:
                return list(names)
            from gpuflow.data.sources.tables import columns_among

            keys, what, part = columns_among(selection.paths[0], names), "column", "COLUMN"
        else:
            found = registry.format_for(registry.suffix_of(source))
            if not (selection and found and found.keys) or selection.key or selection.folder:
                raise UsageError(f"--input {source} could be for {' or '.join(names)}; write NAME=SRC")
            registry.require_file(first := Path(selection.paths[0]))
            keys, what, part = found.keys(first), "array", "KEY"
        missing = [name for name in names if name not in keys]
        for name in missing:
            if len(missing) == len(names) or not program.endpoints[name].region.buffer.init:
                raise InputError(
                    f"it has no {what} for the input '{name}', only {abridged(keys, 16) or 'none'}; "
                    f"give one with -i {name}=FILE:{part}"
                )
    if missing:
        notice(f"{source} has no {what} for {abridged(missing, 8)}, so the pipeline's 'init' is used")
    return [name for name in names if name in keys]
