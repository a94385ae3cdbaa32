"""A camera's packets, as they arrive. Its thread does nothing else, so it never falls behind."""

from __future__ import annotations

import itertools
import math
import threading
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

from gpuflow.data import media
from gpuflow.data.video.codecs import Settings
from gpuflow.data.video.feed import UNTIMED, Feed, Silence
from gpuflow.data.video.frames import FrameMaker
from gpuflow.data.video.view import Crop, crop_of, orientation_of
from gpuflow.errors import InputError, notice

#: Of the packets that wait. Past it, they are dropped.
_MOST_BYTES = 256 << 20
_LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 2.0, 0.5


class Connection:
    """What decoding needs to know of a stream. It outlasts that."""

    def __init__(self, stream: Any, makers: Sequence[FrameMaker]) -> None:
        self.crop: Crop = crop_of(stream)
        self.makers = [it for it in makers if it.suits(stream, self.crop)]
        self.settings = Settings.of(stream.codec_context)
        self.unit = None if media.container_of(stream) in UNTIMED else float(stream.time_base)
        self.usual_duration = 1 / float(stream.guessed_rate or 30)
        self.aspect = stream.sample_aspect_ratio
        self.orientation = 1


class Arrival(NamedTuple):
    connection: Connection
    #: None at its end.
    packet: Any
    time: float
    #: How many packets just before it are lost.
    missed: int = 0


class Receiver:
    """A first connection that fails is an error. Any later one is made again."""

    def __init__(self, feed: Feed, makers: Sequence[FrameMaker], stopped: threading.Event) -> None:
        self._feed, self._makers, self._stopped = feed, makers, stopped
        self._waiting: deque[Arrival] = deque()
        self._changed = threading.Condition()
        self._nbytes = 0
        self._failure: Exception | None = None
        self._has_had_frames = self._is_lost = self._is_told = False
        # Python must wait for it at the exit: FFmpeg calls back into the interpreter while it reads.
        threading.Thread(target=self._run, name="gpuflow-camera", daemon=False).start()

    @property
    def has_more(self) -> bool:
        return bool(self._waiting)

    def take(self) -> Arrival | None:
        """None once it is stopped."""
        with self._changed:
            while not (self._waiting or self._failure or self._stopped.is_set()):
                self._changed.wait(0.05)
            if self._failure:
                raise self._failure
            if self._stopped.is_set():
                return None
            arrival = self._waiting.popleft()
            self._nbytes -= arrival.packet.size if arrival.packet else 0
            return arrival

    def skip_to_keyframe(self) -> None:
        """To the last that waits, if any does."""
        with self._changed:
            starts = [at for at, it in enumerate(self._waiting) if it.packet and it.packet.is_keyframe]
            if starts and starts[-1]:
                missed = self._remove(starts[-1])
                self._waiting[0] = self._waiting[0]._replace(missed=missed + self._waiting[0].missed)

    def _remove(self, count: int) -> int:
        """Gives the number of frames."""
        removed = [self._waiting.popleft() for _ in range(count)]
        self._nbytes -= sum(it.packet.size for it in removed if it.packet)
        return sum(it.missed + (it.packet is not None) for it in removed)

    def _run(self) -> None:
        av, pause, told = media.pyav(), 0.0, -math.inf
        while not self._stopped.wait(pause):
            try:
                with self._feed.opened(self._stopped, is_live=True) as stream:
                    self._receive(stream)
                cause = "it has ended"
            except av.FFmpegError as error:
                cause = "nothing comes" if isinstance(error, av.ExitError) else error.strerror
            except Exception as error:
                may_start_later = isinstance(error, Silence) and self._feed.scheme == "udp"
                if not (isinstance(error, InputError) and (self._has_had_frames or may_start_later)):
                    self._failure = error
                    return
                cause = error.message
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if self._is_lost else 0.1
            if not (self._is_lost or self._stopped.is_set()):
                # A URL that gives one picture at a time would fill the log.
                self._is_told, told = monotonic() > told + _QUIET_SECONDS, monotonic()
                if self._is_told:
                    what = "the connection is lost" if self._has_had_frames else "there is no frame yet"
                    notice(f"{self._feed.shown}: {what} ({cause}); trying again until there is one")
            self._is_lost = True

    def _receive(self, stream: Any) -> None:
        packets = itertools.takewhile(
            lambda it: it.size or it.dts is not None, stream.container.demux(stream)
        )
        connection = None
        try:
            for packet in (it for it in packets if it.size):
                if self._stopped.is_set():
                    return
                if connection or packet.is_keyframe:
                    connection = connection or self._connected(stream, packet)
                    self._put(Arrival(connection, packet, monotonic()))
        finally:
            if connection:
                self._put(Arrival(connection, None, monotonic()))

    def _connected(self, stream: Any, keyframe: Any) -> Connection:
        connection, own = Connection(stream, self._makers), stream.codec_context
        # Only the stream's own decoder is told of a turn.
        if media.container_of(stream) in ("mov", "matroska"):
            connection.orientation = max(
                map(orientation_of, [*own.decode(keyframe), *own.decode(None)]), default=1
            )
        if self._is_lost and self._is_told:
            notice(f"{self._feed.shown}: connected{' again' * self._has_had_frames}")
        self._has_had_frames, self._is_lost = True, False
        return connection

    def _put(self, arrival: Arrival) -> None:
        with self._changed:
            if self._nbytes > _MOST_BYTES:
                arrival = arrival._replace(missed=self._remove(len(self._waiting)))
            self._waiting.append(arrival)
            self._nbytes += arrival.packet.size if arrival.packet else 0
            self._changed.notify()
