"""JPEG and PNG files that need no conversion and no notice, known from a quick look at their headers."""

from __future__ import annotations

import functools
import re
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gpuflow.data.images import metadata, pillow
from gpuflow.ports import Port, subject
from gpuflow.tensor import Array

_BASELINE, _PROGRESSIVE, _HUFFMAN, _SCAN, _APP1, _ADOBE = 0xFFC0, 0xFFC2, 0xFFC4, 0xFFDA, 0xFFE1, 0xFFEE
#: Quantisation tables, the restart interval, comments, and the other application segments.
_IGNORED = frozenset({0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}) - {_APP1, _ADOBE}
_marker_and_length = struct.Struct(">2H").unpack_from
_END = re.compile(b"\xff\xd9")
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
#: Grey, 4:4:4, 4:2:2 and 4:2:0.
_USUAL_SAMPLING = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
_USUAL_NAMES = (b"\1", b"\1\2\3")
_USUAL_SIDES = range(16, 8193)
#: No transparency, animation, EXIF or text, which may hold an orientation.
_PNG_CHUNKS = {b"IHDR", b"IDAT", b"IEND", b"pHYs", b"sRGB", b"gAMA", b"cHRM", b"iCCP", b"tIME", b"bKGD"}
#: 8 bits of grey or RGB, not interlaced: by the end of the header, whether it is grey.
_PNG_KINDS = {b"\x08\0\0\0\0": True, b"\x08\2\0\0\0": False}
_LAST_FILTER = 4


class Plain(NamedTuple):
    height: int
    width: int
    grey: bool
    orientation: int
    #: A PNG. Each row has a byte in front that names its filter, and undoing those is left to the GPU.
    filtered: bool
    #: A JPEG of one scan in a common sampling of YCbCr, which nvJPEG decodes as libjpeg does.
    usual: bool

    @property
    def pixel_bytes(self) -> int:
        """Of what `decode_into` gives."""
        return 1 if self.grey else 3 if self.filtered else 4

    def decode_into(self, data: memoryview, pixels: Array) -> bool:
        """Other threads run meanwhile. False if it is damaged."""
        try:
            if self.filtered:
                return self._inflate(data, pixels)
            mode, stored = ("L", "L") if self.grey else ("RGBX", "RGB")
            image = Image.frombuffer(mode, (self.width, self.height), pixels, "raw", mode, 0, 1)  # type: ignore[arg-type]
            image.frombytes(data, "jpeg", stored, "")  # type: ignore[arg-type]
        except (*pillow.DAMAGE, zlib.error):
            return False
        return True

    def _inflate(self, data: memoryview, pixels: Array) -> bool:
        nbytes = self.height * (pitch := 1 + self.width * self.pixel_bytes)
        packed = b"".join(it[8:-4] for kind, it in metadata.png_chunks(data) if kind == b"IDAT")
        rows = zlib.decompressobj().decompress(packed, nbytes)
        pixels[: len(rows)] = np.frombuffer(rows, np.uint8)
        return len(rows) == nbytes and max(rows[::pitch]) <= _LAST_FILTER


def look(data: memoryview, port: Port) -> Plain | None:
    """None for any other file, which Pillow then reads or refuses in its ordinary way."""
    try:
        if data[0] == 0xFF and data[1] == 0xD8:
            return _jpeg(data, port)
        return _png(data) if data[:8] == metadata.PNG_SIGNATURE else None
    except (IndexError, struct.error):
        return None


def _jpeg(data: memoryview, port: Port) -> Plain | None:
    frame, baseline, tables, place = b"", False, False, 2
    info: dict[Any, bytes] = {}
    marker, length = _marker_and_length(data, place)
    while marker != _SCAN:
        if marker in _IGNORED:
            pass
        elif marker == _HUFFMAN:
            tables = True
        elif marker in (_BASELINE, _PROGRESSIVE) and not frame:
            frame, baseline = bytes(data[place + 4 : place + 2 + length]), marker == _BASELINE
        elif marker == _APP1:
            content = bytes(data[place + 4 : place + 2 + length])
            if content.startswith(metadata.EXIF):
                info.setdefault("exif", content)
            elif content.startswith(_XMP):
                info["xmp"] = content
        elif marker != _ADOBE or data[place + 15] != 1:
            return None
        marker, length = _marker_and_length(data, place := place + 2 + length)
    # nvJPEG reports success for a file that stops short of its end marker.
    ended = (data[-1] == 0xD9 and data[-2] == 0xFF) or _END.search(data, place)
    plain = _framed(frame, baseline and tables and data[place + 4] == frame[5]) if ended else None
    if not (plain and info):
        return plain
    (bare := Image.Image()).info = info
    return plain._replace(orientation=pillow.orientation_of(bare, port, subject(port)))


@functools.lru_cache(4096)
def _framed(frame: bytes, one_scan: bool) -> Plain | None:
    bits, height, width, components = struct.unpack_from(">BHHB", frame)
    if bits != 8 or frame[6::3] not in _USUAL_NAMES or not height * width:
        return None
    usual = one_scan and frame[7::3] in _USUAL_SAMPLING and height in _USUAL_SIDES and width in _USUAL_SIDES
    return Plain(height, width, components == 1, 1, False, usual)


def _png(data: memoryview) -> Plain | None:
    kinds = [kind for kind, _ in metadata.png_chunks(data)]
    if kinds[0] != b"IHDR" or kinds[-1] != b"IEND" or not _PNG_CHUNKS.issuperset(kinds):
        return None
    width, height, grey = (
        int.from_bytes(data[16:20]),
        int.from_bytes(data[20:24]),
        _PNG_KINDS.get(bytes(data[24:29])),
    )
    if grey is None or not height * width or zlib.crc32(data[12:29]) != int.from_bytes(data[29:33]):
        return None
    return Plain(height, width, grey, 1, True, False)
