import math
import struct

import pytest

from gpuflow.errors import SpecError, UsageError
from gpuflow.kernels.arguments import accepts, pack_scalar
from gpuflow.kernels.limits import check_arch, limits
from gpuflow.tensor import DTYPES
from tests.kernels.helpers import build

NAMES = "bool char uint8_t int unsigned uint64_t float double __half __nv_bfloat16 __nv_fp8_e4m3".split()  # noqa: SIM905
NAMES += ["float2", "float4", "double2", "Pair", "float*", "void*", "cuda::std::complex<float>"]


@pytest.fixture(scope="module")
def types():
    code = f"""#include <cuda_fp8.h>
    #include <cuda/std/complex>
    #include <stdint.h>
    struct Pair {{ char a; float b[2]; }};
    __global__ void k({", ".join(NAMES)}) {{}}"""
    found = dict(zip(NAMES, build(code).kernels["k"].parameters, strict=True))
    return found | {"void": found["void*"].pointee}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("bool", True, b"\1"),
        ("int", -(2**31), struct.pack("i", -(2**31))),
        ("int", 4.0, struct.pack("i", 4)),
        ("uint64_t", 2**64 - 1, b"\xff" * 8),
        ("float", 0.1, struct.pack("f", 0.1)),
        ("float", 3.4028235e38, struct.pack("f", 3.4028234663852886e38)),
        ("float", -math.inf, struct.pack("f", -math.inf)),
        ("double", 3, struct.pack("d", 3)),
        ("__half", 1.5, struct.pack("e", 1.5)),
        ("__nv_bfloat16", 1.0, b"\x80\x3f"),
        ("__nv_fp8_e4m3", 448, b"\x7e"),
    ],
)
def test_pack(types, name, value, expected):
    assert pack_scalar(types[name], value) == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("int", 2.5, "whole number"),
        ("int", math.nan, "whole number"),
        ("int", 2**40, "-2147483648 to 2147483647"),
        ("uint64_t", 2.0**64, "does not fit"),
        ("unsigned", -1, "does not fit"),
        ("bool", 2, "0 to 1"),
        ("float", 1e60, "does not fit"),
        ("float", 1e-60, "would become 0"),
        pytest.param("double", 10**5000, "does not fit", id="huge"),
        ("__half", 70000, "65504"),
        ("__nv_fp8_e4m3", math.inf, "448"),
    ],
)
def test_what_does_not_fit_is_refused(types, name, value, message):
    with pytest.raises(SpecError, match=message):
        pack_scalar(types[name], value)


@pytest.mark.parametrize(
    ("name", "accepted"),
    [
        ("float", {"float32"}),
        ("char", {"int8", "uint8"}),
        ("uint8_t", {"uint8"}),
        ("float4", {"float32"}),
        ("float2", {"float32", "complex64"}),
        ("double2", {"float64", "complex128"}),
        ("cuda::std::complex<float>", {"float32", "complex64"}),
        ("float*", {"int64", "uint64"}),
        ("void", set(DTYPES)),
        ("Pair", set(DTYPES)),
    ],
)
def test_accepts(types, name, accepted):
    assert {key for key, dtype in DTYPES.items() if accepts(types[name], dtype)} == accepted


def test_limits():
    assert limits("sm_90a") == (1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), 232448)
    assert [limits(arch).max_shared for arch in ("sm_75", "sm_80", "sm_86")] == [65536, 166912, 101376]


@pytest.mark.parametrize("arch", ["90", "sm_91", "sm_80a", "sm_90f", "sm_90aa", ""])
def test_unknown_architecture(arch):
    with pytest.raises(UsageError, match="sm_80, sm_86"):
        check_arch(arch)
