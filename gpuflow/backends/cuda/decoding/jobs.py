"""The arguments of the kernels in ``fit.cu``. Making them needs no GPU."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import PIL

from gpuflow import ops
from gpuflow.backends.cuda.launching import pointer
from gpuflow.backends.cuda.resources import FIT_TYPES
from gpuflow.data.images import picture
from gpuflow.data.images.fit import place
from gpuflow.data.images.picture import channels_of
from gpuflow.ports import Port, is_image_shape, shape_fits
from gpuflow.tensor import Shape

Size: TypeAlias = tuple[int, int]

#: Layouts. That of grey, RGB or RGBX is the number of bytes in a pixel.
NV12, RGB = 2, 3
_HEAD, _GEOMETRY = struct.Struct("<3Qi2h"), struct.Struct("<" + "2f6i" * 2 + "2i6f")
_JOB_WORDS = (_HEAD.size + _GEOMETRY.size) // 4
#: By EXIF's orientation: whether the rows, and the columns, of the upright image run backwards.
_FLIPS = {1: (0, 0), 2: (0, 1), 3: (1, 1), 4: (1, 0), 5: (0, 0), 6: (0, 1), 7: (1, 1), 8: (1, 0)}
#: Red's and blue's shares of luma, by FFmpeg's number for a colour matrix. With none named, it takes BT.601.
LUMA_SHARES = {1: (0.2126, 0.0722), **dict.fromkeys((2, 5, 6), (0.299, 0.114)), 9: (0.2627, 0.0593)}
#: A larger image or port is left to the CPU, which works in bands.
_LONGEST_SIDE, _MOST_PIXELS = 1 << 14, 1 << 26
#: From 13 on, Pillow resizes the height first where that shrinks much more. The order moves roundings.
_PILLOW_CHOOSES = int(PIL.__version__.partition(".")[0]) >= 13
#: In pixels of the result.
_REACH = {"nearest": 0, "bilinear": 1, "bicubic": 2}
_UNFILTER_THREADS, _WEIGH_THREADS, _FIT_THREADS = 512, 128, (32, 8, 1)


class Raster(NamedTuple):
    """Decoded pixels in GPU memory, as they are stored."""

    address: int
    pitch: int
    layout: int
    height: int
    width: int
    orientation: int = 1
    #: The rows of a PNG, each behind the byte that names its filter. They are unfiltered in place.
    filtered: bool = False
    #: For NV12: the second plane, which has the same pitch; the colour matrix; and whether black is 0.
    chroma: int = 0
    colours: tuple[int, bool] = (2, False)
    #: As in a `Picture`.
    shown: Size | None = None


class Launch(NamedTuple):
    function: str
    grid: ops.Triple
    block: ops.Triple
    arguments: list[bytes]


def serves(port: Port) -> bool:
    sides = port.shape[:2]
    sized = is_image_shape(port.shape) and min(sides) > 0 and max(sides) <= _LONGEST_SIDE
    return sized and port.dtype.name in FIT_TYPES and not port.counted


class Fitting:
    """For a port that the kernels serve."""

    def __init__(self, port: Port) -> None:
        self.port, self.grey = port, port.shape[2:] in ((), (1,))
        self.takes = functools.lru_cache(4096)(self._takes)
        self._geometry = functools.lru_cache(4096)(self._make_geometry)

    def _takes(self, height: int, width: int, orientation: int) -> bool:
        small = max(height, width) <= _LONGEST_SIDE and height * width <= min(
            _MOST_PIXELS, picture.most_pixels
        )
        size = _upright(height, width, orientation)
        return small and shape_fits((*size, *channels_of(self.port)), self.port)

    def jobs(self, rasters: Sequence[Raster]) -> tuple[bytes, int, list[Size]]:
        """The jobs; their bytes with the tables that are to follow them; and each image's upright size."""
        parts: list[bytes] = []
        sizes, table = [], _JOB_WORDS * len(rasters)
        for address, pitch, layout, height, width, orientation, filtered, chroma, colours, shown in rasters:
            geometry, words, size = self._geometry(height, width, orientation, colours, shown)
            parts += _HEAD.pack(address + filtered, chroma, table, pitch, layout, filtered), geometry
            sizes.append(shown or size)
            table += words
        return b"".join(parts), 4 * table, sizes

    def shape(self, rasters: Sequence[Raster]) -> Shape:
        """Of each result. With ``pad``, it is only the corner of the buffer that these reach into."""
        if self.port.fit != "pad":
            return self.port.shape
        sizes = (_upright(it.height, it.width, it.orientation) for it in rasters)
        return (*map(max, zip(*sizes, strict=True)), *self.port.shape[2:])

    def launches(self, rasters: Sequence[Raster], jobs: int, images: int) -> list[Launch]:
        port, (height, width), count = self.port, self.shape(rasters)[:2], len(rasters)
        numbers = height, width, math.prod(port.shape[2:])
        sizes = [*(struct.pack("<i", number) for number in numbers), struct.pack("<f", port.fill)]
        lines = (-(-max(height, width) // _WEIGH_THREADS), 2, count)
        tiles = (-(-width // _FIT_THREADS[0]), -(-height // _FIT_THREADS[1]), count)
        fit = f"gpuflow_fit<{FIT_TYPES[port.dtype.name]}>"
        unfilter = Launch("gpuflow_unfilter", (count, 1, 1), (_UNFILTER_THREADS, 1, 1), [pointer(jobs)])
        return [
            *[unfilter] * any(it.filtered for it in rasters),
            Launch(
                "gpuflow_weigh",
                lines,
                (_WEIGH_THREADS, 1, 1),
                [pointer(jobs), struct.pack("<i", _REACH[port.filter])],
            ),
            Launch(fit, tiles, _FIT_THREADS, [pointer(jobs), pointer(images), *sizes]),
        ]

    def _make_geometry(
        self,
        stored_height: int,
        stored_width: int,
        orientation: int,
        colours: tuple[int, bool],
        shown: Size | None,
    ) -> tuple[bytes, int, Size]:
        """A job from its axes on, the words of its table, and the upright size."""
        size = _upright(stored_height, stored_width, orientation)
        (left, top, right, bottom), row, column, height, width = place(size[0], size[1], self.port, shown)
        axes = (top, bottom, size[0], row, height), (left, right, size[1], column, width)
        fields: list[float] = []
        words = 0
        for axis, flipped in zip(axes, _FLIPS[orientation], strict=True):
            first, last, _, _, count = axis
            entry = 2 + 2 * _REACH[self.port.filter] * math.ceil((last - first) / count) + 2
            fields += *axis, flipped, words, entry
            words += count * entry
        down_first = _PILLOW_CHOOSES and size[0] - height > max(2 * (size[1] - width), 0)
        return _GEOMETRY.pack(*fields, orientation > 4, down_first, *_matrix(*colours)), words, size


def _upright(height: int, width: int, orientation: int) -> Size:
    return (width, height) if orientation > 4 else (height, width)


def _matrix(space: int, full: bool) -> tuple[float, ...]:
    red, blue = LUMA_SHARES[space]
    black, gain, spread = (0, 1.0, 1.0) if full else (16, 255 / 219, 255 / 224)
    red_v, blue_u, green = 2 * (1 - red) * spread, 2 * (1 - blue) * spread, 1 - red - blue
    return black, gain, red_v, blue_u * blue / green, red_v * red / green, blue_u
