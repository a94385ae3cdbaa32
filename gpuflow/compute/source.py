"""Makes the kernels' source, and compiles it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from gpuflow.compute import threads
from gpuflow.compute.fusion import Unit
from gpuflow.compute.kernel import Kernel
from gpuflow.compute.stages import Template
from gpuflow.compute.writer import Writer
from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.limits import fullest
from gpuflow.kernels.model import Module, Source
from gpuflow.tensor import Region
from gpuflow.threads import cores

_FOLDER = Path(__file__).parent
#: Kernels share modules, since each costs a fixed time to build; several modules build side by side.
_KERNELS_A_MODULE = 48
#: A multiply that fuses with an add would give other bits in a fused kernel than between two.
_OPTIONS = ("--fmad=false",)
_SWITCHES = {
    "float16": "WITH_FLOAT16",
    "bfloat16": "WITH_BFLOAT16",
    "float8_e4m3fn": "WITH_FLOAT8",
    "float8_e5m2": "WITH_FLOAT8",
}


class Generated(NamedTuple):
    function: str
    text: str
    geometry: threads.Geometry
    pointers: tuple[Region, ...]
    #: Macros that the prelude needs, and files that go after it.
    switches: frozenset[str]
    files: frozenset[str]


def function_name(name: str) -> str:
    """What Nsight shows."""
    return "compute_" + re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:80]


def generate(unit: Unit, function: str) -> Generated:
    out = Writer()
    if isinstance(unit, Kernel):
        geometry = threads.lay_out(unit, out)
        written = {write.target.param for write in unit.stores}
    else:
        work = unit.work
        assert isinstance(work, Template)
        out.line(f"gf::{work.function}({', '.join(map(out.pointer, (*unit.reads, *unit.writes)))});")
        geometry, written = threads.Geometry(work.blocks, work.threads), set(unit.writes)
        out.files.add(work.file)

    def parameter(region: Region, name: str) -> str:
        # The compiler may move the accesses of a restricted pointer across a barrier.
        untouched = all(other.buffer is not region.buffer for other in written)
        return f"{'const ' * (region not in written)}{region.dtype.name}* {'__restrict__ ' * untouched}{name}"

    bits = 32 if out.largest_index < 2**31 else 64
    lines = [
        f'extern "C" __global__ void __launch_bounds__({geometry.threads}) {function}(',
        "    " + ", ".join(parameter(*pointer) for pointer in out.pointers.items()) + ") {",
        f"    using Index = int{bits};\n    using Unsigned = uint{bits};",
        *out.lines,
        "}",
    ]
    switches = frozenset(_SWITCHES[dtype.name] for dtype in out.types if dtype.name in _SWITCHES)
    return Generated(
        function, "\n".join(lines), geometry, tuple(out.pointers), switches, frozenset(out.files)
    )


def compile_all(kernels: Sequence[Generated], arch: str) -> dict[str, Module]:
    """By the name of each function."""

    def build(part: Sequence[Generated]) -> Module:
        switches = sorted({switch for kernel in part for switch in kernel.switches})
        files = sorted({file for kernel in part for file in kernel.files})
        pieces = [
            *(f"#define {switch}" for switch in switches),
            (_FOLDER / "prelude.cuh").read_text(),
            *(f"namespace gf {{\n{(_FOLDER / 'functions' / file).read_text()}}}" for file in files),
            *(kernel.text for kernel in part),
        ]
        source = Source("\n".join(pieces), options=_OPTIONS, compiler="nvrtc")
        return compile_module(source, [kernel.function for kernel in part], fullest(arch))

    parts = [
        kernels[start : start + _KERNELS_A_MODULE] for start in range(0, len(kernels), _KERNELS_A_MODULE)
    ]
    with ThreadPoolExecutor(cores()) as pool:
        return {function: module for module in pool.map(build, parts) for function in module.kernels}
