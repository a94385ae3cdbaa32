"""Image files. Their libraries are imported when the first one is met."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from gpuflow.casting import is_extension
from gpuflow.data.formats.base import Contents, Format, Stored
from gpuflow.data.images import pages
from gpuflow.data.images.pages import Place
from gpuflow.data.images.picture import Picture, with_white_as_true
from gpuflow.ports import Port, check_shape, is_image_shape, subject
from gpuflow.tensor import Array, Shape, describe

Result = TypeVar("Result")

_LARGE_PIXELS = 1 << 26
_TURN = threading.RLock()
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95},
    "AVIF": {"quality": 95},
    "WEBP": {"lossless": True, "exact": True},
}
_WITH_ALPHA = ("PNG", "WEBP", "AVIF")
_LONGEST_SIDES = {"JPEG": 65_500, "WEBP": 16_383, "AVIF": 32_768}
_STRIP_BYTES = 256 << 10
#: A larger file needs offsets of 64 bits.
_CLASSIC_TIFF_BYTES = 2**32 - 2**27


@dataclass(frozen=True, kw_only=True)
class _Pixels(Stored):
    """Its channels are the port's. Its dtype is not known until it is decoded."""

    port: Port

    @property
    def file_offset(self) -> None:
        return None


class StoredImage(_Pixels):
    def load(self) -> Array:
        with self.path.open("rb") as file:
            return use_picture(file, self.port, lambda shape: None, Picture.array)


class StoredVolume(_Pixels):
    """The pages of a TIFF."""

    def load(self) -> Array:
        with self.path.open("rb") as file:
            return load_volume(file, self.port)


def load_volume(file: IO[bytes], port: Port) -> Array:
    from gpuflow.data.images.reading import pages_of

    page, (places, shape) = pages.port_of_page(port), pages_of(file, port)
    check_shape(shape, port.dtype, port, subject(port))
    return np.stack([use_picture(file, page, lambda shape: None, Picture.array, it) for it in places])


def use_picture(
    file: IO[bytes],
    port: Port,
    check: Callable[[Shape], None],
    reader: Callable[[Picture], Result],
    place: Place | None = None,
) -> Result:
    """Threads take turns with very large pictures, so that they do not hold one each."""
    from gpuflow.data.images.reading import from_file

    with contextlib.ExitStack() as stack:

        def admit(shape: Shape) -> None:
            check(shape)
            if shape[0] * shape[1] > _LARGE_PIXELS:
                stack.enter_context(_TURN)
                # Else each thread's heap would keep the room of its last picture.
                stack.callback(ctypes.CDLL(None).malloc_trim, 0)

        return reader(with_white_as_true(from_file(file, port, subject(port), admit, place), port))


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    from gpuflow.data.images.reading import pages_of, shape_of

    with path.open("rb") as file:
        if pages.are_volume(file, port):
            return StoredVolume(path, pages_of(file, port)[1], np.dtype(np.uint8), port=port)
    return StoredImage(path, shape_of(path, port, subject(port)), np.dtype(np.uint8), port=port)


def black_and_white(array: Array) -> Array:
    """Other dtypes than bool stay as they are."""
    return array * np.uint8(255) if array.dtype == bool else array


def _write(codec: str, file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    from PIL import Image

    ((shape, port, chunks),) = arrays.values()
    if not 0 < min(shape[:2]) <= max(shape[:2]) <= _LONGEST_SIDES.get(codec, math.inf):
        remedy = "use .tif" if min(shape[:2]) else "use .npy"
        raise OSError(f"{codec} cannot hold a picture {shape[0]:,} high and {shape[1]:,} wide; {remedy}")
    array = np.frombuffer(b"".join(chunks), port.dtype).reshape(shape[:2] if shape[2:] == (1,) else shape)
    Image.fromarray(black_and_white(array)).save(file, codec, **_SAVE_OPTIONS.get(codec, {}))


def _objection(codec: str, port: Port, suffix: str) -> str | None:
    if codec == "GIF":
        return "GIF would lose colours; use .png"
    grey = port.shape[2:] in ((), (1,))
    layout = grey or port.shape[2:] == (3,) or (port.shape[2:] == (4,) and codec in _WITH_ALPHA)
    dtypes = ("uint8", "bool", *["uint16"] * (grey and codec == "PNG"))
    if len(port.shape) >= 2 and 0 not in port.shape and layout and port.dtype.name in dtypes:
        return None
    layouts = f"[height, width] or [height, width, {'3 or 4' if codec in _WITH_ALPHA else 3}]"
    deep = ", uint16 [height, width]" * (codec == "PNG")
    other = ".npy" if _tiff_objection(port, suffix) else ".tif or .npy"
    return (
        f"it is {describe(port.shape, port.dtype)}, and {suffix} takes uint8 or bool {layouts}{deep}; "
        f"use {other}"
    )


def _write_tiff(file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    """tifffile lays the pages out, and the pixels then go to their place."""
    import tifffile

    ((shape, port, chunks),) = arrays.values()
    if not math.prod(shape):
        raise OSError("a TIFF needs at least one pixel; use .npy")
    has_channels = len(port.shape) > 2 and port.shape[-1] in (1, 3, 4)
    shape = shape[:-1] if has_channels and shape[-1] == 1 else shape
    is_colour, dtype = has_channels and port.shape[-1] > 1, black_and_white(np.zeros(0, port.dtype)).dtype
    with tifffile.TiffWriter(
        tifffile.FileHandle(file, name="a.tif"),
        bigtiff=math.prod(shape) * dtype.itemsize > _CLASSIC_TIFF_BYTES,
    ) as writer:
        place = writer.write(
            shape=shape,
            dtype=dtype,
            photometric="rgb" if is_colour else "minisblack",
            planarconfig="contig" if is_colour else None,
            rowsperstrip=max(_STRIP_BYTES // (math.prod(shape[-1 - is_colour :]) * dtype.itemsize), 1),
            metadata=None,
            returnoffset=True,
        )
    assert place
    file.seek(place[0])
    file.writelines(black_and_white(np.frombuffer(it, port.dtype)).data for it in chunks)


def _tiff_objection(port: Port, suffix: str) -> str | None:
    is_picture = len(port.shape) in (2, 3) or is_image_shape(port.shape[1:])
    if is_picture and 0 not in port.shape and port.dtype.kind != "c" and not is_extension(port.dtype):
        return None
    return (
        f"it is {describe(port.shape, port.dtype)}, and {suffix} takes real numbers of [height, width], "
        "[height, width, 3 or 4], or pages of those; use .npy"
    )


def _format_for(codec: str) -> Format:
    write, objection = functools.partial(_write, codec), functools.partial(_objection, codec)
    return Format(_inspect, write, objection=objection, holds_many=False, keeps_dtype=False)


PNG, JPEG, PPM, BMP, GIF, AVIF, WEBP = map(_format_for, ("PNG", "JPEG", "PPM", "BMP", "GIF", "AVIF", "WEBP"))
TIFF = Format(_inspect, _write_tiff, objection=_tiff_objection, keeps_dtype=False)
