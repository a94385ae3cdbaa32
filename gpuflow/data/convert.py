"""Bring values to a port's dtype and shape, or say why that would lose something."""

from __future__ import annotations

import io
from dataclasses import replace
from typing import Any

import numpy as np

from gpuflow import casting
from gpuflow.data.images.picture import Picture, check_image
from gpuflow.data.notices import notice_for_port, notice_once
from gpuflow.data.values import Sample
from gpuflow.dlpack import host_array
from gpuflow.errors import InputError
from gpuflow.ports import Port, as_picture, check_shape, describe_port, is_fitted
from gpuflow.tensor import Array, DType

_DLPACK_HOST_DEVICES = (1, 3)  # pageable and pinned


def convert(array: Array, dtype: DType, what: str) -> Array:
    """``array`` as ``dtype``, itself if it is that already. Double precision is rounded, with one notice."""
    result, rounded = _convert(array, dtype, what)
    if rounded:
        notice_once(_rounding_notice(array, dtype, what))
    return result


def convert_for_port(array: Array, port: Port, what: str) -> Array:
    """As `convert`, with one notice for the port, whatever ``what`` calls each item."""
    is_pcm = port.sample_rate and array.dtype.kind == "i" and array.itemsize in (2, 4)
    if is_pcm and port.dtype.kind not in "iu" and array.size and (array.max() > 1 or array.min() < -1):
        raise InputError(
            f"{what} is {array.dtype.name}, and a float buffer with a `sample_rate` takes sound from "
            f"-1 to 1; divide it by {1 << 8 * array.itemsize - 1}, or make the buffer {array.dtype.name}"
        )
    result, rounded = _convert(array, port.dtype, what)
    if rounded:
        notice_for_port(port, "rounding", _rounding_notice(array, port.dtype, what))
    return result


def rounded_for_port(array: Array, port: Port, what: str) -> Array:
    """For numbers that were read from digits, which have no width of their own."""
    return _convert(array, port.dtype, what)[0]


_NUMPY = np.ndarray, np.generic


def conform(value: Any, port: Port, what: str) -> Sample:
    """``value`` as an item for ``port``. It shares the caller's memory when nothing had to change."""
    if type(value) is np.ndarray and value.dtype == port.dtype and value.shape == port.shape and not port.fit:
        return Sample(value)
    if isinstance(value, Sample):
        fitted = port.shortest and value.array.shape == port.shape
        array, size = conform(value.array, replace(port, shortest=None) if fitted else port, what)
        return Sample(array, value.original_size or size)
    # Asking Pillow itself would import it for every array, or meet it half imported by another thread.
    kinds = () if isinstance(value, _NUMPY) else type(value).__mro__
    if kinds and any((kind.__module__, kind.__name__) == ("PIL.Image", "Image") for kind in kinds):
        from gpuflow.data.images.reading import from_image

        return conform_image(from_image(value, port, what), port, what)
    array = as_array(value, port, what)
    check_shape(shape := as_picture(array.shape, port), array.dtype, port, what)
    if not is_fitted(port):
        return Sample(convert_for_port(array, port, what))
    if shape != array.shape:
        return _fitted(Picture(shape, lambda start, stop: _grey(array[start:stop], port, what)), port, what)
    return _fitted(Picture(shape, lambda start, stop: array[start:stop]), port, what)


def _grey(colours: Array, port: Port, what: str) -> Array:
    from gpuflow.data.images.channels import from_samples

    samples = colours if colours.dtype == np.uint8 else convert_for_port(colours, port, what)
    return from_samples(samples, "RGB", port, what)


def conform_image(picture: Picture, port: Port, what: str) -> Sample:
    check_image(picture.shape, port, what)
    if is_fitted(port):
        return _fitted(picture, port, what)
    return Sample(convert_for_port(picture.array(), port, what))


def _fitted(picture: Picture, port: Port, what: str) -> Sample:
    from gpuflow.data.images.fit import fit_image

    def rows(start: int, stop: int) -> Array:
        # Bytes are resized as they are, so that a photo gives the same pixels whatever the port's dtype.
        if (band := picture.rows(start, stop)).dtype == np.uint8:
            return band
        return convert_for_port(band, port, f"{what}, from row {start}," if start else what)

    fitted = fit_image(picture._replace(rows=rows), port, lambda pixels: convert_for_port(pixels, port, what))
    return Sample(fitted, (picture.shape[0], picture.shape[1]))


def check_numeric(source: DType, target: DType, what: str) -> None:
    if not casting.is_numeric(casting.recover(source, target)):
        held = {"O": "Python objects", "U": "text", "S": "text"}.get(source.kind, f"values of type {source}")
        raise InputError(f"{what} holds {held}; expected numbers that fit {target.name}")


def _rounding_notice(array: Array, dtype: DType, what: str) -> str:
    return f"{what} is {array.dtype.name} and is rounded to {dtype.name}"


def _convert(array: Array, dtype: DType, what: str) -> tuple[Array, bool]:
    if array.dtype == dtype:
        return array, False
    check_numeric(array.dtype, dtype, what)
    array = array.view(casting.recover(array.dtype, dtype))
    if casting.always_exact(array.dtype, dtype):
        return array.astype(dtype, copy=False), False
    flat = array.reshape(-1)
    result, changed, ruined = casting.cast(flat, dtype)
    lost = ruined if casting.may_round(array.dtype, dtype) else changed
    if lost.any():
        first = int(lost.argmax())
        place = f" at {[int(axis) for axis in np.unravel_index(first, array.shape)]}" if array.ndim else ""
        raise InputError(
            f"{what} is {array.dtype.name}, and its value {flat[first]!s}{place} does not fit {dtype.name}; "
            "convert the data yourself, or change the buffer's dtype"
        )
    return result.reshape(array.shape), bool(changed.any())


def as_array(value: Any, port: Port, what: str) -> Array:
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask") and np.any(value.mask):
            raise InputError(f"{what} has masked values; give them a number with .filled()")
        return np.asarray(value)
    try:
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value, what)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from None
    if not array.ndim and not casting.is_numeric(array.dtype):
        files = ", a pathlib.Path, or a file's bytes" * isinstance(value, str | io.IOBase)
        wanted = "a text, or a pair of them" if port.tokenizer else describe_port(port) + files
        raise InputError(f"{what} is of type {type(value).__name__}; expected {wanted}")
    if array.shape == (0,) and port.takes_shorter:  # an empty list cannot show its other axes
        return array.reshape(0, *port.shape[1:])
    return array


def _from_dlpack(value: Any, what: str) -> Array:
    if value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        raise InputError(f"{what} is on a GPU, and host data is needed here; copy it to the host first")
    return host_array(value)
