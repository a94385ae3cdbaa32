"""Raw items from stdin."""

from __future__ import annotations

import contextlib
import fcntl
import io
import math
import select
import sys
import termios
from collections.abc import Generator
from pathlib import Path

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from gpuflow.data.decoding import Decoder
from gpuflow.data.formats.base import reading
from gpuflow.data.record import Origin, Record, rows_of
from gpuflow.data.sources.arrays import BLOCK_BYTES
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.values import Sample, bytes_of
from gpuflow.errors import InputError, UsageError, notice
from gpuflow.ports import Port, is_fitted
from gpuflow.tensor import Array, Shape, describe


def piped_selection(name: str) -> Selection:
    """It has the file behind ``< FILE``, which no result may overwrite."""
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError(f"'{name}' is to come from stdin, but nothing is piped in")
    with contextlib.suppress(OSError):
        if (path := Path(f"/proc/self/fd/{sys.stdin.fileno()}")).is_file():
            return Selection([str(path.resolve())])
    return Selection()


class StandardInput(Source):
    """Raw items, each given as soon as it is whole. The pipe does the reading ahead."""

    live = True
    noun = "on stdin"

    def __init__(self, port: Port) -> None:
        self.port = port
        self._item_bytes = math.prod(port.shape) * port.dtype.itemsize
        #: Read, but not yet given.
        self._unused_bytes = 0
        self.selection = piped_selection(port.name)
        if port.tokenizer:
            raise UsageError(f"'{port.name}' takes text; for a text on each line of stdin, write -i -.txt")
        if not self._item_bytes:
            raise UsageError(f"'{port.name}' has no elements, so stdin cannot tell how many items there are")

    def has(self, count: int) -> bool:
        if (missing := count * self._item_bytes - self._unused_bytes) <= 0:
            return True
        try:
            waiting = fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4))
        except OSError:  # a device, which cannot tell
            return False
        return int.from_bytes(waiting, sys.byteorder, signed=True) >= missing

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        (span,) = spans
        with contextlib.closing(self._samples()) as samples:
            for index, sample in zip(span, samples, strict=False):
                yield Record(Origin(index), {self.port.name: sample})

    def _samples(self) -> Generator[Sample, None, None]:
        size = (self.port.shape[0], self.port.shape[1]) if is_fitted(self.port) else None
        block = None
        for block in blocks(self.port, self.port.shape):
            self._unused_bytes = block.nbytes
            for row in rows_of(block):
                self._unused_bytes -= self._item_bytes
                yield Sample(row, size)
        if block is None:
            notice("stdin is empty, so there are no items")


def blocks(port: Port, shape: Shape) -> Generator[Array, None, None]:
    """Arrays with a row for each unit of that shape, as soon as any is whole."""
    # A thread that waits in the buffered reader would hold its lock, which Python needs as it exits.
    stream: io.RawIOBase = sys.stdin.buffer.raw  # type: ignore[union-attr]
    with contextlib.suppress(OSError):
        fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, BLOCK_BYTES)
    unit, noun = math.prod(shape) * port.dtype.itemsize, "row" if port.window else "item"
    per_block, total = max(1, BLOCK_BYTES // unit), 0
    with reading("stdin"):
        while True:
            block = np.empty((per_block, *shape), port.dtype)
            memory, filled = bytes_of(block), 0
            while filled < memory.nbytes:
                given = filled // unit
                count = stream.readinto(memory[filled:])
                if count is None:  # a parent left the pipe non-blocking
                    select.select([stream], [], [])
                    continue
                if not count and filled % unit:
                    raise InputError(
                        f"it ended {filled % unit} bytes into {noun} {total + given}; each {noun} of "
                        f"'{port.name}' is {describe(shape, port.dtype)}, {unit} bytes with no header"
                    )
                if not count:
                    return
                if not (total or filled) and (suffix := _header_in(bytes(memory[:count][:16]))):
                    raise InputError(
                        f"it is a {suffix} file, but stdin takes raw items with no header; name the file "
                        f"instead: -i {port.name}=FILE{suffix}"
                    )
                if (filled := filled + count) // unit > given:
                    yield block[given : filled // unit]
            total += per_block


def _header_in(start: bytes) -> str | None:
    return ".npy" if start.startswith(MAGIC_PREFIX) else ".wav" if start[8:15] == b"WAVEfmt" else None
