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
from gpuflow.tensor import describe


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
        # A thread that waits in the buffered reader would hold its lock, which Python needs as it exits.
        stream: io.RawIOBase = sys.stdin.buffer.raw  # type: ignore[union-attr]
        with contextlib.suppress(OSError):
            fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, BLOCK_BYTES)
        size = (self.port.shape[0], self.port.shape[1]) if is_fitted(self.port) else None
        per_block, total = max(1, BLOCK_BYTES // self._item_bytes), 0
        with reading("stdin"):
            while True:
                block = np.empty((per_block, *self.port.shape), self.port.dtype)
                memory, filled = bytes_of(block), 0
                while filled < memory.nbytes:
                    given = filled // self._item_bytes
                    count = stream.readinto(memory[filled:])
                    if count is None:  # a parent left the pipe non-blocking
                        select.select([stream], [], [])
                        continue
                    if not count:
                        self._check_end(total + given, filled % self._item_bytes)
                        return
                    if not (total or filled) and bytes(memory[:count][:16]).startswith(MAGIC_PREFIX):
                        raise InputError(
                            "it is a .npy file, but stdin takes raw items with no header; name the file "
                            f"instead: -i {self.port.name}=FILE.npy"
                        )
                    filled += count
                    self._unused_bytes += count
                    for row in rows_of(block[given : filled // self._item_bytes]):
                        self._unused_bytes -= self._item_bytes
                        yield Sample(row, size)
                total += per_block

    def _check_end(self, items: int, spare_bytes: int) -> None:
        if spare_bytes:
            raise InputError(
                f"it ended {spare_bytes} bytes into item {items}; each item of '{self.port.name}' is "
                f"{describe(self.port.shape, self.port.dtype)}, {self._item_bytes} bytes with no header"
            )
        if not items:
            notice("stdin is empty, so there are no items")
