"""``kernel``: resolved where it stands, and bound to its signature once its source is compiled."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gpuflow import ops
from gpuflow.errors import SpecError, format_bytes
from gpuflow.kernels.compile import read_source
from gpuflow.kernels.limits import generation, limits
from gpuflow.kernels.model import Kernel as Compiled
from gpuflow.kernels.model import Source
from gpuflow.nodes.kinds.arguments import Argument, resolve
from gpuflow.nodes.scope import OpFields, Scope, Tuning
from gpuflow.spec import expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.document import Code
from gpuflow.spec.models import Kernel, Tune
from gpuflow.tensor import Access, Region

_DEFAULT_BLOCKS = {1: (256,), 2: (32, 8), 3: (8, 8, 4)}
_WORD = re.compile(r"[A-Za-z_][\w:]*")
_PORTABLE_CLUSTER = 8
_NO_CANDIDATES = Tune()


@dataclass(frozen=True)
class Draft:
    """A launch whose source is not compiled yet."""

    fields: OpFields
    #: Of its pipeline's names. Each use of a pipeline has its own module variables.
    prefix: str
    where: Cursor
    source: Source
    function: str
    grid: ops.Triple
    block: ops.Triple
    shared: int
    cooperative: bool
    cluster: ops.Triple | None
    arguments: list[Argument]
    symbols: list[tuple[str, Region, Cursor]]
    declared: list[ops.Use]
    block_candidates: tuple[tuple[int, ...], ...]
    define_candidates: dict[str, tuple[str, ...]]

    def regions(self) -> Iterator[Region]:
        """Its arguments, and what it declares."""
        yield from (use.region for use in self.declared)
        pending = list(self.arguments)
        while pending:
            if isinstance(value := pending.pop().value, list):
                pending += value
            elif isinstance(value, Region):
                yield value


def lower(node: Kernel, where: Cursor, scope: Scope, fields: OpFields) -> list[Draft]:
    tuning = scope.tuning.get(fields["name"], Tuning())
    grid, block = _geometry(node, where, scope, tuning)
    symbols = [
        (scope.text(name, place := where["symbols"][name]), scope.region(text, place), place)
        for name, text in node.symbols.items()
    ]
    declared = [
        ops.Use(scope.region(text, where[key][position], padded=True), access)
        for key, access in (("reads", Access.READ), ("writes", Access.WRITE))
        for position, text in enumerate(getattr(node, key))
    ]
    tune, candidates = where["tune"], node.tune or _NO_CANDIDATES
    draft = Draft(
        fields,
        scope.prefix,
        where,
        _source(node, where, scope, tuning),
        scope.text(node.function, where["function"])
        if node.function
        else fields["name"].removeprefix(scope.prefix),
        grid,
        block,
        scope.integer(node.shared, where["shared"]),
        scope.truth(node.cooperative, where["cooperative"]),
        None
        if node.cluster is None
        else _triple(scope.sizes(node.cluster, where["cluster"], 1), where["cluster"]),
        [resolve(value, where["args"][position], scope) for position, value in enumerate(node.args)],
        symbols,
        declared,
        tuple(scope.sizes(sizes, tune["block"][i], 1) for i, sizes in enumerate(candidates.block)),
        {
            name: tuple(_macro(value, tune["defines"][name][i], scope) for i, value in enumerate(values))
            for name, values in candidates.defines.items()
        },
    )
    return [draft]


def _triple(sizes: tuple[int, ...], where: Cursor) -> ops.Triple:
    if not 1 <= len(sizes) <= 3:
        raise SpecError(f"1 to 3 sizes are needed, x first, not {len(sizes)}", where.location)
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _geometry(node: Kernel, where: Cursor, scope: Scope, tuning: Tuning) -> tuple[ops.Triple, ops.Triple]:
    if (node.threads is None) == (node.grid is None):
        raise SpecError("a kernel needs either 'threads' (threads in all) or 'grid' (blocks)")
    key = "grid" if node.threads is None else "threads"
    sizes = scope.sizes(getattr(node, key), where[key])
    x, y, z = _triple(sizes, where[key])
    given = _DEFAULT_BLOCKS[len(sizes)] if node.block is None else scope.sizes(node.block, where["block"], 1)
    block = _triple(tuning.block or given, where["block"])
    if key == "threads" and x * y * z == 1 < math.prod(block):
        message = f"'threads' is rounded up to a whole block, so {math.prod(block)} threads run this kernel"
        scope.hint(f"{message}; for one, add 'block: [1]'", where[key].location)
    return ((x, y, z) if key == "grid" else (-(-x // block[0]), -(-y // block[1]), -(-z // block[2]))), block


def _macro(value: Any, where: Cursor, scope: Scope) -> str:
    """What is no expression (``0.5f``, ``unsigned int``), or a word that is no param, stays as it is."""
    if value is None:
        return "1"
    if isinstance(value, str) and "{" in value:
        return scope.text(value, where)
    is_text = isinstance(value, str) and value not in scope.names
    if is_text and (_WORD.fullmatch(value) or not expressions.is_expression(value)):
        return str(value)
    with where:
        try:
            result = expressions.evaluate(value, scope.names)
            return expressions.spell(int(result) if isinstance(result, bool) else result)
        except SpecError as error:
            raise SpecError(f"{error.message}; if it is C, put it in inner quotes: \"'{value}'\"") from None


def _source(node: Kernel, where: Cursor, scope: Scope, tuning: Tuning) -> Source:
    if (node.source is None) == (node.code is None):
        raise SpecError("a kernel needs either 'source' (a file) or 'code' (inline text)")
    defines = {name: _macro(value, where["defines"][name], scope) for name, value in node.defines.items()}
    defines.update(tuning.defines)
    include = tuple(scope.path(text, where["include"][i], folder=True) for i, text in enumerate(node.include))
    options = tuple(scope.text(text, where["options"][i]) for i, text in enumerate(node.options))
    if node.code is not None:
        origin = where["code"].location
        if isinstance(node.code, Code):
            origin = replace(origin, line=node.code.start[0], column=node.code.start[1])
        if "#include" in node.code:
            include += (scope.folder,)
        return Source(
            str(node.code), None, origin, tuple(sorted(defines.items())), include, options, node.compiler
        )
    path = scope.path(node.source or "", where["source"])
    if path not in scope.memo:
        with where["source"]:
            scope.memo[path] = read_source(path)
    return Source(
        scope.memo[path], path, None, tuple(sorted(defines.items())), include, options, node.compiler
    )


def check_limits(draft: Draft, kernel: Compiled, arch: str) -> None:
    most, where = limits(arch), draft.where
    threads = math.prod(draft.block)
    if threads > min(most.max_threads, kernel.max_threads):
        bound = f"{arch} allows {most.max_threads}"
        if kernel.max_threads < most.max_threads:
            bound = f"the launch bounds or registers of '{draft.function}' allow {kernel.max_threads}"
        raise SpecError(
            f"the block has {threads} threads, but {bound}; give a smaller 'block'", where["block"].location
        )
    for key, sizes, bounds in (("block", draft.block, most.max_block), ("grid", draft.grid, most.max_grid)):
        for axis, size, largest in zip("xyz", sizes, bounds, strict=True):
            if size > largest:
                place = where[key if key in where else "threads"].location
                raise SpecError(f"the {key} is {size} along {axis}, but {arch} allows {largest}", place)
    if draft.shared + kernel.static_shared > most.max_shared:
        raise SpecError(
            f"the kernel needs {draft.shared} dynamic and {kernel.static_shared} static bytes of "
            "shared memory, "
            f"but {arch} allows {most.max_shared} ({format_bytes(most.max_shared)}) a block",
            where["shared"].location,
        )
    if cluster := draft.cluster or kernel.cluster:
        with where["cluster"]:
            _check_cluster(draft, kernel, cluster, arch)


def _check_cluster(draft: Draft, kernel: Compiled, cluster: ops.Triple, arch: str) -> None:
    if generation(arch) < 90:
        raise SpecError(f"clusters need sm_90 or later, not {arch}")
    if kernel.cluster and cluster != kernel.cluster:
        raise SpecError(f"__cluster_dims__ fixes the cluster at {list(kernel.cluster)}, not {list(cluster)}")
    if math.prod(cluster) > 2 * _PORTABLE_CLUSTER:
        raise SpecError(f"a cluster has at most {2 * _PORTABLE_CLUSTER} blocks, not {math.prod(cluster)}")
    if any(blocks % size for blocks, size in zip(draft.grid, cluster, strict=True)):
        raise SpecError(f"the grid {list(draft.grid)} is not a whole number of clusters of {list(cluster)}")
