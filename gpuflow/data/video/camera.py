"""A camera's frames. They are decoded when they are asked for, and dropped if they are late by then."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Generator, Iterator
from time import monotonic
from typing import Any

from gpuflow import tracing
from gpuflow.data import media
from gpuflow.data.notices import notice_for_port
from gpuflow.data.video.colours import report_guess
from gpuflow.data.video.frames import FrameMaker, Unsuited
from gpuflow.data.video.receiver import Arrival, Connection, Receiver
from gpuflow.data.video.session import Frame
from gpuflow.data.video.units import Units
from gpuflow.data.video.view import View, orientation_of

#: A frame that has waited so long shows that the pipeline has fallen behind. A shorter hitch loses nothing.
_LATE_SECONDS = 1.0
#: From then on only the newest frame is taken, until so many in a row have been the newest.
_RECOVERING_FRAMES = 30
#: Where the camera's clock leaps further from this machine's, it is set anew.
_LEAP_SECONDS = 5.0
#: No codec holds more frames back. Packets past that gave none, as the second field of a frame does not.
_MOST_HELD = 17


class Camera:
    """Frames are numbered from the run's first, dropped ones included. Every ``every``-th is wanted."""

    def __init__(self, receiver: Receiver, every: int) -> None:
        self._receiver, self._every = receiver, every
        self.dropped = self._number = 0
        self._recovering = 0
        #: When the first frame arrived; when the run got under way; and the last frame's time.
        self._origin = self._under_way = self._latest = -1.0
        #: From the present connection's times to the run's.
        self._shift: float | None = None
        #: When each packet came that the codec still holds.
        self._held: deque[float] = deque(maxlen=_MOST_HELD)

    def frames(self) -> Generator[Frame, None, None]:
        """On one thread."""
        arrival = self._receiver.take()
        while arrival:
            self._shift = None
            arrival = yield from self._decoded(arrival)

    def _decoded(self, first: Arrival) -> Generator[Frame, None, Arrival | None]:
        """As far as one decoder goes. Returns what comes after that."""
        av, connection, maker = media.pyav(), first.connection, first.connection.makers[0].for_session()
        arrival: Arrival | None = first
        has_decoded, needs_keyframe = False, True
        with maker.decoder(connection.settings) as loan:
            codec, units = loan.codec, Units(loan.codec)
            while arrival and arrival.connection is connection:
                packet = arrival.packet
                if arrival.missed or (packet and packet.is_corrupt):
                    self._start_over(codec, arrival.missed)
                    needs_keyframe = True
                if packet and needs_keyframe and (packet.is_corrupt or not packet.is_keyframe):
                    self._drop(1)
                elif packet or not needs_keyframe:
                    self._held += [arrival.time] * bool(packet)
                    try:
                        if maker.on_gpu and packet and packet.is_keyframe and units.has_no_colours(packet):
                            raise Unsuited
                        yield from self._frames_from(codec, packet, connection, maker)
                        has_decoded, needs_keyframe = True, False
                    except (Unsuited, av.FFmpegError) as error:
                        self._start_over(codec, 0)
                        needs_keyframe = True
                        if maker.on_gpu and (isinstance(error, Unsuited) or not has_decoded):
                            notice_for_port(
                                maker.port, "nvdec", "the GPU cannot decode the camera, so the CPU does"
                            )
                            del connection.makers[0]
                            return self._receiver.take()
                        message = "the camera has sent a damaged frame; those up to a keyframe are dropped"
                        notice_for_port(maker.port, "damage", message)
                if self._recovering:
                    self._receiver.skip_to_keyframe()
                arrival = self._receiver.take()
            if arrival:
                self._start_over(codec, 0)
        return arrival

    def _frames_from(
        self, codec: Any, packet: Any, connection: Connection, maker: FrameMaker
    ) -> Iterator[Frame]:
        with tracing.span(f"decode {maker.port.name}", "decode"):
            found = codec.decode(packet)
        for pixels in found:
            arrived, frame = self._held[0] if self._held else monotonic(), None
            time = self._time_of(pixels, arrived, connection)
            if self._number % self._every == 0 and not (pixels.is_corrupt or self._is_late(arrived)):
                report_guess(pixels, maker.port)
                aspect = float(connection.aspect or codec.sample_aspect_ratio or 1)
                view = View(connection.crop, aspect, max(connection.orientation, orientation_of(pixels)))
                duration = (connection.unit or 0) * pixels.duration or connection.usual_duration
                (value,) = maker.make([(pixels, view)])
                frame = Frame(self._number, 0, time, duration, view.aspect_in(pixels, maker.port), value)
            with contextlib.suppress(IndexError):
                self._held.popleft()
            if not frame:
                self._drop(1)
                continue
            self._number += 1
            yield frame
            if self._under_way < 0:
                self._under_way = monotonic()

    def _is_late(self, arrived: float) -> bool:
        """What came while decoders were starting is not the pipeline's doing."""
        if not self._receiver.has_more or self._under_way < 0:
            self._recovering = max(self._recovering - 1, 0)
            return False
        if self._recovering or monotonic() - max(arrived, self._under_way) > _LATE_SECONDS:
            self._recovering = _RECOVERING_FRAMES
        return bool(self._recovering)

    def _time_of(self, pixels: Any, arrived: float, connection: Connection) -> float:
        """In seconds from the first frame. It runs on across connections, with the gaps that there were."""
        self._origin = arrived if self._origin < 0 else self._origin
        time = arrived - self._origin
        if connection.unit and pixels.pts is not None:
            own = pixels.pts * connection.unit
            if (
                self._shift is None
                or own + self._shift < self._latest
                or abs(own + self._shift - time) > _LEAP_SECONDS
            ):
                self._shift = max(time, self._latest + connection.usual_duration) - own
            time = own + self._shift
        self._latest = max(time, self._latest)
        return self._latest

    def _start_over(self, codec: Any, missed: int) -> None:
        codec.flush_buffers()
        self._drop(len(self._held) + missed)
        self._held.clear()

    def _drop(self, count: int) -> None:
        """Only those count that were wanted."""
        start, self._number = self._number, self._number + count
        self.dropped += len(range(start + -start % self._every, self._number, self._every))
