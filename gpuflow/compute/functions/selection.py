"""Functions that choose elements by their values, and give int32 indexes."""

from __future__ import annotations

import math
from dataclasses import replace

from gpuflow.compute import counts, dtypes, expr
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import INT32
from gpuflow.compute.functions.indexing import gather, gather_along
from gpuflow.compute.functions.layout import along, padded, reshape
from gpuflow.compute.functions.making import zeros
from gpuflow.compute.functions.reductions import power_of_two, require_order
from gpuflow.compute.functions.scans import running
from gpuflow.compute.functions.table import function, integers, whole
from gpuflow.compute.stages import Template
from gpuflow.compute.values import Operand, Value, apply, as_value, broadcast, positions, stored, where
from gpuflow.errors import SpecError

#: So many ranks of 16 bytes fit shared memory.
_SHARED_RANKS = 2048
#: With fewer rows than the first, long ones are cut into chunks of at least the second, to fill the GPU.
_ENOUGH_ROWS, _CHUNK = 128, 2**13
#: Up to so many of a row this short are taken one by one.
_FEW, _SHORT_ROW = 8, 2048
_LONGEST = 2**30
_USUAL_BOXES = 100


def _rows(x: Operand) -> Value:
    value = as_value(x)
    if not value.rank or value.shape[-1] > _LONGEST:
        raise SpecError(f"a last axis of at most {_LONGEST:,} elements is needed, but this is {value}")
    return value


def _most(most: Operand) -> int:
    if whole(most, "most", 0) > _LONGEST:
        raise SpecError(f"most is limited to {_LONGEST:,}")
    return int(most)


@function()
def topk(build: Builder, x: Operand, k: Operand) -> tuple[Value, Value]:
    value = _rows(x)
    require_order(value, ())
    if whole(k, "k", 0) > value.shape[-1]:
        raise SpecError(f"k is {k}, but the last axis of {value} has only {value.shape[-1]} elements")
    own = dict(value.counts)
    if real := value.real_part([value.rank - 1]):  # the rest comes later, so it loses every tie
        value = where(real, value, dtypes.extreme(value.dtype, highest=False))
        own[-1] = counts.at_most(own[-1], k)
    best, places = _best(build, value.uncounted(), k)
    return replace(best, counts=own), replace(places, counts=own)


