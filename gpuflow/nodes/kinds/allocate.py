"""``allocate``: buffers and views."""

from __future__ import annotations

import contextlib
import math

from gpuflow.errors import SpecError, format_bytes, suggest
from gpuflow.nodes.kinds import contents, text, windows
from gpuflow.nodes.kinds.initial import form_of_file, initial_data
from gpuflow.nodes.rounding import unknown_width
from gpuflow.nodes.scope import OpFields, Scope, Symbol, Unaddressable
from gpuflow.ops import Op
from gpuflow.spec import limits
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Allocate, FileData, RandomData
from gpuflow.tensor import Buffer, DType, Memory, Region, Shape, align, dense_strides, describe, dtype_named

_MEMORY: dict[str, Memory] = {kind: kind for kind in ("device", "pinned", "mapped", "managed", "host")}


def lower(node: Allocate, where: Cursor, scope: Scope, fields: OpFields) -> list[Op]:
    name = fields["name"].removeprefix(scope.prefix)
    if any(character in name for character in "[]="):
        raise SpecError("a buffer's name cannot hold [, ] or =", where["allocate"].location)
    count = node.count and scope.text(node.count, where["count"])
    if node.view is not None:
        region = _view(node, where, scope, name)
        names = contents.names(node, region.dtype, where, scope)
        details = text.described(node, name, region.shape, region.dtype, where, scope)
        details |= windows.described(node, name, region.shape, where, scope)
        details |= contents.sample_rate(node, name, region.shape, where, scope)
        scope.define(name, Symbol(region, region, where, view=True, count=count, names=names, **details))
        return []

    shape, dtype = _shape_and_dtype(node, where, scope)
    if isinstance(node.init, FileData) and (shape is None or dtype is None):
        shape, dtype = form_of_file(node.init, name, shape, dtype, where["init"]["file"], scope)
    if shape is None or dtype is None:
        raise SpecError(f"'{name}' needs a {'shape' if shape is None else 'dtype'}, or 'like: OTHER_BUFFER'")
    memory = scope.text(node.memory or "device", where["memory"])
    if memory not in _MEMORY:
        raise SpecError(f"unknown memory '{memory}'{suggest(memory, _MEMORY)}", where["memory"].location)
    buffer = Buffer(
        fields["name"],
        shape,
        dtype,
        _padded(node, where, scope, shape),
        _MEMORY[memory],
        location=where.location,
    )
    if early := scope.awaited.pop(name, None):  # statements above read it already
        vars(early).update(vars(buffer))
        buffer = early
    if math.prod(filter(None, buffer.storage_shape)) * dtype.itemsize > limits.BUFFER_BYTES:
        found, most = describe(buffer.storage_shape, dtype), format_bytes(limits.BUFFER_BYTES)
        raise SpecError(f"{found} is over the limit of {most}", where["shape"].location)

    buffer.role = "input" if name in scope.inputs else "scratch" if node.init is None else "state"
    details = contents.described(node, buffer, where, scope)
    details |= text.described(node, name, shape, dtype, where, scope)
    details |= windows.described(node, name, shape, where, scope)
    details |= contents.sample_rate(node, name, shape, where, scope)
    batched = scope.batched and buffer.role == "input"
    named = scope.define_buffer(buffer, where, count=count, batched=batched, **details)
    for picture in filter(None, map(scope.buffers.get, scope.inputs)):
        if picture.size in scope.buffers:
            scope.buffers[picture.size].region.buffer.sizes_before = picture.fit
    if named.region.buffer is buffer and fields["after"]:
        scope.held_back[buffer] = fields["after"]
    if node.init is not None and buffer.role != "scratch":  # a used pipeline's input that is bound
        # A smaller bucket need not hold the default. An item that leaves it out then takes a larger one.
        is_optional = scope.chosen and buffer.role == "input"
        with contextlib.suppress(SpecError) if is_optional else contextlib.nullcontext(), where["init"]:
            buffer.init = initial_data(node.init, named, where["init"], scope)
        buffer.from_file = isinstance(node.init, FileData)
        buffer.is_random = isinstance(node.init, RandomData)
    return []


def _shape_and_dtype(node: Allocate, where: Cursor, scope: Scope) -> tuple[Shape | None, DType | None]:
    shape, dtype = None, None
    if node.like is not None:
        model = scope.region(node.like, where["like"])
        shape, dtype = model.shape, model.dtype
    if node.shape is not None:
        shape = scope.sizes(node.shape, where["shape"])
        if len(shape) > limits.AXES:
            raise SpecError(f"a buffer is limited to {limits.AXES} axes", where["shape"].location)
    if node.dtype is not None:
        with where["dtype"]:
            dtype = dtype_named(scope.text(node.dtype, where["dtype"]))
    return shape, dtype


def _padded(node: Allocate, where: Cursor, scope: Scope, shape: Shape) -> Shape:
    if node.pad_to is None:
        return shape
    multiples = scope.sizes(node.pad_to, where["pad_to"], least=1)
    if len(multiples) != len(shape):
        message = f"pad_to needs one number for each of the {len(shape)} axes; 1 leaves an axis as it is"
        raise SpecError(message, where["pad_to"].location)
    return tuple(map(align, shape, multiples))


def _view(node: Allocate, where: Cursor, scope: Scope, name: str) -> Region:
    for key in ("init", "memory", "pad_to", "fit"):
        if getattr(node, key) is not None:
            raise SpecError(
                f"a view has no '{key}' of its own; give it to the parent", where[key].key_location
            )
    if name in scope.inputs:
        raise SpecError(f"the view '{name}' cannot be an input; list its parent in 'inputs'")
    parent = scope.region(node.view or "", where["view"], padded=True)
    if not parent.contiguous:
        message = (
            f"'{parent.label}' is not contiguous, so it cannot be a view; copy it to a buffer of its own"
        )
        raise Unaddressable(parent, message, where["view"].location)

    shape, dtype = _shape_and_dtype(node, where, scope)
    dtype = parent.dtype if dtype is None else dtype
    if parent.buffer.width == "weak" and dtype != parent.dtype:
        raise SpecError(unknown_width(parent, f"a view as {dtype.name}"), where["dtype"].location)
    if shape is None:
        shape = parent.shape
        if dtype.itemsize != parent.dtype.itemsize:
            shape = (*shape[:-1], math.prod(shape[-1:]) * parent.dtype.itemsize // dtype.itemsize)
    view = Region(parent.buffer, parent.offset, shape, dense_strides(shape, dtype.itemsize), dtype, name)
    if view.nbytes != parent.nbytes:
        raise SpecError(
            f"a view keeps its bytes, but {describe(shape, dtype)} has {view.nbytes} and '{parent.label}' "
            f"has {parent.nbytes}",
            where["shape"].location,
        )
    if view.offset % dtype.itemsize:
        raise Unaddressable(
            parent,
            f"'{parent.label}' is misaligned for {dtype.name}: it starts at byte {view.offset}, "
            f"not at a multiple of {dtype.itemsize}",
            where["view"].location,
        )
    return view
