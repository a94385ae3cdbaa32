"""``init``: checked now, and made only when a pipeline runs."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from gpuflow import casting
from gpuflow.casting import exact_scalar
from gpuflow.engines import hub
from gpuflow.errors import InputError, SpecError
from gpuflow.nodes.kinds.text import initial_text
from gpuflow.nodes.scope import Scope, Symbol
from gpuflow.spec import expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import FileData, RandomData, TextData
from gpuflow.tensor import Array, DType, Region, Shape, dtype_named, is_float

_REAL = r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_COMPLEX = re.compile(rf"(-?{_REAL}[-+]|-?){_REAL}j")


def initial_data(init: Any, named: Symbol, where: Cursor, scope: Scope) -> Callable[[], Array]:
    """Makes an array of the buffer's plain shape. That of a counted input may be shorter."""
    shape, dtype = named.region.shape, named.region.dtype
    if isinstance(init, FileData):
        return _from_file(init, named, where["file"], scope)
    if isinstance(init, TextData):
        return initial_text(init, named, where, scope)
    if isinstance(init, RandomData):
        return _random(init, named.region, where, scope)
    if (
        isinstance(init, str)
        and init not in scope.names
        and re.fullmatch(r"zeros|ones|random|\S+\.(np[yz]|bin|raw)", init)
    ):
        raise SpecError(f"init is a number, a list, {{file: PATH}} or {{random: uniform}}, not '{init}'")
    if named.tokenizer and isinstance(init, str) and not expressions.is_expression(init):
        raise SpecError("a text is given as 'init: {text: ...}'")
    if isinstance(init, str) and isinstance(listed := scope.names.get(init), tuple):
        init = np.array(listed, object).tolist()
    if not isinstance(init, list):
        value = element(init, dtype, where, scope)
        return lambda: np.broadcast_to(value, shape)
    if (
        (named.count or named.tokenizer)
        and named.region.buffer.role == "input"
        and not scope.batched
        and shape
        and len(init) < shape[0]
    ):
        shape = (len(init), *shape[1:])
    array = _table(init, shape, dtype)
    if array is None:
        array = np.array(_listed(init, shape, dtype, where, scope), dtype).reshape(shape)
    return array.copy


def _table(listed: list[Any], shape: Shape, dtype: DType) -> Array | None:
    """Plain numbers, all at once. None if any needs a closer look, which is slow but can point at it."""
    try:
        values = np.array(listed, object)
    except ValueError:
        return None
    if values.shape != shape or not set(map(type, values.flat)) <= {int, float}:
        return None
    numbers = np.array(values.ravel().tolist())
    if numbers.dtype.kind not in "if" or (numbers.dtype.kind == "f" and (abs(numbers) >= 2**53).any()):
        return None
    result, changed, ruined = casting.cast(numbers, dtype)
    return None if (ruined | (changed & (numbers % 1 == 0))).any() else result.reshape(shape)


def element(expression: Any, dtype: DType, where: Cursor, scope: Scope) -> Array:
    with where:
        spelt = _COMPLEX.fullmatch(str(expression).replace(" ", "")) if dtype.kind == "c" else None
        try:
            value = complex(spelt[0]) if spelt else expressions.number(expression, scope.names)
            return exact_scalar(value, dtype, "the value")
        except InputError as error:
            raise SpecError(error.message) from None


def _listed(value: Any, shape: Shape, dtype: DType, where: Cursor, scope: Scope) -> Any:
    if not shape and not isinstance(value, list):
        return element(value, dtype, where, scope)
    if not shape or not isinstance(value, list) or len(value) != shape[0]:
        found = f"a list of {len(value)}" if isinstance(value, list) else "a single value"
        wanted = f"a list of {shape[0]}" if shape else "a single value"
        raise SpecError(f"init has {found} here, but the buffer's shape needs {wanted}", where.location)
    return [_listed(item, shape[1:], dtype, where[position], scope) for position, item in enumerate(value)]


def file_with_key(template: str, where: Cursor, scope: Scope) -> str:
    """An absolute ``PATH`` or ``PATH:KEY``."""
    text = scope.text(template, where)
    scheme = hub.PREFIX * text.startswith(hub.PREFIX)
    path, colon, key = text.removeprefix(scheme).partition(":")
    if not colon or os.path.isfile(scope.folder / text):
        return str(scope.path(template, where))
    return f"{scope.path(scheme + path, where)}:{key}"


def form_of_file(
    init: FileData, name: str, shape: Shape | None, dtype: DType | None, where: Cursor, scope: Scope
) -> tuple[Shape, DType]:
    """Fills in whichever of the two the node leaves out."""
    try:
        found_shape, found_dtype = scope.arrays.form_of(file_with_key(init.file, where, scope), name, dtype)
    except InputError as error:
        raise SpecError(str(error), where.location) from None
    with where:
        dtype = dtype_named(found_dtype.name) if dtype is None else dtype
    return found_shape if shape is None else shape, dtype


def _from_file(init: FileData, named: Symbol, where: Cursor, scope: Scope) -> Callable[[], Array]:
    region, file = named.region, file_with_key(init.file, where, scope)
    is_input, arrays = region.buffer.role == "input", scope.arrays
    port = named.port(region.label, region.shape, is_input and bool(named.count) and not scope.batched)
    try:
        stored = arrays.check_array(file, port)
    except InputError as error:
        if not (is_input and scope.batched):
            raise SpecError(str(error), where.location) from None
        sample = named.port(region.label, region.shape[1:], bool(named.count))
        try:
            region.buffer.original_size = arrays.check_array(file, sample)[:2]
        except InputError as error:
            raise SpecError(str(error), where.location) from None
        return lambda: np.broadcast_to(one := arrays.load_array(file, sample), (region.shape[0], *one.shape))
    region.buffer.original_size = stored[scope.batched :][:2]
    return lambda: arrays.load_array(file, port)


def _random(init: RandomData, region: Region, where: Cursor, scope: Scope) -> Callable[[], Array]:
    shape, dtype = region.shape, region.dtype
    # Equal default data in two inputs would let a kernel that confuses them pass.
    name = region.label.removeprefix(scope.prefix)
    seed = zlib.crc32(name.encode()) if init.seed is None else scope.integer(init.seed, where["seed"])
    whole = dtype.kind in "iub"
    if init.random == "normal" and (whole or init.low is not None or init.high is not None):
        raise SpecError("'random: normal' is for floats, and takes no low or high; use 'random: uniform'")
    least, beyond = _range_of(dtype)
    convert = expressions.integer if whole else expressions.number
    with where["low"]:
        low = 0 if init.low is None else convert(init.low, scope.names)
    with where["high"]:
        high = (beyond if whole else 1) if init.high is None else convert(init.high, scope.names)
    if not (least <= low < high <= beyond and high - low < float("inf")):
        raise SpecError(
            f"low {low} and high {high} must rise, and lie within {least} and {beyond} for {dtype.name}"
        )

    def make() -> Array:
        generator = np.random.default_rng(seed)
        if whole:
            return np.asarray(generator.integers(int(low), int(high), shape, dtype))
        parts = shape if is_float(dtype) else (*shape, 2)
        values = (
            generator.standard_normal(parts)
            if init.random == "normal"
            else generator.uniform(low, high, parts)
        )
        return np.asarray(values if is_float(dtype) else values[..., 0] + 1j * values[..., 1]).astype(dtype)

    return make


def _range_of(dtype: DType) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 2
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max + 1
    largest = float(ml_dtypes.finfo(dtype).max)
    return -largest, largest
