"""Turns files into their ports' values. This decoder uses the CPU alone; a GPU's takes over what it can."""

from __future__ import annotations

import functools
import io
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

from gpuflow import tracing
from gpuflow.data import formats
from gpuflow.data.arrays import load_image, load_or_slice
from gpuflow.data.formats.base import reading
from gpuflow.data.values import Encoded, Loaded
from gpuflow.data.video.frames import FrameMaker
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.threads import cores

#: A path, or what an image file holds.
File: TypeAlias = str | Encoded

_AHEAD_BYTES = 256 << 20
_MOST_THREADS = 16


class ReadAhead(NamedTuple):
    """How to read ahead: the files for each call, the threads that make calls, and the calls to be ahead."""

    files: int
    threads: int
    depth: int


def decoding_threads() -> int:
    return min(cores(), _MOST_THREADS)


def cpu_read_ahead(port: Port) -> ReadAhead:
    return ReadAhead(1, decoding_threads(), max(1, min(4 * decoding_threads(), _AHEAD_BYTES // port.nbytes)))


def is_image(file: File) -> bool:
    return isinstance(file, Encoded) or file.lower().endswith(formats.IMAGE_SUFFIXES)


class Decoder:
    """Any number of threads may use it at once."""

    def __init__(self) -> None:
        #: How many images and frames each kind of processor has decoded.
        self.counts = {"gpu": 0, "cpu": 0}
        self._counting = threading.Lock()
        self._pool = ThreadPoolExecutor(decoding_threads(), "gpuflow-decode")

    def read_ahead(self, port: Port, file_bytes: int) -> ReadAhead:
        """For images, whose files are about that large."""
        return cpu_read_ahead(port)

    def load(self, files: Sequence[File], port: Port, key: str | None = None) -> list[Loaded]:
        """A file that cannot be read gives its error, and spoils no other."""
        load = functools.partial(self._load, port=port, key=key)
        return list((self._pool.map if len(files) > 1 else map)(load, files))

    def frame_makers(self, port: Port) -> list[FrameMaker]:
        """The ways to decode a clip for the port, the best first."""
        return [FrameMaker(port)]

    def count(self, processor: str, number: int = 1) -> None:
        with self._counting:
            self.counts[processor] += number

    def close(self) -> None:
        self._pool.shutdown()

    def _load(self, file: File, port: Port, key: str | None) -> Loaded:
        try:
            with reading(file.name if isinstance(file, Encoded) else file):
                if isinstance(file, Encoded):
                    return self._image(io.BytesIO(file.data), port)
                if not is_image(file):
                    return load_or_slice(formats.inspect(Path(file), key, port), port)
                formats.require_file(Path(file))
                with open(file, "rb") as stream:
                    return self._image(stream, port)
        except InputError as error:
            return error.bare()

    def _image(self, stream: IO[bytes], port: Port) -> Loaded:
        with tracing.span(f"decode {port.name}", "decode"):
            sample = load_image(stream, port)
        self.count("cpu")
        return sample
