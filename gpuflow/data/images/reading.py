"""Pictures from files, and from the Pillow images that a program gives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from PIL import Image

from gpuflow.data.images import pillow
from gpuflow.data.images.picture import Picture, channels_of, check_image
from gpuflow.data.notices import notice_for_port
from gpuflow.data.ports import Port
from gpuflow.errors import InputError
from gpuflow.tensor import Shape

if TYPE_CHECKING:
    from gpuflow.data.images.tiff import Page

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def shape_of(path: Path, port: Port, what: str) -> Shape:
    """That of the file's picture, from its header."""
    with path.open("rb") as file, _naming_damage("the image"):
        if _is_tiff(file):
            with _tiff(file, port, what) as page:
                return page.shape
        size = pillow.using(file, lambda image: pillow.upright_size(image, port, what), port, what)
        return (*size, *channels_of(port))


def from_file(path: Path, port: Port, what: str) -> Picture:
    def decode(image: Image.Image) -> tuple[Picture, bool]:
        has_more = image.format != "MPO" and getattr(image, "is_animated", False)
        return pillow.decode(image, port, what), has_more

    with path.open("rb") as file, _naming_damage("the image"):
        if _is_tiff(file):
            with _tiff(file, port, what) as page:
                picture, has_more = page.decode(), page.has_more
        else:
            picture, has_more = pillow.using(file, decode, port, what)
    if has_more:
        notice_for_port(port, "frames", f"{path} has several frames; only the first is read")
    return picture


def from_image(image: Any, port: Port, what: str) -> Picture:
    """A TIFF that has not been loaded yet is read from its file, as Pillow misreads some."""
    with _naming_damage(what):
        if image.format == "TIFF" and image.tile and image.fp:
            with _tiff(image.fp, port, what, image.tell()) as page:
                picture = page.decode()
        else:
            picture = pillow.decode(image, port, what)
    check_image(picture.shape, port, what)
    return picture


def _is_tiff(file: IO[bytes]) -> bool:
    return file.read(4) in _TIFF_STARTS


def _tiff(file: IO[bytes], port: Port, what: str, frame: int = 0) -> contextlib.AbstractContextManager[Page]:
    from gpuflow.data.images import tiff  # slow to import

    return tiff.opened(file, port, what, frame)


@contextlib.contextmanager
def _naming_damage(what: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{what} is too large for Pillow to decode in this format: {error}") from None
    except pillow.DAMAGE as error:
        raise InputError(f"{what} is damaged or truncated ({error}); copy or save it again") from None