def _best(build: Builder, value: Value, k: int) -> tuple[Value, Value]:
    *rows, length = value.shape
    if not value.size * k:
        return zeros((*rows, k), value.dtype), zeros((*rows, k), INT32)
    dtype, count, room = value.element.dtype, math.prod(rows), power_of_two(k)
    if count < _ENOUGH_ROWS and length > 4 * (chunk := max(_CHUNK, 16 * room)):
        return _best_of_chunks(build, value, k, chunk)
    best, places = build.temporary((*rows, k), dtype), build.temporary((*rows, k), INT32)
    if k <= _FEW and length <= _SHORT_ROW:
        threads = max(power_of_two(length) // 8, 32)
        name, spare = f"top_few<{length}, {k}, {threads}>", []
    else:
        threads = min(max(power_of_two(length) // 4, room // 2, 256), 1024)
        name = f"topk<{length}, {k}, {room}, {int(room <= _SHARED_RANKS)}>"
        spare = [build.temporary((count, room, 2) if room > _SHARED_RANKS else (1,), dtypes.UINT64)]
    build.run(
        Template("topk.cu", name, count, threads, count), [build.dense(value, dtype)], [best, places, *spare]
    )
    return as_value(stored(best), value.dtype), stored(places)


def _best_of_chunks(build: Builder, x: Value, k: int, chunk: int) -> tuple[Value, Value]:
    """The padding comes last, so it loses every tie."""
    *rows, length = x.shape
    lowest = dtypes.extreme(x.dtype, highest=False)
    chunks = reshape(padded(x, len(rows), 0, -length % chunk, (lowest, lowest)), *rows, -1, chunk)
    candidates, within = _best(build, chunks, k)
    best, chosen = _best(build, reshape(candidates, *rows, -1), k)
    places = reshape(within + positions(chunks.shape[-2], 1) * chunk, *rows, -1)
    return best, gather_along(places, chosen, len(rows))


@function()
def find(build: Builder, mask: Operand, most: Operand) -> tuple[Value, Value]:
    given, most = as_value(_rows(mask), expr.BOOL), _most(most)
    given, (*rows, length) = given.zero_padded(*given.strict_axes), given.shape
    if not given.size:
        return zeros((*rows, most), INT32), zeros(tuple(rows), INT32)
    flags = build.keep(reshape(as_value(given.uncounted(), INT32), -1, length))
    so_far, count = running(build, flags), math.prod(rows)
    found = reshape(along(so_far, 1, 1, length - 1), tuple(rows))
    build.fail_if(found > most, found, "find found ", f" elements, but 'most' is {most}")
    places = stored(build.copy(zeros((count, most), INT32)))
    if most:
        target = gather(places, [positions(count, 1, dtypes.INT64), so_far - 1])
        build.store(target, positions(length), ((flags > 0) & (so_far <= most)).element)
    return _by_rows(given, reshape(places, (*rows, most)), found)


def _by_rows(source: Value, places: Value, found: Value) -> tuple[Value, Value]:
    """With the counts of the source's leading axes."""
    kept = source.other_axes(source.rank - 1)
    return places.with_counts_of(source, kept), found.with_counts_of(source, kept)


def as_boxes(boxes: Operand) -> Value:
    value = as_value(boxes)
    if value.rank < 2 or value.shape[-1] != 4 or value.dtype.kind in "bc":
        raise SpecError(f"boxes are [..., N, 4], as x1, y1, x2, y2, but this is {value}")
    return as_value(value, dtypes.FLOAT32)


@function()
def nms(
    build: Builder,
    boxes: Operand,
    scores: Operand,
    iou: Operand = 0.5,
    least: Operand = -math.inf,
    most: Operand = None,
    classes: Operand = None,
) -> tuple[Value, Value]:
    if most is None:
        places, total = nms(build, boxes, scores, iou, least, _USUAL_BOXES + 1, classes)
        problem = (
            f"nms has more than {_USUAL_BOXES} boxes left; raise 'least', or give 'most' to keep the best"
        )
        build.fail_if(total > _USUAL_BOXES, total, problem, "")
        return along(places, total.rank, _USUAL_BOXES), apply("minimum", total, _USUAL_BOXES)
    corners, scores, most = as_boxes(boxes), _rows(scores), _most(most)
    *images, count = shape = corners.shape[:-1]
    classes = zeros(shape, dtypes.INT64) if classes is None else integers(classes, "a class")
    for each in (scores, classes):
        if each.shape != shape:
            raise SpecError(f"the boxes {corners} need scores and classes of {list(shape)}, not {each}")
    if not corners.size * most:
        return zeros((*images, most), INT32), zeros(tuple(images), INT32)
    require_order(scores, ())
    if real := scores.real_part(scores.strict_axes):
        scores = where(real, scores, -math.inf)
    best, order = _best(build, scores.uncounted(), count)
    order = where(broadcast(apply("greater", best, least), shape), order, -1)
    limit = broadcast(as_value(iou, dtypes.FLOAT32), ())
    inputs = [build.dense(it, it.dtype) for it in (corners, order, as_value(classes, dtypes.INT64), limit)]
    kept, found = build.temporary((*images, most), INT32), build.temporary(tuple(images), INT32)
    room = math.prod(images) * min(count, most)
    spare = build.temporary((room, 4), dtypes.FLOAT32), build.temporary((room,), dtypes.INT64)
    work = Template("nms.cu", f"nms<{count}, {most}>", math.prod(images), 1024, math.prod(images))
    build.run(work, inputs, [kept, found, *spare])
    return _by_rows(scores, stored(kept), stored(found))
