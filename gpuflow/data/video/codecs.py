"""Decoders that belong to no stream, and so can go from one clip to the next."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpuflow.data import media

#: Each holds the GPU's memory for a score of frames.
_MOST_IDLE = 8


class Settings(NamedTuple):
    """All that a decoder is told before its first packet. Most are attributes of FFmpeg's."""

    name: str
    is_strict: bool
    extradata: bytes | None
    width: int
    height: int
    colorspace: int
    color_range: int
    color_trc: int
    color_primaries: int
    reorder_depth: int
    sample_aspect_ratio: Any

    @classmethod
    def of(cls, codec: Any, is_strict: bool = True) -> Settings:
        return cls(codec.name, is_strict, *(getattr(codec, it) for it in cls._fields[2:]))

    def create(self, hwaccel: Any = None) -> Any:
        codec = media.pyav().CodecContext.create(self.name, "r", hwaccel)
        for name, value in zip(self._fields[2:], self[2:], strict=True):
            if value is not None:
                setattr(codec, name, value)
        return prepared(codec, self.is_strict, int(hwaccel is not None))


def prepared(codec: Any, is_strict: bool, threads: int) -> Any:
    """With 0 threads, FFmpeg chooses."""
    codec.options = dict(media.STRICT) if is_strict else {}
    codec.flags |= media.pyav().codec.context.Flags.unaligned  # or it leaves some of a crop at the left
    codec.thread_type = "SLICE"  # threads for whole frames would report damage late
    codec.thread_count = threads
    return codec


class Loan:
    def __init__(self, codec: Any) -> None:
        self.codec = codec
        #: Its user says so once it has given its last frame, and has been told nothing beyond its settings.
        self.is_clean = False


class IdleCodecs:
    """Those of one GPU, where making one takes as long as decoding 25 frames, and no two are made at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[Settings, Any]] = []

    @contextlib.contextmanager
    def lend(self, settings: Settings, hardware: Callable[[], Any]) -> Iterator[Loan]:
        with self._lock:
            at = next((at for at, it in enumerate(self._idle) if it[0] == settings), None)
            codec = None if at is None else self._idle.pop(at)[1]
        loan = Loan(codec or settings.create(hardware()))
        yield loan
        now = Settings.of(loan.codec, settings.is_strict)
        if loan.is_clean and now._replace(sample_aspect_ratio=settings.sample_aspect_ratio) == settings:
            loan.codec.flush_buffers()
            with self._lock:
                self._idle.insert(0, (settings, loan.codec))
                oldest, self._idle[_MOST_IDLE:] = self._idle[_MOST_IDLE:], []
            del oldest  # outside the lock

    def close(self) -> None:
        self._idle = []
