"""When frames are shown."""

from __future__ import annotations

from typing import Any

#: These have only the times at which frames are decoded, and FFmpeg guesses the others, out of order.
_UNTIMED = ("avi", "asf", "mpegvideo", "m4v")


def has_times(stream: Any) -> bool:
    return stream.container.format.name not in _UNTIMED


class Clock:
    """For the frames of one decoder, in seconds from the stream's start."""

    def __init__(self, stream: Any, first_packet: Any) -> None:
        self._unit, self._timed = float(stream.time_base), has_times(stream)
        self._usual, self._end = 1 / float(stream.guessed_rate or 30), 0.0
        start = first_packet.pts if stream.start_time is None else stream.start_time
        self._zero: int | None = (start or 0) if self._timed else None
        known = stream.start_time is not None and first_packet.dts is not None
        self._lead = max(first_packet.dts - stream.start_time, 0) if known else 0

    def show(self, frame: Any) -> tuple[float, float]:
        """Its time and its duration. Where times are stated, its packet may stand in for it."""
        time = self._end
        if (stamp := frame.pts if self._timed else frame.dts) is not None:
            if self._zero is None:  # that packet brought the frame out, and is later by the decoder's delay
                self._zero = stamp - self._lead - round(time / self._unit)
            time = (stamp - self._zero) * self._unit
        duration = self._timed * (frame.duration or 0) * self._unit or self._usual
        self._end = time + duration
        return time, duration

    def lies_beyond_a_gap(self, frame: Any) -> bool:
        if not self._timed or frame.pts is None:
            return False
        return bool((frame.pts - self._zero) * self._unit > self._end + self._usual / 2)
