"""Image files. Their libraries are imported when the first one is met."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from gpuflow.data.formats.base import Contents, Format, Stored
from gpuflow.data.images.pages import Place
from gpuflow.data.images.picture import Picture
from gpuflow.ports import Port, subject
from gpuflow.tensor import Array, Shape, describe

Result = TypeVar("Result")

_LARGE_PIXELS = 1 << 26
_TURN = threading.RLock()
_GREY_DTYPES = {"PNG": ("uint16",), "TIFF": ("uint16", "int32", "float32")}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95},
    "AVIF": {"quality": 95},
    "WEBP": {"lossless": True, "exact": True},
}
_WITH_ALPHA = ("PNG", "TIFF", "WEBP", "AVIF")


@dataclass(frozen=True, kw_only=True)
class StoredImage(Stored):
    """Its channels are the port's. Its dtype is not known until it is decoded."""

    port: Port

    @property
    def file_offset(self) -> None:
        return None

    def load(self) -> Array:
        with self.path.open("rb") as file:
            return use_picture(file, self.port, lambda shape: None, Picture.array)


def use_picture(
    file: IO[bytes],
    port: Port,
    check: Callable[[Shape], None],
    reader: Callable[[Picture], Result],
    place: Place | None = None,
) -> Result:
    """Threads take turns with very large pictures, so that they do not hold one each."""
    from gpuflow.data.images.reading import from_file

    with contextlib.ExitStack() as stack:

        def admit(shape: Shape) -> None:
            check(shape)
            if shape[0] * shape[1] > _LARGE_PIXELS:
                stack.enter_context(_TURN)
                # Else each thread's heap would keep the room of its last picture.
                stack.callback(ctypes.CDLL(None).malloc_trim, 0)

        return reader(from_file(file, port, subject(port), admit, place))


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    from gpuflow.data.images.reading import shape_of

    return StoredImage(path, shape_of(path, port, subject(port)), np.dtype(np.uint8), port=port)


def _write(codec: str, file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    from PIL import Image

    ((shape, dtype, chunks),) = arrays.values()
    array = np.frombuffer(b"".join(chunks), dtype).reshape(shape[:2] if shape[2:] == (1,) else shape)
    Image.fromarray(array).save(file, codec, **_SAVE_OPTIONS.get(codec, {}))


def _objection(codec: str, port: Port, suffix: str) -> str | None:
    if codec == "GIF":
        return "GIF would lose colours; use .png"
    grey = port.shape[2:] in ((), (1,))
    layout = grey or port.shape[2:] == (3,) or (port.shape[2:] == (4,) and codec in _WITH_ALPHA)
    dtypes = ("uint8", *(_GREY_DTYPES.get(codec, ()) if grey else ()))
    if len(port.shape) >= 2 and 0 not in port.shape and layout and port.dtype.name in dtypes:
        return None
    layouts = f"[height, width] or [height, width, {'3 or 4' if codec in _WITH_ALPHA else 3}]"
    deep = "".join(f", {name} [height, width]" for name in _GREY_DTYPES.get(codec, ()))
    return f"it is {describe(port.shape, port.dtype)}, and {suffix} takes uint8 {layouts}{deep}; use .npy"


def _format_for(codec: str) -> Format:
    write, objection = functools.partial(_write, codec), functools.partial(_objection, codec)
    return Format(_inspect, write, objection=objection, holds_many=False)


PNG, JPEG, TIFF, PPM, BMP, GIF, AVIF, WEBP = map(
    _format_for, ("PNG", "JPEG", "TIFF", "PPM", "BMP", "GIF", "AVIF", "WEBP")
)
