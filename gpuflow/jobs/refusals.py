"""Every reason to refuse a job's destinations before any work is done."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from zipfile import BadZipFile

from gpuflow.data import registry
from gpuflow.data.sinks.folder import numbered_in
from gpuflow.data.sinks.protocol import Destination, ResumableSink
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.sources.naming import index_stem
from gpuflow.errors import InputError, UsageError, abridged, notice


def check(
    places: Sequence[Destination], inputs: Inputs, protected: Iterable[Path], resume: bool, skipping: bool
) -> None:
    if resume and inputs.live:
        raise UsageError(
            "--resume cannot skip items on stdin, a URL or a FIFO; give the input as a file or a folder"
        )
    if resume and all(place.final for place in places):
        raise UsageError(
            "--resume needs a folder, or a .jsonl, .csv or .parquet file, with the finished "
            "items, as in -o NAME=out/"
        )
    if inputs.keep and not any(place.sink.takes_kept for place in places):
        raise UsageError(
            "--keep needs a table to copy the columns to, as in -o results.parquet, .csv or .jsonl"
        )
    for position, place in enumerate(places):
        if not place.final:
            _check_fit(place, place.items_of(inputs), resume, skipping)
        _check_place(place)
        for earlier in places[:position]:
            if earlier.path == place.path and earlier.is_joined != place.is_joined and place.sink.takes_kept:
                place.refuse(
                    f"'{earlier.port.name}' goes there too, and only one of them is joined; a row is of a "
                    "piece or of a whole file, so give each its own place"
                )
            if _collide(earlier, place, earlier.items_of(inputs)) or _collide(
                place, earlier, place.items_of(inputs)
            ):
                place.refuse(
                    f"'{earlier.port.name}' goes there too; give each output its own place, "
                    "or its own key in one .npz, .safetensors, .jsonl, .csv or .parquet"
                )
    _check_overwrites(places, inputs, protected)
    if folders := [place for place in places if place.kind == "folder"]:
        _check_read_back(folders, inputs.wholes)
    _report_dropped_arrays(places)


def is_resumable(place: Destination) -> bool:
    return issubclass(place.sink, ResumableSink) and place.sink.resumes(place)


def _check_fit(place: Destination, inputs: Inputs, resume: bool, skipping: bool) -> None:
    if skipping and place.sink.by_position:
        place.refuse(
            "with --on-error skip, a result could not be told by its position there; "
            "use a folder, such as out/, or a .jsonl, .csv or .parquet file"
        )
    if resume and not is_resumable(place):
        place.refuse("--resume can tell finished items only in a folder, or a .jsonl, .csv or .parquet file")
    if misfit := place.sink.misfit(place, inputs):
        place.refuse(misfit)


def _check_place(place: Destination) -> None:
    if place.kind == "stdout":
        if sys.stdout is None or (sys.stdout.isatty() and not place.sink.is_text):
            place.refuse("it is a terminal, and the data is binary; pipe it on, or name a file")
        return
    try:
        mode = place.path.stat().st_mode
    except FileNotFoundError:
        return
    except OSError as error:
        place.refuse(str(error.strerror))
    if place.kind == "folder":
        if not stat.S_ISDIR(mode):
            place.refuse("it is a file; expected a folder")
    elif not stat.S_ISREG(mode):
        place.refuse("it is not a regular file; use '-' to write to a pipe or a device")


def _collide(one: Destination, other: Destination, inputs: Inputs) -> bool:
    if one.kind == "folder" and other.kind == "file":
        inside = other.path.is_relative_to(one.path) and other.path.suffix == one.suffix
        if not inside:
            return other.path == one.path
        stem = str(other.path.relative_to(one.path)).removesuffix(one.suffix)
        return stem in inputs.stems if inputs.stems else stem.isdecimal() and index_stem(int(stem)) == stem
    if one.kind != other.kind or (one.path != other.path and one.kind != "stdout"):
        return False
    if one.kind == "folder":
        return one.suffix == other.suffix
    return not (one.sink.has_keys(one) and one.suffix == other.suffix and one.key != other.key)


def _check_overwrites(places: Sequence[Destination], inputs: Inputs, protected: Iterable[Path]) -> None:
    targets, read_only = {}, None
    for place in places:
        for path in _targets(place, place.items_of(inputs)):
            if status := _status(path):
                targets[status.st_dev, status.st_ino] = place
                # A rename would replace it all the same, and root may write anything.
                if place.kind != "stdout" and not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
                    read_only = read_only or (place, path)
    for paths, victim in ((inputs.files, "the input {}"), (protected, "{}, which the pipeline uses")):
        for needed in paths if targets else ():
            if found := targets.get(_identity(needed)):
                found.refuse(f"that would overwrite {victim.format(needed)}; choose another place")
    if read_only:
        place, path = read_only
        place.refuse(f"{'the file' if path == place.path else path} is read-only")


def _targets(place: Destination, inputs: Inputs) -> Iterator[Path]:
    """The files that the run may replace or rename."""
    if place.kind == "stdout":
        yield Path("/proc/self/fd/1")
    elif place.kind == "file":
        yield from place.sink.paths(place)
    elif place.path.is_dir():
        try:
            there = set(os.listdir(place.path))
            stems = inputs.stems[: inputs.count] or map(index_stem, numbered_in(place))
        except OSError as error:
            place.refuse(str(error.strerror))
        names = (stem + place.suffix for stem in stems)
        yield from (place.path / name for name in names if name.partition(os.sep)[0] in there)


def _check_read_back(folders: Sequence[Destination], inputs: Inputs) -> None:
    selections = [it.selection for it in inputs.opened.values()]
    homes = {(os.path.dirname(path), registry.suffix_of(path)) for path in inputs.item_files.paths}
    results_read = {(_identity(home), suffix) for home, suffix in homes}
    for place in folders:
        for selection in (it for it in selections if it.folder):
            around = (place.path, *(place.path.parents if selection.recursive else ()))
            if _identity(selection.root) in map(_identity, around):
                where = "is" if _identity(selection.root) == _identity(place.path) else "lies in"
                place.refuse(f"it {where} an input folder, and a later run would read the results as input")
        if (_identity(place.path), place.suffix) in results_read:
            place.refuse(
                f"its {place.suffix} files match the input's pattern, so results would be read as "
                "input; move the folder, or narrow the pattern"
            )


def _report_dropped_arrays(places: Sequence[Destination]) -> None:
    for path, archive in {it.path: it for it in places if it.kind == "file"}.items():
        found = registry.format_for(archive.suffix)
        try:
            held = found.keys(path) if found and found.keys else ()
        except (BadZipFile, InputError, OSError, RuntimeError, ValueError):
            continue  # missing or damaged, so there is nothing to name
        written = {it.key for it in places if it.path == path}
        if dropped := [key for key in held if key not in written]:
            shown = abridged(dropped, 8)
            if archive.suffix in (".h5", ".hdf5"):  # other programs add to such a file
                archive.refuse(f"it would be replaced whole, and lose {shown}; name a new file")
            notice(f"{path} is replaced whole when the run ends, and loses these arrays: {shown}")


def _status(path: str | Path) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _identity(path: str | Path) -> tuple[int, int]:
    """The same for all names and links of one file."""
    return (status.st_dev, status.st_ino) if (status := _status(path)) else (-1, hash(path))
