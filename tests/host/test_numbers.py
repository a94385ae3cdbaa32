"""Intrinsics, mathematical functions, and the narrow floating-point types."""

import math
from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest

from tests.host.support import launch, load

EXPRESSIONS = {
    "__popc(0xf0f1) + 100 * __popcll(~0ULL)": 6409,
    "__clz(0) + 100 * __clzll(1) + 10000 * __ffs(8)": 46332,
    "__brev(0x12345678)": 0x1E6A2C48,
    "__brevll(1) == 1ULL << 63": 1,
    "__umul24(0x1000003, 5)": 15,
    "__mul24(0xffffff, 5)": -5,
    "__umulhi(1u << 31, 6) + __mul64hi(-1, 1)": 2,
    "__byte_perm(0x33221100, 0x77665544, 0x0527)": 0x00552277,
    "__funnelshift_l(0x80000000, 1, 33)": 3,
    "__fns(0b101100, 0, 2)": 3,
    "__dp4a(0x01ff0203, 0x01020304, 10)": 27,
    "__vaddus4(0xff010203, 0x02020202)": 0xFF030405,
    "__vsadu4(0x01020304, 0x04030201)": 8,
    "__vcmpgts2(0xffff0002, 0x00010001)": 0xFFFF,
    "__float_as_int(1.0f)": 0x3F800000,
    "__float2int_rn(2.5f) + 10 * __float2int_ru(2.1f) + 100 * __float2int_rd(-0.5f)": -68,
    "__float2int_rz(1e20f)": 2**31 - 1,
    '__float2uint_rn(-3.0f) + __float2int_rn(nanf(""))': 0,
    "__int2float_rz(16777219)": 16777218,
    "__fadd_ru(1, 1e-20f)": 1 + 2**-23,
    "__fadd_rd(1, -1e-20f)": 1 - 2**-24,
    "__fmul_rn(one + 0x1p-12f, one + 0x1p-12f) - 1": 2**-11,
    "min(-1, 1u) + max(2LL, 3LL) + min(0.5f, 2.0)": 4.5,
    'max(nanf(""), one) + abs(-0.25f) + abs(-2LL)': 3.25,
    "sizeof(sqrt(one)) + sizeof(pow(one, one)) + sizeof(rsqrt(one)) + sizeof(exp(1.0))": 20,
    "sizeof(pow(one, 2)) + 10 * sizeof(pow(one, 2.0))": 84,
    '__saturatef(3) + __saturatef(nanf("")) + isnan(one) + isinf(one / 0)': 2,
    "sinpif(1000001 * one) + cospi(0.5) + sinpi(-2.5)": -1,
    "rsqrtf(4) + __fdividef(3, 4) + norm3df(2, 3, 6)": 8.25,
    "__expf(one)": float(np.float32(math.e)),
    "erfinv(erf(0.3)) + erfinv(erf(-1.5))": pytest.approx(-1.2, rel=1e-13),
    "normcdfinv(1e-200)": pytest.approx(NormalDist().inv_cdf(1e-200), rel=1e-13),
    "normcdfinv(0.6)": pytest.approx(NormalDist().inv_cdf(0.6), rel=1e-13),
    "erfcx(26.0)": pytest.approx(math.exp(676) * math.erfc(26), rel=1e-13),
    "cyl_bessel_i0(3.0)": pytest.approx(float(np.i0(3)), rel=1e-13),
    "alignof(float4) + alignof(float3) + alignof(char2) + alignof(double2) + sizeof(short3)": 44,
    "dim3(2).y + make_uchar4(1, 2, 3, 4).w": 5,
    "CUDART_PI_F": float(np.float32(math.pi)),
    "cuCimagf(cuCdivf(make_cuComplex(-5, 10), make_cuComplex(1, 2)))": 4,
    "__half2float(__hfma(half(2), half(3), half(0.5f)) / half(2))": 3.25,
    "__high2float(__hmul2(__floats2half2_rn(1, 2), __float2half2_rn(3)) + half2(one, one))": 7,
    "__half2float(__float2half_rz(1e9f)) + __half2int_rd(half(-0.5f))": 65503,
    "__half2float(__float2half_ru(1e-30f))": 2**-24,
    "(half(1) < half(2)) + __hbeq2(__half2half2(one), __half2half2(one)) + __hisinf(-half(1e9f))": 1,
    "__bfloat162float(__shfl_sync(1, __hmax(nv_bfloat16(257), nv_bfloat16(half(3))), 0))": 256,
    "float4(__nv_fp8x4_e4m3(make_float4(1, 2, 3, 1000))).w": 448,
    "cuda::std::numeric_limits<short>::max() + cuda::std::is_same_v<int, decltype(1)>": 32768,
    "cuda::std::span<float>(&one, 1).size() + cuda::maximum<>{}(1, cuda::ceil_div(5, 2))": 4,
    "cuda::std::array<int, 3>{4, 5, 6}[1]": 5,
    "alignof(cuda::std::complex<float>) + abs(one * conj(cuda::std::complex<float>(0, 3)) + 4.0f)": 13,
}
HEADERS = "cuComplex.h math_constants.h cuda_fp16.h cuda_bf16.h cuda_fp8.h"
HEADERS += " cuda/std/array cuda/std/complex cuda/std/limits cuda/std/type_traits cuda/std/span"
HEADERS += " cuda/cmath cuda/functional"
NARROW = {
    "__half": np.float16,
    "__nv_bfloat16": ml_dtypes.bfloat16,
    "__nv_fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "__nv_fp8_e5m2": ml_dtypes.float8_e5m2,
}
CONVERSIONS = """
template <class From, class To> __global__ void convert(const From* from, To* to) {
    to[blockIdx.x] = To(from[blockIdx.x]);
}
__global__ void count(half2* pair, nv_bfloat16* one) { atomicAdd(pair, half2(1, 2)), atomicAdd(one, 1); }
"""


