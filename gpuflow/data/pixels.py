"""From a Pillow image, in whatever mode, to an upright array with its port's channels."""

from __future__ import annotations

from typing import cast

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from gpuflow.data import tiff
from gpuflow.data.notices import notice_for_port
from gpuflow.data.ports import Port
from gpuflow.data.shapes import describe_port, shape_fits
from gpuflow.errors import InputError
from gpuflow.tensor import Array, DType, Shape

_MODES: dict[Shape, str] = {(): "L", (1,): "L", (3,): "RGB", (4,): "RGBA"}
_SIXTEEN_BIT_LAYOUTS = (";16B", ";16L", ";16N")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_image_shape(shape: Shape) -> bool:
    return len(shape) >= 2 and shape[2:] in _MODES


def channels_of(port: Port) -> Shape:
    """The axes after height and width. A port that is no image gets RGB."""
    return port.shape[2:] if is_image_shape(port.shape) else (3,)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width as the image is meant to be seen, without decoding it."""
    turned = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)  # a TIFF's size is turned already
    return (image.width, image.height) if turned else (image.height, image.width)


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
    """As `pixels`, of any size."""
    channels = channels_of(port)
    if isinstance(image, TiffImageFile):
        tiff.check_planes(image, what)
        tiff.mend_byte_order(image)
        if tiff.stays_negative(image):
            notice_for_port(port, "white", f"{what} says that 0 is white; its values are kept as they are")
    if _is_deep_colour(image):
        if port.dtype != np.uint8:
            raise InputError(
                f"{what} is a 16-bit image with several channels, of which only 8 bits can be decoded; "
                "save it as .npy, or make the buffer uint8"
            )
        _report_depth(port, what)
    _report_rescaling(image, port, what)
    samples = _sample_type(image)
    try:
        image.load()
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{what} is a damaged or truncated image: {error}") from None
    # ImageOps.exif_transpose also rewrites the other tags, and fails on odd ones.
    if (orientation := _orientation(image)) in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if samples is not None:
        return _deep_grey(np.asarray(image).astype(samples, copy=False), channels, port, what)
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


def _orientation(image: Image.Image) -> int:
    # A PNG's own getexif would decode every pixel.
    return cast(int, Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))


def _sample_type(image: Image.Image) -> DType | None:
    """Of grey that is not uint8. Pillow's modes blur width and sign, but keep the bits."""
    if isinstance(image, TiffImageFile):
        return tiff.sample_type(image)
    if image.mode.startswith("I"):
        return np.dtype(np.int32 if image.mode == "I" and image.format not in ("PNG", "PPM") else np.uint16)
    return np.dtype(np.float32) if image.mode == "F" else None


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of these. Except in a TIFF, the sign of it goes with loading."""
    layouts = str([tile[3] for tile in getattr(image, "tile", None) or ()])
    deep = tiff.bits(image) > 8 or any(name in layouts for name in _SIXTEEN_BIT_LAYOUTS)
    return deep and not image.mode.startswith(("I", "F"))


def _report_rescaling(image: Image.Image, port: Port, what: str) -> None:
    for tile in getattr(image, "tile", None) or ():
        if tile[0].startswith("ppm") and isinstance(most := tile[3][-1], int) and most not in (0xFF, 0xFFFF):
            full = 0xFFFF if image.mode == "I" else 0xFF
            notice_for_port(port, "scale", f"{what} runs from 0 to {most}, and is scaled to run to {full}")


def _report_depth(port: Port, what: str) -> None:
    notice_for_port(port, "depth", f"{what} is a 16-bit image, and uint8 keeps its upper 8 bits")


def _deep_grey(array: Array, channels: Shape, port: Port, what: str) -> Array:
    """Pillow's own conversion would clip these at 255."""
    if array.dtype.itemsize == 2 and array.min() >= 0:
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
