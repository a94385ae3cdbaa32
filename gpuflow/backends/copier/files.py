"""Reads or looks at many files with one call: each system call from Python queues for its lock again."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np

from gpuflow.backends.copier.thread_pool import library
from gpuflow.data.decoding import File
from gpuflow.data.values import Encoded
from gpuflow.tensor import Array

_FIRST_ROOM_BYTES, _ROOM_BYTES = 1 << 20, 64 << 20
#: For fewer, it is not worth building the library.
_MANY_FILES = 1024


def stat_files(paths: Sequence[str]) -> Array:
    """A row for each: its size, and the nanoseconds of its last write and last change; or else -1."""
    stamps = np.full((len(paths), 3), -1, np.int64)
    if len(paths) >= _MANY_FILES and (native := library()):
        names = (ctypes.c_char_p * len(paths))(*os.fsencode("\0".join(paths)).split(b"\0"))
        native.stat_files(names, len(paths), stamps.ctypes.data)
        return stamps
    for path, stamp in zip(paths, stamps, strict=True):
        with contextlib.suppress(OSError, OverflowError):
            status = os.stat(path)
            stamp[:] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


class FileReader:
    """For one thread at a time. What it has read lasts until its next call."""

    def __init__(self, allocate: Callable[[int, str], Array]) -> None:
        self._allocate, self.address, self.data = allocate, 0, memoryview(b"")

    def read(self, files: Sequence[File]) -> list[tuple[int, int]]:
        """The start and length of as many as fit, and at least one. What cannot be read has no length."""
        while len(places := self._fill(files)) < len(files) and len(self.data) < _ROOM_BYTES:
            room = self._allocate(max(4 * len(self.data), _FIRST_ROOM_BYTES), "uint8")
            self.address, self.data = room.ctypes.data, room.data
        return places or [(0, 0)]

    def _fill(self, files: Sequence[File]) -> list[tuple[int, int]]:
        paths = [os.fsencode(file) for file in files if isinstance(file, str)]
        if len(paths) == len(files) and (native := library()):
            places = np.empty((len(paths), 2), np.int64)
            names = (ctypes.c_char_p * len(paths))(*paths)
            count = native.read_files(names, len(paths), self.address, len(self.data), places.ctypes.data)
            return list(map(tuple, places[:count].tolist()))
        if not paths and (together := self._copy_runs(files)):  # type: ignore[arg-type]
            return together
        found, start = [], 0
        for file in files:
            if (length := self._read_one(file, self.data[start:])) >= len(self.data) - start:
                break
            found.append((start, length))
            start += length
        return found

    def _copy_runs(self, files: Sequence[Encoded]) -> list[tuple[int, int]] | None:
        """Views that follow each other in an array are copied at once, and without the interpreter's lock."""
        if not all(type(it.data) is memoryview for it in files):
            return None
        found, used = list[tuple[int, int]](), 0
        for _, group in itertools.groupby(files, lambda it: id(it.data.obj)):  # type: ignore[union-attr]
            run = list(group)
            first, end = run[0].start, run[-1].start + len(run[-1].data)
            if used + end - first > len(self.data):
                return None
            np.asarray(self.data)[used : used + end - first] = run[0].data.obj[first:end]  # type: ignore[union-attr,index]
            found += [(used + it.start - first, len(it.data)) for it in run]
            used += end - first
        return found

    @staticmethod
    def _read_one(file: File, room: memoryview) -> int:
        if not room:
            return 0
        if isinstance(file, Encoded):
            if len(file.data) < len(room):
                room[: len(file.data)] = file.data
            return len(file.data)
        try:
            with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as stream:
                return stream.readinto(room) or 0
        except OSError:
            return 0
