"""The frames of a URL or a FIFO, as the items of an input."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Generator
from queue import Full, Queue

from gpuflow.data import media
from gpuflow.data.background import Prefetched
from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Origin, Record
from gpuflow.data.sources.protocol import Records, Source, Spans
from gpuflow.data.values import Resident
from gpuflow.data.video.camera import Camera
from gpuflow.data.video.clip import frames_of_stream
from gpuflow.data.video.feed import Feed
from gpuflow.data.video.frames import FrameMaker
from gpuflow.data.video.receiver import Receiver
from gpuflow.data.video.session import Frame
from gpuflow.errors import InputError, Location
from gpuflow.ports import Port

_FRAMES_AHEAD = 4


class FeedSource(Source):
    """Unless it is a camera, it gives every frame, and ends as a clip does."""

    file_holds = "stretch"
    live = timed = True
    noun = "from video"

    def __init__(self, feed: Feed, port: Port, every: int, is_camera: bool) -> None:
        media.pyav()
        self._feed, self._port, self._every, self.is_camera = feed, port, every, is_camera
        self._stopped = threading.Event()
        self._camera: Camera | None = None

    @property
    def dropped(self) -> int:
        return self._camera.dropped if self._camera else 0

    def has(self, count: int) -> bool:
        return not self.is_camera

    def stop(self) -> None:
        self._stopped.set()

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        (span,), name, shown = spans, self._port.name, self._feed.shown
        stopped = self._stopped
        frames = self._from_camera(decoder) if self.is_camera else self._whole()
        index, end = 0, 0.0
        try:
            for frame in itertools.islice((it for it in frames if it.value), len(span)):
                if isinstance(frame.value, InputError):
                    frame.value.location = Location(shown)
                else:
                    decoder.count("gpu" if isinstance(frame.value, Resident) else "cpu")
                times = frame.time, frame.time, frame.duration * self._every
                yield Record(Origin(index, shown, frame.number, *times, frame.aspect), {name: frame.value})
                index, end = index + 1, frame.time + frame.duration
            if not (index or self.is_camera):
                raise InputError("it has no frames")
        except InputError as error:
            error.location = Location(shown)
            if not index:
                raise
            yield Record(Origin(index, shown, index * self._every, end, end), {name: error.bare()})
        finally:
            stopped.set()
            frames.close()
            self._stopped = threading.Event()

    def _from_camera(self, decoder: Decoder) -> Generator[Frame, None, None]:
        self._camera = Camera(
            Receiver(self._feed, decoder.frame_makers(self._port), self._stopped), self._every
        )
        # A GPU's decoder belongs to one thread.
        with contextlib.closing(Prefetched(self._camera.frames(), 0)) as frames:
            try:
                yield from iter(frames.__next__, None)
            finally:
                self._stopped.set()

    def _whole(self) -> Generator[Frame, None, None]:
        """Its thread may be waiting for the other end, so only the interpreter's exit waits for that."""
        ahead, stopped = Queue[Frame | Exception | None](_FRAMES_AHEAD), self._stopped

        def put(found: Frame | Exception | None) -> bool:
            while not stopped.is_set():
                with contextlib.suppress(Full):
                    ahead.put(found, timeout=0.1)
                    return True
            return False

        def read() -> None:
            try:
                with self._feed.opened(stopped, is_live=False) as stream:
                    frames = frames_of_stream(
                        stream, FrameMaker(self._port), lambda it: it % self._every == 0
                    )
                    with contextlib.closing(frames):
                        all(map(put, frames))
                put(None)
            except Exception as error:
                put(error)

        threading.Thread(target=read, name="gpuflow-feed", daemon=False).start()
        while (found := ahead.get()) is not None:
            if isinstance(found, Exception):
                raise found
            yield found
