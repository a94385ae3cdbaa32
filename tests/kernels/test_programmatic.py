import dataclasses
import re
import shutil
import subprocess
from collections import Counter

import pytest

from gpuflow.backends.cuda.resources import own_module
from gpuflow.errors import UsageError
from gpuflow.kernels import nvcc, nvrtc, options, toolkit
from gpuflow.kernels.programmatic import programmatic_cubin, supports_programmatic
from tests.kernels.helpers import HUNGRY, build
from tests.support import ROOT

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
extern "C" __global__ void guarded(const float* __restrict__ x, float* y, int n, float gain) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float scale = gain * i;
  if (threadIdx.y > 1) return;
  y[i] = scale + x[(i + 257) % n];
}
extern "C" __global__ void forks(const int* x, int* y, int n) {
  if (threadIdx.x & 1) for (int i = 0; i < n; ++i) y[i] = x[i];
  else if (n > 3) atomicAdd(y, x[n]);
}
extern "C" __global__ void timed(long long* y, int n) {
  long long start = clock64();
  if (threadIdx.x < n) y[threadIdx.x] = clock64() - start;
}
"""
KERNELS = ("saxpy", "calls", "guarded", "forks", "timed")
UNSAFE = re.compile(r"U?LD(?!C)|ST|ATOM|RED|TEX|TLD|BRX|EXIT|PREEXIT|CALL|.*SR_(CLOCK|GLOBALTIMER)")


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
        return {name: numbered(text) for name, text in sections.items() if name != "gpuflow_prologue"}

    return instructions


def numbered(listing):
    """Instructions, with the place in the list for each label that they name."""
    code, labels = [], {}
    for label, line in re.findall(r"(?m)^(\S+):|/\*\w{4,}\*/\s+(.*?)\s*;", listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(line)
    return [re.sub(r"`\((.*)\)", lambda found: str(labels.get(found[1], "")), line) for line in code]


def before_the_wait(code):
    """Every instruction that some thread can execute before it has waited."""
    seen, reached, paths = set(), [], [(0, frozenset())]
    while paths:
        if (path := paths.pop()) in seen:
            continue
        seen.add(path)
        place, facts = path
        negated, guard, line = re.fullmatch(r"(?:@(!?)(U?P\d) )?(.*)", code[place]).groups()
        if guard:
            holds, fails = (guard, not negated), (guard, bool(negated))
            if holds not in facts:
                paths.append((place + 1, facts | {fails}))
            if fails in facts:
                continue
            facts |= {holds}
        if line == "ACQBULK":
            continue
        reached.append(line)
        facts = frozenset(fact for fact in facts if fact[0] not in line and "R2P" not in line)
        if line.startswith("BRA"):
            paths.append((int(line.split()[-1]), facts))
        if not re.fullmatch(r"BRA \d+|EXIT", line):
            paths.append((place + 1, facts))
    return reached


def too_early(code):
    return [line for line in before_the_wait(code) if UNSAFE.match(line)]


def test_no_memory_access_precedes_the_wait(module, disassemble):
    assert any("LDG.E.CONSTANT" in line for line in disassemble(module.cubin)["saxpy"])
    for code in disassemble(programmatic_cubin(module)).values():
        assert not too_early(code)
        assert "PREEXIT" in code
        assert not [line for line in code if ".CONSTANT" in line]
    assert all(map(too_early, disassemble(module.cubin).values()))


@pytest.mark.parametrize("path", [*sorted(ROOT.glob("pipelines/*/*.cu")), *ROOT.glob("gpuflow/**/moves.cu")])
def test_no_memory_access_precedes_the_wait_in_the_projects_own_kernels(path, disassemble):
    text = path.read_text()
    names = re.findall(r"(?<!>\n)__global__ void (\w+)", text)  # all but templates
    module = own_module(path.name, "sm_90") if path.name == "moves.cu" else build(text, *names, path=path)
    kernels = disassemble(programmatic_cubin(module))
    assert kernels and not {name: early for name, code in kernels.items() if (early := too_early(code))}


def test_parameters_are_fetched_while_the_kernel_before_runs(module, disassemble):
    early = before_the_wait(disassemble(programmatic_cubin(module))["guarded"])
    assert any("c[0x0][0x220]" in line for line in early)  # n: on sm_90, parameters start at 0x210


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
