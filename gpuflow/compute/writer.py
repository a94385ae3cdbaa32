"""Writes primitives as lines of CUDA C++, each once, and merges neighbouring loads and stores."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpuflow.compute import dtypes, expr, indexes
from gpuflow.compute.expr import INDEX, Expr
from gpuflow.compute.kernel import Write, inputs_of
from gpuflow.tensor import DType, Region

WIDEST_ACCESS = 16
#: No cache keeps so many bytes. A kernel that only reduces them is faster if it asks for them not to be kept.
_STREAMED = 2**25
#: ``prelude.cuh`` has these under other names, since C's headers may have macros of NumPy's.
_RENAMED = {"isnan": "is_nan", "isfinite": "is_finite"}


def type_name(dtype: DType) -> str:
    return "Index" if dtype == INDEX else "uint4" if dtype == expr.BLOCK else dtype.name


def _literal(value: complex, dtype: DType) -> str:
    if isinstance(value, complex):
        part = dtypes.real(dtype)
        return f"{dtype.name}{{{_literal(value.real, part)}, {_literal(value.imag, part)}}}"
    if isinstance(value, float) and not math.isfinite(value):
        bits = "0x7fc00000" if math.isnan(value) else "0x7f800000"
        return f"{dtype.name}({'-' * (value < 0)}__int_as_float({bits}))"
    if isinstance(value, float):
        return repr(value) if dtype.itemsize == 8 else f"{np.float32(value)!s}f"
    small = abs(value) < 2**31
    return (
        str(value)
        if small and dtype == INDEX
        else f"{type_name(dtype)}({int(value)}{'' if small else 'ULL'})"
    )


def _is_moderate(part: Expr, steps: int = 4) -> bool:
    """Whether it is an integer of up to 32 bits after a few steps with constants that are near 1.

    No such step can leave the range of float32, nor come near its ends.
    """
    if part.op == "cast":
        return part.args[0].dtype.kind in "iu" and part.args[0].dtype.itemsize <= 4
    if not steps or part.op != "call" or part.param not in ("add", "subtract", "multiply", "divide"):
        return False
    value, number = part.args
    return number.op == "constant" and 2**-16 <= abs(number.param) <= 2**16 and _is_moderate(value, steps - 1)


def _sparing(value: Expr) -> Expr:
    """Where a constant is taken, as past the end of ``x[:found]``, the other side's loops take no turn."""
    if value.op == "cast":
        return expr.cast(_sparing(value.args[0]), value.dtype)
    if value.op != "select" or value.args[2].op != "constant":
        return value
    condition, yes, no = value.args

    def guarded(loop: Expr) -> Expr:
        count, *rest = loop.args
        turns = Expr("select", INDEX, (condition, count, expr.constant(0, INDEX)), bounds=(0, count.high))
        return indexes.with_args(loop, (turns, *rest))

    return expr.select(condition, indexes.rewrite([yes], "loop", guarded)[0], no)


