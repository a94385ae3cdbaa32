"""Resize an image to its port. The geometry is a promise to users: docs/files.md gives its inverse."""

from __future__ import annotations

import numpy as np
from PIL import Image

from gpuflow.data.casting import is_whole
from gpuflow.data.images.picture import Picture
from gpuflow.data.ports import Port
from gpuflow.tensor import Array

Box = tuple[float, float, float, float]


def fit_image(picture: Picture, port: Port) -> Array:
    """``picture`` at the port's height and width, with its own dtype and channels."""
    (height, width), (new_height, new_width) = picture.shape[:2], port.shape[:2]
    if (height, width) == (new_height, new_width):
        return picture.array()
    whole = (0, 0, width, height)
    wider = width * new_height > new_width * height
    if port.fit == "stretch":
        return _resize(picture, whole, new_height, new_width)
    if port.fit == "crop":
        kept_width = height * new_width / new_height if wider else width
        kept_height = height if wider else width * new_height / new_width
        left, top = (width - kept_width) / 2, (height - kept_height) / 2
        return _resize(picture, (left, top, width - left, height - top), new_height, new_width)
    inner_height = _scaled(height, new_width, width) if wider else new_height
    inner_width = new_width if wider else _scaled(width, new_height, height)
    row, column = (new_height - inner_height) // 2, (new_width - inner_width) // 2
    inner = _resize(picture, whole, inner_height, inner_width)
    canvas = np.zeros(port.shape, inner.dtype)
    canvas[row : row + inner_height, column : column + inner_width] = inner
    return canvas


def _scaled(length: int, numerator: int, denominator: int) -> int:
    """Rounded half up, in integers, so that a kernel can get the same figure."""
    return max(1, (2 * length * numerator + denominator) // (2 * denominator))


def _resize(picture: Picture, box: Box, height: int, width: int) -> Array:
    """Pillow's filter runs along the rows first, so narrowing band by band gives the same pixels."""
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
            part if len(bands) == 1 else _resample(part, (left, 0, right, len(part)), len(part), width)
        )
    if len(bands) == 1:
        result = _resample(parts[0], box, height, width)
    else:
        result = _resample(np.concatenate(parts), (0, top, width, bottom), height, width)
    if rounds:
        result = np.rint(result).astype(np.float64).clip(min(extremes), max(extremes))
    return result.astype(dtype, copy=False)


def _resample(array: Array, box: Box, height: int, width: int) -> Array:
    """As uint8, float32 or complex64."""
    # Plane by plane, as Pillow would take a second or fourth channel for alpha.
    if array.ndim == 3 and (array.dtype != np.uint8 or array.shape[2] != 3):
        return np.stack([_resample(plane, box, height, width) for plane in np.moveaxis(array, 2, 0)], axis=2)
    if array.dtype.kind == "c":
        real, imaginary = (_resample(part, box, height, width) for part in (array.real, array.imag))
        return np.asarray(real + 1j * imaginary)
    image = Image.fromarray(np.ascontiguousarray(array, None if array.dtype == np.uint8 else np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, box))
