"""Opens video and audio files with PyAV, which is imported when the first one is met."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

from gpuflow.data.images import picture
from gpuflow.errors import InputError, UsageError

#: A path, or what a file holds.
File: TypeAlias = Path | bytes

#: FFmpeg goes by a file's content, and a playlist in disguise could make it open other files or hosts.
#: These containers hold their own data.
CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,m4v,flv,live_flv,asf,ogg,"
    "wav,w64,aiff,caf,au,nistsphere,flac,wv,mp3,aac,loas,ac3,eac3,amr"
)
#: The options of a decoder that stops at damage.
STRICT = {"err_detect": "crccheck+explode"}
_ALLOWED = {"protocol_whitelist": "file,subfile", "format_whitelist": CONTAINERS}

# Which options apply shows only once FFmpeg knows the format, and where a URL leads.
warnings.filterwarnings("ignore", "The demuxer did not use", module=__name__)


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise UsageError("video and audio need PyAV: pip install 'gpuflow[media]'") from None
    return av


@contextlib.contextmanager
def opened(file: File, kind: str, part: range | None = None, **options: str) -> Iterator[Any]:
    """The file's main stream of ``video`` or ``audio``. Its decoder stops at damage, and conceals none.

    With ``part``, only those of its bytes are seen. ``options`` are the container's.
    """
    av = pyav()
    allowed = _ALLOWED | ({"protocol_whitelist": "none"} if isinstance(file, bytes) else {})
    try:
        found = container(_source(file, part), options | allowed)
    except av.PatchWelcomeError:
        example = ", such as some big-endian WAVs" * (kind == "audio")
        raise InputError(f"it is of a form that FFmpeg does not read{example}; convert it") from None
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise InputError(f"it is not {kind}, despite its name, or it is damaged or truncated") from None
    with found:
        yield main_stream(found, kind)


def container(source: Any, options: dict[str, str], **keywords: Any) -> Any:
    av = pyav()
    # Tags may be in any encoding. Later versions allow for that, and lack the keyword.
    tags = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    # To learn what streams there are, FFmpeg may decode a picture.
    limit = {"max_pixels": str(picture.most_pixels)}
    return av.open(source, options=limit, container_options=options, **keywords, **tags)


def main_stream(found: Any, kind: str) -> Any:
    stream = found.streams.best(kind)
    if stream is not None and stream.disposition & (cover := pyav().stream.Disposition.attached_pic):
        stream = next((it for it in found.streams.video if not it.disposition & cover), None)
    if stream is None or stream.codec_context is None:
        raise InputError(f"it holds no {kind} that can be decoded")
    stream.codec_context.options = dict(STRICT)
    return stream


def _source(file: File, part: range | None) -> str | IO[bytes]:
    if isinstance(file, bytes):
        return io.BytesIO(file[part.start : part.stop] if part else file)
    return (f"subfile,,start,{part.start},end,{part.stop},,:" if part else "") + str(file.absolute())


def content(file: File) -> IO[bytes]:
    return file.open("rb") if isinstance(file, Path) else io.BytesIO(file)


def container_of(stream: Any) -> str:
    """The first of FFmpeg's names for its format."""
    return str(stream.container.format.name.partition(",")[0])
