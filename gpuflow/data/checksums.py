"""The checksum of Ogg's pages and of a transport stream's tables."""

from __future__ import annotations

import zlib

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def crc32(data: bytes, *, inverted_start: bool) -> int:
    """It is zlib's with the bits in the other order, and its result is not inverted."""
    mirrored = zlib.crc32(data.translate(_MIRRORED), 0 if inverted_start else 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4).translate(_MIRRORED), "little")
