"""From the samples that a band of an image has to the channels that its port wants."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np
from PIL import Image

from gpuflow.data.images.picture import channels_of
from gpuflow.data.notices import notice_for_port
from gpuflow.ports import Port
from gpuflow.tensor import Array, Shape

#: Pillow's names. A small ``a`` is alpha that the colours have been multiplied by.
Layout: TypeAlias = Literal["L", "LA", "La", "RGB", "RGBA", "RGBa"]

_MODES: dict[Shape, str] = {(): "L", (1,): "L", (3,): "RGB", (4,): "RGBA"}
_LUMA = (0.299, 0.587, 0.114)


def mode_of(port: Port) -> str:
    return _MODES[channels_of(port)]


def from_image(image: Image.Image, port: Port, what: str) -> Array:
    """Of any mode with 8 bits or fewer."""
    channels, mode = channels_of(port), mode_of(port)
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        if mode != "RGBA" and np.asarray(image.getchannel("A")).min() < 255:
            _report_alpha(port, what)
    if mode == "L" and Image.getmodebase(image.mode) != "L":
        _report_colour(np.asarray(image.convert("RGB")), port, what)
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, *channels)


def from_samples(samples: Array, layout: Layout, port: Port, what: str) -> Array:
    """``samples`` has three axes, and any dtype; Pillow's own conversion would clip it at 255."""
    samples, channels = narrowed(samples, port, what), channels_of(port)
    height, width = samples.shape[:2]
    if samples.dtype == np.uint8:
        return from_image(Image.frombytes(layout, (width, height), samples.tobytes()), port, what)
    opaque = np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1
    has_alpha = layout[-1] in "Aa"
    colours, alpha = (samples[..., :-1], samples[..., -1:]) if has_alpha else (samples, np.array(opaque))
    if layout[-1] == "a":
        colours = _rounded(colours * (opaque / np.where(alpha, alpha, opaque)), samples)
    if channels != (4,) and (alpha < opaque).any():
        _report_alpha(port, what)
    if _MODES[channels] == "L" and colours.shape[2] == 3:
        coloured = _report_colour(colours, port, what)
        colours = _rounded(colours @ _LUMA, samples)[..., None] if coloured else colours[..., :1]
    result = np.empty((height, width, *(channels or (1,))), samples.dtype)
    result[..., :3], result[..., 3:] = colours, alpha
    return result.reshape(height, width, *channels)


def unsigned_if_positive(samples: Array) -> Array:
    """int16 with no negative value is 16-bit levels. Ask it of the whole image, as bands could differ."""
    return samples.view(np.uint16) if samples.dtype == np.int16 and samples.min() >= 0 else samples


def narrowed(samples: Array, port: Port, what: str) -> Array:
    if samples.dtype != np.uint16 or port.dtype != np.uint8:
        return samples
    report_depth(port, what)
    return (samples >> 8).astype(np.uint8)


def report_depth(port: Port, what: str) -> None:
    notice_for_port(port, "depth", f"{what} has deeper samples than uint8, which keeps their upper 8 bits")


def report_grey(port: Port, what: str) -> None:
    notice_for_port(port, "grey", f"{what} is in colour and is turned to grey")


def _rounded(values: Array, like: Array) -> Array:
    if like.dtype.kind in "iu":
        values = np.rint(values).clip(np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)
    return values.astype(like.dtype)


def _report_alpha(port: Port, what: str) -> None:
    notice_for_port(port, "alpha", f"{what} has transparent pixels; the alpha channel is dropped")


def _report_colour(colours: Array, port: Port, what: str) -> bool:
    if coloured := bool((colours != colours[..., :1]).any()):
        report_grey(port, what)
    return coloured
