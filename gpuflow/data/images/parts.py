"""Any part of a picture, or of a stack of them. A TIFF is decoded only as far as a part needs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpuflow.data.boxes import Box, BoxReader, read_box, slices
from gpuflow.data.formats.image import use_picture
from gpuflow.data.images import pages, tiff
from gpuflow.data.images.picture import Picture, check_pixels
from gpuflow.data.images.reading import naming_damage, pages_of, shape_of
from gpuflow.garbage import Finalizer
from gpuflow.ports import Port, subject
from gpuflow.tensor import Array, Shape

#: Of decoded strips and tiles, which neighbouring pieces share.
_KEPT_BYTES = 256 << 20
#: Threads take turns with larger ones, so that they do not each decode the same.
_LARGE_BYTES = 16 << 20


class Pictures:
    """Any thread may read."""

    def __init__(self, path: Path, port: Port) -> None:
        self._path, self._port, self._file = path, port, path.open("rb")
        Finalizer(self, self._file.close)
        self._is_volume = pages.are_volume(self._file, port)
        self._places: list[pages.Place] | list[None] = [None]
        self.shape: Shape
        if self._is_volume:
            self._places, self.shape = pages_of(self._file, port)
            self._port = pages.port_of_page(port)
        else:
            self.shape = shape_of(path, port, subject(port))
        depth = port.shape[0] if self._is_volume else 1
        opener = functools.partial(_opened, path, self._file, self._port, _KEPT_BYTES // depth)
        self._page = functools.lru_cache(depth)(opener)
        self._page(self._places[0])

    def read(self, box: Box) -> Array:
        if not self._is_volume:
            return self._page(None)(box)
        return np.stack([self._page(self._places[at])(box[1:]) for at in box[0]])


def _opened(path: Path, shared: IO[bytes], port: Port, room: int, place: pages.Place | None) -> BoxReader:
    with path.open("rb") as file:
        if pages.is_tiff(file):
            with naming_damage("the image"), tiff.opened(file, port, subject(port), place) as page:
                if parts := page.in_parts():
                    samples = _Segments(parts, shared, room).read
                    return lambda box: page.pixels(samples(*box[:2]))[
                        (slice(None), slice(None), *slices(box[2:]))
                    ]
        whole = use_picture(file, port, lambda shape: None, Picture.array, place)
    return lambda box: whole[slices(box)]


class _Segments:
    """The strips or tiles of one of tifffile's pages."""

    def __init__(self, page: Any, file: IO[bytes], room: int) -> None:
        self._page, self._file = page, file
        self._planes, _, height, width, self._samples = page.shaped
        self._size = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        self._grid = -(-height // self._size[0]), -(-width // self._size[1])
        self._is_plain = page.is_contiguous and page.fillorder == 1 and page.predictor == 1
        if not self._is_plain:
            check_pixels(*self._size, self._samples)
        nbytes = math.prod(self._size) * self._samples * page.dtype.itemsize
        self._turn = threading.Lock() if nbytes > _LARGE_BYTES else contextlib.nullcontext()
        decode = functools.partial(_decoded, page, page.decode, file)
        self._segment = functools.lru_cache(max(room // nbytes, 2 * self._planes))(decode)

    def read(self, rows: range, columns: range) -> Array:
        """Height x width x samples."""
        page = self._page
        with naming_damage("the image"):
            if self._is_plain:
                box = range(self._planes), range(1), rows, columns, range(self._samples)
                stored = page.dtype.newbyteorder(page.parent.byteorder)
                planes = read_box(self._file, page.dataoffsets[0], page.shaped, stored, box)[:, 0]
            else:
                planes = self._gathered(rows, columns)
        planes = planes.astype(page.dtype, copy=False)
        return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)

    def _gathered(self, *box: range) -> Array:
        planes = np.empty((self._planes, *map(len, box), self._samples), self._page.dtype)
        down, across = (_overlaps(it, size) for it, size in zip(box, self._size, strict=True))
        for plane, (row, *rows), (column, *columns) in itertools.product(range(self._planes), down, across):
            with self._turn:
                segment = self._segment((plane * self._grid[0] + row) * self._grid[1] + column)
            planes[plane, rows[0], columns[0]] = (
                self._page.nodata if segment is None else segment[0, rows[1], columns[1]]
            )
        return planes


def _overlaps(wanted: range, size: int) -> list[tuple[int, slice, slice]]:
    """Each segment along an axis, with where its share lies in what is wanted, and in itself."""
    found = []
    for number in range(wanted.start // size, -(-wanted.stop // size)):
        low, high = max(number * size, wanted.start), min((number + 1) * size, wanted.stop)
        here, there = (slice(low - origin, high - origin) for origin in (wanted.start, number * size))
        found.append((number, here, there))
    return found


def _decoded(page: Any, decode: Callable[..., Any], file: IO[bytes], number: int) -> Any:
    """None for one that a sparse file leaves out."""
    start, length = page.dataoffsets[number], page.databytecounts[number]
    if start + length > os.fstat(file.fileno()).st_size:
        raise ValueError("it ends before its last strip")
    try:
        data = os.pread(file.fileno(), length, start) if start and length else None
        return decode(data, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0]
    except MemoryError:
        raise
    except Exception as error:  # the errors of its codecs have no common base
        raise ValueError(str(error)) from None
