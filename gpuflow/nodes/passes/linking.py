"""Compiles each source once, for all of its kernels, and turns drafts into launches."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from gpuflow import ops
from gpuflow.compute import dtypes
from gpuflow.compute.stages import Statement
from gpuflow.compute.values import stored
from gpuflow.errors import SpecError, suggest
from gpuflow.kernels.compile import UnknownKernel, compile_module
from gpuflow.kernels.limits import fullest
from gpuflow.kernels.model import Module, Source, Variable
from gpuflow.nodes.kinds.arguments import Packer
from gpuflow.nodes.kinds.copy import uses_of
from gpuflow.nodes.kinds.kernel import Draft, check_limits
from gpuflow.nodes.rounding import Rounding, unknown_width
from gpuflow.nodes.scope import Scope, Unaddressable
from gpuflow.nodes.statements import StatementMaker
from gpuflow.tensor import DTYPES, Access, Buffer, DType, Region, describe
from gpuflow.threads import cores


class Linker:
    """``link`` takes the drafts in the order written."""

    def __init__(self, drafts: Sequence[Draft], scope: Scope) -> None:
        self.arch, self._scope = scope.target.arch, scope
        self._own_modules: dict[tuple[Source, str], Module] = {}
        by_source: dict[Source, list[Draft]] = {}
        for draft in drafts:
            by_source.setdefault(draft.source, []).append(draft)
        with ThreadPoolExecutor(cores()) as pool:
            self.modules = dict(zip(by_source, pool.map(self._compile, by_source.values()), strict=True))
        self.variables: dict[Buffer, tuple[Module, Variable]] = {}
        self._buffers: dict[tuple[Module, str], Buffer] = {}
        self._filled: set[Buffer] = set()

    def _compile(self, drafts: list[Draft]) -> Module:
        functions = sorted({draft.function for draft in drafts})
        where = drafts[0].where
        with where["source" if "source" in where else "code"]:
            try:
                return compile_module(drafts[0].source, functions, fullest(self.arch))
            except UnknownKernel as error:
                where = next((draft.where for draft in drafts if draft.function == error.function), where)
                error.location = where["function" if "function" in where else "kernel"].location
                raise

    def link(self, draft: Draft) -> list[ops.Op | Statement]:
        """The launch, between any statements that convert its arguments."""
        module = self.modules[draft.source]
        if module.variables and draft.prefix:
            module = self._own_modules.setdefault((draft.source, draft.prefix), replace(module))
        kernel = module.kernels[draft.function]
        check_limits(draft, kernel, self.arch)
        if len(draft.arguments) != len(kernel.parameters):
            signature = ", ".join(parameter.name for parameter in kernel.parameters)
            raise SpecError(
                f"{draft.function}({signature}) takes {len(kernel.parameters)} arguments, "
                f"but 'args' has {len(draft.arguments)}",
                draft.where["args"].location,
            )
        makers: list[StatementMaker] = []

        def convert(region: Region, dtype: DType) -> Region:
            makers.append(maker := StatementMaker.beside(self._scope, draft.fields, "kernel", "arguments"))
            return maker.assign(maker.build.temporary(region.shape, dtype), stored(region))

        packer = Packer(
            draft.function, module, convert, rounding := Rounding(self._scope, draft.fields, "kernel")
        )
        arguments = tuple(map(packer.pack, draft.arguments, kernel.parameters, range(len(draft.arguments))))
        uses, assumed = _with_declared(
            packer.uses, [it for use in draft.declared for it in rounding.as_taken(use)]
        )

        symbols = []
        for name, region, where in draft.symbols:
            with where:
                symbols.append(self._symbol(module, name, region, rounding))
        pairs = tuple(pair for pair in symbols if pair.source.size)
        uses += uses_of(pairs)
        for name in sorted(kernel.uses):
            variable, buffer = module.variables[name], self._buffer(module, name)
            if variable.constant and not variable.initialised and buffer not in self._filled:
                raise SpecError(
                    f"'{draft.function}' uses __constant__ {name}, which has no value; "
                    f"give it one with 'symbols: {{{name}: BUFFER}}'",
                    draft.where.location,
                )
            uses.append(ops.Use(buffer.region(), Access.BOTH if name in kernel.writes else Access.READ))
        launch = ops.Launch(
            **draft.fields,
            uses=tuple(use for use in uses if use.region.size),
            module=module,
            kernel=kernel,
            grid=draft.grid,
            block=draft.block,
            shared=draft.shared,
            arguments=arguments,
            symbols=pairs,
            cooperative=draft.cooperative,
            cluster=draft.cluster,
            assumed_written=tuple(assumed),
            block_candidates=draft.block_candidates,
            define_candidates=draft.define_candidates,
        )
        before, after = rounding.around(launch.uses)
        return [*(maker.statement() for maker in makers), *before, launch, *after]

    def _buffer(self, module: Module, name: str) -> Buffer:
        if (module, name) not in self._buffers:
            variable = module.variables[name]
            buffer = Buffer(name, (variable.size,), DTYPES["uint8"], (variable.size,), "module", "state")
            self._buffers[module, name] = buffer
            self.variables[buffer] = module, variable
        return self._buffers[module, name]

    def _symbol(self, module: Module, name: str, region: Region, rounding: Rounding) -> ops.Pair:
        if name not in module.variables:
            raise SpecError(
                f"there is no __constant__ or __device__ variable '{name}'{suggest(name, module.variables)}"
            )
        variable, buffer = module.variables[name], self._buffer(module, name)
        if region.buffer.width == "weak":
            if variable.dtype is None:
                raise SpecError(unknown_width(region, f"'{name}'"))
            region = rounding.region(region, dtypes.promote([variable.dtype], dtypes.kind(region.dtype)))
        found = f"'{region.label}' is {describe(region.shape, region.dtype)}"
        lanes = region.dtype.type(0).real.dtype if region.dtype.kind == "c" else region.dtype
        if variable.dtype is not None and variable.dtype not in (region.dtype, lanes):
            raise SpecError(f"{found}, but '{name}' holds {variable.dtype.name}")
        if region.nbytes > variable.size:
            raise SpecError(f"{found}, {region.nbytes} bytes, but '{name}' has room for {variable.size}")
        if not region.contiguous:
            raise Unaddressable(region, f"'{region.label}' is not contiguous; copy it to a buffer of its own")
        self._filled.add(buffer)
        return ops.Pair(region, replace(region, buffer=buffer, offset=0, label=name))


def _with_declared(implied: list[ops.Use], declared: list[ops.Use]) -> tuple[list[ops.Use], list[Region]]:
    """Applies ``reads`` and ``writes``. Also returns the regions that only the signature calls written."""
    uses, assumed, narrowed = [], [], set()
    for use in implied:
        touching = [other for other in declared if other.region.overlaps(use.region)]
        if not touching:
            uses.append(use)
            if use.access.writes:
                assumed.append(use.region)
        for other in touching:
            if other.region.covers(use.region):
                uses.append(ops.Use(use.region, other.access))
                # A bare name sets the access of the arguments in it. An indexed region is touched in full.
                if use.region.covers(other.region) or "[" not in other.region.label:
                    narrowed.add(other)
            else:
                uses.append(other)
    uses += (other for other in declared if other not in narrowed)
    return list(dict.fromkeys(uses)), assumed
