"""From a Pillow image, in whatever mode, to an upright array with its port's channels."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageOps

from gpuflow.data.convert import describe_port, shape_fits
from gpuflow.data.notices import notice_for_port
from gpuflow.data.ports import Port
from gpuflow.errors import InputError
from gpuflow.tensor import Array, Shape

_MODES: dict[Shape, str] = {(): "L", (1,): "L", (3,): "RGB", (4,): "RGBA"}
_SIXTEEN_BIT_LAYOUTS = (";16B", ";16L", ";16N")


def is_image_shape(shape: Shape) -> bool:
    return len(shape) >= 2 and shape[2:] in _MODES


def check_image(height: int, width: int, port: Port, what: str) -> None:
    if not is_image_shape(port.shape):
        raise InputError(
            f"{what} is an image, and the buffer is {describe_port(port)}; an image needs "
            "[height, width] for grey or [height, width, 3] for RGB (under `batch`, after the batch axis)"
        )
    if not shape_fits((height, width, *port.shape[2:]), port):
        raise InputError(
            f"{what} is an image {height} high and {width} wide; expected {describe_port(port)}; "
            "give the buffer `fit: stretch`, `crop` or `letterbox` to have images resized"
        )


def pixels(image: Image.Image, port: Port, what: str) -> Array:
    """The image at its own size, which is checked against the port. ``image`` is not changed."""
    array = decode(image, port, what)
    check_image(array.shape[0], array.shape[1], port, what)
    return array


def decode(image: Image.Image, port: Port, what: str) -> Array:
    """As `pixels`, of any size. A port that is no image gets RGB."""
    channels = port.shape[2:] if is_image_shape(port.shape) else (3,)
    if _is_deep_colour(image):
        if port.dtype != np.uint8:
            raise InputError(
                f"{what} is a 16-bit image with several channels, of which only 8 bits can be decoded; "
                "save it as .npy, or make the buffer uint8"
            )
        _report_depth(port, what)
    try:
        image = ImageOps.exif_transpose(image) or image
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{what} is a damaged or truncated image: {error}") from None
    if image.mode.startswith(("I", "F")):
        return _deep_grey(np.asarray(image), channels, port, what)
    mode = _MODES[channels]
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if mode != "RGBA" and np.asarray(image.getchannel("A")).min() < 255:
            notice_for_port(port, "alpha", f"{what} has transparent pixels; the alpha channel is dropped")
    if mode == "L" and Image.getmodebase(image.mode) != "L":
        colours = np.asarray(image.convert("RGB"))
        if (colours != colours[..., :1]).any():
            notice_for_port(port, "grey", f"{what} is in colour and is turned to grey")
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, *channels)


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of these. The sign of it is gone once the image is loaded."""
    layouts = str([tile[3] for tile in getattr(image, "tile", None) or ()])
    return not image.mode.startswith(("I", "F")) and any(name in layouts for name in _SIXTEEN_BIT_LAYOUTS)


def _report_depth(port: Port, what: str) -> None:
    notice_for_port(port, "depth", f"{what} is a 16-bit image, and uint8 keeps its upper 8 bits")


def _deep_grey(array: Array, channels: Shape, port: Port, what: str) -> Array:
    """Pillow's own conversion would clip these at 255."""
    if array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 0xFFFF:
        array = array.astype(np.uint16)
        if port.dtype == np.uint8:
            _report_depth(port, what)
            array = (array >> 8).astype(np.uint8)
    if not channels:
        return array
    array = np.repeat(array[..., None], channels[0], axis=2)
    if channels == (4,):
        array[..., 3] = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else 1
    return array
