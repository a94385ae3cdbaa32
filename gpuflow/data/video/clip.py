"""The frames of one clip, in order, from several decoders at once."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow.data import containers, media, registry
from gpuflow.data.background import Prefetched
from gpuflow.data.decoding import decoding_threads
from gpuflow.data.notices import notice_for_port
from gpuflow.data.video.frames import FrameMaker, Unsuited
from gpuflow.data.video.recordings import Recording, recordings_in
from gpuflow.data.video.session import Frame, session
from gpuflow.data.video.stretches import Damage, Share, Stretch
from gpuflow.data.video.thinning import Unforeseen, can_thin
from gpuflow.data.video.view import Crop, crop_of
from gpuflow.errors import InputError

#: No GPU has more video engines.
MOST_SESSIONS = 7
_SECONDS_A_SESSION = 2
#: Sessions run side by side only as far as each can hold its whole stretch.
_SESSION_BYTES = 128 << 20
_MOST_FRAMES = 320
_GROUP_FRAMES = 4
#: In seconds. Where MPEG's clock goes far back, FFmpeg takes it to have run over, and adds a day.
_LONGEST_PAUSE = 3600
#: A step back of no more is a time that FFmpeg has guessed wrongly, and later ones are right again.
_JITTER = 0.25


class _OutOfStep(Exception):
    """A stretch had more or fewer frames than packets."""


class Clip:
    """Making one reads its header. It is one of so many ``clips``, of which every so many frames are kept."""

    def __init__(self, path: Path, makers: Sequence[FrameMaker], every: int, clips: int) -> None:
        registry.require_file(path)
        self._plan_of = functools.partial(_Plan.of, makers=makers, every=every, clips=clips)
        with contextlib.ExitStack() as stack:
            self._stream = stream = stack.enter_context(Recording(path).opened())
            self._form = media.container_of(stream)
            containers.refuse_joined(path, self._form)
            self._whole = self._plan_of(Recording(path), stream)
            self._recordings = recordings_in(path) if self._form == "mpegts" else [self._whole.recording]
            # Opening takes as long as decoding 30 frames, so the first session goes on with this stream.
            self._open = stack.pop_all()
        self._begun: _Decoding | None = None
        #: How many decoders it takes at once.
        self.sessions = self._whole.ways[0].sessions

    def begin(self) -> None:
        """Starts decoding before its turn, with all of the frames that are kept."""
        if len(self._recordings) == 1:
            self._begun = _Decoding(self._whole, 0, 0, self._stream)

    def frames(self, start: int) -> Generator[Frame, None, None]:
        """Those that are kept have a value, from the number ``start`` on.

        Recordings that were joined each start again, and their numbers and times are made to run on.
        """

        def frames(recording: Recording, first: int) -> Generator[Frame, None, None]:
            if recording.part:
                return _Decoding(self._plan_of_part(recording), first, start).frames()
            self._begun = self._begun or _Decoding(self._whole, first, start, self._stream)
            return self._begun.frames()

        return _run_on([functools.partial(frames, it) for it in self._recordings], self._form)

    def close(self) -> None:
        if self._begun:
            self._begun.close()
        self._open.close()

    def _plan_of_part(self, recording: Recording) -> _Plan:
        try:
            with recording.opened() as stream:
                return self._plan_of(recording, stream)
        except InputError:
            raise Damage("one of the recordings that are joined in it cannot be decoded") from None


def frames_of_stream(
    stream: Any, maker: FrameMaker, wanted: Callable[[int], bool]
) -> Generator[Frame, None, None]:
    """For one that is open, and cannot be opened again."""

    def frames(first: int) -> Generator[Frame, None, None]:
        groups = session(
            lambda: contextlib.nullcontext(stream), Share(0, 1), crop_of(stream), maker, wanted, 1
        )
        try:
            yield from next(groups, ())
        except Damage:
            if form == "mov":
                raise InputError(
                    "it is damaged; or it is an MP4 with its index at the end, and this source cannot "
                    "go back from there. Download it, or save it with FFmpeg's -movflags +faststart"
                ) from None
            raise
        yield from itertools.chain.from_iterable(groups)

    return _run_on([frames], form := media.container_of(stream))


def _run_on(
    recordings: Sequence[Callable[[int], Generator[Frame, None, None]]], form: str
) -> Generator[Frame, None, None]:
    """Each is given the number of its first frame."""
    leap = _LONGEST_PAUSE if form in ("mpegts", "mpeg") else math.inf
    count, end = 0, 0.0
    for recording in recordings:
        first, latest, shift = count, -math.inf, end
        try:
            with contextlib.closing(recording(first)) as frames:
                for frame in frames:
                    if count > first and not latest - _JITTER <= frame.time + shift < end + leap:
                        shift = end - frame.time
                    latest = end if frame.time + shift < latest else frame.time + shift
                    yield Frame(count, frame.stretch, latest, *frame[3:])
                    count, end = count + 1, latest + frame.duration
        except Damage as damage:
            raise InputError(f"the clip is damaged or truncated at {end:.3f} s ({damage})") from None
        except media.pyav().FFmpegError as error:
            raise InputError(f"FFmpeg cannot read its frame at {end:.3f} s ({error.strerror})") from None


class _Way(NamedTuple):
    maker: FrameMaker
    sessions: int
    #: It decodes only what the frames that are kept need.
    thins: bool = False


class _Plan(NamedTuple):
    recording: Recording
    crop: Crop
    every: int
    #: In the order in which they are tried. The last is one decoder on the CPU, for every frame.
    ways: list[_Way]

    @classmethod
    def of(
        cls, recording: Recording, stream: Any, makers: Sequence[FrameMaker], every: int, clips: int
    ) -> _Plan:
        crop, seconds = crop_of(stream), (stream.container.duration or 0) / 1e6
        most = max(1, min(MOST_SESSIONS, int(seconds / _SECONDS_A_SESSION)))
        # One decoder can be ahead by all of such a clip, so others had better take the next ones.
        if seconds * float(stream.guessed_rate or math.inf) / every <= _room(makers[0]):
            most = min(most, -(-MOST_SESSIONS // clips))
        ways = [
            _Way(it, most if it.on_gpu else min(most, decoding_threads()), thins)
            for it in makers
            if it.suits(stream, crop)
            for thins in (every > 1 and can_thin(stream), False)
        ]
        return cls(recording, crop, every, list(dict.fromkeys([*ways, _Way(makers[-1], 1)])))


def _room(maker: FrameMaker) -> int:
    """How many frames a session may be ahead."""
    return max(2, min(_SESSION_BYTES // maker.port.nbytes, _MOST_FRAMES))


class _Decoding:
    """Of a recording whose first frame has the number ``first`` in its clip. It starts at once.

    Frames before ``start`` are decoded like the rest, so that damage counts alike, but are not wanted.
    """

    def __init__(self, plan: _Plan, first: int, start: int, stream: Any = None) -> None:
        self._plan, self._first, self._start, self._given = plan, first, start, 0
        self._running = contextlib.ExitStack()
        self._parts = self._sessions(plan.ways[0], Stretch(), stream)

    def frames(self) -> Generator[Frame, None, None]:
        """Where one way fails, the next goes on from that stretch. The verdict of the last holds."""
        ways, start, left_gpu = self._plan.ways, Stretch(), False
        for way in ways:
            try:
                with self._running:
                    parts = self._parts if way is ways[0] else self._sessions(way, start)
                    for frame in _merged(parts, start) if way.sessions > 1 else parts[0]:
                        if frame.stretch != start.ordinal:
                            start = Stretch(frame.stretch, frame.number)
                        if frame.number >= self._given:
                            if left_gpu and not way.maker.on_gpu:
                                self._report_change(way.maker)
                                left_gpu = False
                            self._given = frame.number + 1
                            yield frame
                return
            except (Damage, InputError, Unsuited, Unforeseen, _OutOfStep, media.pyav().FFmpegError):
                if way is ways[-1]:
                    raise
                left_gpu = left_gpu or way.maker.on_gpu

    def close(self) -> None:
        self._running.close()

    def _report_change(self, maker: FrameMaker) -> None:
        rest = f" from frame {number} on" if (number := self._first + self._given) else ""
        message = f"the GPU cannot decode {self._plan.recording.path}{rest}, so the CPU does"
        notice_for_port(maker.port, "nvdec", message)

    def _is_kept(self, number: int) -> bool:
        return (self._first + number) % self._plan.every == 0

    def _is_wanted(self, number: int) -> bool:
        return number >= self._given and self._first + number >= self._start and self._is_kept(number)

    def _sessions(self, way: _Way, start: Stretch, stream: Any = None) -> list[Iterator[Frame]]:
        plan, room, kept = self._plan, _room(way.maker), self._is_kept if way.thins else None
        group, parts = min(_GROUP_FRAMES, room // 2), list[Iterator[Frame]]()
        for turn in range(way.sessions):
            share, maker = Share(turn, way.sessions, start), way.maker.for_session()
            opened: Any = (
                plan.recording.opened if turn or stream is None else lambda: contextlib.nullcontext(stream)
            )
            groups = session(opened, share, plan.crop, maker, self._is_wanted, group, kept)
            ahead = self._running.enter_context(contextlib.closing(Prefetched(groups, room // group)))
            parts.append(itertools.chain.from_iterable(ahead))
        return parts


def _merged(parts: Sequence[Iterator[Frame]], start: Stretch) -> Iterator[Frame]:
    """Stretch by stretch, each from the session that has it."""
    heads: dict[int, Frame] = {}
    number = start.frame
    for stretch in itertools.count(start.ordinal):
        turn = (stretch - start.ordinal) % len(parts)
        frame = heads.pop(turn, None) or next(parts[turn], None)
        if frame is None and not heads and not any(next(part, None) for part in parts):
            return
        if frame is None or frame.stretch != stretch:
            raise _OutOfStep
        while frame and frame.stretch == stretch:
            if frame.number != number:
                raise _OutOfStep
            yield frame
            number, frame = number + 1, next(parts[turn], None)
        if frame:
            heads[turn] = frame
