"""What ``-o NAME=DEST`` means, and every reason to refuse it before any work is done."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import stat
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn
from zipfile import BadZipFile

from gpuflow.data.formats import FORMATS, split_key, suffix_of, unknown_format
from gpuflow.data.formats.base import Format
from gpuflow.data.listing import index_stem
from gpuflow.data.sources import Inputs
from gpuflow.data.values import ORIGIN_KEYS
from gpuflow.errors import InputError, UsageError, abridged, notice
from gpuflow.ports import Port
from gpuflow.tensor import describe

LINES = ".jsonl"
#: An output with more goes into JSON lines only if it is named.
_LINE_VALUES = 1 << 16
VIDEO_CONTAINERS = {".mp4": "mp4", ".mkv": "matroska"}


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

    @property
    def is_lines(self) -> bool:
        return self.suffix == LINES

    @property
    def is_video(self) -> bool:
        return self.suffix in VIDEO_CONTAINERS

    @property
    def has_keys(self) -> bool:
        return self.is_lines or (not self.is_video and bool(self.format.keys))

    @property
    def by_position(self) -> bool:
        """Whether only its place among the others tells which item a result is of."""
        return not (self.final or self.kind == "folder" or self.is_lines or self.is_video)

    @property
    def unfinished(self) -> Path | None:
        """Where a file of JSON lines grows."""
        return (
            self.path.with_name(self.path.name + ".part") if self.is_lines and self.kind == "file" else None
        )

    def refuse(self, reason: str) -> NoReturn:
        raise UsageError(f"cannot write '{self.port.name}' to {self.text}: {reason}")


def parse(text: str, port: Port, final: bool) -> Destination:
    if not text:
        raise UsageError(f"output '{port.name}' is bound to nothing; expected a file, a folder or '-'")
    if text == "-":
        return Destination(port, "stdout", "stdout", Path(text), ".raw", port.name, final)
    place, key = split_key(os.path.expanduser(text))
    if keyed := re.fullmatch(r"(.*\.jsonl):([^/]+)", place, re.IGNORECASE):
        place, key = keyed.groups()
    suffix, folder = suffix_of(place), None
    if place.endswith(os.sep) or os.path.isdir(place):
        suffix, folder = ".npy", _resolve(place)
    elif os.path.splitext(os.path.basename(place))[0] == "*":
        folder = _resolve(os.path.dirname(place))
    if folder and final:
        plain_name = re.sub(r"[^\w-]", "_", port.name)[:60]
        place = os.path.join(folder, plain_name + suffix)
    path = folder if folder and not final else _resolve(place)
    kind: Literal["file", "folder", "stdout"] = "folder" if path is folder else "file"
    kind = "stdout" if place == f"-{LINES}" else kind
    destination = Destination(port, text, kind, path, suffix, key or port.name, final, folder)
    if objection := _objection(destination, suffix):
        destination.refuse(objection)
    return destination


def takers(text: str, ports: Sequence[Port], final: Container[str]) -> list[str]:
    """Of the outputs that have no place of their own, those that suit this one; or all, to be refused."""

    def suits(port: Port) -> bool:
        try:
            return not (
                parse(text, port, port.name in final).is_lines and math.prod(port.shape) > _LINE_VALUES
            )
        except UsageError:
            return False

    names = [port.name for port in ports if suits(port)] or [port.name for port in ports]
    if others := [port.name for port in ports if port.name not in names]:
        notice(f"{text} is left without {abridged(others, 8)}; for that, give -o {others[0]}=DEST")
    return names


def _objection(place: Destination, suffix: str) -> str | None:
    port = dataclasses.replace(place.port, name=place.key)
    if suffix in FORMATS:
        return FORMATS[suffix].objection(port, suffix)
    if suffix not in (known := (*FORMATS, LINES, *VIDEO_CONTAINERS)):
        fitting = (other for other in known if not _objection(place, other))
        return f"{unknown_format(place.text, fitting)}, a folder that ends in '/', or '-'"
    if place.final:
        return f"{suffix} has an entry for each item, and this is read once, at the end; use .npy"
    if place.folder:
        return f"one {suffix} file holds all the items; name it, as in results{suffix}"
    if suffix == LINES:
        taken = place.key in ORIGIN_KEYS
        return (
            f"each line has a '{place.key}' of its own; give another key, as in F.jsonl:KEY"
            if taken
            else None
        )
    if (
        port.dtype != "uint8"
        or port.counted
        or len(port.shape) < 2
        or 0 in port.shape
        or port.shape[2:] not in ((), (1,), (3,))
    ):
        found = describe(port.shape, port.dtype) + " with a count" * port.counted
        return f"it is {found}, and video takes uint8 [height, width] or [height, width, 3]"
    return None


def check(
    destinations: Sequence[Destination],
    inputs: Inputs,
    protected: Iterable[Path],
    resume: bool,
    skipping: bool,
) -> None:
    for position, destination in enumerate(destinations):
        if skipping and destination.by_position:
            destination.refuse(
                "with --on-error skip, a result could not be told by its position there; "
                "use a folder, such as out/, or a .jsonl file"
            )
        _check_fit(destination, inputs, resume)
        _check_place(destination)
        for earlier in destinations[:position]:
            if _collide(earlier, destination, inputs) or _collide(destination, earlier, inputs):
                destination.refuse(
                    f"'{earlier.port.name}' goes there too; give each output its own place, "
                    "or its own key in one .npz, .safetensors or .jsonl"
                )
    if destinations:
        _check_overwrites(destinations, inputs, protected)
    _report_dropped_arrays(destinations)


def _resolve(place: str) -> Path:
    return Path(os.path.realpath(place))


def _check_fit(destination: Destination, inputs: Inputs, resume: bool) -> None:
    if destination.kind == "folder" or destination.final:
        return
    if resume and not destination.unfinished:
        destination.refuse(
            "--resume can tell finished items only in a folder, such as out/, or a .jsonl file"
        )
    if inputs.count == 1 or not destination.by_position:
        return
    if destination.port.counted:
        destination.refuse(
            "its length varies from item to item, so each needs a file; use a folder, such as out/, or .jsonl"
        )
    if not destination.format.holds_many:
        destination.refuse(
            f"such a file holds one item; use 'out/*{destination.suffix}' for one file an item"
        )


def _check_place(destination: Destination) -> None:
    if destination.kind == "stdout":
        if sys.stdout is None or (sys.stdout.isatty() and not destination.is_lines):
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
    if one.kind != other.kind or (one.path != other.path and one.kind != "stdout"):
        return False
    if one.kind == "folder":
        return one.suffix == other.suffix
    return not (one.has_keys and one.suffix == other.suffix and one.key != other.key)


def _item_stems(stems: set[str], inputs: Inputs) -> set[str]:
    """Those of ``stems`` that an item of this run may have."""
    if inputs.count is not None:
        return stems and stems.intersection(map(inputs.name, range(inputs.count)))
    numbered = {stem for stem in stems if stem.isascii() and stem.isdigit() and index_stem(int(stem)) == stem}
    return numbered | stems.intersection(inputs.file_stems)


def _check_overwrites(destinations: Sequence[Destination], inputs: Inputs, protected: Iterable[Path]) -> None:
    targets = {_identity(path): place for place in destinations for path in _existing_targets(place, inputs)}
    targets.pop(None, None)
    for paths, victim in ((inputs.files, "the input {}"), (protected, "{}, which the pipeline uses")):
        for path in paths if targets else ():
            if place := targets.get(_identity(path)):
                place.refuse(f"that would overwrite {victim.format(path)}; choose another place")
    if all(place.kind != "folder" for place in destinations):
        return
    folders = {_identity(folder) for folder in inputs.folders}
    homes = {(os.path.dirname(path), suffix_of(path)) for path in inputs.item_files}
    results_read = {(_identity(Path(home)), suffix) for home, suffix in homes}
    for destination in destinations:
        if destination.kind == "folder" and _identity(destination.path) in folders:
            destination.refuse("it is an input folder, and a later run would read the results as input")
        if destination.kind == "folder" and (_identity(destination.path), destination.suffix) in results_read:
            destination.refuse(
                f"its {destination.suffix} files match the input's pattern, so results would be read as "
                "input; move the folder, or narrow the pattern"
            )


def _report_dropped_arrays(destinations: Sequence[Destination]) -> None:
    for path, archive in {
        it.path: it for it in destinations if it.kind == "file" and it.suffix in FORMATS
    }.items():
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
        yield from filter(None, (destination.path, destination.unfinished))
    elif destination.path.is_dir():
        for stem in _item_stems(_stems_in(destination), inputs):
            yield destination.path / (stem + destination.suffix)


def _stems_in(folder: Destination) -> set[str]:
    try:
        names = os.listdir(folder.path)
    except OSError as error:
        folder.refuse(str(error.strerror))
    return {name.removesuffix(folder.suffix) for name in names if name.endswith(folder.suffix)}


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same for all names and links of one file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
