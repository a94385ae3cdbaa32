"""A kernel's ``args``: resolved against the scope, then packed to fit the compiled signature."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuflow import ops
from gpuflow.compute import dtypes
from gpuflow.errors import SpecError
from gpuflow.kernels.arguments import accepts, pack_scalar
from gpuflow.kernels.model import CType, Module
from gpuflow.nodes.rounding import Rounding, can_round, unknown_width
from gpuflow.nodes.scope import Scope, require_addressable, require_visible
from gpuflow.spec import expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Texture
from gpuflow.tensor import DTYPES, Access, DType, Region, describe

_TEXEL_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32")
_FETCHES = re.compile(r"\btex\.1d\.v4\.\w+\.s32")


class Argument(NamedTuple):
    #: A region, a number, None, a list of arguments, or a texture's region and settings.
    value: Any
    where: Cursor


def resolve(value: Any, where: Cursor, scope: Scope) -> Argument:
    if isinstance(value, Texture):
        return Argument((scope.region(value.texture, where["texture"]), value), where)
    if isinstance(value, list):
        return Argument([resolve(item, where[position], scope) for position, item in enumerate(value)], where)
    if value is None:
        return Argument(None, where)
    with where:
        if isinstance(value, str):
            value = scope.text(value, where).strip()
            if scope.is_region(value) or value in scope.left_out:
                return Argument(scope.region(value, where, padded=True), where)
        elif not isinstance(value, int | float):
            raise SpecError("an argument is a region, an expression, null, or a list of a struct's members")
        return Argument(expressions.number(value, scope.names), where)


class _Parts(NamedTuple):
    data: bytearray
    pointers: list[tuple[int, Region]]
    scalars: list[tuple[int, Region]]


@dataclass
class Packer:
    """Packs one launch's arguments, and gathers the access that the signature implies."""

    function: str
    module: Module
    #: Gives a scalar's value in another dtype.
    convert: Callable[[Region, DType], Region]
    rounding: Rounding
    uses: list[ops.Use] = field(default_factory=list)

    def pack(self, argument: Argument, ctype: CType, position: int) -> ops.Packed | ops.Sampled:
        what = f"argument {position + 1} of '{self.function}'"
        if isinstance(argument.value, tuple):
            with argument.where:
                region, settings = argument.value
                return self._texture(region, settings, ctype, what)
        data = bytearray(ctype.size)
        self._place(argument, ctype, 0, parts := _Parts(data, [], []), what)
        return ops.Packed(bytes(data), tuple(parts.pointers), tuple(parts.scalars))

    def _place(self, argument: Argument, ctype: CType, at: int, parts: _Parts, what: str) -> None:
        value, (data, pointers, scalars) = argument.value, parts
        with argument.where:
            if ctype.kind == "pointer" and ctype.pointee:
                if value is not None:
                    pointers.append((at, self._pointer(value, ctype.pointee, f"{what} ({ctype.name})")))
            elif ctype.kind == "struct":
                if not ctype.members and value != []:
                    raise SpecError(
                        f"{what} is {ctype.name}, whose members cannot be listed; pass it by pointer"
                    )
                if not isinstance(value, list) or len(value) != len(ctype.members):
                    members = ", ".join(member.name for _, member in ctype.members)
                    raise SpecError(
                        f"{what} is {ctype.name}; list its {len(ctype.members)} members: [{members}]"
                    )
                for item, (offset, member) in zip(value, ctype.members, strict=True):
                    self._place(item, member, at + offset, parts, f"a member of {what}")
            elif isinstance(value, int | float):
                try:
                    data[at : at + ctype.size] = pack_scalar(ctype, value)
                except SpecError as error:
                    raise SpecError(f"{what}: {error.message}") from None
            elif isinstance(value, Region) and value.size == 1 and ctype.dtype is not None:
                scalars.append((at, self._scalar(value, ctype.dtype, f"{what} is {ctype.name}")))
            else:
                raise SpecError(
                    f"{what} is {ctype.name}, so it takes a number or a scalar buffer, not {_spelled(value)}"
                )

    def _scalar(self, region: Region, dtype: DType, what: str) -> Region:
        require_visible(region, "a kernel")
        if dtypes.kind(region.dtype) > dtypes.kind(dtype):
            raise SpecError(
                f"{what}, so it cannot take '{region.label}', which is {region.dtype.name}; "
                f"convert it in 'compute' with .astype({dtype.name})"
            )
        own = region if region.dtype == dtype else self.convert(region, dtype)
        self.uses.append(ops.Use(own, Access.READ))
        return own

    def _pointer(self, value: Any, pointee: CType, what: str) -> Region:
        if not isinstance(value, Region):
            raise SpecError(f"{what} is a pointer, so it takes a buffer or null, not {_spelled(value)}")
        region = self._rounded(value, pointee, what) if value.buffer.width == "weak" else value
        if not accepts(pointee, region.dtype):
            wanted = pointee.name if pointee.dtype is None else pointee.dtype.name
            raise SpecError(
                f"{what} needs {wanted}, but '{region.label}' is {region.dtype.name}; "
                "change its dtype, or pass a 'view' of it to use the same bytes"
            )
        require_addressable(region, max(pointee.alignment, 1), what)
        self.uses.append(ops.Use(region, Access.READ if pointee.const else Access.BOTH))
        return region

    def _rounded(self, region: Region, pointee: CType, what: str) -> Region:
        if pointee.dtype is None and pointee.kind != "pointer":
            raise SpecError(unknown_width(region, what))
        taken = (it for it in DTYPES.values() if can_round(region, it) and accepts(pointee, it))
        return self.rounding.region(region, next(taken, region.dtype))

    def _texture(self, region: Region, settings: Texture, ctype: CType, what: str) -> ops.Sampled:
        if ctype.kind != "scalar" or ctype.size != 8 or ctype.dtype != "uint64":
            raise SpecError(f"{what} is {ctype.name}, not cudaTextureObject_t")
        require_visible(region := self.rounding.region(region, dtypes.FLOAT32), "a texture")
        found = f"'{region.label}' is {describe(region.shape, region.dtype)}"
        sampler = ops.Sampler(**settings.model_dump(exclude={"texture"}))
        axes = len(sampler.sizes(region.shape))
        if not region.size:
            raise SpecError(f"{found}, but a texture cannot be empty")
        if region.dtype.name not in _TEXEL_DTYPES or not 1 <= axes <= 3:
            before = " before its channels," * (settings.channels > 1)
            raise SpecError(f"{found}, but a texture has 1 to 3 axes{before} of {', '.join(_TEXEL_DTYPES)}")
        if settings.channels > 1 and region.shape[-1] != settings.channels:
            raise SpecError(f"{found}, but its last axis must hold the {settings.channels} channels")
        whole = region.dtype.kind in "iu"
        if settings.read == "normalized_float" and not (whole and region.dtype.itemsize <= 2):
            raise SpecError(f"{found}, but 'read: normalized_float' is for 8-bit and 16-bit integers")
        if settings.filter == "linear" and whole and settings.read == "element":
            raise SpecError(f"{found}, but 'filter: linear' needs floats, or 'read: normalized_float'")
        if settings.address in ("wrap", "mirror") and not settings.normalized:
            raise SpecError(f"'address: {settings.address}' needs 'normalized: true'")
        self.uses.append(ops.Use(region, Access.READ))
        plain = axes == 1 and settings.filter == "point" and not settings.normalized
        return ops.Sampled(region, sampler, plain and bool(_FETCHES.search(self.module.ptx)))


def _spelled(value: Any) -> str:
    if isinstance(value, Region):
        return f"the buffer '{value.label}'"
    return "null" if value is None else "a list" if isinstance(value, list) else f"the number {value}"