def packs(accesses: Sequence[Expr]) -> dict[Expr, tuple[Expr, int, int]]:
    """For the reads that fill aligned runs: the offset of the run, its length, and the place in it."""
    groups: dict[tuple[Region, Expr], dict[int, Expr]] = {}
    for access in accesses:
        number = indexes.terms_of(access.args[0])[1]
        groups.setdefault((access.param, indexes.scaled(access.args[0], 1, -number)), {})[number] = access
    found = {}
    for (region, base), members in groups.items():
        size, step = region.dtype.itemsize, math.gcd(*indexes.terms_of(base)[0].values())
        for width, start in itertools.product((16, 8, 4, 2), sorted(members)):
            aligned = width * size <= WIDEST_ACCESS and not (
                step % width or (region.offset // size + start) % width
            )
            if aligned and all(start + lane in members for lane in range(width)):
                for lane in range(width):
                    found[members.pop(start + lane)] = indexes.scaled(base, 1, start), width, lane
    return found


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        #: The kernel's parameters.
        self.pointers: dict[Region, str] = {}
        self.types: set[DType] = set()
        #: Those among the functions that go after the prelude.
        self.files: set[str] = set()
        #: No index, nor a step towards one, is farther from zero.
        self.largest_index = 0
        self.only_reduces = False
        self._names: dict[Expr, str] = {}
        self._declared: set[str] = set()
        self._numbers = itertools.count()
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        names, declared = dict(self._names), set(self._declared)
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
        self._names, self._declared = names, declared

    def index(self, name: str, length: int, text: str = "") -> Expr:
        """A variable. Without ``text``, the caller has declared it."""
        self._declared.add(name)
        self.largest_index = max(self.largest_index, length)
        if text and length > 1:
            self.line(f"const Index {name} = {text};")
        return expr.variable(name, length)

    def register(self, dtype: DType, text: str) -> Expr:
        """A variable that later lines may assign to, by its ``param``."""
        self._declared.add(name := f"r{next(self._numbers)}")
        self.line(f"{type_name(dtype)} {name} = {text};")
        return Expr("variable", dtype, (), name)

    def pointer(self, region: Region) -> str:
        self.types.add(region.dtype)
        return self.pointers.setdefault(region, f"p{len(self.pointers)}")

    def write(self, roots: Sequence[Expr]) -> list[str]:
        """Gives their names. What a loop does not change is written before it."""
        ready = [
            it for it in expr.walk(roots, lambda part: part not in self._names) if it.free <= self._declared
        ]
        merged = packs([part for part in ready if part.op == "read"])
        for part in ready:
            if part in merged:
                start, width, lane = merged[part]
                how = f"{width}, true" if self.only_reduces and part.param.nbytes >= _STREAMED else width
                pack = Expr("pack", part.dtype, (start,), (self.pointer(part.param), how))
                self._names[part] = f"{self.write([pack])[0]}.at[{lane}]"
            elif part not in self._names:
                self._names[part] = self._name(part)
        return [self._names[root] for root in roots]

    def _name(self, part: Expr) -> str:
        self.types.add(part.dtype)
        if part.op in ("constant", "variable"):
            self.largest_index = max(self.largest_index, abs(part.low))
            return part.param if part.op == "variable" else _literal(part.param, part.dtype)  # type: ignore[no-any-return]
        if part.op in ("length", "accumulate"):
            return self._names[part.args[0]]
        if part.op == "loop":
            (name, function), (count, start, body) = part.param, part.args
            total = self.register(part.dtype, self._names[start]).param
            with self.block(f"for (Index {name} = 0; {name} < {self._names[count]}; ++{name})"):
                self.index(name, count.high)
                self.line(f"{total} = gf::{function}({total}, {self.write([body])[0]});")
            return str(total)
        text, name = self._text(part, [self._names[arg] for arg in part.args]), f"v{next(self._numbers)}"
        self.line(f"const {'auto' if part.op == 'pack' else type_name(part.dtype)} {name} = {text};")
        return name

    def _text(self, part: Expr, args: list[str]) -> str:
        match part.op:
            case "read":
                return f"{self.pointer(part.param)}[{args[0]}]"
            case "pack":
                return f"gf::load<{part.param[1]}>({part.param[0]} + {args[0]})"
            case "call" if part.param == "divide" and part.dtype == dtypes.FLOAT32 and _is_moderate(part):
                return f"gf::divide_moderate({', '.join(args)})"
            case "call":
                if "::" in part.param:
                    self.files.add(part.param.partition("::")[0] + ".cu")
                return f"gf::{_RENAMED.get(part.param, part.param)}({', '.join(args)})"
            case "cast":
                return f"gf::cast<{type_name(part.dtype)}>({args[0]})"
            case "select":
                return "{} ? {} : {}".format(*args)
            case "affine":
                factors, number = part.param
                ends = (
                    abs(factor) * max(-arg.low, arg.high)
                    for factor, arg in zip(factors, part.args, strict=True)
                )
                self.largest_index = max(self.largest_index, abs(number) + sum(ends))
                terms = [
                    arg if factor == 1 else f"{arg} * {factor}"
                    for arg, factor in zip(args, factors, strict=True)
                ]
                return " + ".join(terms + [str(number)] * bool(number))
            case "quotient" | "remainder":
                return f"Unsigned({args[0]}) {'/' if part.op == 'quotient' else '%'} {part.param}u"
            case "clamp":
                self.largest_index = max(self.largest_index, part.param)
                return f"gf::clamp<Index>({args[0]}, {part.param - 1})"
        assert part.op == "below"
        return f"{args[0]} < {part.param}"

    def store(self, writes: Sequence[Write]) -> None:
        """All are read before any is written."""
        writes = [write._replace(value=_sparing(write.value)) for write in writes]
        self.write(inputs_of(writes))
        by_guard: dict[Expr, dict[Expr, str]] = {}
        for target, value, guard in writes:
            if value.op == "accumulate":
                pointer, (place,) = self.pointer(target.param), self.write(target.args)
                take = f"tally_{pointer}.take({pointer}, {place}, {self._names[value]});"
                self.line(f"if ({self._names[guard]}) " * (guard != expr.TRUE) + take)
            else:
                by_guard.setdefault(guard, {})[target] = self._names[value]
        for guard, values in by_guard.items():
            with contextlib.nullcontext() if guard == expr.TRUE else self.block(f"if ({self._names[guard]})"):
                merged = packs(list(values))
                runs: dict[tuple[Region, Expr], dict[int, str]] = {}
                for target, name in values.items():
                    start, _, lane = merged.get(target, (target.args[0], 1, 0))
                    runs.setdefault((target.param, start), {})[lane] = name
                for (region, start), lanes in runs.items():
                    place, names = self.write([start])[0], ", ".join(lanes[lane] for lane in sorted(lanes))
                    pointer = self.pointer(region)
                    self.line(
                        f"gf::store({pointer} + {place}, {names});"
                        if len(lanes) > 1
                        else f"{pointer}[{place}] = {names};"
                    )
