"""JSON lines: one for each item, in a file that can be resumed, or on stdout."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from gpuflow.data.atomic import writing
from gpuflow.data.notices import notice_for_port
from gpuflow.data.output_paths import Destination
from gpuflow.data.output_writers import close_quietly, open_stdout
from gpuflow.data.sources import Inputs
from gpuflow.data.values import ORIGIN_KEYS, Origin
from gpuflow.errors import notice
from gpuflow.ports import Port
from gpuflow.tensor import Array

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False)
_TAIL_BYTES = 1 << 16


def as_lists(arrays: Sequence[Array], port: Port) -> list[Any]:
    """Arrays of one shape are converted together, which is many times quicker."""
    if len({array.shape for array in arrays}) > 1:
        return [as_lists([array], port)[0] for array in arrays]
    values = np.array(arrays)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    if port.names:
        known = (values >= 0) & (values < len(port.names))
        if not known.all():
            message = (
                f"'{port.name}' has the value {values[~known][0]}, which has no name, and stays a number"
            )
            notice_for_port(port, "names", message)
        named = values.astype(object)
        named[known] = [port.names[number] for number in values[known].tolist()]
        values = named
    elif values.dtype.kind not in "iub":
        floats = _shortest(values if values.dtype.kind == "f" else values.astype(np.float32))
        values = np.where(np.isfinite(floats), floats, None)  # type: ignore[call-overload]
    return list(values.tolist())


def _shortest(values: Array) -> Array:
    """As float64, each with the fewest digits that give it back in its own precision."""
    wide = values.astype(np.float64)
    if values.dtype == wide.dtype:
        return wide
    with np.errstate(all="ignore"):
        places = (form := np.finfo(values.dtype)).precision - 1 - np.floor(np.log10(np.abs(wide)))
        # Powers of ten are exact only so far, and tiny values have fewer digits. Text is slow, but right.
        rest = np.isfinite(places) & ((places < 0) | (places > 19) | (np.abs(wide) < form.tiny))
        result = wide.copy()
        for more in (3, 2, 1, 0):
            rounded = np.rint(wide * (scale := 10 ** (places + more))) / scale
            np.copyto(result, rounded, where=rounded.astype(values.dtype) == values)
    result[rest] = values[rest].astype(str).astype(np.float64)
    return result


class LinesWriter:
    """A file grows as ``NAME.part``, which takes its real name at the end, or stays for ``resume``."""

    def __init__(
        self, places: Sequence[Destination], inputs: Inputs, resume: bool, cleanup: contextlib.ExitStack
    ) -> None:
        self._places, self._place = places, places[0]
        self._waiting: list[tuple[Origin, Mapping[str, Array]]] = []
        self._inputs = inputs
        #: The last line of an earlier run, until it has been held against the inputs.
        self._last: dict[str, Any] = {}
        #: The first item that it has no line for.
        self.next = 0
        self._part = self._place.unfinished
        self._file = self._open(resume, cleanup) if self._part else open_stdout(cleanup)

    def write(self, index: int, results: Mapping[str, Array]) -> None:
        if index >= self.next:
            if self._last:
                self._check_last()
            self._waiting.append((self._inputs.origin(index), results))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        lines = [origin.as_json() for origin, _ in waiting]
        for place in self._places:
            values = as_lists([results[place.port.name] for _, results in waiting], place.port)
            for line, value in zip(lines, values, strict=True):
                line[place.key] = value
        # One call is much quicker than one a line. Within a string, those quotes would be escaped.
        text = _ENCODER.encode(lines)[1:-1].replace('}, {"item"', '}\n{"item"') + "\n"
        with writing(self._place.text):
            # A byte of a file's name that is not UTF-8 becomes the escape that Python reads back as it.
            self._file.write(text.encode(errors="backslashreplace"))
            self._file.flush()

    def finish(self) -> None:
        if self._part:
            with writing(self._place.text):
                os.fsync(self._file.fileno())

    def publish(self) -> None:
        if self._part:
            with writing(self._place.text):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    shutil.copymode(self._place.path, self._part)
                self._part.replace(self._place.path)
            self._part = None

    def _open(self, resume: bool, cleanup: contextlib.ExitStack) -> IO[bytes]:
        assert self._part
        file = self._part.open("a+b")
        cleanup.callback(close_quietly, file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._place.refuse("another run is writing it")
        cleanup.callback(self._leave)
        if file.tell() and not resume:
            notice(f"{self._part} is left from an unfinished run, and is begun again; --resume would go on")
            file.truncate(0)
        elif resume:
            self._take_up(file)
        return file

    def _take_up(self, file: IO[bytes]) -> None:
        older = self._place.path
        with (
            older.open("rb") if not file.tell() and older.exists() else contextlib.nullcontext(file) as source
        ):
            line, end = _last_line(source)
            if line:
                self._read_last(line)
            if source is not file:
                source.seek(0)
                shutil.copyfileobj(source, file)
        file.truncate(end)

    def _read_last(self, line: bytes) -> None:
        keys = {place.key for place in self._places}
        try:
            last = json.loads(line)
            fitting = type(last["item"]) is int and last["item"] >= 0 and last.keys() - ORIGIN_KEYS == keys
        except (KeyError, TypeError, ValueError):
            fitting = False
        if not fitting:
            self._place.refuse("--resume finds a last line there that these outputs did not write")
        self._last, self.next = last, last["item"] + 1
        if self.next <= (self._inputs.count or 0):
            self._check_last()

    def _check_last(self) -> None:
        """Other files or another ``--every`` move the items. Of video, that shows only once it is read."""
        was, now = (
            os.path.basename(str(line.get("source", "no file")))
            + f", frame {line.get('frame')}" * ("frame" in line)
            for line in (self._last, self._inputs.origin(self.next - 1).as_json())
        )
        if was != now:
            self._place.refuse(
                f"its item {self.next - 1} was {was}, and is {now}; --resume needs the same inputs"
            )
        self._last = {}

    def _leave(self) -> None:
        with contextlib.suppress(OSError):
            if self._part and not self._part.stat().st_size:
                self._part.unlink()
            elif self._part:
                notice(
                    f"{self._place.text} is unfinished; its lines so far are in {self._part}, for --resume"
                )


def _last_line(file: IO[bytes]) -> tuple[bytes, int]:
    """The last one that has its end, and the place after that."""
    size, reach = file.seek(0, os.SEEK_END), _TAIL_BYTES
    while True:
        start = file.seek(max(size - reach, 0))
        whole, mark, _ = file.read().rpartition(b"\n")
        if not start or b"\n" in whole:
            return whole.rpartition(b"\n")[2], start + len(whole + mark)
        reach *= 4
