"""Compiles with NVRTC, which loads on first use and needs no driver."""

from __future__ import annotations

import ctypes
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuflow.driver.device import needs_cuda_12
from gpuflow.errors import UsageError
from gpuflow.kernels import shims, toolkit
from gpuflow.kernels.limits import generation
from gpuflow.kernels.unit import GENERATED_FILE, CompilerFailure, Output, Unit

_OLD_GPU_REMEDY = "pip install 'gpuflow[cu12]', or use --backend cpu"
CUDA_12_LIBRARY = "cuda_nvrtc/lib/libnvrtc.so.12"


@functools.cache
def _library() -> Any:
    from cuda.bindings import nvrtc

    try:
        # The bindings take the one that is loaded, else the newest. Wheels of both can be installed at once.
        if needs_cuda_12() and (path := toolkit.library_12(CUDA_12_LIBRARY)):
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        nvrtc.nvrtcVersion()
    except (OSError, RuntimeError):
        extra = "cu12" if needs_cuda_12() else "cu13"
        raise UsageError(f"cannot load NVRTC; install it with: pip install 'gpuflow[{extra}]'") from None
    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_library(), name)(*arguments)
    if status:
        raise UsageError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _fetch_text(program: object, what: str) -> str:
    return _fetch(program, what).rstrip(b"\0").decode(errors="replace")


def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def _flags(unit: Unit, with_cubin: bool) -> list[str]:
    major, minor = _call("nvrtcVersion")
    supported = _call("nvrtcGetSupportedArchs")
    if generation(unit.arch) not in supported:
        known = ", ".join(f"sm_{number}" for number in supported)
        remedy = f"; {_OLD_GPU_REMEDY}" if generation(unit.arch) < min(supported) else ""
        raise UsageError(f"NVRTC {version()} cannot compile for {unit.arch}, only for {known}{remedy}")
    flags = [f"--include-path={folder}" for folder in (*unit.include, *toolkit.include_folders(major))]
    if (major, minor) >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache starts the driver, and drops the assembler's log
    if with_cubin:
        flags += [f"--gpu-architecture={unit.arch}", "--ptxas-options=-v"]
    else:
        flags.append(f"--gpu-architecture={unit.arch.replace('sm', 'compute')}")
    return [*flags, "--device-int128", *unit.flags]


def compile_unit(unit: Unit, with_cubin: bool = True) -> Output:
    flags = [flag.encode(errors="surrogateescape") for flag in _flags(unit, with_cubin)]
    # NVRTC would take a shim before a header of the user's with the same name.
    folders = [*unit.include, unit.home]
    headers = {
        name: text
        for name, text in shims.headers().items()
        if not any((folder / name).is_file() for folder in folders)
    }
    program = _call(
        "nvrtcCreateProgram",
        unit.text.encode(errors="replace"),
        str(unit.home / Path(unit.file).name).encode(errors="surrogateescape"),
        len(headers),
        [text.encode() for text in headers.values()],
        [name.encode() for name in headers],
    )
    try:
        names = [f"&{function}".encode() for function in unit.functions]
        for name in names:
            _call("nvrtcAddNameExpression", program, name)
        (status,) = _library().nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch_text(program, "ProgramLog")
        if status:
            raise CompilerFailure(log or f"error: {status.name}")
        symbols = tuple(_call("nvrtcGetLoweredName", program, name).decode() for name in names)
        return Output(
            _fetch_text(program, "PTX"), _fetch(program, "CUBIN") if with_cubin else b"", symbols, log
        )
    finally:
        _call("nvrtcDestroyProgram", program)


def assemble(ptx: str, arch: str, flags: Sequence[str]) -> Output:
    """Assembles a module of PTX that NVRTC made, with the assembler and flags that made its first cubin.

    NVRTC takes no PTX as input, so the module goes in as the inline assembly of an empty kernel, whose body
    it closes first. nvJitLink would build relocatable code, with other calls and register counts.
    """
    module = re.sub(r"(?m)^\.(version|target|address_size)\b.*$", "", ptx)
    lines = f"ret;\n}}\n{module}\n.func gpuflow_epilogue()\n{{".split("\n")
    quoted = "\n".join(json.dumps(f"{line}\n", ensure_ascii=False) for line in lines)
    text = f'extern "C" __global__ void gpuflow_prologue() {{ asm volatile({quoted}); }}'
    return compile_unit(
        Unit(text, GENERATED_FILE, Path(), (), (*flags, "--ptxas-options=--generate-line-info"), arch)
    )
