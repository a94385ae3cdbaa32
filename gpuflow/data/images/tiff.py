"""TIFF. tifffile reads the tags, and grey, RGB and bands; Pillow has the other colours, and more codecs."""

from __future__ import annotations

import contextlib
import io
import lzma
import math
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF

from gpuflow.data.images import channels, pages, pillow
from gpuflow.data.images.picture import Picture, channels_of, check_pixels, with_white_as_true
from gpuflow.data.notices import notice_for_port
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import Array, DType, Shape

_COLOURS = {PHOTOMETRIC.MINISBLACK: "L", PHOTOMETRIC.MINISWHITE: "L", PHOTOMETRIC.RGB: "RGB"}
_ALPHA = {EXTRASAMPLE.UNASSALPHA: "A", EXTRASAMPLE.ASSOCALPHA: "a"}
_EXTRA = "pip install 'gpuflow[tiff]'"
#: Layouts that Pillow unpacks as big-endian, although libtiff has put them in native order.
_SWAPPED = ("I;16BS", "I;32BS", "F;32BF")
_READ_BYTES, _SPARE_BYTES = 4 << 20, 4096
_UNPACKERS: dict[int, Any] = {
    **dict.fromkeys(
        (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PIXTIFF), zlib.decompressobj
    ),
    COMPRESSION.LZMA: lzma.LZMADecompressor,
}


@contextlib.contextmanager
def opened(file: IO[bytes], port: Port, what: str, place: pages.Place | None) -> Iterator[Page]:
    """Without ``place``, the file must have one page."""
    if not (place := place or pages.only_place(file)):
        raise InputError(
            "it is a stack of pages, which are many items; expected one image. "
            + (
                "Give the buffer a first axis for the pages, and its window a margin for that"
                if port.window
                else "Give a stack to `gpuflow run` or `process`, as a .tif file"
            )
        )
    is_in_memory = isinstance(file, io.BytesIO)
    with pages.opened(file := pages.starting_at(file, place.directory)) as tiff:
        page = tiff.pages[0]
        if place.plane:
            page.dataoffsets = tuple(it + place.plane * page.nbytes for it in page.dataoffsets)
        yield Page(page, file, port, what, bool(place.plane), is_in_memory)


