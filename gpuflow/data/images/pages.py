"""Which directories of a TIFF are its pages, and a way to any of them that does not pass those before it."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import os
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple

from gpuflow.errors import GpuflowError
from gpuflow.ports import Port, is_image_shape

#: By a file's start: where it names its first directory, how that counts its tags, a tag's size, an offset.
_FORMS = {
    b"II*\0": (4, "<H", 12, "<I"),
    b"MM\0*": (4, ">H", 12, ">I"),
    b"II+\0": (8, "<Q", 20, "<Q"),
    b"MM\0+": (8, ">Q", 20, ">Q"),
}
#: With these words, ImageJ and tifffile say that more planes may follow the pixels of a lone directory.
_MORE_PLANES = (b"images=", b'"truncated"')
_HEAD_BYTES, _PADDING_BYTES = 4096, 16

# It logs odd tags, which do not bear on the pixels.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Place(NamedTuple):
    """Of a page."""

    directory: int
    #: So many pages of its size lie between the pixels that the directory names, and its own.
    plane: int = 0


def is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in _FORMS


def are_volume(file: IO[bytes], port: Port) -> bool:
    """Whether its pages lie along the port's first axis. A last axis that is no colour may be for bands."""
    if is_image_shape(port.shape) or not is_image_shape(port.shape[1:]) or not is_tiff(file):
        return False
    with contextlib.suppress(ValueError), opened(file) as tiff:  # damage is told when the pages are read
        return bool(len(port.shape) == 4 or tiff.pages[0].samplesperpixel == 1)
    return True


def port_of_page(volume: Port) -> Port:
    return replace(volume, shape=volume.shape[1:], counted=False, other_shapes=())


def only_place(file: IO[bytes]) -> Place | None:
    """None in a stack. It is quick for an ordinary image."""
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    if not (_has_several(file) or any(it in head for it in _MORE_PLANES)):
        return Place(next(_directories(file)))
    first, *others = itertools.islice(places(file), 2)
    return None if others else first


def places(file: IO[bytes]) -> Iterator[Place]:
    """Thumbnails, masks and the levels of a pyramid are no pages. Raises a `ValueError` at damage."""
    kept = None
    for offset in _directories(file):
        with opened(starting_at(file, offset)) as tiff:
            page = tiff.pages[0]
            if page.is_reduced or page.is_mask or (kept and _is_level(page, kept)):
                continue
            planes = 1 if kept else _planes(tiff, file)
        kept = page
        yield from (Place(offset, plane) for plane in range(planes))
    if not kept:
        yield Place(next(_directories(file)))


@contextlib.contextmanager
def opened(file: IO[bytes]) -> Iterator[Any]:
    """Whatever tifffile and its codecs raise inside, which has no common base, becomes a `ValueError`."""
    import tifffile  # slow to import
    from PIL import Image

    file.seek(0)
    try:
        with tifffile.TiffFile(file, name="a.tif", is_ome=False, is_lsm=False, is_scanimage=False) as tiff:
            yield tiff
    except (GpuflowError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception as error:
        raise ValueError(str(error)) from None


def starting_at(file: IO[bytes], directory: int) -> IO[bytes]:
    """The same file, but its header names that directory as the first."""
    file.seek(0)
    place, _, _, offset = _FORMS[(head := file.read(16))[:4]]
    header = head[:place] + struct.pack(offset, directory)
    return file if head.startswith(header) else _WithHeader(file, header)  # type: ignore[return-value]


def _directories(file: IO[bytes]) -> Iterator[int]:
    """tifffile would end the list in silence where it is broken."""
    size, seen = file.seek(0, os.SEEK_END), set()

    def number(form: str, place: int) -> int:
        if place + (length := struct.calcsize(form)) > size:
            raise ValueError("it ends before its last page")
        file.seek(place)
        return int(struct.unpack(form, file.read(length))[0])

    file.seek(0)
    place, count, tag_bytes, offset = _FORMS[file.read(4)]
    while (directory := number(offset, place)) and directory not in seen:
        seen.add(directory)
        place = directory + struct.calcsize(count) + number(count, directory) * tag_bytes
        yield directory
    if not seen:
        raise ValueError("it has no pages")


def _is_level(page: Any, base: Any) -> bool:
    """Slide scanners do not mark them. Only a tiled image has any: a document may have smaller pages."""
    scale = page.imagewidth / base.imagewidth
    return bool(base.is_tiled and scale < 1 and abs(base.imagelength * scale - page.imagelength) <= 2)


def _planes(tiff: Any, file: IO[bytes]) -> int:
    """One that is not there stands for all the rest of a file that was cut."""
    page = tiff.pages[0]
    if not (page.is_imagej or page.is_shaped or page.is_stk) or not page.is_contiguous or _has_several(file):
        return 1
    # An editor may have kept the description of the stack that it took one plane from.
    room = tiff.filehandle.size - (start := page.dataoffsets[0])
    if page.offset > start or room <= page.nbytes + _PADDING_BYTES:
        return 1
    stated = tiff.imagej_metadata.get("images", 1) if page.is_imagej else tiff.series[0].size // page.size
    return max(1, min(int(stated), room // page.nbytes + 1))


def _has_several(file: IO[bytes]) -> bool:
    return len(list(itertools.islice(_directories(file), 2))) > 1


class _WithHeader(io.RawIOBase):
    def __init__(self, file: IO[bytes], header: bytes) -> None:
        self._file, self._header = file, header

    def readinto(self, buffer: Any) -> int:
        header = self._header[self._file.tell() :]
        count: int = self._file.readinto(view := memoryview(buffer).cast("B"))  # type: ignore[attr-defined]
        view[: min(count, len(header))] = header[:count]
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        """Else Pillow would read the whole file for each page. It tells libtiff which one is meant."""
        return self._file.fileno()
