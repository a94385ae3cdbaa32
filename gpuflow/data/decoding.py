"""Turns files into their ports' values. This decoder uses the CPU alone; a GPU's takes over what it can."""

from __future__ import annotations

import functools
import io
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import IO, NamedTuple, TypeAlias, TypeVar

from gpuflow import tracing
from gpuflow.data import registry, text
from gpuflow.data.arrays import load_image, load_item, load_or_slice
from gpuflow.data.formats.base import Stored, reading
from gpuflow.data.ragged import Ragged
from gpuflow.data.values import Encoded, Loaded, Sample
from gpuflow.data.video.frames import FrameMaker
from gpuflow.engines.tokenizers import Text
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.threads import cores

#: A path, or what an image file holds.
File: TypeAlias = str | Encoded

Result = TypeVar("Result")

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
    return isinstance(file, Encoded) or file.lower().endswith(registry.IMAGE_SUFFIXES)


def read_now(file: bytes | PurePath, port: Port) -> Encoded | Sample | InputError:
    """For a file that a program gives, and may then write again. An image is left for a `Decoder`."""
    if isinstance(file, bytes):
        if len(port.shape) < 2:
            return InputError(
                f"input '{port.name}' is no image, so it takes no bytes; give an array or a pathlib.Path"
            )
        return Encoded(file, f"input '{port.name}'")
    path = os.fspath(file)

    def content() -> Encoded:
        with _open(path) as stream:
            return Encoded(stream.read(), path)

    return _attempt(path, content) if is_image(path) else _array(path, None, port, load_item)


def _array(
    path: str, key: str | None, port: Port, load: Callable[[Stored, Port], Result]
) -> Result | InputError:
    return _attempt(path, lambda: load(registry.inspect(Path(path), key, port), port))


def _attempt(name: str, work: Callable[[], Result]) -> Result | InputError:
    try:
        with reading(name):
            return work()
    except InputError as error:
        return error.bare()


def _open(path: str) -> IO[bytes]:
    registry.require_file(Path(path))
    return open(path, "rb")


class Decoder:
    """Any number of threads may use it at once."""

    def __init__(self, defers: bool = False) -> None:
        #: A table's texts and images are left as they are, for workers that have decoders of their own.
        self.defers = defers
        #: How many texts have been cut.
        self.truncated = 0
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

    def tokenise(self, texts: Sequence[Text], port: Port) -> tuple[Ragged, dict[int, InputError]]:
        """With the error of each text that has no tokens for a reason, by its position."""
        with tracing.span(f"tokenise {port.name}", "decode", len(texts)):
            rows, errors, truncated = text.tokenise(texts, port)
        self.count_truncated(truncated)
        return rows, errors

    def count_truncated(self, number: int) -> None:
        with self._counting:
            self.truncated += number

    def frame_makers(self, port: Port) -> list[FrameMaker]:
        """The ways to decode a clip for the port, the best first."""
        return [FrameMaker(port)]

    def count(self, processor: str, number: int = 1) -> None:
        with self._counting:
            self.counts[processor] += number

    def close(self) -> None:
        self._pool.shutdown()

    def _load(self, file: File, port: Port, key: str | None) -> Loaded:
        if isinstance(file, str) and not is_image(file):
            return _array(file, key, port, load_or_slice)
        return _attempt(file.name if isinstance(file, Encoded) else file, lambda: self._image(file, port))

    def _image(self, file: File, port: Port) -> Sample:
        with (
            io.BytesIO(file.data) if isinstance(file, Encoded) else _open(file) as stream,
            tracing.span(f"decode {port.name}", "decode"),
        ):
            sample = load_image(stream, port)
        self.count("cpu")
        return sample
