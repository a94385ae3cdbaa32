"""Opens video and audio files with PyAV, which is imported when the first one is met."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuflow.errors import InputError, UsageError

#: FFmpeg goes by a file's content, and a playlist in disguise could make it open other files or hosts.
#: These containers hold their own data.
_CONTAINERS = (
    *("mov", "matroska", "avi", "mpegts", "mpeg", "mpegvideo", "m4v", "flv", "live_flv", "asf", "ogg"),
    *(
        "wav",
        "w64",
        "aiff",
        "caf",
        "au",
        "nistsphere",
        "flac",
        "wv",
        "mp3",
        "aac",
        "loas",
        "ac3",
        "eac3",
        "amr",
    ),
)
_ALLOWED = {"protocol_whitelist": "file", "format_whitelist": ",".join(_CONTAINERS)}


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise UsageError("video and audio need PyAV: pip install 'gpuflow[media]'") from None
    return av


@contextlib.contextmanager
def opened(path: Path, kind: str, hwaccel: Any = None) -> Iterator[Any]:
    """The file's main stream of ``video`` or ``audio``. Its decoder stops at damage, and conceals none."""
    av = pyav()
    # Tags may be in any encoding. Later versions allow for that, and lack the keyword.
    tags = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    try:
        container = av.open(str(path.absolute()), container_options=_ALLOWED, hwaccel=hwaccel, **tags)
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise InputError(f"it is not {kind}, despite its name, or it is damaged or truncated") from None
    with container:
        stream = container.streams.best(kind)
        if stream is None or stream.codec_context is None:
            raise InputError(f"it holds no {kind} that can be decoded")
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
        yield stream
