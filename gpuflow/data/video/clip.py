"""The frames of one clip, in order, from several decoders at once."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from gpuflow.data import containers, media, registry
from gpuflow.data.background import Prefetched
from gpuflow.data.decoding import decoding_threads
from gpuflow.data.notices import notice_for_port
from gpuflow.data.video.frames import FrameMaker, Unsuited
from gpuflow.data.video.recordings import Recording, recordings_in
from gpuflow.data.video.session import Frame, session
from gpuflow.data.video.stretches import Damage, Share, Stretch
from gpuflow.data.video.view import Crop, crop_of
from gpuflow.errors import InputError

#: No GPU has more video engines.
_MOST_SESSIONS = 7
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


def frames_of(
    path: Path, makers: Sequence[FrameMaker], wanted: Callable[[int], bool]
) -> Generator[Frame, None, None]:
    """Recordings that were joined each start again, and their numbers and times are made to run on."""
    registry.require_file(path)
    with Recording(path).opened() as stream:
        form = media.container_of(stream)
        containers.refuse_joined(path, form)
        whole = _Plan.of(Recording(path), stream, makers)
    recordings = recordings_in(path) if form == "mpegts" else [whole.recording]

    def frames(recording: Recording, first: int) -> Generator[Frame, None, None]:
        return _frames(_Plan.of_part(recording, makers) if recording.part else whole, first, wanted)

    yield from _run_on([functools.partial(frames, it) for it in recordings], form)


def frames_of_stream(
    stream: Any, maker: FrameMaker, wanted: Callable[[int], bool]
) -> Generator[Frame, None, None]:
    """For one that is open, and cannot be opened again."""

    def frames(first: int) -> Generator[Frame, None, None]:
        recording: Any = SimpleNamespace(opened=lambda: contextlib.nullcontext(stream))
        groups = session(recording, Share(0, 1), crop_of(stream), maker, wanted, 1)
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
                    yield frame._replace(number=count, time=latest)
                    count, end = count + 1, latest + frame.duration
        except Damage as damage:
            raise InputError(f"the clip is damaged or truncated at {end:.3f} s ({damage})") from None
        except media.pyav().FFmpegError as error:
            raise InputError(f"FFmpeg cannot read its frame at {end:.3f} s ({error.strerror})") from None


class _Plan(NamedTuple):
    recording: Recording
    crop: Crop
    #: The makers to try, each with a number of sessions. The last is one decoder on the CPU.
    ways: list[tuple[FrameMaker, int]]

    @classmethod
    def of(cls, recording: Recording, stream: Any, makers: Sequence[FrameMaker]) -> _Plan:
        crop, seconds = crop_of(stream), (stream.container.duration or 0) / 1e6
        most = max(1, min(_MOST_SESSIONS, int(seconds / _SECONDS_A_SESSION)))
        ways = [
            (it, most if it.on_gpu else min(most, decoding_threads()))
            for it in makers
            if it.suits(stream, crop)
        ]
        return cls(recording, crop, list(dict.fromkeys([*ways, (makers[-1], 1)])))

    @classmethod
    def of_part(cls, recording: Recording, makers: Sequence[FrameMaker]) -> _Plan:
        try:
            with recording.opened() as stream:
                return cls.of(recording, stream, makers)
        except InputError:
            raise Damage("one of the recordings that are joined in it cannot be decoded") from None


def _frames(plan: _Plan, first: int, wanted: Callable[[int], bool]) -> Generator[Frame, None, None]:
    """Where one way fails, the next goes on from that stretch. The verdict of the last holds."""
    given, start, left_gpu = 0, Stretch(), False

    def is_wanted(number: int) -> bool:
        return number >= given and wanted(first + number)

    for way in plan.ways:
        maker, sessions = way
        shares = [Share(turn, sessions, start) for turn in range(sessions)]
        try:
            with _sessions(plan, shares, maker, is_wanted) as parts:
                for frame in _merged(parts, start) if sessions > 1 else parts[0]:
                    if frame.stretch != start.ordinal:
                        start = Stretch(frame.stretch, frame.number)
                    if frame.number >= given:
                        if left_gpu:
                            rest = f" from frame {first + given} on" * bool(first + given)
                            message = f"the GPU cannot decode {plan.recording.path}{rest}, so the CPU does"
                            notice_for_port(maker.port, "nvdec", message)
                            left_gpu = False
                        given = frame.number + 1
                        yield frame
            return
        except (Damage, InputError, Unsuited, _OutOfStep, media.pyav().FFmpegError):
            if way is plan.ways[-1]:
                raise
            left_gpu = left_gpu or maker.on_gpu


@contextlib.contextmanager
def _sessions(
    plan: _Plan, shares: Sequence[Share], maker: FrameMaker, wanted: Callable[[int], bool]
) -> Iterator[list[Iterator[Frame]]]:
    room = max(2, min(_SESSION_BYTES // maker.port.nbytes, _MOST_FRAMES))
    group = min(_GROUP_FRAMES, room // 2)
    with contextlib.ExitStack() as stack:
        groups = (session(plan.recording, it, plan.crop, maker.for_session(), wanted, group) for it in shares)
        started = [stack.enter_context(contextlib.closing(Prefetched(it, room // group))) for it in groups]
        yield list(map(itertools.chain.from_iterable, started))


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
