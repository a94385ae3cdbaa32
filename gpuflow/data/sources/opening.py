"""``-i NAME=SRC``: what kind of source each ``SRC`` is."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuflow.data import registry
from gpuflow.data.formats.base import reading
from gpuflow.data.formats.image import StoredImage
from gpuflow.data.sources import listing
from gpuflow.data.sources.arrays import RowSource
from gpuflow.data.sources.files import FileSource
from gpuflow.data.sources.inputs import Inputs, Repeated
from gpuflow.data.sources.positions import positions_of
from gpuflow.data.sources.protocol import Selection, Source
from gpuflow.data.sources.sounds import SoundSource
from gpuflow.data.sources.stacks import Stacks, has_stacks
from gpuflow.data.sources.stdin import StandardInput
from gpuflow.data.sources.wholes import open_wholes
from gpuflow.data.sources.windows import Pieces
from gpuflow.data.video.feed import Feed
from gpuflow.errors import UsageError, notice, suggest
from gpuflow.ports import Port, holds_items

_PIPED = re.compile(r"-(?:(\.txt|\.jsonl)(?::(.*))?)?", re.IGNORECASE | re.DOTALL)


def is_stdin(source: str) -> bool:
    return bool(_PIPED.fullmatch(source))


def open_inputs(
    bindings: Mapping[str, str],
    ports: Mapping[str, Port],
    limit: int | None,
    every: int = 1,
    recursive: bool = False,
    keep: Sequence[str] = (),
    live: bool = False,
    joins: bool = False,
) -> Inputs:
    """Lists the folders and checks the headers of single files. No item is read yet.

    With ``joins``, files are run whole, so the limit is on those and not on their pieces.
    """
    for flag, number in (("--items", 1 if limit is None else limit), ("--every", every)):
        if not isinstance(number, int) or number < 1:
            raise UsageError(f"{flag} is {number!r}; expected 1 or more")
    for name, source in bindings.items():
        if name not in ports:
            raise UsageError(f"the pipeline has no input '{name}'{suggest(name, ports)}")
        if not source:
            raise UsageError(f"input '{name}' is bound to nothing; expected a file, a folder, a glob or '-'")
    piped = {name: registry.split_key(source)[0] for name, source in bindings.items() if is_stdin(source)}
    if len(piped) > 1 and (len(set(piped.values())) > 1 or "-" in piped.values()):
        raise UsageError(
            f"stdin can feed one input, and {' and '.join(piped)} ask for it; use files, or -.jsonl"
        )
    feeds = {name: feed for name, it in bindings.items() if (feed := Feed.of(it, ports[name]))}
    if live and not feeds:
        raise UsageError("--live is for video from a URL or a FIFO, and no input is that")
    # In the pipeline's order, so that the order of the flags does not change the names of results.
    names = [name for name in ports if name in bindings]
    selections = {
        name: _select(bindings[name], ports[name], recursive) for name in names if name not in feeds
    }
    tables = _open_tables({name: it for name, it in selections.items() if it and is_table(it)}, ports, keep)
    opened = {
        name: registry.load("sources.feeds:FeedSource")(
            feeds[name], ports[name], every, live or feeds[name].is_camera
        )
        if name in feeds
        else tables.get(name) or _open(bindings[name], selections[name], ports[name], every)
        for name in names
    }
    windowed = [name for name in names if ports[name].window]
    for name in (it for it in windowed if it in feeds or (it in tables and not _is_one_piece(ports[it]))):
        raise UsageError(
            f"'{name}' has a window, which cuts files of their own: arrays, sounds and pictures. "
            "Give it one, a folder or a glob"
        )
    if is_cut := any(it not in tables for it in windowed):
        has_many = any(isinstance(it, Source) for it in opened.values())
        if joins and limit and not has_many:
            notice("--items has no effect here; where results are joined it counts files, and there is one")
        wholes = Inputs({it: opened[it] for it in windowed} | opened, limit if joins and has_many else None)
        inputs: Inputs = Pieces(wholes, ports, None if joins else limit)
    else:
        inputs = Inputs(opened, limit, keep, positions_of(ports))
    if every > 1 and (is_cut or not inputs.leader or inputs.leader in tables):
        raise UsageError(
            "--every keeps some frames of a video or pages of a TIFF stack, and no input takes those"
        )
    if recursive and not any(it.selection.listed for it in opened.values()):
        notice("--recursive has no effect here; it is for an input that is a folder")
    return inputs


def select(source: str, port: Port, recursive: bool) -> Selection:
    """That of a table on stdin has no path, and its suffix as its pattern."""
    if (piped := _PIPED.fullmatch(source)) and piped[1]:
        return Selection((), piped[2] or None, pattern=piped[1].lower())
    if re.fullmatch(r"-\.(csv|tsv|parquet|tar)(:.*)?", source) and not os.path.lexists(source):
        raise UsageError(f"stdin cannot be {source}; it takes -.txt, -.jsonl, or raw items as -")
    path, key = registry.split_key(os.path.expanduser(source))
    files, _, column = path.rpartition(":")
    if (os.path.isdir(files) or listing.is_glob(files)) and not (
        key or os.sep in column or os.path.lexists(path) or glob.glob(path, recursive=True)
    ):
        path, key = files, column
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
    if has_stacks(selection, port):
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


def is_table(selection: Selection) -> bool:
    return not selection.paths or registry.is_table(selection.paths[0])


def _is_one_piece(port: Port) -> bool:
    """Whether a table's cell that fits it is a whole piece."""
    return bool(port.window and port.window.margins == (0,))


def _select(source: str, port: Port, recursive: bool) -> Selection | None:
    with reading(os.path.expanduser(source)):
        return None if source == "-" else select(source, port, recursive)


def _open_tables(
    selections: Mapping[str, Selection], ports: Mapping[str, Port], keep: Sequence[str]
) -> dict[str, Source]:
    """Inputs that name the same files share their source. Columns are kept from the first."""
    if keep and not selections:
        raise UsageError("--keep copies columns of a table or a tar to the results, and no input is one")
    opened: dict[str, Source] = {}
    for name, selection in selections.items():
        if name not in opened:
            keys = {other: it.key for other, it in selections.items() if it.paths == selection.paths}
            kind = registry.load("sources.tables:Tables")
            opened |= dict.fromkeys(
                keys, kind(selection, {it: ports[it] for it in keys}, keys, () if opened else keep)
            )
    return opened


def _open(source: str, selection: Selection | None, port: Port, every: int) -> Source | Repeated:
    if port.window:
        with reading(os.path.expanduser(source) if selection else "stdin"):
            return open_wholes(selection, port)
    if not selection:
        return StandardInput(port)
    with reading(os.path.expanduser(source)):
        found = registry.type_of(registry.suffix_of(selection.paths[0]), port)
        opener = registry.load(found.source) if found and found.source else open_arrays
        opened: Source | Repeated = opener(selection, port, every)
        return opened
