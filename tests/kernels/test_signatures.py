import pytest

from tests.kernels.helpers import HUNGRY, build

CODE = """
#include <cuda_fp8.h>
#include <stdint.h>
#define Layout 1
#define T 2
enum class Mode : short { fast };
struct Opaque;
struct Inner { char tag; double weight; };
struct Outer {
  char flag;
  alignas(16) int counts[3];
  const float* __restrict__ input;
  float* output;
  Inner pair[2];
  __half gain;
  float2 shift;
};
#pragma pack(push, 1)
struct Packed { char a; int b; };
#pragma pack(pop)
struct Bits { int a : 3; int b : 4; };
struct Mixed { int a; union { int b; float c; }; };
struct Derived : Inner { int more; };
struct Point { float x; double y; __device__ Point() {} };
struct Ray { int id; Point from[2]; __device__ Ray(int) {} };
class Hidden { int secret; public: int shown; };

extern "C" __global__ void scalars(
    bool, char, uint8_t, short, unsigned, int64_t, size_t, float, double, Mode,
    __half, __nv_bfloat16, __nv_fp8_e4m3, __nv_fp8_e5m2, cudaTextureObject_t) {}
static __global__ void pointers(const float* __restrict__, float* const, const void*, volatile int*,
                                const float4*, __half2*, Opaque*, const float**) {}
namespace { __global__ void structs(Outer, Packed, dim3, Ray) {} }
__global__ void unlistable(Bits, Mixed, Derived, Hidden) {}
namespace a::b {
template <class Value, int Size> __global__ void __launch_bounds__(Size) reduce(const Value* in, Value* out) {
  __shared__ Value tile[Size];
  tile[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  *out = tile[*in > 0];
}
}
__global__ void __cluster_dims__(2, 3) clustered() {}
"""
FUNCTIONS = ["scalars", "pointers", "structs", "unlistable", "clustered", "hungry"]
FUNCTIONS += ["a::b::reduce<float, 256>", "a::b::reduce<double, (1 << 6)>"]


@pytest.fixture(scope="module")
def kernels(compiler):
    return build(CODE + HUNGRY, *FUNCTIONS, compiler=compiler).kernels


def offsets(ctype):
    return [offset for offset, _ in ctype.members]


def test_scalars(kernels):
    parameters = kernels["scalars"].parameters
    assert [one.dtype.name for one in parameters] == [
        "bool", "int8", "uint8", "int16", "uint32", "int64", "uint64", "float32", "float64", "int16",
        "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "uint64",
    ]  # fmt: skip
    assert all(one.kind == "scalar" and one.size == one.dtype.itemsize for one in parameters)
    assert kernels["scalars"].symbol == "scalars"


def test_pointers(kernels):
    pointees = [one.pointee for one in kernels["pointers"].parameters]
    assert [(one.kind, one.const, one.dtype and one.dtype.name, one.size) for one in pointees] == [
        ("scalar", True, "float32", 4),
        ("scalar", False, "float32", 4),
        ("void", True, None, 0),
        ("scalar", False, "int32", 4),
        ("struct", True, "float32", 16),
        ("struct", False, "float16", 4),
        ("struct", False, None, 0),
        ("pointer", False, None, 8),
    ]
    assert kernels["pointers"].parameters[0].name == "const float*"


def test_struct_members_have_their_real_offsets(kernels):
    outer, packed, dim3, _ = kernels["structs"].parameters
    assert (outer.size, outer.alignment, offsets(outer)) == (96, 16, [0, 16, 32, 40, 48, 80, 88])
    _, counts, source, target, pair, gain, shift = (member for _, member in outer.members)
    assert offsets(counts) == [0, 4, 8]
    assert (source.pointee.const, target.pointee.const) == (True, False)
    assert (offsets(pair), offsets(pair.members[1][1])) == ([0, 16], [0, 8])
    assert (gain.dtype, shift.dtype, offsets(shift)) == ("float16", "float32", [0, 4])
    assert (packed.size, offsets(packed)) == (5, [0, 1])
    assert (dim3.dtype, offsets(dim3)) == ("uint32", [0, 4, 8])


def test_structs_with_constructors(kernels):
    ray = kernels["structs"].parameters[3]
    points = ray.members[1][1]
    assert (offsets(ray), offsets(points), offsets(points.members[0][1])) == ([0, 8], [0, 16], [0, 8])


def test_structs_that_cannot_be_listed_have_only_a_size(kernels):
    found = [(one.size, one.members) for one in kernels["unlistable"].parameters]
    assert found == [(4, ()), (8, ()), (24, ()), (8, ())]


def test_templates_and_launch_attributes(kernels):
    single, double = kernels["a::b::reduce<float, 256>"], kernels["a::b::reduce<double, (1 << 6)>"]
    assert (single.static_shared, single.max_threads, single.cluster) == (1024, 256, None)
    assert (double.static_shared, double.max_threads) == (512, 64)
    assert double.parameters[1].pointee.dtype == "float64"
    assert kernels["clustered"].cluster == (2, 3, 1)
    assert kernels["scalars"].max_threads == 1024


def test_registers_limit_the_block(kernels):
    assert kernels["hungry"].max_threads == 512
