"""Compiles the device half of a file with nvcc. Host code is parsed, but never built or run."""

from __future__ import annotations

import dataclasses
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuflow.errors import UsageError
from gpuflow.kernels import toolkit
from gpuflow.kernels.options import assembler_flags
from gpuflow.kernels.unit import CompilerFailure, Output, Unit, escaped

INSTALL = "install nvcc with: pip install 'gpuflow[nvcc]' (for CUDA 12, from a toolkit)"
_ADDRESS = re.compile(r"^.*\bgpuflow_address_(\d+) = (?:generic\()?([\w$]+).*$", re.MULTILINE)
_HOST_COMPILER_TROUBLE = re.compile(r"^.*(host compiler|unsupported (GNU|clang) version).*$", re.MULTILINE)


def _run(arguments: Sequence[str], folder: Path | None = None) -> str:
    nvcc = toolkit.find_nvcc()
    if nvcc is None:
        raise UsageError(f"nvcc was not found; {INSTALL}")
    environment = {**os.environ, "LC_ALL": "C"} | ({"TMPDIR": str(folder)} if folder else {})
    try:
        result = subprocess.run(
            [nvcc, *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise UsageError(f"cannot run {nvcc} ({error.strerror}); {INSTALL}") from None
    log = result.stdout.decode(errors="replace")
    if not result.returncode:
        return log
    if trouble := _HOST_COMPILER_TROUBLE.search(log):
        raise UsageError(
            "nvcc needs a host C++ compiler that it supports; install g++, or name one in NVCC_CCBIN\n"
            + trouble[0]
        )
    if unsupported := re.search(r"Unsupported gpu architecture.*", log):
        raise UsageError(f"{nvcc}: {unsupported[0]}")
    raise CompilerFailure(log)


def version() -> str:
    found = re.search(r"\bV(\d[\d.]*)", _run(["--version"]))
    return found[1] if found else "unknown"


def compile_unit(unit: Unit, with_cubin: bool = True) -> Output:
    addresses = "".join(
        f"__device__ auto gpuflow_address_{index} = &{function};\n"
        for index, function in enumerate(unit.functions)
    )
    ptx = _to_ptx(unit, unit.text + addresses)
    found = {int(index): symbol for index, symbol in _ADDRESS.findall(ptx)}
    symbols = tuple(found.get(index, "") for index in range(len(unit.functions)))
    ptx = _ADDRESS.sub("", ptx)
    output = assemble(ptx, unit.arch, unit.flags) if with_cubin else Output(ptx)
    return dataclasses.replace(output, symbols=symbols)


def _to_ptx(unit: Unit, text: str) -> str:
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as name:
        folder = Path(name)
        (folder / "unit.cu").write_text(text, encoding="utf-8", errors="replace")
        arguments = ["--ptx", f"--gpu-architecture={unit.arch}", *unit.flags]
        arguments += ["--expt-relaxed-constexpr", "--extended-lambda", "unit.cu"]
        # nvcc hands its arguments to a shell, so folders go by links whose names are harmless.
        links = {f"gpuflow_include_{index}": path for index, path in enumerate(unit.include)}
        arguments += [f"--include-path={link}" for link in links]
        links |= {"gpuflow_home": unit.home, "gpuflow_host": toolkit.OWN_HEADERS / "host"}
        arguments.append("--compiler-options=-iquote,gpuflow_home,-idirafter,gpuflow_host")
        for link, path in links.items():
            (folder / link).symlink_to(path)

        def restore(output: str, spell: Callable[[str], str] = str) -> str:
            pattern = (
                rf"(?:{re.escape(str(folder.resolve()))}/)?\b(gpuflow_include_\d+|gpuflow_ho(?:me|st))(?=/)"
            )
            return re.sub(pattern, lambda match: spell(str(links.get(match[1], match[0]))), output)

        try:
            _run(arguments, folder)
        except CompilerFailure as failure:
            raise CompilerFailure(restore(failure.log)) from None
        return restore((folder / "unit.ptx").read_text(encoding="utf-8", errors="replace"), escaped)


def assemble(ptx: str, arch: str, flags: Sequence[str]) -> Output:
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as name:
        folder = Path(name)
        (folder / "unit.ptx").write_text(ptx, encoding="utf-8")
        arguments = ["--cubin", f"--gpu-architecture={arch}", "--generate-line-info", "unit.ptx"]
        log = _run(
            [*arguments, *(f"--ptxas-options={flag}" for flag in ("-v", *assembler_flags(flags)))], folder
        )
        return Output(ptx, (folder / "unit.cubin").read_bytes(), log=log)
