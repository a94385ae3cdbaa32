"""Transport streams that were joined. FFmpeg follows one track, and passes over its successor."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from gpuflow.data import media
from gpuflow.errors import InputError


def require_one_recording(file: media.File, stream: Any, tracks: Mapping[int, range]) -> None:
    """``tracks`` says, by their ids, where in the file the packets of sound began that FFmpeg has given."""
    if not (own := tracks.get(stream.id)):
        return
    beside = {name for name, it in tracks.items() if it.start < own.stop and own.start < it.stop}
    if (tracks.keys() | _tracks_from(file, own.stop)) - beside:
        raise InputError("it was joined from recordings whose sound has different PIDs; give them one by one")


def _tracks_from(file: media.File, start: int) -> set[int]:
    """PyAV shows only those that it has met while opening."""
    with media.content(file) as content:
        rest = range(start, content.seek(0, os.SEEK_END))
    with contextlib.suppress(InputError, OSError), media.opened(file, "audio", part=rest) as stream:
        return {it.id for it in stream.container.streams.audio if it.start_time is not None}
    return set()
