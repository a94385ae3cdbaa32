import dataclasses
import re
import shutil
import subprocess
from collections import Counter

import pytest

from gpuflow.errors import UsageError
from gpuflow.kernels import nvcc, nvrtc, options, toolkit
from gpuflow.kernels.programmatic import programmatic_cubin, supports_programmatic
from tests.kernels.helpers import HUNGRY, build

CODE = r"""
#include <stdio.h>
__device__ float bias;
__constant__ float taps[4];
__device__ __noinline__ float wave(const float* __restrict__ x) { return sinf(__ldg(x)) / x[1]; }
extern "C" __global__ void saxpy(const float* __restrict__ x, float* __restrict__ y) {
  y[threadIdx.x] = x[0] * taps[1] + bias + taps[threadIdx.x];
}
extern "C" __global__ void __launch_bounds__(64) calls(const float4* __restrict__ x, double* y) {
  float loaded;
  asm("ld.global.nc.L1::no_allocate.f32 %0, [%1];" : "=f"(loaded) : "l"(x + 9));
  *y = *y * x->w + wave(&x->x) * loaded + x[1].y;
  if (*y < 0) printf("100%% \"{negative}\" $0\n");
}
"""
KERNELS = ("saxpy", "calls")
MEMORY = re.compile(r"\b(U?LD(?!C)|ST|ATOM|RED|TEX|TLD|CALL)")


@pytest.fixture(scope="module", params=["nvrtc", "nvrtc --fmad=false -maxrregcount=32", "nvcc --fmad=false"])
def module(request, tmp_path_factory):
    compiler, *flags = request.param.split()
    if compiler == "nvcc" and not toolkit.find_nvcc():
        pytest.skip("needs nvcc")
    path = tmp_path_factory.mktemp("näme 100%") / "k.cu"
    return build(CODE, *KERNELS, compiler=compiler, options=tuple(flags), path=path)


@pytest.fixture
def disassemble(tmp_path):
    in_wheels = (path for root in toolkit.wheel_roots() for path in root.glob("*/bin/nvdisasm"))
    program = next(in_wheels, None) or shutil.which("nvdisasm")
    if not program:
        pytest.skip("needs nvdisasm")

    def instructions(cubin):
        (tmp_path / "module.cubin").write_bytes(cubin)
        listing = subprocess.check_output([program, "-c", tmp_path / "module.cubin"], text=True)
        sections = dict(re.findall(r"(?s)\.section\s+\.text\.(\w+)(.*?)(?=\.section\s|\Z)", listing))
        unlabelled = {
            name: re.sub(r"`\(.*\)", "", text) for name, text in sections.items() if "gpuflow" not in name
        }
        return {name: re.findall(r"/\*\w{4}\*/\s+(.*?)\s*;", text) for name, text in unlabelled.items()}

    return instructions


def test_no_memory_access_precedes_the_wait(module, disassemble):
    assert any("LDG.E.CONSTANT" in line for line in disassemble(module.cubin)["saxpy"])
    for code in disassemble(programmatic_cubin(module)).values():
        before = code[: code.index("ACQBULK")]
        assert not [line for line in before if MEMORY.search(line) or re.search(r"\b(BRA|EXIT)", line)]
        assert "PREEXIT" in code
        assert not [line for line in code if ".CONSTANT" in line]


def test_floating_point_instructions_stay_the_same(module, disassemble):
    def arithmetic(cubin):
        pattern = r"\b(?:[FD](?:ADD|MUL|FMA)|MUFU|F2F)\S*"
        return {
            name: Counter(re.findall(pattern, " ".join(code))) for name, code in disassemble(cubin).items()
        }

    plain = arithmetic(module.cubin)
    assert plain == arithmetic(programmatic_cubin(module))
    assert ("FFMA" in plain["saxpy"]) == (not module.source.options)


def test_assembling_unchanged_ptx_gives_the_same_code(module, disassemble):
    assemble = (nvcc if module.compiler == "nvcc" else nvrtc).assemble
    cubin = assemble(module.ptx, module.arch, options.parse_options(module.source.options)[0]).cubin
    assert disassemble(cubin) == disassemble(module.cubin)
    assert b".debug_line" in cubin


def test_blocks_that_fit_the_plain_cubin_still_fit(disassemble):
    def registers(cubin):
        return max(map(int, re.findall(r"\bR(\d+)", " ".join(disassemble(cubin)["hungry"]))))

    module = build(HUNGRY, "hungry")
    # As if the rewrite had taken this kernel from 64 registers to all those that it has.
    roomy = {"hungry": dataclasses.replace(module.kernels["hungry"], max_threads=1024)}
    assert (
        registers(programmatic_cubin(dataclasses.replace(module, kernels=roomy)))
        < 64
        < registers(module.cubin)
    )


@pytest.mark.parametrize(
    ("body", "arch"),
    [
        ("", "sm_80"),
        ('asm volatile("griddepcontrol.wait;");', "sm_90"),
        ("*x = tex1D<float>(t, 0);", "sm_90"),
    ],
)
def test_unsupported_modules(body, arch):
    module = build(f"__global__ void k(float* x, cudaTextureObject_t t) {{ {body} }}", arch=arch)
    assert not supports_programmatic(module)
    with pytest.raises(UsageError, match="programmatic launch needs"):
        programmatic_cubin(module)
