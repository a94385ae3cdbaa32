"""Resize an image to its port. The geometry is a promise to users: docs/files.md gives its inverse."""

from __future__ import annotations

import numpy as np
from PIL import Image

from gpuflow.data.casting import is_whole
from gpuflow.data.ports import Port
from gpuflow.tensor import Array

Box = tuple[float, float, float, float]


def fit_image(array: Array, port: Port) -> Array:
    """``array`` at the port's height and width, with its own dtype and channels."""
    (height, width), (new_height, new_width) = array.shape[:2], port.shape[:2]
    if (height, width) == (new_height, new_width):
        return array
    whole = (0, 0, width, height)
    wider = width * new_height > new_width * height
    if port.fit == "stretch":
        return _resize(array, whole, new_height, new_width)
    if port.fit == "crop":
        kept_width = height * new_width / new_height if wider else width
        kept_height = height if wider else width * new_height / new_width
        left, top = (width - kept_width) / 2, (height - kept_height) / 2
        return _resize(array, (left, top, width - left, height - top), new_height, new_width)
    inner_height = _scaled(height, new_width, width) if wider else new_height
    inner_width = new_width if wider else _scaled(width, new_height, height)
    row, column = (new_height - inner_height) // 2, (new_width - inner_width) // 2
    canvas = np.zeros(port.shape, array.dtype)
    inner = _resize(array, whole, inner_height, inner_width)
    canvas[row : row + inner_height, column : column + inner_width] = inner
    return canvas


def _scaled(length: int, numerator: int, denominator: int) -> int:
    """Rounded half up, in integers, so that a kernel can get the same figure."""
    return max(1, (2 * length * numerator + denominator) // (2 * denominator))


def _resize(array: Array, box: Box, height: int, width: int) -> Array:
    def resample(plane: Array) -> Array:
        image = Image.fromarray(np.ascontiguousarray(plane))
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, box))

    if array.dtype == np.uint8 and array.shape[2:] in ((), (3,)):
        return resample(array)
    if array.ndim == 3:  # plane by plane, as Pillow would take a second or fourth channel for alpha
        planes = [_resize(plane, box, height, width) for plane in np.moveaxis(array, 2, 0)]
        return np.stack(planes, axis=2)
    if array.dtype.kind == "c":
        real, imaginary = (_resize(part, box, height, width) for part in (array.real, array.imag))
        return np.asarray(real + 1j * imaginary, array.dtype)
    result = resample(array.astype(np.float32))
    if is_whole(array.dtype):
        result = np.rint(result).astype(np.float64).clip(array.min(), array.max())
    return result.astype(array.dtype)
