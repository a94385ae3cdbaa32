"""Whether a clip is as long as its header says."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuflow.data import containers

#: Containers round their durations, and count the last frame's in or out.
_SLACK_SECONDS = 0.25
_SEARCHED_BYTES = 1 << 20
#: What an AVI states that was written to a pipe.
_STAND_IN_FRAMES = 1 << 30
#: What an AVI has in place of a dropped frame.
_DROPPED = re.compile(rb"\d\dd[bc]\0\0\0\0")


def ends_early(stream: Any, packets: int, last: Sequence[Any]) -> bool:
    """After so many packets, of which those are the ``last``."""
    latest = max((it.pts or it.dts or 0) + (it.duration or 0) for it in last)
    container, unit = stream.container, float(stream.time_base)
    form, seconds = container.format.name, latest * unit + _SLACK_SECONDS
    if form.startswith("mov"):
        return packets < len(stream.index_entries)
    is_file = os.path.isfile(container.name)
    if form == "avi" and is_file:
        dropped = _DROPPED.findall(_read(container, last[-1].pos + last[-1].size))
        return bool(seconds < (stream.frames - len(dropped)) * unit and stream.frames < _STAND_IN_FRAMES)
    if form == "flv" and is_file and (size := containers.stated_size(Path(container.name), form)):
        # The duration may be that of a longer sound.
        return bool(container.size < size and seconds < (container.duration or 0) / 1e6)
    if form == "asf" and is_file:
        return containers.is_cut_asf(Path(container.name))
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return bool(seconds < 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]))
    return False


def _read(container: Any, start: int) -> bytes:
    with Path(container.name).open("rb") as file:
        file.seek(start)
        return file.read(_SEARCHED_BYTES)
