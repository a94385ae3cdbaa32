"""PNG and JPEG files without the metadata for which Pillow would refuse their pixels."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import TypeVar

Data = TypeVar("Data", bytes, memoryview)

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
JPEG_START = b"\xff\xd8"
_START_OF_SCAN, _COMMENT = 0xDA, 0xFE
_APPLICATIONS = range(0xE0, 0xF0)
#: The segments that say which colours the samples are, with the length that each has at least.
_JPEG_COLOURS = {b"JFIF\0": 14, b"Adobe": 12}
EXIF = b"Exif\0\0"


def png_chunks(data: Data) -> Iterator[tuple[bytes, Data]]:
    """Each one's kind and all its bytes, of which the content is ``[8:-4]``."""
    start = len(PNG_SIGNATURE)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        yield kind, data[start : start + length + 12]
        start += length + 12


def stripped(data: bytes) -> tuple[bytes, bytes]:
    """The file with only what its pixels need, and its EXIF, which may turn them."""
    if data.startswith(PNG_SIGNATURE):
        chunks = list(png_chunks(data))
        kept = b"".join(chunk for kind, chunk in chunks if kind in _PNG_PIXELS)
        return PNG_SIGNATURE + kept, next((chunk[8:-4] for kind, chunk in chunks if kind == b"eXIf"), b"")
    return _stripped_jpeg(data) if data.startswith(JPEG_START) else (data, b"")


def _stripped_jpeg(data: bytes) -> tuple[bytes, bytes]:
    kept, exif, start = [JPEG_START], b"", len(JPEG_START)
    while start + 4 <= len(data):
        fill, marker, length = struct.unpack_from(">BBH", data, start)
        if fill != 0xFF or marker == _START_OF_SCAN:
            break
        if marker == 0xFF:
            start += 1
            continue
        segment = data[start : start + length + 2]
        content, start = segment[4:], start + length + 2
        if content.startswith(EXIF):
            exif = exif or content
        gives_colours = len(content) >= _JPEG_COLOURS.get(content[:5], len(segment))
        if gives_colours or not (marker in _APPLICATIONS or marker == _COMMENT):
            kept.append(segment)
    return b"".join([*kept, data[start:]]), exif