@pytest.fixture(scope="module")
def module():
    source = "".join(f"#include <{header}>\n" for header in HEADERS.split()) + CONVERSIONS
    lines = "".join(f"*out++ = {expression};\n" for expression in EXPRESSIONS)
    source += f"__global__ void evaluate(double* out, float one) {{\n{lines}}}"
    kernels = [f"convert<{pair}>" for name in NARROW for pair in (f"float, {name}", f"{name}, float")]
    return load(source, "evaluate", "count", *kernels)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(module, expression):
    out = np.zeros(len(EXPRESSIONS))
    launch(module, "evaluate", 1, 1, out, 1.0)
    assert out[list(EXPRESSIONS).index(expression)] == EXPRESSIONS[expression]


@pytest.mark.parametrize("name", NARROW)
def test_conversions_of_every_value_and_every_tie(module, name):
    dtype = np.dtype(NARROW[name])
    patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    wide = np.zeros(len(patterns), np.float32)
    launch(module, f"convert<{name}, float>", len(wide), 1, patterns, wide)
    np.testing.assert_array_equal(wide, patterns.astype(np.float32))

    finite = np.unique(wide[np.isfinite(wide)])
    ties = finite[:-1] + np.diff(finite) / 2
    beyond = np.float32([np.inf, -np.inf, np.nan, 3.4e38, -1e-44])
    values = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond])
    narrow = np.zeros(len(values), dtype)
    launch(module, f"convert<float, {name}>", len(values), 1, values, narrow)
    if dtype.itemsize == 1:
        values = values.clip(finite[0], finite[-1])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(narrow.astype(np.float32), values.astype(dtype).astype(np.float32))


def test_atomics_on_sixteen_bit_types(module):
    pair, one = np.zeros(2, np.float16), np.zeros(1, ml_dtypes.bfloat16)
    launch(module, "count", 4, 50, pair, one)
    assert (*pair, float(one[0])) == (200, 400, 200)
