"""What ``-o NAME=DEST`` means, and every reason to refuse it before any work is done."""

from __future__ import annotations

import dataclasses
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn
from zipfile import BadZipFile

from gpuflow.data.formats import FORMATS, split_key, suffix_of, unknown_format
from gpuflow.data.formats.base import Format
from gpuflow.data.listing import index_stem
from gpuflow.data.ports import Port
from gpuflow.data.sources import Inputs
from gpuflow.errors import InputError, UsageError, abridged, notice


@dataclass(frozen=True)
class Destination:
    port: Port
    #: As the user wrote it.
    text: str
    kind: Literal["file", "folder", "stdout"]
    #: With links resolved, so that writing goes through them.
    path: Path
    suffix: str
    key: str
    final: bool
    #: The folder that is made if it is missing: only one that the user gave as a folder.
    folder: Path | None = None

    @property
    def format(self) -> Format:
        return FORMATS[self.suffix]

    def refuse(self, reason: str) -> NoReturn:
        raise UsageError(f"cannot write '{self.port.name}' to {self.text}: {reason}")


def parse(text: str, port: Port, final: bool) -> Destination:
    if not text:
        raise UsageError(f"output '{port.name}' is bound to nothing; expected a file, a folder or '-'")
    if text == "-":
        return Destination(port, "stdout", "stdout", Path(text), ".raw", port.name, final)
    place, key = split_key(os.path.expanduser(text))
    suffix, folder = suffix_of(place), None
    if place.endswith(os.sep) or os.path.isdir(place):
        suffix, folder = ".npy", _resolve(place)
    elif os.path.splitext(os.path.basename(place))[0] == "*":
        folder = _resolve(os.path.dirname(place))
    if folder and final:
        plain_name = re.sub(r"[^\w-]", "_", port.name)[:60]
        place = os.path.join(folder, plain_name + suffix)
    path = folder if folder and not final else _resolve(place)
    kind: Literal["file", "folder"] = "folder" if path is folder else "file"
    destination = Destination(port, text, kind, path, suffix, key or port.name, final, folder)
    if suffix not in FORMATS:
        fitting = (known for known, it in FORMATS.items() if not it.objection(port, known))
        destination.refuse(f"{unknown_format(place, fitting)}, a folder that ends in '/', or '-'")
    if objection := destination.format.objection(dataclasses.replace(port, name=destination.key), suffix):
        destination.refuse(objection)
    return destination


def check(
    destinations: Sequence[Destination], inputs: Inputs, protected: Iterable[Path], resume: bool
) -> None:
    for position, destination in enumerate(destinations):
        _check_fit(destination, inputs, resume)
        _check_place(destination)
        for earlier in destinations[:position]:
            if _collide(earlier, destination, inputs) or _collide(destination, earlier, inputs):
                destination.refuse(
                    f"'{earlier.port.name}' goes there too; give each output its own place, "
                    "or its own key in one .npz or .safetensors"
                )
    if destinations:
        _check_overwrites(destinations, inputs, protected)
    _report_dropped_arrays(destinations)


def _resolve(place: str) -> Path:
    return Path(os.path.realpath(place))


def _check_fit(destination: Destination, inputs: Inputs, resume: bool) -> None:
    if destination.kind == "folder" or destination.final:
        return
    if resume:
        destination.refuse("--resume can tell finished items only in a folder, such as out/")
    if inputs.count == 1:
        return
    if destination.port.counted:
        destination.refuse(
            "its length varies from item to item, so each needs a file; use a folder, such as out/"
        )
    if not destination.format.holds_many:
        destination.refuse(
            f"such a file holds one item; use 'out/*{destination.suffix}' for one file an item"
        )


def _check_place(destination: Destination) -> None:
    if destination.kind == "stdout":
        if sys.stdout is None or sys.stdout.isatty():
            destination.refuse("it is a terminal, and the data is binary; pipe it on, or name a file")
        return
    try:
        mode = destination.path.stat().st_mode
    except FileNotFoundError:
        return
    except OSError as error:
        destination.refuse(str(error.strerror))
    if destination.kind == "folder":
        if not stat.S_ISDIR(mode):
            destination.refuse("it is a file; expected a folder")
    elif not stat.S_ISREG(mode):
        destination.refuse("it is not a regular file; use '-' to write to a pipe or a device")
    elif not os.access(destination.path, os.W_OK):
        destination.refuse("the file is read-only")


def _collide(one: Destination, other: Destination, inputs: Inputs) -> bool:
    if one.kind == "folder" and other.kind == "file":
        inside = other.path.parent == one.path and other.path.suffix == one.suffix
        return other.path == one.path or (inside and bool(_item_stems({other.path.stem}, inputs)))
    if (one.kind, one.path) != (other.kind, other.path):
        return False
    if one.kind == "folder":
        return one.suffix == other.suffix
    return not (one.format.keys and one.suffix == other.suffix and one.key != other.key)


def _item_stems(stems: set[str], inputs: Inputs) -> set[str]:
    """Those of ``stems`` that an item of this run may have."""
    if inputs.count is not None:
        return stems and stems.intersection(map(inputs.name, range(inputs.count)))
    numbered = {stem for stem in stems if stem.isascii() and stem.isdigit() and index_stem(int(stem)) == stem}
    return numbered | stems.intersection(inputs.file_stems)


def _check_overwrites(destinations: Sequence[Destination], inputs: Inputs, protected: Iterable[Path]) -> None:
    guarded = {_identity(path): f"{path}, which the pipeline uses" for path in protected}
    guarded |= {_identity(path): f"the input {path}" for path in inputs.files}
    guarded.pop(None, None)
    folders = {_identity(folder) for folder in inputs.folders}
    homes = {(os.path.dirname(path), suffix_of(path)) for path in inputs.item_files}
    results_read = {(_identity(Path(home)), suffix) for home, suffix in homes}
    for destination in destinations:
        for path in _existing_targets(destination, inputs):
            if victim := guarded.get(_identity(path)):
                destination.refuse(f"that would overwrite {victim}; choose another place")
        if destination.kind == "folder" and _identity(destination.path) in folders:
            destination.refuse("it is an input folder, and a later run would read the results as input")
        if destination.kind == "folder" and (_identity(destination.path), destination.suffix) in results_read:
            destination.refuse(
                f"its {destination.suffix} files match the input's pattern, so results would be read as "
                "input; move the folder, or narrow the pattern"
            )


def _report_dropped_arrays(destinations: Sequence[Destination]) -> None:
    for path, archive in {it.path: it for it in destinations if it.kind == "file"}.items():
        try:
            held = archive.format.keys(path) if archive.format.keys else ()
        except (BadZipFile, InputError, OSError, RuntimeError, ValueError):
            continue  # missing or damaged, so there is nothing to name
        written = {it.key for it in destinations if it.path == path}
        if dropped := [key for key in held if key not in written]:
            shown = abridged(dropped, 8)
            notice(f"{path} is replaced whole when the run ends, and loses these arrays: {shown}")


def _existing_targets(destination: Destination, inputs: Inputs) -> Iterator[Path]:
    if destination.kind == "stdout":
        yield Path("/proc/self/fd/1")
    elif destination.kind == "file":
        yield destination.path
    elif destination.path.is_dir():
        for stem in _item_stems(_stems_in(destination), inputs):
            yield destination.path / (stem + destination.suffix)


def _stems_in(folder: Destination) -> set[str]:
    try:
        names = os.listdir(folder.path)
    except OSError as error:
        folder.refuse(str(error.strerror))
    return {name.removesuffix(folder.suffix) for name in names if name.endswith(folder.suffix)}


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for all names and links of one file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
