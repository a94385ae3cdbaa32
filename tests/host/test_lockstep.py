"""Reductions that count on a warp moving in step, however they spell their volatile stores."""

import numpy as np
import pytest

from tests.host.support import launch, load

STEPS = {
    "subscript": "volatile float* v = s; v[i] += v[i + o];",
    "after_a_label": "volatile float* v = s; switch (o) {case 0:v[i] = 0; default:v[i] += v[i + o];}",
    "star": "volatile float* v = s + i; *v += v[o];",
    "star_of_sum": "volatile float* v = s; *(v + i) = *(v + i) + *(v + i + o);",
    "second_declarator": "volatile float *w = s, *v = s; v[i] += w[i + o];",
    "deduced": "auto v = (volatile float*)s; v[i] += v[i + o];",
    "alias": "Shared v = s; if (o) v[i] += v[i + o]; else v[i] = 0;",
    "cast": "((volatile float*)s)[i] += ((volatile float*)s)[i + o];",
    "star_of_cast": "*(volatile float*)&s[i] += s[i + o];",
    "generic": "add((Shared)s, i, o);",
    "chained": "Shared v = s; float sum; sum = v[i] = v[i] + v[i + o];",
    "member": "auto v = (volatile float1*)s; { } v[i].x += v[i + o].x;",
    "struct_assigned": "volatile Sum* v = (Sum*)s; v[i] = Sum{v[i].x + v[i + o].x};",
    "struct_updated": "volatile Sum* v = (Sum*)s; v[i] += v[i + o];",
    "struct_given_a_number": "volatile Sum* v = (Sum*)s; v[i] = v[i].x + v[i + o].x;",
    "held_in_a_struct": "struct { Shared v; } held{s}; held.v[i] += held.v[i + o];",
}
SOURCE = """
using Shared = volatile float*;
struct Sum {
    float x;
    __device__ void operator=(const Sum& other) volatile { x = other.x; }
    __device__ void operator=(float number) volatile { x = number; }
    __device__ void operator+=(volatile Sum& other) volatile { x += other.x; }
};
template <class T> __device__ void add(T* v, int i, int o) { v[i] += v[i + o]; }
""" + "".join(
    f"""__global__ void {name}(float* y) {{
        __shared__ float s[64];
        int i = threadIdx.x;
        s[i] = i;
        __syncthreads();
        if (i < 32) for (int o = 32; o; o /= 2) {{ {step} }}
        if (i == 0) *y = s[0];
    }}\n"""
    for name, step in STEPS.items()
)
LOOKALIKES = """
#include <cuda_fp16.h>
struct Flags { unsigned low : 3, high : 5; };
struct %s Record { char tag; int value, more[2]; };
struct Row { int* at; __device__ int& operator[](int i) { return at[i]; } };
__global__ void k(int* out, volatile int* v) {
    int grid[2][2] = {{1, 2}, {3, 4}};
    int (*rows)[2] = grid;
    auto [a, b] = make_int2(5, 6);
    struct { int x; } *none = nullptr, one[1] = {{7}};
    Flags flags[1]; Record records[1]; int2 pairs[1]; int* volatile pointers[1]; volatile __half halves[1];
    flags[0].high = 8; flags->low = 1; records[0].value = 9; records[0].more[1] = 10;
    pairs[0] = {11, 12}; pointers[0] = 0; halves[0] = __half(13.0f);
    Row{out}[0] = rows[1][1];
    int* next = out + 1;
    *next++ = a + b;
    for (int* at = next; at == next; ++at) *at = one[0].x + !none + !pointers[0];
    switch (*v) { case 0: out[3] = flags[0].high + flags[0].low; }
    if (*v) out[4] = 0; else (out)[4] = records[0].value + records[0].more[1];
    out[5] = v[0] = pairs[0].y, v[0] <<= 1;
    out[6] = *v + int(__half2float(const_cast<__half&>(halves[0])));
}
"""


@pytest.fixture(scope="module")
def module():
    return load(SOURCE, *STEPS)


@pytest.mark.parametrize("name", STEPS)
def test_all_lanes_read_before_any_writes(module, name):
    launch(module, name, 1, 64, total := np.zeros(1, np.float32))
    assert total[0] == sum(range(64))


@pytest.mark.parametrize("attribute", ["", "__attribute__((packed))"])
def test_what_only_looks_like_such_a_store_keeps_its_meaning(attribute):
    out = np.zeros(7, np.int32)
    launch(load(LOOKALIKES % attribute, "k"), "k", 1, 1, out, np.zeros(1, np.int32))
    assert out.tolist() == [4, 11, 9, 9, 19, 12, 37]
