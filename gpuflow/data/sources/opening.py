"""``-i NAME=SRC``: what kind of source each ``SRC`` is."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from gpuflow.data import registry
from gpuflow.data.formats.base import reading
from gpuflow.data.formats.image import StoredImage
from gpuflow.data.sources import listing
from gpuflow.data.sources.arrays import RowSource
from gpuflow.data.sources.files import FileSource
from gpuflow.data.sources.inputs import Inputs, Repeated
from gpuflow.data.sources.protocol import Selection, Source
from gpuflow.data.sources.sounds import SoundSource
from gpuflow.data.sources.stacks import Stacks, has_stacks
from gpuflow.data.sources.stdin import StandardInput
from gpuflow.errors import UsageError, notice, suggest
from gpuflow.ports import Port, holds_items


def open_inputs(
    bindings: Mapping[str, str],
    ports: Mapping[str, Port],
    limit: int | None,
    every: int = 1,
    recursive: bool = False,
) -> Inputs:
    """Lists the folders and checks the headers of single files. No item is read yet."""
    for flag, number in (("--items", 1 if limit is None else limit), ("--every", every)):
        if not isinstance(number, int) or number < 1:
            raise UsageError(f"{flag} is {number!r}; expected 1 or more")
    for name, source in bindings.items():
        if name not in ports:
            raise UsageError(f"the pipeline has no input '{name}'{suggest(name, ports)}")
        if not source:
            raise UsageError(f"input '{name}' is bound to nothing; expected a file, a folder, a glob or '-'")
    if len(piped := [name for name, source in bindings.items() if source == "-"]) > 1:
        raise UsageError(f"stdin can feed one input, and {' and '.join(piped)} ask for it; use files")
    # In the pipeline's order, so that the order of the flags does not change the names of results.
    opened = {
        name: _open(bindings[name], ports[name], every, recursive) for name in ports if name in bindings
    }
    inputs = Inputs(opened, limit)
    if every > 1 and not inputs.leader:
        raise UsageError(
            "--every keeps some frames of a video or pages of a TIFF stack, and no input takes those"
        )
    if recursive and not any(it.selection.listed for it in opened.values()):
        notice("--recursive has no effect here; it is for an input that is a folder")
    return inputs


def select(source: str, port: Port, recursive: bool) -> Selection:
    path, key = registry.split_key(os.path.expanduser(source))
    implied = "" if os.path.isabs(path) else os.path.join(os.getcwd(), "")
    if os.path.isdir(path):
        root, pattern, paths = path, "", listing.list_folder(path, port, recursive)
    elif listing.is_glob(path):
        root, pattern = listing.split_glob(path)
        paths = listing.list_glob(root, pattern, port, recursive)
    else:
        root, name = os.path.split(whole := str(Path(path).absolute()))
        return Selection([whole], key, os.path.join(root, ""), name, False, implied)
    root = implied + os.path.join(root, "")
    return Selection([implied + it for it in paths], key, root, pattern, True, implied, recursive)


def open_arrays(selection: Selection, port: Port, every: int) -> Source | Repeated:
    """For the types of file that hold whole arrays."""
    if has_stacks(selection):
        return Stacks(selection, port, every)
    if selection.listed:
        return FileSource(selection.paths, port, selection)
    stored = registry.inspect(Path(selection.paths[0]), selection.key, port)
    if isinstance(stored, StoredImage) or not holds_items(stored.shape, port):
        return Repeated(stored, port, selection)
    return RowSource(stored, port, selection)


def open_sounds(selection: Selection, port: Port, every: int) -> Source | Repeated:
    return (
        SoundSource(selection.paths, port, selection)
        if selection.listed
        else open_arrays(selection, port, every)
    )


def _open(source: str, port: Port, every: int, recursive: bool) -> Source | Repeated:
    if source == "-":
        return StandardInput(port)
    with reading(os.path.expanduser(source)):
        selection = select(source, port, recursive)
        found = registry.type_of(registry.suffix_of(selection.paths[0]), port)
        opener = registry.load(found.source) if found and found.source else open_arrays
        opened: Source | Repeated = opener(selection, port, every)
        return opened
