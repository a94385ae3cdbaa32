"""One whole array from a file: ``PATH``, or ``PATH:KEY`` for a format with keys."""

from __future__ import annotations

from pathlib import Path

from gpuflow.data import casting, formats
from gpuflow.data.convert import check_numeric, conform
from gpuflow.data.formats.base import Stored, reading
from gpuflow.data.formats.image import StoredImage
from gpuflow.data.ports import Port, Sample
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


def subject(port: Port) -> str:
    """What messages call a port's data, after the name of its file."""
    return f"the data for '{port.name}'"


def check_item(stored: Stored, port: Port) -> None:
    """What the header can tell of whether ``stored`` is one item for the port."""
    check_numeric(stored.dtype, port.dtype, subject(port))
    if isinstance(stored, StoredImage):
        from gpuflow.data.pixels import check_image

        check_image(stored.shape[0], stored.shape[1], port, subject(port))
    check_shape(stored.shape, stored.dtype, port, subject(port))


def load_item(stored: Stored, port: Port) -> Sample:
    check_item(stored, port)
    return conform(stored.load(), port, subject(port))


def _inspect(spec: str, port: Port) -> Stored:
    path, key = formats.split_key(spec)
    return formats.inspect(Path(path), key, port)
