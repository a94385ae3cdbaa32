"""One whole array from a file: ``PATH``, or ``PATH:KEY`` for a format with keys."""

from __future__ import annotations

import math
from pathlib import Path
from typing import IO

from gpuflow import casting
from gpuflow.data import registry
from gpuflow.data.convert import check_numeric, conform, conform_image
from gpuflow.data.formats import raw
from gpuflow.data.formats.base import Stored, reading
from gpuflow.data.formats.image import StoredImage, load_volume, use_picture
from gpuflow.data.images.pages import Place, are_volume
from gpuflow.data.images.picture import check_image
from gpuflow.data.values import FileSlice, Sample, SharedFile
from gpuflow.errors import InputError
from gpuflow.ports import Port, as_picture, check_shape, subject
from gpuflow.tensor import DTYPES, Array, DType, Shape

SLICE_BYTES = 1 << 20


def load_array(spec: str, port: Port) -> Array:
    """With the port's dtype and shape (smaller, if counted or padded). It may be read-only or strided."""
    with reading(spec):
        return load_item(_inspect(spec, port), port).array


def check_array(spec: str, port: Port) -> Shape:
    """Raise what `load_array` would, or give the stored shape. The data is read only if its values decide."""
    with reading(spec):
        stored = _inspect(spec, port)
        check_item(stored, port)
        if not casting.always_exact(stored.dtype, port.dtype):
            load_item(stored, port)
        return stored.shape


def form_of(spec: str, name: str, dtype: DType | None) -> tuple[Shape, DType]:
    """For a buffer that takes its form from the file. Sound has one channel."""
    with reading(spec):
        suffix = registry.suffix_of(path := Path(registry.split_key(spec)[0]))
        if registry.format_for(suffix) is raw.FORMAT:
            raise InputError("a raw file records no shape or dtype; give both")
        if suffix in registry.suffixes_of("video"):
            raise InputError("it is a video, which is many items; for its sound, give a shape and a dtype")
        if suffix in registry.IMAGE_SUFFIXES:
            from gpuflow.data.images.reading import form_of

            registry.require_file(path)
            axes, depth = form_of(path, name)
            return _inspect(spec, Port(name, (1, 1, *axes), depth)).shape, depth
        stored = _inspect(
            spec, Port(name, (2**31,), DTYPES["float32"] if dtype is None else dtype, counted=True)
        )
        return stored.shape, stored.dtype


def load_stored(spec: str, port: Port) -> Array:
    """The array as it was saved. The port only supplies what the file does not record."""
    with reading(spec):
        stored = _inspect(spec, port)
        check_numeric(stored.dtype, port.dtype, subject(port))
        return stored.load()


def check_item(stored: Stored, port: Port) -> None:
    """What the header can tell of whether ``stored`` is one item for the port."""
    check_numeric(stored.dtype, port.dtype, subject(port))
    if isinstance(stored, StoredImage):
        check_image(stored.shape, port, subject(port))
    check_shape(as_picture(stored.shape, port), stored.dtype, port, subject(port))


def load_item(stored: Stored, port: Port) -> Sample:
    if isinstance(stored, StoredImage):
        with stored.path.open("rb") as file:
            return load_image(file, port)
    check_item(stored, port)
    return conform(stored.load(), port, subject(port))


def load_image(file: IO[bytes], port: Port, place: Place | None = None) -> Sample:
    """``place`` is that of a page, in a stack."""
    what = subject(port)
    if not place and are_volume(file, port):
        return conform(load_volume(file, port), port, what)
    return use_picture(
        file,
        port,
        lambda shape: check_image(shape, port, what),
        lambda it: conform_image(it, port, what),
        place,
    )


def slice_offset(stored: Stored, shape: Shape, port: Port) -> int | None:
    """Where the elements begin, if pieces of this shape are large and need nothing done to them."""
    large = math.prod(shape) * port.dtype.itemsize >= SLICE_BYTES
    return stored.file_offset if large and stored.dtype == port.dtype and not port.fit else None


def load_or_slice(stored: Stored, port: Port) -> Sample | FileSlice:
    offset = slice_offset(stored, stored.shape, port)
    if offset is None:
        return load_item(stored, port)
    check_item(stored, port)
    return FileSlice(SharedFile(stored.path), offset, stored.shape, port.dtype)


def _inspect(spec: str, port: Port) -> Stored:
    path, key = registry.split_key(spec)
    return registry.inspect(Path(path), key, port)
