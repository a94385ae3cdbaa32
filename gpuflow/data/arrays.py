"""One whole array from a file: ``PATH``, or ``PATH:KEY`` for a format with keys."""

from __future__ import annotations

from pathlib import Path

from gpuflow.data import casting, formats
from gpuflow.data.convert import check_numeric, conform, conform_image
from gpuflow.data.formats.base import Stored, reading
from gpuflow.data.formats.image import StoredImage
from gpuflow.data.images.picture import check_image
from gpuflow.data.ports import Port, Sample, subject
from gpuflow.data.shapes import check_shape
from gpuflow.tensor import Array


def load_array(spec: str, port: Port) -> Array:
    """The array with the port's dtype and shape (shorter, if counted). It may be read-only or strided."""
    with reading(spec):
        return load_item(_inspect(spec, port), port).array


def check_array(spec: str, port: Port) -> None:
    """Raise what `load_array` would. The data is read only if its values decide whether it fits."""
    with reading(spec):
        stored = _inspect(spec, port)
        check_item(stored, port)
        if not casting.always_exact(stored.dtype, port.dtype):
            load_item(stored, port)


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
    check_shape(stored.shape, stored.dtype, port, subject(port))


def load_item(stored: Stored, port: Port) -> Sample:
    check_item(stored, port)
    if isinstance(stored, StoredImage):
        return stored.use(lambda picture: conform_image(picture, port, subject(port)))
    return conform(stored.load(), port, subject(port))


def _inspect(spec: str, port: Port) -> Stored:
    path, key = formats.split_key(spec)
    return formats.inspect(Path(path), key, port)
