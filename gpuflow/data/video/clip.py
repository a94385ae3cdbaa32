"""The frames of one clip, in order, from several decoders at once."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from gpuflow.data import media, registry
from gpuflow.data.background import Prefetched
from gpuflow.data.decoding import decoding_threads
from gpuflow.data.notices import notice_for_port
from gpuflow.data.video.frames import FrameMaker
from gpuflow.data.video.session import Frame, Share, session
from gpuflow.errors import InputError

#: No GPU has more video engines.
_MOST_SESSIONS = 7
_SECONDS_A_SESSION = 2
#: Sessions run side by side only as far as each can hold its whole stretch.
_SESSION_BYTES = 128 << 20
_MOST_FRAMES = 320
_GROUP_FRAMES = 4


class _OutOfStep(Exception):
    """A stretch had more or fewer frames than packets."""


def frames_of(
    path: Path, makers: Sequence[FrameMaker], wanted: Callable[[int], bool]
) -> Generator[Frame, None, None]:
    """Whatever the quick way cannot get past is done again by one decoder on the CPU, whose verdict holds."""
    registry.require_file(path)
    with media.opened(path, "video") as stream:
        maker = next(maker for maker in makers if maker.suits(stream))
        seconds = (stream.container.duration or 0) / 1e6
    most = _MOST_SESSIONS if maker.on_gpu else min(decoding_threads(), _MOST_SESSIONS)
    sessions = max(1, min(most, int(seconds / _SECONDS_A_SESSION)))
    given, stretch = 0, 0
    if maker.on_gpu or sessions > 1:
        with contextlib.suppress(InputError, _OutOfStep, media.pyav().FFmpegError):
            with _sessions(
                path, [Share(first, sessions) for first in range(sessions)], maker, wanted
            ) as parts:
                for frame in _merged(parts):
                    yield frame
                    given, stretch = frame.number + 1, frame.stretch
            return
    with _sessions(path, [Share(stretch, 1)], makers[-1], lambda n: n >= given and wanted(n)) as (rest,):
        for frame in rest:
            if maker.on_gpu and frame.number == given and not given:
                notice_for_port(maker.port, "nvdec", f"the GPU cannot decode {path}, so the CPU does")
            if frame.number >= given:
                yield frame


@contextlib.contextmanager
def _sessions(
    path: Path, shares: Sequence[Share], maker: FrameMaker, wanted: Callable[[int], bool]
) -> Iterator[list[Iterator[Frame]]]:
    room = max(2, min(_SESSION_BYTES // maker.port.nbytes, _MOST_FRAMES))
    group = min(_GROUP_FRAMES, room // 2)
    with contextlib.ExitStack() as stack:
        groups = (session(path, share, maker.for_session(), wanted, group) for share in shares)
        started = [stack.enter_context(contextlib.closing(Prefetched(it, room // group))) for it in groups]
        yield list(map(itertools.chain.from_iterable, started))


def _merged(parts: Sequence[Iterator[Frame]]) -> Iterator[Frame]:
    """Stretch by stretch, each from the session that has it."""
    heads: dict[int, Frame] = {}
    number = 0
    for stretch in itertools.count():
        turn = stretch % len(parts)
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
