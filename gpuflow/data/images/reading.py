"""Pictures from files, and from the Pillow images that a program gives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from gpuflow.data.images import channels, pages, pillow
from gpuflow.data.images.picture import Picture, channels_of
from gpuflow.data.notices import notice_for_port
from gpuflow.errors import InputError
from gpuflow.ports import Port, subject
from gpuflow.tensor import DType, Shape

if TYPE_CHECKING:
    from gpuflow.data.images.tiff import Page

_SIGNED = 2
#: By SampleFormat.
_SAMPLE_KINDS = {1: "u", _SIGNED: "i", 3: "f"}


def shape_of(path: Path, port: Port, what: str) -> Shape:
    """That of the file's picture, from its header."""
    with path.open("rb") as file, naming_damage("the image"):
        if pages.is_tiff(file):
            with _tiff(file, port, what) as page:
                return page.shape
        size = pillow.using(file, lambda image: pillow.upright_size(image, port, what), port, what)
        return (*size, *channels_of(port))


def pages_of(file: IO[bytes], port: Port) -> tuple[list[pages.Place], Shape]:
    """Those of a volume, and its shape."""
    with naming_damage("the stack"):
        places, shapes = list(pages.places(file)), []
        for place in places:
            with _tiff(file, pages.port_of_page(port), subject(port), place) as page:
                shapes.append(page.shape)
            if shapes[-1] != shapes[0]:
                raise InputError(
                    f"page {len(shapes) - 1} is {list(shapes[-1])} and the first is "
                    f"{list(shapes[0])}, so they are no volume"
                )
    return places, (len(places), *shapes[0])


def form_of(path: Path, name: str) -> tuple[Shape, DType]:
    """The axes after height and width, and the dtype, that hold all of the file's picture."""
    port = Port(name, (1, 1), np.dtype(np.uint8))
    with path.open("rb") as file, naming_damage("the image"):
        if pages.is_tiff(file):
            with _tiff(file, port, subject(port)) as page:
                return page.form()
        return pillow.using(file, pillow.form_of, port, subject(port))


def from_file(
    file: IO[bytes], port: Port, what: str, admit: Callable[[Shape], None], place: pages.Place | None
) -> Picture:
    """``admit`` is given the picture's shape, from the header, before any pixel is decoded.

    ``place`` is that of a page, in a stack.
    """

    def decode(image: Image.Image) -> tuple[Picture, bool]:
        admit((*pillow.upright_size(image, port, what), *channels_of(port)))
        has_more = image.format != "MPO" and getattr(image, "is_animated", False)
        return pillow.decode(image, port, what), has_more

    with naming_damage("the image"):
        if pages.is_tiff(file):
            with _tiff(file, port, what, place) as page:
                admit(page.shape)
                return page.decode()
        picture, has_more = pillow.using(file, decode, port, what)
    if has_more:
        name = getattr(file, "name", what)
        notice_for_port(port, "frames", f"{name} has several frames; only the first is read")
    return picture


def from_image(image: Any, port: Port, what: str) -> Picture:
    """Until it is loaded, a TIFF or a PNG is read from its file, as Pillow misreads some."""
    unloaded = bool(getattr(image, "tile", None))
    if unloaded and image.fp is None:
        raise InputError(f"{what} is an image whose file has been closed; call its load() before that")
    with naming_damage(what):
        if image.format == "TIFF" and unloaded:
            with _tiff(image.fp, port, what, pages.Place(image.tag_v2.offset)) as page:
                picture = page.decode()
        elif image.format == "TIFF":
            picture = _loaded_tiff(image, port, what)
        elif image.format == "PNG" and unloaded and not image.tell():
            picture = pillow.using(image.fp, lambda again: pillow.decode(again, port, what), port, what)
        else:
            picture = pillow.decode(image, port, what)
    return picture


def _loaded_tiff(image: Any, port: Port, what: str) -> Picture:
    """Pillow's modes blur the width and sign of samples, and the tags tell."""
    tags = image.tag_v2
    bits, kind = (np.ravel(tags.get(tag, 1))[0] for tag in (Tag.BitsPerSample, Tag.SampleFormat))
    grey = image.mode.startswith(("I", "F")) or (image.mode == "L" and kind == _SIGNED)
    swapped = tags.prefix == b"MM" and image.info.get("compression") != "raw" and image.mode in ("I", "F")
    if swapped or (bits > 8 and not grey and port.dtype != np.uint8):
        raise InputError(
            f"{what} is a TIFF that Pillow does not load rightly; give it without calling load()"
        )
    if not grey:
        if bits > 8:
            channels.report_depth(port, what)
        return pillow.decode(image, port, what)
    dtype = np.dtype(f"{_SAMPLE_KINDS[kind]}{-(-bits // 8)}")
    samples = channels.unsigned_if_positive(np.asarray(image).astype(dtype)[..., None])
    shape = (*samples.shape[:2], *channels_of(port))
    return Picture(shape, lambda start, stop: channels.from_samples(samples[start:stop], "L", port, what))


def _tiff(
    file: IO[bytes], port: Port, what: str, place: pages.Place | None = None
) -> contextlib.AbstractContextManager[Page]:
    from gpuflow.data.images import tiff  # slow to import

    return tiff.opened(file, port, what, place)


@contextlib.contextmanager
def naming_damage(what: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{what} is too large for Pillow to decode in this format: {error}") from None
    except pillow.DAMAGE as error:
        raise InputError(f"{what} is damaged or truncated ({error}); copy or save it again") from None
