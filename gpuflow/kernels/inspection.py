"""Builds the account of a module's kernels and variables from what the compiler put out."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from gpuflow.kernels import signatures
from gpuflow.kernels.diagnostics import blamed_probes
from gpuflow.kernels.limits import threads_for
from gpuflow.kernels.model import Kernel, Variable
from gpuflow.kernels.ptx import Program, source_name
from gpuflow.kernels.signatures import Description
from gpuflow.kernels.unit import CompilerFailure, Output

#: Compiles the source again with the given probes after it, and returns the PTX.
Probe = Callable[[Sequence[str]], str]

_COMPILER_MADE = re.compile(
    r"\$|^_ZT[VIST]|^_ZGV|^__(cudart|nv|unnamed|func|PRETTY|T\d)|gpuflow_(table|probe)"
)
_LIBRARIES = ("cuda::", "thrust::", "cub::", "cooperative_groups::")
_MEMORY_SPACE = r"\b__(?:device|constant|managed)__\b"


def inspect(
    output: Output, functions: Sequence[str], code: str, probe: Probe
) -> tuple[dict[str, Kernel], dict[str, Variable]]:
    """``code`` is the user's source and headers, without comments."""
    program = Program(output.ptx)
    tables = signatures.read_tables(output.ptx)
    names = _variable_names(program, code)
    types = _complete_types(functions, tables, names, probe)

    variables, read_only = {}, set()
    for symbol, name in names.items():
        declaration = program.variables[symbol]
        element = signatures.innermost(types[symbol]) if symbol in types else None
        if element and element.const:
            read_only.add(symbol)
        # The PTX does not tell a variable set to zeros from one that was never set.
        initialised = bool(declaration.initialiser) or _declares(code, name, r"(?:\[[^\]]*\]\s*)*[={]")
        dtype = element.dtype if element else None
        variables[name] = Variable(name, symbol, declaration.size, declaration.constant, initialised, dtype)

    kernels = {}
    for index, (function, symbol) in enumerate(zip(functions, output.symbols, strict=True)):
        entry = program.functions[symbol]
        registers, shared = output.resources(symbol)
        bounds = entry.directive("maxntid") or entry.directive("reqntid") or (1024,)
        uses, writes = program.access(symbol)
        kernels[function] = Kernel(
            function,
            symbol,
            tuple(map(signatures.to_ctype, tables[index])),
            static_shared=shared,
            max_threads=min(math.prod(bounds), threads_for(registers)),
            cluster=entry.directive("reqnctapercluster"),
            uses=frozenset(names[used] for used in uses & names.keys()),
            writes=frozenset(names[written] for written in (writes - read_only) & names.keys()),
        )
    return kernels, variables


def _declares(code: str, name: str, followed_by: str) -> bool:
    leaf = re.escape(name.rpartition("::")[2])
    earlier = r"(?:[^;{}()]|\([^()]*\)(?!\s*\{)|=\s*\{[^;]*?\})*?"
    return bool(re.search(rf"{_MEMORY_SPACE}{earlier}\b{leaf}\s*{followed_by}", code))


def _variable_names(program: Program, code: str) -> dict[str, str]:
    """The user's variables, by symbol. NVRTC also emits every constant that it meets, used or not."""
    names: dict[str, str] = {}
    mentioned = program.mentioned()
    words = set(re.findall(r"\w+", code))
    for symbol, declaration in program.variables.items():
        name = source_name(symbol)
        if _COMPILER_MADE.search(symbol) or _COMPILER_MADE.search(name):
            continue
        if name.startswith(_LIBRARIES):
            keep = symbol in mentioned and declaration.size > 1 and not declaration.initialiser
        else:
            spelled = name.rpartition("::")[2] in words
            keep = symbol in mentioned or (spelled and _declares(code, name, r"[\[={;,]"))
        if keep:
            names[symbol] = symbol if name in names.values() else name
    return names


def _complete_types(
    functions: Sequence[str], tables: dict[int, list[Description]], names: dict[str, str], probe: Probe
) -> dict[str, Description]:
    """Fills in the members of struct parameters in ``tables``, and returns the types of the variables.

    That takes a second compilation, since only the first tells which of them there are.
    """
    structs = [
        (index, position)
        for index, table in tables.items()
        for position, description in enumerate(table)
        if signatures.needs_layout(description)
    ]
    symbols = [symbol for symbol, name in names.items() if not symbol.startswith("_ZZ") and name[:2] != "_Z"]
    probes = [
        signatures.layout_probe(number, functions[index], position)
        for number, (index, position) in enumerate(structs)
    ]
    probes += [
        signatures.variable_probe(number, names[one]) for number, one in enumerate(symbols, len(structs))
    ]
    types = {}
    ptx = _run_with_counts(probes, probe)
    for number, (description,) in signatures.read_tables(ptx).items():
        if number < len(structs):
            signatures.add_offsets(description, ptx, number)
            index, position = structs[number]
            tables[index][position] = description
        else:
            types[symbols[number - len(structs)]] = description
    return types


def _run_with_counts(probes: list[str], probe: Probe) -> str:
    """Runs the probes again for as long as counting a class's members brings more classes into view."""
    tried: set[str] = set()
    while True:
        ptx = _run_probes(probes, probe)
        tables = signatures.read_tables(ptx).values()
        fresh = {name for (table,) in tables for name in signatures.uncounted_classes(table)} - tried
        tried |= fresh
        counts = {name: count for name in sorted(fresh) if (count := _count_members(name, probe))}
        if not counts:
            return ptx
        probes = [*(signatures.count_declaration(name, count) for name, count in counts.items()), *probes]


def _count_members(name: str, probe: Probe) -> int:
    """Zero for a class with private members, or with members in more than one base."""
    probes = signatures.count_probes(name)
    fitting = set(range(len(probes)))
    try:
        probe(probes)
    except CompilerFailure as failure:
        fitting -= blamed_probes(failure.log)
    return fitting.pop() + 1 if len(fitting) == 1 else 0


def _run_probes(probes: list[str], probe: Probe) -> str:
    """Some types cannot be asked about, such as structs with anonymous unions; the others still are."""
    while any(probes):
        try:
            return probe(probes)
        except CompilerFailure as failure:
            blamed = blamed_probes(failure.log)
            if not any(text for index, text in enumerate(probes) if index in blamed):
                break
            probes = ["" if index in blamed else text for index, text in enumerate(probes)]
    return ""
