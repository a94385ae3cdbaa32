"""What a TIFF's tags say of its samples, where Pillow blurs that or misreads them without a word."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from gpuflow.errors import InputError
from gpuflow.tensor import DType

#: By SampleFormat.
_KINDS = {1: "uint", 2: "int", 3: "float"}
_SEPARATE_PLANES = 2
_WHITE_IS_ZERO = 0
_PREMULTIPLIED = (1,)
#: Pillow's names for layouts that it unpacks as big-endian, although libtiff has put them in native order.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def _first(tags: Mapping[int, Any], tag: int) -> Any:
    """Of the first channel. 1 is the default of each tag that is asked for."""
    value = tags.get(tag, 1)
    return value[0] if isinstance(value, tuple) else value


def bits(image: Image.Image) -> int:
    """Of a sample; 0 for an image that is no TIFF."""
    return _first(image.tag_v2, Tag.BitsPerSample) if isinstance(image, TiffImagePlugin.TiffImageFile) else 0


def sample_type(image: TiffImagePlugin.TiffImageFile) -> DType | None:
    """Of grey that is not uint8."""
    kind = _KINDS[_first(image.tag_v2, Tag.SampleFormat)]
    if not image.mode.startswith(("I", "F")):
        return np.dtype(np.int8) if (image.mode, kind) == ("L", "int") else None
    return np.dtype(f"{kind}{32 if bits(image) > 16 else 16}")


def mend_byte_order(image: TiffImagePlugin.TiffImageFile) -> None:
    """Call it before loading."""
    tiles: list[Any] = image.tile
    for index, tile in enumerate(tiles):
        if tile.codec_name == "libtiff" and (layout := _NATIVE.get(tile.args[0])):
            tiles[index] = tile._replace(args=(layout, *tile.args[1:]))


def stays_negative(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Pillow turns a picture whose 0 is white into one whose 0 is black, but only up to 8 bits."""
    return bits(image) > 8 and _first(image.tag_v2, Tag.PhotometricInterpretation) == _WHITE_IS_ZERO


def check_planes(image: TiffImagePlugin.TiffImageFile, what: str) -> None:
    """Pillow reads each uncompressed plane as if it were laid out like the image that it fills."""
    tags = image.tag_v2
    if _first(tags, Tag.PlanarConfiguration) != _SEPARATE_PLANES or image.info.get("compression") != "raw":
        return
    width = {"1": 1, "I": 32, "F": 32}.get(image.mode, 8)
    if (
        bits(image) != width
        or (width == 32 and tags.prefix != b"II")
        or (width != 32 and _first(tags, Tag.PhotometricInterpretation) == _WHITE_IS_ZERO)
        or _first(tags, Tag.FillOrder) != 1
        or image.mode in ("LA", "PA")
        or tags.get(Tag.ExtraSamples) == _PREMULTIPLIED
    ):
        raise InputError(
            f"{what} is an uncompressed TIFF with {_samples(tags)} in separate planes, which cannot be "
            "decoded; save it with interleaved channels, or as .npy"
        )


def why_misread(file: IO[bytes]) -> str | None:
    """Pillow takes this header for a classic TIFF's, and fails in a way that depends on its version."""
    file.seek(0)
    if file.read(4) == b"MM\0+":
        return "it is a big-endian BigTIFF, which cannot be decoded; save it little-endian, or as .npy"
    return None


def why_unopened(file: IO[bytes]) -> str | None:
    """For a file that Pillow did not open: the cause, if it is a TIFF with a sound header."""
    if cause := why_misread(file):
        return cause
    file.seek(0)
    header = file.read(16)
    try:
        with warnings.catch_warnings(action="ignore"):
            tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])
            file.seek(tags.next)
            tags.load(file)
            if Tag.StripOffsets not in tags and Tag.TileOffsets not in tags:
                return None
            order = "big-endian " if tags.prefix == b"MM" else ""
            return f"it is a {order}TIFF with {_samples(tags)}, which cannot be decoded; save it as .npy"
    except (LookupError, OSError, OverflowError, SyntaxError, TypeError, ValueError, struct.error):
        return None


def _samples(tags: Mapping[int, Any]) -> str:
    count = _first(tags, Tag.SamplesPerPixel)
    kind = _KINDS.get(_first(tags, Tag.SampleFormat), "complex")
    return f"{count} channel{'s' * (count != 1)} of {kind}{_first(tags, Tag.BitsPerSample)}"
