"""Reads PTX: its kernels, its variables, and which variables each kernel reaches."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

_COMMENT_OR_TEXT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FUNCTION = re.compile(
    r"\.(entry|func)\b\s*(?:\.attribute\([^;{]*?\)\)?\s*)?(?:\([^)]*\)\s*)?([\w$]+)([^;{]*)\{", re.ASCII
)
_VARIABLE = re.compile(
    r"^(?:\.(?:visible|weak|common) )?\.(global|const) (?:\.attribute\(\S+\) )?(?:\.align \d+ )?"
    r"\.[a-z]+(\d+) ([\w$]+)((?:\[\d+\])*)(?: = ([^;]*))?;",
    re.MULTILINE,
)
_NAME = re.compile(r"(?<![\w$.%])[A-Za-z_$%][\w$]*")
_STATEMENT = re.compile(r"(?:[\s{}]|[\w$]+:\s)*(?:@!?\S+\s+)?([a-z]\S*)\s*(.*)", re.DOTALL)
#: Instructions that may turn an address into another, and do nothing else with it.
_ARITHMETIC = frozenset(
    ("mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or", "xor", "shl", "shr", "min", "max")
)
_HARMLESS = frozenset(("ld", "ldu", "setp", "prefetch", "isspacep"))


@dataclass(frozen=True)
class Function:
    kernel: bool
    #: Its parameters and directives.
    header: str
    body: str

    def directive(self, name: str) -> tuple[int, int, int] | None:
        found = re.search(rf"\.{name}\s+(\d+(?:\s*,\s*\d+)*)", self.header)
        if not found:
            return None
        x, y, z, *_ = *map(int, found[1].split(",")), 1, 1
        return x, y, z


@dataclass(frozen=True)
class Declaration:
    size: int
    constant: bool
    #: Empty for a variable that starts as zeros.
    initialiser: str


def without_comments(ptx: str) -> str:
    """Also drops quoted text and line information, which hold file names and have no semicolon."""
    return re.sub(r"(?m)^\s*\.(loc|file)\b.*$", "", _COMMENT_OR_TEXT.sub("", ptx))


def body_starts(ptx: str) -> dict[str, int]:
    """The position of the opening brace of each kernel, by symbol."""
    blanked = _COMMENT_OR_TEXT.sub(lambda match: " " * len(match[0]), ptx)
    return {match[2]: match.end() - 1 for match in _FUNCTION.finditer(blanked) if match[1] == "entry"}


class Program:
    """One PTX module, by symbol."""

    def __init__(self, ptx: str) -> None:
        code = without_comments(ptx)
        self.functions = {
            match[2]: Function(match[1] == "entry", match[3], _body(code, match.end()))
            for match in _FUNCTION.finditer(code)
        }
        self.variables = {
            symbol: Declaration(
                int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", lengths))), space == "const", value
            )
            for space, bits, symbol, lengths, value in _VARIABLE.findall(code)
        }
        known = self.functions.keys() | self.variables.keys()
        texts = {symbol: function.body for symbol, function in self.functions.items()}
        texts |= {symbol: variable.initialiser for symbol, variable in self.variables.items()}
        self._mentions = {symbol: known & set(_NAME.findall(text)) for symbol, text in texts.items()}

    def kernels(self) -> list[str]:
        return [symbol for symbol, function in self.functions.items() if function.kernel]

    def mentioned(self) -> set[str]:
        """The symbols that any function or initialiser names."""
        return set().union(*self._mentions.values())

    def access(self, kernel: str) -> tuple[set[str], set[str]]:
        """The variables that a kernel may use, and those that it may write."""
        reached = self._reach(kernel)
        writes: set[str] = set()
        for symbol in reached:
            named = self._mentions[symbol] & self.variables.keys()
            if named and symbol in self.functions:
                named = stored_through(self.functions[symbol].body, named)
            writes |= named
        uses = reached & self.variables.keys()
        return uses, {symbol for symbol in writes if not self.variables[symbol].constant}

    def _reach(self, kernel: str) -> set[str]:
        reached: set[str] = set()
        pending = [kernel]
        while pending:
            symbol = pending.pop()
            if symbol in reached:
                continue
            reached.add(symbol)
            pending += self._mentions[symbol]
            if symbol in self.functions and re.search(
                r"\.call(prototype|targets)", self.functions[symbol].body
            ):
                pending += [name for name, function in self.functions.items() if not function.kernel]
        return reached


def _body(code: str, start: int) -> str:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return code[start : brace.start()]
    return code[start:]


def stored_through(body: str, variables: Collection[str]) -> set[str]:
    """Those variables whose address, or a value made from it, goes anywhere but into loads."""
    flows: dict[str, list[str]] = defaultdict(list)
    escaping: set[str] = set()
    for text in body.split(";"):
        if not (statement := _STATEMENT.match(text)):
            continue
        operation, operands = statement[1].partition(".")[0], statement[2]
        if operation in _ARITHMETIC:
            results, _, inputs = operands.partition("}" if operands.startswith("{") else ",")
            for name in _NAME.findall(inputs):
                flows[name] += _NAME.findall(results)
        elif operation not in _HARMLESS:
            escaping.update(_NAME.findall(operands))
    written = set()
    for variable in variables:
        derived, pending = {variable}, [variable]
        while pending:
            fresh = set(flows[pending.pop()]) - derived
            derived |= fresh
            pending += fresh
        if derived & escaping:
            written.add(variable)
    return written


def source_name(symbol: str) -> str:
    """The C++ name in a symbol, without template arguments or parameters. Unknown forms stay as they are."""
    if not symbol.startswith("_Z"):
        return symbol
    parts, rest = [], symbol[2:].lstrip("Z")
    nested = rest.startswith("N")
    rest = rest.removeprefix("N")
    while found := re.match(r"L?(\d+)", rest):
        end = found.end() + int(found[1])
        parts.append(rest[found.end() : end])
        rest = rest[end:]
        if not nested:
            break
    if symbol.startswith("_ZZ"):
        # A static local: its own name comes last, after the signature of its function.
        for local in reversed(list(re.finditer(r"E(\d+)(?=(\w+))", rest))):
            if re.fullmatch(r"(_\d+)?", local[2][int(local[1]) :]) and len(local[2]) >= int(local[1]):
                parts.append(local[2][: int(local[1])])
                break
    return "::".join(part for part in parts if not part.startswith(("_INTERNAL_", "_GLOBAL__N"))) or symbol
