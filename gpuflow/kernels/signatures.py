"""Asks the compiler about types: writes C++ that tabulates them, and reads the tables in the PTX."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from gpuflow.kernels.model import CType
from gpuflow.kernels.toolkit import OWN_HEADERS
from gpuflow.tensor import DTYPES, DType

#: A type as ``gpuflow_probe.h`` writes it.
Description = dict[str, Any]

_MEMBER_LIMIT = 65
#: No parameter is larger; arrays beyond it are behind pointers or in variables, and are not spelled out.
_PARAMETER_BYTES = 32764
_TABLE = re.compile(r"\bgpuflow_table_(\d+)\[\d+\] = \{([^}]*)\}")
_NUMBER_CLASSES = {
    "__half": "float16", "__nv_bfloat16": "bfloat16", "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
}  # fmt: skip
_LANES = {
    "char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16", "int": "int32", "uint": "uint32",
    "long": "int64", "ulong": "uint64", "longlong": "int64", "ulonglong": "uint64", "float": "float32",
    "double": "float64", "__half": "float16", "__nv_bfloat16": "bfloat16",
}  # fmt: skip


@functools.cache
def prologue(with_members: bool) -> str:
    """Goes before the user's code. Members take a specialisation for each count, so they are optional."""
    lines = [f"#define GPUFLOW_MEMBER_LIMIT {_MEMBER_LIMIT}", (OWN_HEADERS / "gpuflow_probe.h").read_text()]
    for count in range(1, _MEMBER_LIMIT + 1) if with_members else ():
        names = [f"m{index}" for index in range(count)]
        bind = f"auto& [{', '.join(names)}] = value;"
        types = ", ".join(f"decltype({name})" for name in names)
        marks = " ".join(f"mark_member(value, {name});" for name in names)
        braces = ", ".join(["{}"] * count)
        lines += [
            "namespace gpuflow_probe {",
            f"template <class T> constexpr bool takes<T, {count}, Void<decltype(T{{{braces}}})>> = true;",
            f"template <> struct Members<{count}> {{",
            "template <class T> static GPUFLOW_CONSTANT auto types(T& value)",
            f"{{ {bind} return List<{types}>{{}}; }}",
            f"template <class T> static __device__ __forceinline__ void mark(T& value) {{ {bind} {marks} }}",
            "}; }",
        ]
    return "\n".join(lines) + "\n"


def _table(index: int, table: str) -> str:
    return f"__device__ auto gpuflow_table_{index} = gpuflow_probe::gpuflow_contents<{table}>();"


def signature_probe(index: int, function: str) -> str:
    """One line of C++, as are the other probes."""
    return _table(index, f"decltype(gpuflow_probe::gpuflow_signature(&{function}))")


def variable_probe(index: int, name: str) -> str:
    return _table(index, f"gpuflow_probe::GpuflowShallow<gpuflow_probe::GpuflowTarget<decltype(&::{name})>>")


def layout_probe(index: int, function: str, position: int) -> str:
    parameter = f"decltype(gpuflow_probe::gpuflow_parameter<{position}>(&{function}))"
    return _table(index, f"gpuflow_probe::GpuflowLayout<{parameter}>") + (
        f' extern "C" __global__ void gpuflow_offsets_{index}(const void* gpuflow_storage)'
        f" {{ gpuflow_probe::gpuflow_mark<{parameter}>(gpuflow_storage); }}"
    )


def count_probes(name: str) -> list[str]:
    """Of these lines, only the one that binds as many names as class ``name`` has members can compile."""
    names = [f"gpuflow_{index}" for index in range(_MEMBER_LIMIT - 1)]
    return [
        f"__device__ void gpuflow_bind_{count}({name}& gpuflow_value) "
        f"{{ auto& [{', '.join(names[:count])}] = gpuflow_value; }}"
        for count in range(1, _MEMBER_LIMIT)
    ]


def count_declaration(name: str, count: int) -> str:
    return (
        f"template <> struct gpuflow_probe::GpuflowCount<{name}> {{ enum {{ gpuflow_count = {count} }}; }};"
    )


