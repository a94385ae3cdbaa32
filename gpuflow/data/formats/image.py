"""Images, through Pillow, which is imported when the first one is met."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from gpuflow.data.formats.base import Contents, Format, Stored
from gpuflow.data.notices import notice_for_port
from gpuflow.data.ports import Port
from gpuflow.errors import InputError
from gpuflow.tensor import Array, describe

if TYPE_CHECKING:
    from PIL import Image

#: Pillow's names. A file is opened as any of these, whatever its suffix, and as nothing else.
_CODECS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_GREY_DTYPES = {"PNG": ("uint16",), "TIFF": ("uint16", "int32", "float32")}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95},
    "WEBP": {"lossless": True, "exact": True},
}
_WITH_ALPHA = ("PNG", "TIFF", "WEBP")


@dataclass(frozen=True, kw_only=True)
class StoredImage(Stored):
    """Its channels are the port's. Its dtype is not known until it is decoded."""

    port: Port

    @property
    def file_offset(self) -> None:
        return None

    def load(self) -> Array:
        from gpuflow.data.pixels import decode

        with _opened(self.path) as image:
            if image.format != "MPO" and getattr(image, "is_animated", False):
                notice_for_port(
                    self.port, "frames", f"{self.path} has several frames; only the first is read"
                )
            return decode(image, self.port, f"the data for '{self.port.name}'")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    from PIL import Image, UnidentifiedImageError

    from gpuflow.data import tiff

    with path.open("rb") as file:
        try:
            with Image.open(file, formats=_CODECS) as image:
                yield image
        except UnidentifiedImageError:
            cause = tiff.why_unopened(file)
            raise InputError(
                cause or "it is not an image, despite its name, or its header is damaged"
            ) from None
        except Image.DecompressionBombError as error:
            raise InputError(f"the image is too large to decode: {error}") from None
        except (LookupError, OSError, SyntaxError, TypeError, ValueError, struct.error) as error:
            damage = f"the image is damaged or truncated ({error}); copy or save it again"
            raise InputError(tiff.why_misread(file) or damage) from None


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    from gpuflow.data.pixels import channels_of, upright_size

    with _opened(path) as image:
        if image.format == "PNG" and not port.fit and image.size == port.shape[:2] != image.size[::-1]:
            image.load()  # it fits only if it is turned, and a PNG may say so after its pixels
        shape = (*upright_size(image), *channels_of(port))
    return StoredImage(path, shape, np.dtype(np.uint8), port=port)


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


def format_for(codec: str) -> Format:
    write, objection = functools.partial(_write, codec), functools.partial(_objection, codec)
    return Format(_inspect, write, objection=objection, holds_many=False)
