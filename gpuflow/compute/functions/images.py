"""Images are ``[..., height, width, channels]``. A size is a plain number, or an array with one an image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

from gpuflow.compute import expr
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import FLOAT32, FLOAT64, INT32, INT64
from gpuflow.compute.functions.elementwise import astype, clip
from gpuflow.compute.functions.indexing import gather, length_within
from gpuflow.compute.functions.layout import along, reshape
from gpuflow.compute.functions.making import zeros
from gpuflow.compute.functions.selection import as_boxes
from gpuflow.compute.functions.table import choice, function, integers, number, whole, wholes
from gpuflow.compute.values import Operand, Value, apply, as_value, broadcast, positions, spell, where
from gpuflow.errors import SpecError
from gpuflow.ports import Filter, check_shortest
from gpuflow.tensor import Shape

_FITS = ("stretch", "crop", "letterbox")
_LONGEST = 2**24  # positions are float32


class _Axis(NamedTuple):
    """``count`` pixels from ``start`` show the middle of ``length``, at a scale of ``result / source``."""

    length: Operand
    source: Operand
    result: Operand
    start: Operand
    count: Operand
    #: The part that is shown lies so far behind the middle.
    shift: Operand = 0

    def original(self, position: Operand, float_of: Callable[[Operand], Operand] | None = None) -> Operand:
        real = float_of or _float
        cut_off = (
            real(self.length * self.result - self.count * self.source) / real(2 * self.result) + self.shift
        )
        return (position - self.start) * (real(self.source) / real(self.result)) + cut_off

    def shows(self, position: Value) -> Operand:
        return (position >= self.start) & (position < self.start + self.count)


def _float(x: Operand) -> Operand:
    """Positions need no more digits, and most GPUs are slow at float64."""
    return as_value(x, FLOAT32) if isinstance(x, Value) else x


def _place(height: Operand, width: Operand, shape: Shape, fit: str, shortest: Operand) -> list[_Axis]:
    """The geometry of ``data/images/fit.py``."""
    wider = width * shape[0] > height * shape[1]
    source, result = where(wider, height, width), where(wider, shape[0], shape[1])
    longest, room = where(wider, width, height), where(wider, shape[1], shape[0])
    axes = []
    for length, new in zip((height, width), shape, strict=True):
        if shortest is not None:
            side = check_shortest(whole(shortest, "shortest", 1), fit, shape)
            count = apply("maximum", side * length // apply("maximum", apply("minimum", height, width), 1), 1)
            axes.append(_Axis(length, length, count, 0 - (count - new) // 2, count))
        elif fit == "letterbox":
            count = apply("maximum", (2 * length * room + longest) // apply("maximum", 2 * longest, 1), 1)
            axes.append(_Axis(length, length, count, (new - count) // 2, count))
        elif fit == "pad":
            axes.append(_Axis(length, 1, 1, 0, length))
        else:
            axes.append(
                _Axis(length, source, result, 0, new) if fit == "crop" else _Axis(length, length, new, 0, new)
            )
    return axes


def _shape(shape: Operand) -> Shape:
    if len(lengths := wholes(shape, "a height or width", 1)) != 2 or max(lengths) > _LONGEST:
        raise SpecError(f"(height, width) is needed, each at most {_LONGEST:,}, not {spell(shape)}")
    return lengths


def _image(image: Operand) -> Value:
    value = as_value(image)
    if value.rank < 3 or value.dtype.kind == "c":
        hint = "; give a grey one an axis with x[..., None]" * (value.rank == 2)
        raise SpecError(f"an image is [..., height, width, channels] of real numbers, not {value}{hint}")
    _shape(value.shape[-3:-1])
    return value


def _each(value: Value, batch: Shape, trailing: int, what: str) -> Value:
    """One for each image, or one for all, with axes to broadcast against."""
    if value.shape not in ((), batch):
        raise SpecError(
            f"{what} must have the images' leading axes, {list(batch)}, but has {list(value.shape)}"
        )
    return reshape(value, (*value.shape, *[1] * trailing))


def _column(x: Value, place: int) -> Value:
    return reshape(along(x, x.rank - 1, 1, place), x.shape[:-1])


def _sizes(size: Operand, batch: Shape, trailing: int) -> list[Value]:
    sizes = integers(size, "a size")
    if sizes.shape[-1:] != (2,):
        raise SpecError(f"a size is [..., 2], a height and a width, not {sizes}")
    return [_each(_column(sizes, place), batch, trailing, "the size") for place in range(2)]


def _corner(build: Builder, image: Value, size: Operand, trailing: int) -> list[Operand]:
    """The height and width of the part that is the image."""
    if size is None:
        return list(image.shape[-3:-1])
    given = zip(
        _sizes(size, image.shape[:-3], trailing), image.shape[-3:-1], ("height", "width"), strict=True
    )
    return [
        clip(length_within(build, own, most, f"the {what} in 'size'"), 0, most) for own, most, what in given
    ]


def _images(batch: Sequence[int], trailing: int) -> list[Value]:
    """The position along each axis of the batch. ``trailing`` axes of the result follow those."""
    return [positions(length, len(batch) - axis - 1 + trailing, INT64) for axis, length in enumerate(batch)]


def _pixel(image: Value, trailing: int, row: Operand, column: Operand) -> Value:
    place = [*_images(image.shape[:-3], trailing), row, column, positions(image.shape[-1])]
    return as_value(gather(image, place), FLOAT32)


def _floor(x: Operand) -> Value:
    return as_value(apply("floor", x), INT32)


class _Filter:
    """Pillow's triangle or cubic along one axis."""

    def __init__(self, axis: _Axis, position: Value, is_cubic: bool) -> None:
        self.length, self.centre = axis.length, axis.original(_float(position) + 0.5)
        self.step, self.reach = apply("maximum", _float(axis.source) / _float(axis.result), 1.0), 1 + is_cubic
        across = 2 * self.reach
        self.taps = apply("maximum", (across * axis.source + axis.result - 1) // axis.result, across)
        self.first = _floor(self.centre - self.reach * self.step + 0.5)

    def weight(self, tap: Operand) -> Value:
        at = self.first + tap
        x = apply("absolute", _float(at) + 0.5 - self.centre) * (1 / self.step)
        if self.reach == 1:
            share = apply("maximum", 1 - x, 0)
        else:
            share = where(x < 1, (1.5 * x - 2.5) * x * x + 1, where(x < 2, 2 - ((x - 5) * x + 8) * x / 2, 0))
        return as_value(where((at >= 0) & (at < self.length), share, 0))

    def mean(self, build: Builder, most: int, pixel: Operand) -> Value:
        def weighted(tap: Operand) -> Value:
            weight = self.weight(tap)
            return as_value(where(apply("not_equal", weight, 0), weight * pixel(self.first + tap), 0))

        total, weights = (
            build.loop("add", self.taps, 2 * self.reach * (most + 1), it) for it in (weighted, self.weight)
        )
        return total * as_value(where(weights > 0, 1 / weights, 0))


def _two_pixels(axis: _Axis, position: Value, finite: bool, pixel: Operand) -> Value:
    """Without antialiasing, the weights add up to 1 by themselves."""
    at = clip(axis.original(_float(position) + 0.5) - 0.5, 0, axis.length - 1)
    whole_part = apply("floor", at)
    first, share = as_value(whole_part, INT32), at - whole_part
    near, far = pixel(first), pixel(first + 1)
    mixed = near * (1 - share) + far * share
    return as_value(where(axis.length > 0, mixed if finite else where(share > 0, mixed, near), 0))


def _nearest(build: Builder, axis: _Axis, position: Value) -> Value:
    """Pillow adds its steps up in float64, which decides where a centre falls on an edge."""

    def double(x: Operand) -> Value:
        return as_value(x, FLOAT64)

    step, first = double(axis.source) / double(axis.result), axis.original(double(axis.start) + 0.5, double)
    steps = as_value(apply("maximum", position - axis.start + 1, 0), INT32)
    centre = build.loop("add", steps, _LONGEST, lambda turn: as_value(where(turn > 0, step, first)))
    return build.keep(as_value(clip(_floor(centre), 0, axis.length - 1), INT32))


@function()
def resize(
    build: Builder,
    image: Operand,
    shape: Operand,
    fit: Operand = "stretch",
    fill: Operand = 0,
    antialias: Operand = True,
    size: Operand = None,
    filter: Operand = "bilinear",
    shortest: Operand = None,
) -> Value:
    method = choice(filter, "filter", get_args(Filter))
    if not number(antialias, "antialias") and method != "nearest":
        if method == "bicubic":
            raise SpecError("the bicubic filter is Pillow's, which always antialiases")
        method = "two pixels"
    return resized(build, image, _shape(shape), choice(fit, "fit", _FITS), fill, size, method, shortest)


def resized(
    build: Builder,
    image: Operand,
    shape: Shape,
    fit: str,
    fill: Operand,
    size: Operand,
    method: str,
    shortest: Operand,
    limits: tuple[float, float] | None = None,
) -> Value:
    """Whole numbers are held to ``limits`` after each direction, as Pillow holds bytes."""
    source = build.keep(_image(image))
    *batch, _, _, channels = source.shape
    lengths = [as_value(it, INT64) if isinstance(it, Value) else it for it in _corner(build, source, size, 3)]
    down, across = (_kept(build, axis) for axis in _place(lengths[0], lengths[1], shape, fit, shortest))
    y, x = positions(shape[0], 2), positions(shape[1], 1)
    result = _resampled(build, source, (down, across), shape, method, limits)
    if fit == "letterbox":
        result = where(down.shows(y) & across.shows(x), result, as_value(fill, FLOAT32))
    return build.keep(broadcast(result.uncounted(), (*batch, *shape, channels))).with_counts_of(
        source, source.other_axes(len(batch), len(batch) + 1)
    )


def _resampled(
    build: Builder,
    source: Value,
    axes: Sequence[_Axis],
    shape: Shape,
    method: str,
    limits: tuple[float, float] | None = None,
    origin: Sequence[Operand] = (0, 0),
    wanted: Operand = True,
) -> Value:
    """The axes begin at ``origin`` in the source. No time is spent on pixels that are not ``wanted``."""

    def mean(side: int, pixel: Operand) -> Value:
        axis, position = axes[side], positions(shape[side], 2 - side)
        if method == "two pixels":
            return _two_pixels(axis, position, source.dtype.kind in "biu", pixel)
        if method == "nearest":
            return as_value(where(axis.length > 0, pixel(_nearest(build, axis, position)), 0))
        weights = _Filter(axis, position, method == "bicubic")
        if isinstance(wanted, Value) and not side:
            weights.taps = where(wanted, weights.taps, 0)
        mixed = weights.mean(build, source.shape[side - 3], pixel)
        return as_value(clip(mixed, *limits)) if limits else mixed

    return mean(0, lambda row: mean(1, lambda column: _pixel(source, 3, row + origin[0], column + origin[1])))


@function()
def restore(
    build: Builder,
    image: Operand,
    size: Operand,
    shape: Operand,
    fit: Operand = "stretch",
    filter: Operand = "bilinear",
    shortest: Operand = None,
) -> Value:
    source, room = build.keep(_image(image)), _shape(shape)
    method, fit = choice(filter, "filter", get_args(Filter)), choice(fit, "fit", (*_FITS, "pad"))
    _hint_at_other_fit(build, size, fit)
    *batch, height, width, channels = source.shape
    given = zip(_sizes(size, source.shape[:-3], 3), room, ("height", "width"), strict=True)
    sides = [
        as_value(clip(length_within(build, own, most, f"the {what} in 'size'"), 0, most), INT64)
        for own, most, what in given
    ]
    axes, origin, wanted = [], [], as_value(True)
    for side, fitted in enumerate(_place(sides[0], sides[1], (height, width), fit, shortest)):
        axis, start = _undone(fitted, source.shape[side - 3], fit, shortest is not None)
        axes.append(axis := _kept(build, axis))
        origin.append(start)
        position = positions(room[side], 2 - side)
        centre = axis.original(_float(position) + 0.5)
        wanted = wanted & (position < sides[side]) & (centre >= 0) & (centre < _float(axis.length))
    result = where(wanted, _resampled(build, source, axes, room, method, None, origin, wanted), 0)
    return build.keep(broadcast(result.uncounted(), (*batch, *room, channels))).with_counts_of(
        source, source.other_axes(len(batch), len(batch) + 1)
    )


def _hint_at_other_fit(build: Builder, size: Operand, fit: Operand) -> None:
    """After ``pad``, a pipeline may have resized the picture in any way."""
    for load in expr.find("load", [as_value(size).element]):
        if (own := load.param.buffer.sizes_before) not in (None, "pad", fit):
            build.hint(f"this undoes '{fit}', but the sizes are of pictures that were fitted by '{own}'")


def _undone(axis: _Axis, fitted: int, fit: str, by_shortest: bool) -> tuple[_Axis, Operand]:
    """The way back from a side of ``fitted`` pixels, and the first of those that shows the picture."""
    original = axis.length
    if fit == "pad":
        shown = apply("minimum", original, fitted)
        return _Axis(shown, 1, 1, 0, shown), 0
    if fit == "crop" and not by_shortest:
        return _Axis(fitted, axis.result, apply("maximum", axis.source, 1), 0, original), 0
    scale = axis.count, apply("maximum", original, 1)
    if by_shortest:  # it is cut on whole pixels, and so may be half a pixel off the middle
        return _Axis(fitted, *scale, 0, original, _float(axis.count - fitted) / 2 + _float(axis.start)), 0
    return _Axis(axis.count, *scale, 0, original), axis.start


def _kept(build: Builder, axis: _Axis) -> _Axis:
    """Worked out once an image, not once a pixel."""
    return _Axis(*(build.keep(it) if isinstance(it, Value) else it for it in axis))


@function()
def unfit(
    build: Builder,
    boxes: Operand,
    size: Operand,
    shape: Operand,
    fit: Operand = "stretch",
    shortest: Operand = None,
) -> Value:
    corners = as_boxes(boxes)
    _hint_at_other_fit(build, size, fit)
    height, width = (as_value(it, INT64) for it in _sizes(size, corners.shape[:-2], 2))
    axes = _place(height, width, _shape(shape), choice(fit, "fit", (*_FITS, "pad")), shortest)
    y, x = (clip(axis.original(corners), 0, axis.length) for axis in axes)
    return as_value(where((True, False, True, False), x, y))


class _Samples:
    """Those of RoIAlign within one pixel of the result, along one axis."""

    def __init__(self, low: Value, high: Value, position: Value, length: Operand) -> None:
        span = (high - low) / position.size
        self.count, self.length = apply("maximum", apply("ceil", span), 0), length
        self.start, self.step = low - 0.5 + position * span, span / self.count
        # Those far outside the image add nothing, and a wild box would have billions of them.
        self.first, last = (
            clip(apply("floor", (edge - self.start) / self.step) + margin, 0, self.count)
            for edge, margin in ((-1, -1), (length, 2))
        )
        self.taken = as_value(last - self.first, INT32)

    def total(self, build: Builder, most: int, pixel: Operand) -> Value:
        def sample(turn: Operand) -> Value:
            at = self.start + (self.first + turn + 0.5) * self.step
            inner = clip(at, 0, self.length - 1)
            before = _floor(inner)
            share, after = inner - before, apply("minimum", before + 1, self.length - 1)
            between = (1 - share) * pixel(before) + share * pixel(after)
            return as_value(where((at >= -1) & (at <= self.length), between, 0))

        return build.loop("add", self.taken, 2 * most + 8, sample)


def _boxes_of(image: Value, boxes: Operand) -> Value:
    if (corners := as_boxes(boxes)).shape[:-2] != image.shape[:-3]:
        raise SpecError(f"the image {image} and the boxes {corners} must have the same leading axes")
    return corners


def _found(build: Builder, found: Operand, corners: Value, trailing: int) -> Value:
    count = length_within(build, found, corners.shape[-2], "'found'")
    return _each(count, corners.shape[:-2], trailing, "'found'")


@function()
def crop(
    build: Builder,
    image: Operand,
    boxes: Operand,
    shape: Operand,
    size: Operand = None,
    found: Operand = None,
) -> Value:
    source, shape = build.keep(_image(image)), _shape(shape)
    corners = build.keep(_boxes_of(source, boxes))
    height, width, channels = source.shape[-3:]
    if not corners.size * channels:
        return zeros((*corners.shape[:-1], *shape, channels))
    if found is not None:  # an empty box has no samples
        corners = where(positions(corners.shape[-2], 1) < _found(build, found, corners, 2), corners, 0)
    x1, y1, x2, y2 = (reshape(_column(corners, place), (*corners.shape[:-1], 1, 1, 1)) for place in range(4))
    rows, columns = _corner(build, source, size, 4)
    down, across = (
        _Samples(y1, y2, positions(shape[0], 2), rows),
        _Samples(x1, x2, positions(shape[1], 1), columns),
    )
    total = down.total(
        build, height, lambda row: across.total(build, width, lambda column: _pixel(source, 4, row, column))
    )
    count = down.count * across.count
    leading = source.other_axes(*range(source.rank - 3, source.rank))
    return build.keep(where(count > 0, total / count, 0)).with_counts_of(source, leading)


@function()
def draw_boxes(
    build: Builder, image: Operand, boxes: Operand, found: Operand, colour: Operand, width: Operand = 2
) -> Value:
    source, width = _image(image), whole(width, "width", 1)
    corners = build.keep(apply("rint", _boxes_of(source, boxes)))
    *batch, rows, columns, channels = source.shape
    paint = broadcast(astype(colour, source.dtype), (channels,))
    count, y, x = _found(build, found, corners, 3), positions(rows, 2), positions(columns, 1)
    if not corners.size:
        return source

    def on_outline(box: Operand) -> Value:
        x1, y1, x2, y2 = (gather(corners, [*_images(batch, 3), box, place]) for place in range(4))
        depth = apply("minimum", apply("minimum", x - x1, x2 - 1 - x), apply("minimum", y - y1, y2 - 1 - y))
        return as_value((depth >= 0) & (depth < width))

    return build.keep(where(build.loop("maximum", count, corners.shape[-2], on_outline), paint, source))