class Page:
    """If it is ``shifted``, its pixels are not where the file's tags say, so Pillow cannot find them."""

    def __init__(
        self, page: Any, file: IO[bytes], port: Port, what: str, shifted: bool, is_in_memory: bool
    ) -> None:
        self._is_in_memory = is_in_memory
        self._page, self._file, self._port, self._what, self._shifted = page, file, port, what, shifted
        height, width, count = page.imagelength, page.imagewidth, page.samplesperpixel
        self._size = height, width, count
        if not port.window:
            check_pixels(*self._size)
        check_pixels(page.tilelength * page.tiledepth, page.tilewidth, count)
        if not height * width * count:
            raise ValueError("it has no pixels")
        if page.imagedepth > 1:
            raise InputError(f"{what} is a TIFF volume of {page.imagedepth} planes; save each as a page")
        self._orientation = page.tags.valueof("Orientation", 1)
        colours = _COLOURS.get(page.photometric, "")
        alpha = _ALPHA.get(page.extrasamples[0], "") if page.extrasamples else "A" * (colours == "RGB")
        #: Empty for colours that only Pillow can turn into RGB.
        self._layout: Any = colours and (colours + alpha)[:count]
        #: Its samples are more than colours and alpha, and the port has a channel for each.
        self._as_bands = bool(colours) and len(self._layout) < count and port.shape[2:] == (count,)
        if self._layout == "L" and count > 1 and not self._as_bands and channels_of(port) not in ((), (1,)):
            raise InputError(f"{what} is a TIFF with {count} bands; give the buffer a last axis of {count}")
        size = (width, height) if self._orientation in (5, 6, 7, 8) else (height, width)
        self.shape: Shape = (*size, *((count,) if self._as_bands else channels_of(port)))

    def form(self) -> tuple[Shape, DType]:
        """The axes after height and width, and the dtype, that hold all of it."""
        page, layout = self._page, self._layout
        if not layout:
            return (3 + bool(page.extrasamples),), np.dtype(np.uint8)
        has_bands, count = len(layout) < page.samplesperpixel, page.samplesperpixel
        axes = (count,) if has_bands else {"L": (), "RGB": (3,)}.get(layout, (4,))
        return axes, np.dtype(page.dtype if page.dtype is not None and page.bitspersample > 1 else np.uint8)

    def in_parts(self) -> Any:
        """tifffile's page, if that can decode each strip or tile by itself, just as it is to be seen."""
        page = self._page
        self._check_whole()
        if self._orientation != 1:
            return None
        if page.compression == COMPRESSION.JPEG:
            if not (page.compression in TIFF.DECOMPRESSORS and page.bitspersample == 8):
                return None
            self._layout = "RGB" if page.photometric == PHOTOMETRIC.YCBCR else self._layout
            return page if self._layout else None
        return page if self._tifffile_can() else None

    def pixels(self, samples: Array) -> Array:
        """From height x width x samples of any part."""
        return with_white_as_true(self._picture(self._with_black_as_zero(samples)), self._port).array()

    def decode(self) -> Picture:
        check_pixels(*self._size)
        self._check_whole()
        if self._tifffile_can():
            # It lists some codecs that it then lacks.
            with contextlib.suppress(ImportError, NotImplementedError):
                return self._picture(self._read())
        image, dtype = self._open_in_pillow(), self._page.dtype
        if image.mode.startswith(("I", "F")) or dtype == np.int8:
            swapped = image.tile[0].codec_name == "libtiff" and image.tile[0].args[0] in _SWAPPED
            samples = _samples(image, dtype)
            return self._picture(samples.byteswap(inplace=True) if swapped else samples)
        self._report_dropped_bands(f"; for all, {_EXTRA}" * self._as_bands)
        return pillow.decode(image, self._port, self._what)

    def _read(self) -> Array:
        if self._is_in_memory:
            self._check_unpacked_sizes()
        planes = self._page.asarray(squeeze=False, maxworkers=1, buffersize=_READ_BYTES)[:, 0]
        samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        return _upright(self._with_black_as_zero(samples), self._orientation)

    def _with_black_as_zero(self, samples: Array) -> Array:
        if self._page.photometric == PHOTOMETRIC.MINISWHITE and samples.dtype == np.uint8:
            np.invert(samples[..., 0], out=samples[..., 0])
        return samples

    def _report_dropped_bands(self, remedy: str) -> None:
        if 0 < (used := len(self._layout)) < (count := self._page.samplesperpixel):
            dropped = f"{self._what} has {count} bands, and the last {count - used} are dropped{remedy}"
            notice_for_port(self._port, "bands", dropped)

    def _check_whole(self) -> None:
        """tifffile would fill what is missing with zeros."""
        page = self._page
        ends = [sum(part) for part in zip(page.dataoffsets, page.databytecounts, strict=False)]
        if page.compression != COMPRESSION.OJPEG and len(ends) < math.prod(page.chunked):
            raise ValueError("it lists too few strips or tiles")
        if not all(isinstance(end, int) for end in ends):
            raise ValueError("the places of its pixels are not whole numbers")
        if page.is_tiled and max(ends) > page.parent.filehandle.size:
            raise ValueError("it ends before its last tile")

    def _check_unpacked_sizes(self) -> None:
        """tifffile's own codecs unpack all that there is, and bytes may come from a stranger."""
        page = self._page
        most = 2 * math.prod(page.chunks) * page.dtype.itemsize + _SPARE_BYTES
        if sum(page.databytecounts) > 2 * page.nbytes + page.parent.filehandle.size:
            raise ValueError("its strips overlap")
        if page.compression == COMPRESSION.PACKBITS and max(page.databytecounts) > most:
            raise ValueError("a strip holds more than its pixels")
        if unpacker := _UNPACKERS.get(page.compression):
            for data, _ in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts):
                with contextlib.suppress(zlib.error, lzma.LZMAError):  # tifffile then tells of the damage
                    if len((own := unpacker()).decompress(data or b"", most)) == most or own.unused_data[16:]:
                        raise ValueError("a strip holds more than its pixels")

    def _tifffile_can(self) -> bool:
        page = self._page
        # Below 8 bits, Pillow scales the levels. It keeps JPEG so that the pixels do not depend on the extra.
        narrow = page.bitspersample <= 8 and (page.bitspersample < 8 or page.compression == COMPRESSION.JPEG)
        if not self._layout or page.dtype is None or (narrow and self._pillow_can()):
            return False
        has_codecs = page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS
        return bool(page.bitspersample >= 8 and has_codecs)

    def _pillow_can(self) -> bool:
        with contextlib.suppress(InputError):
            return bool(self._open_in_pillow())
        return False

    def _open_in_pillow(self) -> Any:
        """Refuses the layouts that Pillow would misread without a word."""
        page = self._page
        count, bits = page.samplesperpixel, page.bitspersample
        with contextlib.suppress(*pillow.DAMAGE):
            image = pillow.open_image(self._file)
            in_planes = count > 1 and page.planarconfig == PLANARCONFIG.SEPARATE
            loses_bands = self._as_bands and (self._layout != "RGB" or count != 4)
            loses_bits = len(image.getbands()) > 1 and bits > 8 and self._port.dtype != np.uint8
            loses_alpha = image.mode in ("LA", "PA") and channels_of(self._port) == (4,)
            raw = page.compression == COMPRESSION.NONE
            mixes_planes = in_planes and (
                loses_alpha or count > 4 >= len(image.getbands()) > 1 or (raw and bits != 8)
            )
            if page.compression == COMPRESSION.WEBP:  # it lists this codec, which its wheels lack
                image.load()
            if not (loses_bands or loses_bits or mixes_planes or self._shifted):
                return image
        kind = page.dtype.name if page.dtype is not None and bits == 8 * page.dtype.itemsize else None
        found = (
            f"{self._what} is a TIFF with {count} channel{'s' * (count != 1)} of {kind or f'{bits} bits'} "
            f"({_name(page.photometric)}, compression {_name(page.compression)}"
            f"{', with a predictor' * (page.predictor > 1)})"
        )
        if (
            self._layout
            and page.dtype is not None
            and bits >= 8
            and isinstance(page.compression, COMPRESSION)
        ):
            raise InputError(f"{found}, which needs more codecs: {_EXTRA}")
        raise InputError(f"{found}, which cannot be decoded; save it as grey or RGB, or as .npy")

    def _picture(self, samples: Array) -> Picture:
        port, what = self._port, self._what
        if self._page.photometric == PHOTOMETRIC.MINISWHITE and samples.dtype != np.uint8:
            notice_for_port(port, "white", f"{what} says that 0 is white; its values are kept as they are")
        if not self._as_bands:
            self._report_dropped_bands("")
        if samples.dtype == np.uint16 and port.dtype == np.uint8:
            samples <<= 16 - self._page.bitspersample
        samples = channels.unsigned_if_positive(samples)

        def rows(start: int, stop: int) -> Array:
            if self._as_bands:
                return channels.narrowed(samples[start:stop], port, what)
            return channels.from_samples(
                samples[start:stop, :, : len(self._layout)], self._layout, port, what
            )

        return Picture((*samples.shape[:2], *self.shape[2:]), rows)


def _name(code: object) -> str:
    return str(getattr(code, "name", code))


def _samples(image: Image.Image, dtype: Any) -> Array:
    """Pillow's modes blur width and sign, but keep the bits. It has turned the image upright."""
    image.load()

    def rows(start: int, stop: int) -> Array:
        return np.atleast_3d(np.asarray(image.crop((0, start, image.width, stop))).astype(dtype))

    return Picture((image.height, image.width), rows).array()


def _upright(samples: Array, orientation: object) -> Array:
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
