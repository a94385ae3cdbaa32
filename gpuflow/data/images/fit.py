"""Resize an image to its port. The geometry is a promise to users: docs/media.md gives its inverse."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from gpuflow.casting import is_whole
from gpuflow.data.images.picture import Picture
from gpuflow.ports import Port
from gpuflow.tensor import Array

Box = tuple[float, float, float, float]
#: With ``shortest``, a picture is resized whole, as that decides Pillow's roundings; but no strip that is so
#: many times as long as it is wide.
_LONGEST_WHOLE = 8


class Placement(NamedTuple):
    """The part of an image that is kept, as left, top, right and bottom; and where in its port that goes.

    With ``shortest``, it reaches past the port's edges.
    """

    box: Box
    row: int
    column: int
    height: int
    width: int


def place(height: int, width: int, port: Port, shown: tuple[int, int] | None = None) -> Placement:
    """``shown`` is the size that decides, where pixels are not square. The box is in stored pixels."""
    if shown:
        placement, sides = place(*shown, port), zip((width, height) * 2, shown[::-1] * 2, strict=True)
        left, top, right, bottom = (
            edge * own / seen for edge, (own, seen) in zip(placement.box, sides, strict=True)
        )
        return placement._replace(box=(left, top, right, bottom))
    new_height, new_width = port.shape[:2]
    whole = (0, 0, width, height)
    wider = width * new_height > new_width * height
    if port.shortest:
        return _centre(height, width, port.shortest, new_height, new_width)
    if port.fit in (None, "pad") or (height, width) == (new_height, new_width):
        return Placement(whole, 0, 0, height, width)
    if port.fit == "stretch":
        return Placement(whole, 0, 0, new_height, new_width)
    if port.fit == "crop":
        kept_width = height * new_width / new_height if wider else width
        kept_height = height if wider else width * new_height / new_width
        left, top = (width - kept_width) / 2, (height - kept_height) / 2
        return Placement((left, top, width - left, height - top), 0, 0, new_height, new_width)
    inner_height = _scaled(height, new_width, width) if wider else new_height
    inner_width = new_width if wider else _scaled(width, new_height, height)
    row, column = (new_height - inner_height) // 2, (new_width - inner_width) // 2
    return Placement(whole, row, column, inner_height, inner_width)


def _centre(height: int, width: int, shortest: int, new_height: int, new_width: int) -> Placement:
    rows, columns = (shortest * side // min(height, width) for side in (height, width))
    top, left = (rows - new_height) // 2, (columns - new_width) // 2
    if max(rows, columns) <= _LONGEST_WHOLE * shortest:
        return Placement((0, 0, width, height), -top, -left, rows, columns)
    x1, x2 = (edge * width / columns for edge in (left, left + new_width))
    y1, y2 = (edge * height / rows for edge in (top, top + new_height))
    return Placement((x1, y1, x2, y2), 0, 0, new_height, new_width)


def fit_image(picture: Picture, port: Port, convert: Callable[[Array], Array]) -> Array:
    """``convert`` gives the resized pixels the port's dtype. With ``pad``, the zeros are left out."""
    height, width = picture.shape[:2]
    box, row, column, *size = place(height, width, port, picture.shown)
    method = Image.Resampling[port.filter.upper()]
    if (box, size) == ((0, 0, width, height), [height, width]):
        pixels = picture.array()
    elif picture.image:
        image = picture.image().resize((size[1], size[0]), method, box)
        pixels = np.asarray(image.convert("RGB") if image.mode == "RGBX" else image)
        pixels = pixels.reshape(*size, *picture.shape[2:])
    else:
        pixels = _resize(picture, box, size[0], size[1], method)
    if port.shortest:
        pixels = np.ascontiguousarray(pixels[-row:, -column:][: port.shape[0], : port.shape[1]])
    inner = convert(pixels)
    if port.fit == "pad" or inner.shape == port.shape:
        return inner
    canvas = np.full(port.shape, port.fill, port.dtype)
    canvas[row : row + size[0], column : column + size[1]] = inner
    return canvas


def _scaled(length: int, numerator: int, denominator: int) -> int:
    """Rounded half up, in integers, so that a kernel can get the same figure."""
    return max(1, (2 * length * numerator + denominator) // (2 * denominator))


def _resize(picture: Picture, box: Box, height: int, width: int, method: int) -> Array:
    """The filter takes one direction at a time, so a large picture can be narrowed band by band."""
    left, top, right, bottom = box
    bands = list(picture.bands())
    if len(bands) == 1 or width >= picture.shape[1]:
        bands = [(0, picture.shape[0])]
    parts: list[Array] = []
    extremes: list[int] = []
    for start, stop in bands:
        part = picture.rows(start, stop)
        dtype = part.dtype
        if rounds := is_whole(dtype) and dtype != np.uint8:
            extremes += part.min(), part.max()
        parts.append(
            part
            if len(bands) == 1
            else _resample(part, (left, 0, right, len(part)), len(part), width, method)
        )
    if len(bands) == 1:
        result = _resample(parts[0], box, height, width, method)
    else:
        result = _resample(np.concatenate(parts), (0, top, width, bottom), height, width, method)
    if rounds:
        # Only the bicubic filter overshoots.
        whole = np.iinfo(dtype) if method == Image.Resampling.BICUBIC and dtype.kind in "iu" else None
        low, high = (whole.min, min(whole.max, 2**62)) if whole else (min(extremes), max(extremes))
        result = np.rint(result).astype(np.float64).clip(low, high)
    return result.astype(dtype, copy=False)


def _resample(array: Array, box: Box, height: int, width: int, method: int) -> Array:
    """As uint8, float32 or complex64."""
    # Plane by plane, as Pillow would take a second or fourth channel for alpha.
    if array.ndim == 3 and (array.dtype != np.uint8 or array.shape[2] != 3):
        return np.stack(
            [_resample(plane, box, height, width, method) for plane in np.moveaxis(array, 2, 0)], axis=2
        )
    if array.dtype.kind == "c":
        real, imaginary = (_resample(part, box, height, width, method) for part in (array.real, array.imag))
        return np.asarray(real + 1j * imaginary)
    image = Image.fromarray(np.ascontiguousarray(array, None if array.dtype == np.uint8 else np.float32))
    return np.asarray(image.resize((width, height), method, box))