def uncounted_classes(description: Description) -> Iterator[str]:
    """Names of the classes in a layout whose members the probe cannot count, as they have constructors."""
    if description.get("uncounted") and needs_layout(description):
        yield to_ctype(description).name.replace("<unnamed>::", "")
    for part in filter(None, [description.get("element"), *description.get("members", ())]):
        yield from uncounted_classes(part)


def read_tables(ptx: str) -> dict[int, list[Description]]:
    tables = {}
    for index, numbers in _TABLE.findall(ptx):
        text = bytes(int(number) % 256 for number in numbers.split(",")).partition(b"\0")[0]
        tables[int(index)] = json.loads(text.decode(errors="replace"))[:-1]
    return tables


def add_offsets(description: Description, ptx: str, index: int) -> None:
    """Gives each member in a layout probe's table its ``offset``: None where that is no constant."""
    body = ptx.partition(f".entry gpuflow_offsets_{index}(")[2].partition("\n}")[0]
    constants = dict(re.findall(r"mov\.[ubs]64\s+(%\w+), (\d+);", body))
    operands = (constants.get(operand, operand) for operand in re.findall(r"gpuflow_offset (\S+);", body))
    _assign_offsets(description, (int(operand) if operand.isdigit() else None for operand in operands))


def _assign_offsets(description: Description, offsets: Iterator[int | None]) -> None:
    if "element" in description:
        _assign_offsets(description["element"], offsets)
    for member in filter(None, description.get("members", ())):
        member["offset"] = next(offsets, None)
        _assign_offsets(member, offsets)


def needs_layout(description: Description) -> bool:
    ctype = to_ctype(description)
    return ctype.kind == "struct" and not ctype.members


def innermost(description: Description) -> CType:
    """The elements of an array of any rank; any other type itself."""
    return innermost(description["element"]) if "element" in description else to_ctype(description)


def to_ctype(description: Description) -> CType:
    name = re.sub(r"^.*?\bT = |\]$", "", description["name"])
    name = re.sub(r" ?__restrict__", "", name).replace("__nv_bool", "bool").replace(" *", "*")
    const = bool(description["const"])
    if "pointee" in description:
        return CType("pointer", name, 8, 8, const, pointee=to_ctype(description["pointee"]))
    if "size" not in description:
        return CType("void" if name == "void" else "struct", name, 0, 1, const)
    size = description["size"]
    plain = CType("struct", name, size, description["alignment"], const)
    number = description.get("number", "other")
    scalar = _NUMBER_CLASSES.get(name) or ("bool" if number == "bool" else f"{number}{size * 8}")
    if scalar in DTYPES:
        return dataclasses.replace(plain, kind="scalar", dtype=DTYPES[scalar])
    if dtype := _lane_dtype(name):
        lane = CType("scalar", dtype.name, dtype.itemsize, dtype.itemsize, dtype=dtype)
        return dataclasses.replace(plain, dtype=dtype, members=_repeated(lane, size))
    if "element" in description:
        element = to_ctype(description["element"])
        return dataclasses.replace(
            plain, members=_repeated(element, size) if size <= _PARAMETER_BYTES else ()
        )
    members = list(filter(None, description.get("members", ())))
    if any(member.get("offset") is None for member in members):
        return plain
    return dataclasses.replace(plain, members=tuple((one["offset"], to_ctype(one)) for one in members))


def _repeated(element: CType, size: int) -> tuple[tuple[int, CType], ...]:
    return tuple((offset, element) for offset in range(0, size, element.size))


def _lane_dtype(name: str) -> DType | None:
    """For CUDA's vector types and the complex numbers, which are laid out like them."""
    if name == "dim3":
        return DTYPES["uint32"]
    if packed := re.fullmatch(r"__nv_fp8x[24]_(e4m3|e5m2)", name):
        return DTYPES[_NUMBER_CLASSES[f"__nv_fp8_{packed[1]}"]]
    vector = re.fullmatch(r"(\w+)[1-4](?:_16a|_32a)?", name) or re.fullmatch(
        r"(?:cuda|std|thrust)::(?:\w+::)*complex<(float|double)>", name
    )
    return DTYPES[_LANES[vector[1]]] if vector and vector[1] in _LANES else None
