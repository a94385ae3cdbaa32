"""Finds a module's ``__device__`` and ``__constant__`` variables in its compiled library."""

from __future__ import annotations

import re
import struct

from gpuflow.kernels.model import Module, Variable
from gpuflow.kernels.ptx import source_name

#: ELF64: where the section table is and how long; a section's type, place and link; a symbol's name, kind,
#: address and size.
_HEADER = struct.Struct("=40xQ12xH")
_SECTION = struct.Struct("=4xI16xQQI20x")
_SYMBOL = struct.Struct("=IB3xQQ")
_SYMBOL_TABLE, _OBJECT = 2, 1


def nameable(module: Module) -> list[str]:
    """The variables that C++ can name from outside: not static locals, nor instances of templates."""
    return [
        name
        for name, variable in sorted(module.variables.items())
        if not re.match(rf"_ZZ|_Z.*\d{re.escape(name.rpartition('::')[2])}I", variable.symbol)
        and not name.startswith(("_Z", "cuda::", "thrust::", "cub::", "cooperative_groups::"))
    ]


def offset_in(library: bytes, variable: Variable) -> int | None:
    """Where the library has one of the others, or None if no requested kernel needs it."""
    objects = _objects(library)
    if variable.symbol in objects:
        return objects[variable.symbol][0]
    # The two compilers spell the symbols of static and anonymous things differently.
    name = source_name(variable.symbol)
    alike = (
        at for symbol, (at, size) in objects.items() if size == variable.size and source_name(symbol) == name
    )
    return next(alike, None)


def _objects(library: bytes) -> dict[str, tuple[int, int]]:
    start, count = _HEADER.unpack_from(library)
    sections = list(_SECTION.iter_unpack(library[start : start + count * _SECTION.size]))
    objects = {}
    for kind, offset, size, link in sections:
        if kind != _SYMBOL_TABLE:
            continue
        names = sections[link][1]
        for name, details, address, length in _SYMBOL.iter_unpack(library[offset : offset + size]):
            if details & 15 == _OBJECT:
                symbol = library[names + name : library.index(0, names + name)]
                objects[symbol.decode(errors="replace")] = address, length
    return objects
