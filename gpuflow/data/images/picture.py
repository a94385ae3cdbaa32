"""A decoded image, whichever library holds its pixels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from gpuflow.errors import InputError
from gpuflow.ports import Port, describe_port, is_image_shape, shape_fits
from gpuflow.tensor import Array, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

HEIC_REMEDY = "HEIC photos are not read; convert them to JPEG, with `heif-convert` for one"
#: For the whole process. A server lowers it.
most_pixels = 1 << 28
#: The filter's table of weights grows with a side.
_LONGEST_FITTED_SIDE = 1 << 20
_BAND_PIXELS = 1 << 21

#: Gives the rows from a start to a stop.
RowReader: TypeAlias = Callable[[int, int], Array]


class Picture(NamedTuple):
    """Upright and with its port's channels. Rows are made on demand, so it is never copied whole."""

    shape: Shape
    rows: RowReader
    #: Gives the whole of it, where Pillow holds just these pixels and can resize them with no copy.
    image: Callable[[], Image] | None = None
    #: Where its pixels are not square: the height and width at which it is meant to be seen.
    shown: tuple[int, int] | None = None

    def bands(self) -> Iterator[tuple[int, int]]:
        height, width = self.shape[:2]
        step = max(1, _BAND_PIXELS // max(width, 1))
        return ((start, min(start + step, height)) for start in range(0, max(height, 1), step))

    def array(self) -> Array:
        (_, stop), *others = self.bands()
        first = self.rows(0, stop)
        if not others:
            return first
        whole = np.empty((self.shape[0], *first.shape[1:]), first.dtype)
        whole[:stop] = first
        for start, stop in others:
            whole[start:stop] = self.rows(start, stop)
        return whole


def with_white_as_true(picture: Picture, port: Port) -> Picture:
    """For a port of booleans. Any grey is still refused."""

    def rows(start: int, stop: int) -> Array:
        band = picture.rows(start, stop)
        return np.where(band == 255, 1, band) if band.dtype == np.uint8 else band

    return picture._replace(rows=rows, image=None) if port.dtype == bool else picture


def channels_of(port: Port) -> Shape:
    """The axes after height and width. A port that is no image gets RGB."""
    return port.shape[2:] if is_image_shape(port.shape) else (3,)


def check_pixels(height: int, width: int, channels: int = 1) -> None:
    """Before decoding: a file of a few kilobytes can stand for any number of them."""
    if height * width * max(channels, 4) > 4 * most_pixels:
        raise InputError(
            f"the image is {height} high and {width} wide, which is past the limit of {most_pixels:,} pixels "
            "of four channels. A `window` reads a larger one in parts, from an upright TIFF of grey or RGB; "
            "its codec may need the extra `tiff`"
        )


def check_image(shape: Shape, port: Port, what: str) -> None:
    height, width = shape[:2]
    if shape[2:] != port.shape[2:] or len(port.shape) < 2:
        raise InputError(
            f"{what} is an image, and the buffer is {describe_port(port)}; an image needs "
            "[height, width] for grey or [height, width, 3] for RGB (under `batch`, after the batch axis)"
        )
    if not shape_fits(shape, port):
        remedy = (
            "make the buffer larger, or leave such images out with --on-error skip"
            if port.fit == "pad"
            else "give the buffer `fit: stretch`, `crop` or `letterbox` to have images resized"
        )
        raise InputError(
            f"{what} is an image {height} high and {width} wide; expected {describe_port(port)}; {remedy}"
        )
    if port.fit and max(height, width) > _LONGEST_FITTED_SIDE:
        raise InputError(f"{what} has a side of over {_LONGEST_FITTED_SIDE:,} pixels, too long to resize")
