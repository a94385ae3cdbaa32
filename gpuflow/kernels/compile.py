"""Compiles CUDA C++ to a module: a cubin, and an account of its kernels and variables. Needs no GPU."""

from __future__ import annotations

import functools
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpuflow import cache
from gpuflow.errors import SpecError, notice
from gpuflow.kernels import diagnostics, nvcc, nvrtc, options, signatures, sources, store, toolkit
from gpuflow.kernels.diagnostics import Diagnostic, UnknownKernel
from gpuflow.kernels.fingerprint import fingerprint
from gpuflow.kernels.inspection import inspect
from gpuflow.kernels.limits import check_arch
from gpuflow.kernels.model import Module, Source
from gpuflow.kernels.ptx import Program, source_name
from gpuflow.kernels.sources import read_source
from gpuflow.kernels.unit import GENERATED_FILE, CompilerFailure, Output, Unit

__all__ = ["UnknownKernel", "compile_module", "read_source", "versions"]

Compiler = Literal["nvrtc", "nvcc"]


def versions() -> dict[str, str]:
    found = {"NVRTC": nvrtc.version()}
    if toolkit.find_nvcc():
        found["nvcc"] = nvcc.version()
    return found


def compile_module(source: Source, functions: Sequence[str], arch: str) -> Module:
    """Compiles ``source`` with the named kernels, or takes it from the disk cache. Safe on any thread.

    A compile error is located in the source. Errors in names, macros and options have no location.
    """
    check_arch(arch)
    for function in functions:
        options.check_function(function)
    for folder in source.include:
        if not folder.is_dir():
            raise SpecError(f"include folder {folder} does not exist, or is not a folder")
    flags, macros = options.parse_options(source.options)
    macros = "".join(options.define_line(name, value) for name, value in source.defines) + macros
    headers = sources.find_headers(source, macros)
    job = _Job(source, tuple(sorted(set(functions))), arch, flags, macros, headers)
    if module := store.load(job.key, source, arch, tuple(headers.texts)):
        return module
    module = job.build()
    if not headers.complete:
        notice(f"{job.file} builds the name of a header from macros, so it is compiled on every run")
    elif headers == sources.find_headers(source, macros):  # else one was edited while it compiled
        store.save(module)
    return module


@dataclass(frozen=True)
class _Job:
    source: Source
    functions: tuple[str, ...]
    arch: str
    flags: tuple[str, ...]
    macros: str
    headers: sources.Headers

    @property
    def file(self) -> str:
        return sources.compiled_name(self.source)

    @functools.cached_property
    def key(self) -> str:
        return cache.digest(
            self.source.text.encode(errors="replace"),
            self.file,
            [(str(path), text) for path, text in self.headers.texts.items()],
            None if self.headers.complete else uuid.uuid4(),
            [str(folder.absolute()) for folder in self.source.include],
            self.macros,
            self.flags,
            self.functions,
            self.arch,
            self.source.compiler,
            fingerprint(with_nvcc=self.source.compiler != "nvrtc"),
        )

    @functools.cached_property
    def code(self) -> str:
        return sources.without_comments("\n".join([*self.headers.texts.values(), self.source.text]))

    def build(self) -> Module:
        first: Compiler = "nvcc" if self.source.compiler == "nvcc" else "nvrtc"
        try:
            return self._build_with(first)
        except CompilerFailure as failure:
            errors = diagnostics.parse(failure.log)
        host_code = first == "nvrtc" and diagnostics.shows_host_code(errors)
        past_front_end = not errors[0].file or all(error.generated for error in errors)
        if self.source.compiler == "auto" and not past_front_end and toolkit.find_nvcc():
            # Even with no sign of host code, nvcc may know a library name that NVRTC does not.
            try:
                return self._build_with("nvcc")
            except CompilerFailure as failure:
                second = diagnostics.parse(failure.log)
            if host_code or all(error.generated for error in second):
                raise self._explain(second, "nvcc")
        error = self._explain(errors, first)
        if host_code:
            remedy = "set 'compiler: auto'" if self.source.compiler == "nvrtc" else nvcc.INSTALL
            error.message += f"\nHost code and host headers need nvcc; {remedy}"
        raise error

    def _build_with(self, compiler: Compiler) -> Module:
        probes = [signatures.signature_probe(index, name) for index, name in enumerate(self.functions)]
        output = self._compile(compiler, probes, self.functions, with_cubin=True)
        compiled = Program(output.ptx).kernels()
        for function, symbol in zip(self.functions, output.symbols, strict=True):
            if symbol not in compiled:
                raise self._unknown(function, "it is not a __global__ function with a body", compiled)
        kernels, variables = inspect(
            output, self.functions, self.code, lambda more: self._ptx(compiler, more)
        )
        headers = tuple(self.headers.texts)
        return Module(
            self.source, self.arch, self.key, compiler, output.cubin, output.ptx, kernels, variables, headers
        )

    def _ptx(self, compiler: Compiler, probes: Sequence[str]) -> str:
        return self._compile(compiler, probes, (), with_cubin=False).ptx

    def _compile(
        self, compiler: Compiler, probes: Sequence[str], functions: tuple[str, ...], with_cubin: bool
    ) -> Output:
        """Probe ``i`` stands on line ``i + 1`` of the generated file."""
        prologue = signatures.prologue(with_members=not with_cubin)
        text = (
            f'#line 100000 "{GENERATED_FILE}"\n{prologue}{self.macros}'
            f"#line 1 {json.dumps(self.file, ensure_ascii=False)}\n{self.source.text}\n\n"
            f'#line 1 "{GENERATED_FILE}"\n' + "".join(f"{probe}\n" for probe in probes)
        )
        flags = (*self.flags, "--generate-line-info") if with_cubin else self.flags
        include = tuple(folder.absolute() for folder in self.source.include)
        unit = Unit(text, self.file, sources.home_folder(self.source), include, flags, self.arch, functions)
        compile_unit = nvcc.compile_unit if compiler == "nvcc" else nvrtc.compile_unit
        return compile_unit(unit, with_cubin)

    def _explain(self, errors: Sequence[Diagnostic], compiler: Compiler) -> SpecError:
        """Generated code fails for a wrong kernel name, unless the source also fails without it."""
        if errors[0].generated and self.functions:
            try:
                compiled = Program(self._ptx(compiler, ())).kernels()
            except CompilerFailure as failure:
                errors = diagnostics.parse(failure.log)
            else:
                return self._unknown(*diagnostics.blamed_function(errors, self.functions), compiled)
        return diagnostics.compile_error(errors, self.source, self.headers.texts)

    def _unknown(self, function: str, reason: str, symbols: Sequence[str]) -> UnknownKernel:
        names = [source_name(symbol) for symbol in symbols]
        return diagnostics.unknown_kernel(function, reason, self.source, self.code, names)
