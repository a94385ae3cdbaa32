import numpy as np
import pytest

import gpuflow
from gpuflow.tools.hints import misread_textures
from tests.support import buffer, fold, load, mix, run

SCHEDULES = [{}, {"disable": ["graph-loop"]}, {"graph": False}, {"serial": True}]


def kernel(name, code, args, **keys):
    return {
        "kernel": name,
        "code": code,
        "args": args,
        **({} if "grid" in keys else {"threads": [8]}),
        **keys,
    }


def test_scalars_structs_and_null_arrive_as_their_real_types(backend):
    code = """
    struct Span { const int* data; short length; };
    struct Job { char tag; Span in; double weights[2]; double* out; };
    __global__ void use(Job job, float2 point, long long big, bool flag, const float* absent) {
        if (threadIdx.x) return;
        job.out[0] = job.tag + job.in.data[job.in.length - 1] * job.weights[1];
        job.out[1] = point.x - point.y;
        job.out[2] = big + flag + (absent == nullptr);
    }"""
    job = [3, ["x[2:]", "x.size - 2"], [0, 0.5], "out"]
    node = kernel("use", code, [job, [1.5, "1 / 4"], "2**40", True, None])
    pipeline = load(
        buffer("x", [4], "int32", init=[1, 2, 3, 40]), buffer("out", [3], "float64"), node, outputs=["out"]
    )
    assert pipeline.program.written_state == ()
    with pipeline.compile(backend) as executor:
        assert executor.run()["out"].tolist() == [23, 1.25, 2**40 + 2]


SYMBOLS = """
namespace { __constant__ unsigned taps[8]; }
static __device__ unsigned calls = 100;
__global__ void weigh(unsigned* y) { y[threadIdx.x] = 2 * taps[threadIdx.x]; }
__global__ void count(unsigned* y) { *y = ++calls; }
"""


@pytest.mark.parametrize("memory", ["device", "pinned", "host"])
def test_symbols_are_filled_for_each_launch_of_each_item(backend, memory):
    nodes = [buffer(name, memory=memory) for name in "ab"] + [buffer("y", [2, 8])]
    for row, name in enumerate("ab"):
        nodes.append(
            kernel(f"k{row}", SYMBOLS, [f"y[{row}]"], function="weigh", block=8, symbols={"taps": name})
        )
    pipeline = load(*nodes, inputs=["a", "b"], outputs=["y"])
    assert pipeline.program.written_state == ()
    with pipeline.compile(backend, in_flight=3, shuffle=1 if backend == "cpu" else None) as executor:
        results = executor.stream({"a": np.full(8, i), "b": np.full(8, i + 50)} for i in range(30))
        assert [result["y"][:, 7].tolist() for result in results] == [[2 * i, 2 * i + 100] for i in range(30)]


def test_a_device_variable_is_state_of_one_executor(backend):
    pipeline = load(buffer("y", []), kernel("count", SYMBOLS, ["y"], grid=1, block=1), outputs=["y"])
    with pipeline.compile(backend, in_flight=4) as first, pipeline.compile(backend) as second:
        assert [int(result["y"]) for result in first.stream([{}] * 9)] == list(range(101, 110))
        assert second.run()["y"] == 101
        first.reset()
        assert first.run()["y"] == 101


@pytest.mark.parametrize("size", [48 * 1024, 90 * 1024])
def test_large_dynamic_shared_memory_is_opted_into(backend, size):
    code = """__global__ void far(unsigned* y, int words) {
        __shared__ unsigned own[8];
        extern __shared__ unsigned pool[];
        own[threadIdx.x] = 1;
        pool[words - 1 - threadIdx.x] = threadIdx.x;
        __syncthreads();
        y[threadIdx.x] = pool[words - 8 + threadIdx.x] + own[7 - threadIdx.x];
    }"""
    node = kernel("far", code, ["y", size // 4], block=8, shared=size)
    assert run(backend, buffer("y"), node, outputs=["y"])["y"].tolist() == [8, 7, 6, 5, 4, 3, 2, 1]


def test_params_reach_defines_templates_dtypes_and_names(backend):
    code = (
        "template <class T, int N> __global__ void put(T* y) { y[threadIdx.x] = N * SCALE + sizeof(WIDE); }"
    )
    node = kernel("put_{n}", code, ["y"], function="put<{ctype}, {n}>", block=8)
    node["defines"] = {"SCALE": "twice + 1", "WIDE": "double"}
    params = {"n": 3, "twice": {"expr": "2 * n"}, "ctype": "short", "bits": 16}
    result = run(backend, buffer("y", dtype="int{bits}"), node, outputs=["y"], params=params)
    assert result["y"].tolist() == [29] * 8 and result["y"].dtype == np.int16


HALVE = "__global__ void halve(unsigned* x, int* done, int* passes) { *x /= 2; *done = *x == 0; ++*passes; }"


@pytest.mark.parametrize("settings", SCHEDULES, ids=str)
def test_repeat_stops_after_the_first_pass_that_sets_until(backend, settings):
    pipeline = load(
        buffer("x", []),
        buffer("done", [], "int32"),
        buffer("passes", [], "int32"),
        {"copy": "start", "fill": 0, "to": "passes"},
        {
            "repeat": 6,
            "until": "done",
            "nodes": [kernel("halve", HALVE, ["x", "done", "passes"], grid=1, block=1)],
        },
        inputs=["x"],
        outputs=["x", "passes"],
    )
    with pipeline.compile(backend, **settings) as executor:
        results = executor.stream({"x": x} for x in (0, 5, 1000, 31, 32, 1))
        found = [(int(result["passes"]), int(result["x"])) for result in results]
    assert found == [(1, 0), (3, 0), (6, 15), (5, 0), (6, 0), (1, 0)]


@pytest.mark.parametrize("settings", SCHEDULES, ids=str)
def test_nested_loops_with_branches_keep_values_across_the_back_edge(backend, settings):
    inner = {"repeat": 3, "nodes": [fold("left", "one", "a"), fold("right", "one", "b")]}
    body = [inner, mix("join", "a", "b", "t"), {"copy": "back", "from": "t", "to": "a"}]
    result = run(
        backend,
        buffer("one", init=1),
        *(buffer(name) for name in "abt"),
        {"copy": "clear", "items": [{"from": "one", "to": "a"}, {"from": "one", "to": "b"}]},
        {"repeat": 0, "nodes": [{"copy": "never", "fill": 9, "to": "a"}]},
        {"repeat": 2, "nodes": body},
        outputs=["a"],
        settings=settings,
    )
    a = b = 1
    for _ in range(2):
        for _ in range(3):
            a, b = 31 * a + 1, 31 * b + 1
        a = 3 * a + b
    assert result["a"].tolist() == [a % 2**32] * 8


TEXTURES = """
__global__ void between(cudaTextureObject_t image, float* y) {
    y[threadIdx.x] = tex2D<float>(image, threadIdx.x + 1.0f, 1.5f);
}
__global__ void wrapped(cudaTextureObject_t line, float* y) {
    y[threadIdx.x] = tex1D<float>(line, 1.1f + threadIdx.x / 4.0f);
}
__global__ void voxel(cudaTextureObject_t cube, float* y) {
    y[threadIdx.x] = tex3D<float4>(cube, threadIdx.x + .5f, .5f, 1.5f).z;
}
__global__ void fetched(cudaTextureObject_t line, float* y) {
    y[threadIdx.x] = tex1Dfetch<int>(line, 3 - threadIdx.x);
}
"""
TEXTURE_CASES = {
    "between": ((2, 4), "float32", {"filter": "linear"}, [4.5, 5.5, 6.5, 7]),
    "wrapped": ((4,), "float32", {"address": "wrap", "normalized": True}, [0, 1, 2, 3]),
    "voxel": (
        (2, 1, 4, 4),
        "uint8",
        {"channels": 4, "read": "normalized_float"},
        np.array([18, 22, 26, 30]) / 255,
    ),
    "fetched": ((4,), "int32", {}, [3, 2, 1, 0]),
}


def textured(name, **storage):
    shape, dtype, settings, _ = TEXTURE_CASES[name]
    node = kernel(name, TEXTURES, [{"texture": "x", **settings}, "y"], grid=1, block=4)
    return load(
        buffer("x", shape, dtype, **storage), buffer("y", [4], "float32"), node, inputs=["x"], outputs=["y"]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", TEXTURE_CASES)
def test_textures_sample_each_items_data(name, padded, graph):
    shape, dtype, _, expected = TEXTURE_CASES[name]
    x = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    with textured(name, pad_to=[7 if padded else 1] * len(shape)).compile("cuda", graph=graph) as executor:
        assert not executor.run({"x": 0 * x})["y"].any()
        np.testing.assert_allclose(executor.run({"x": x})["y"], expected, rtol=1e-6)


def test_a_padded_buffer_can_be_a_texture_and_pageable_memory_cannot():
    launch = textured("between", pad_to=[1, 32]).plan().schedule.steps[1].op
    assert launch.arguments[0].region.shape == (2, 4)
    with pytest.raises(gpuflow.SpecError, match="pageable host memory, which a texture cannot use"):
        textured("between", memory="host")


def test_a_texture_with_other_axes_than_the_kernel_reads_gets_a_hint():
    def hints(*shape):
        node = kernel("between", TEXTURES[: TEXTURES.index("}") + 1], [{"texture": "x"}, "y"])
        program = load(buffer("x", shape, "float32", init=0), buffer("y", [8], "float32"), node).program
        return [hint.message for hint in misread_textures(program)]

    assert not hints(2, 4)
    assert "'x' is a 3D texture, but the kernel's source reads only with tex2D;" in hints(2, 4, 1)[0]


HOPPER_ONLY = """__global__ void fence(unsigned* y) {
    asm volatile("wgmma.fence.sync.aligned;");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    y[threadIdx.x % 8] = 90;
#endif
}"""


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_kernel_may_use_instructions_that_only_its_gpu_has(backend, compiler):
    if load(buffer("y")).program.target.arch != "sm_90":
        pytest.skip("needs sm_90")
    node = kernel("fence", HOPPER_ONLY, ["y"], grid=1, block=128, compiler=compiler)
    pipeline = load(buffer("y"), node, outputs=["y"])
    if backend == "cpu":
        with pytest.raises(gpuflow.SpecError, match="PTX"):
            pipeline.compile(backend)
    else:
        with pipeline.compile(backend) as executor:
            assert executor.run()["y"].tolist() == [90] * 8


GRID = """#include <cooperative_groups.h>
__global__ void swap(unsigned* t, unsigned* y) {
    t[blockIdx.x] = blockIdx.x;
    cooperative_groups::this_grid().sync();
    y[blockIdx.x] = t[gridDim.x - 1 - blockIdx.x];
}"""
CLUSTER = """#include <cooperative_groups.h>
__global__ void swap(unsigned* t, unsigned* y) {
    __shared__ unsigned own;
    auto cluster = cooperative_groups::this_cluster();
    own = blockIdx.x;
    cluster.sync();
    y[blockIdx.x] = *cluster.map_shared_rank(&own, 7 - cluster.block_rank());
    cluster.sync();
}"""


def swapping(code, grid=8, **keys):
    return load(
        buffer("t"), buffer("y"), kernel("swap", code, ["t", "y"], grid=grid, block=1, **keys), outputs=["y"]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize(("code", "keys"), [(GRID, {"cooperative": True}), (CLUSTER, {"cluster": [8]})])
def test_blocks_synchronise_across_a_grid_and_a_cluster(code, keys, graph):
    with swapping(code, **keys).compile("cuda", graph=graph) as executor:
        assert executor.run()["y"].tolist() == [7, 6, 5, 4, 3, 2, 1, 0]


@pytest.mark.gpu
def test_a_cooperative_grid_that_cannot_be_resident_is_refused():
    with pytest.raises(gpuflow.SpecError, match="resident at once"):
        swapping(GRID, grid=10**6, cooperative=True).compile("cuda")


def test_the_cpu_refuses_gpu_only_launches_by_name():
    refused = {"textures": textured("between"), "cooperative launches": swapping(GRID, cooperative=True)}
    for feature, pipeline in refused.items():
        with pytest.raises(gpuflow.SpecError, match=f"has no {feature}"):
            pipeline.compile("cpu")


def test_a_file_with_host_code_runs_unmodified(backend, tmp_path):
    (tmp_path / "scale.h").write_text("#define SCALE 3\n")
    (tmp_path / "program.cu").write_text("""
        #include <iostream>
        #include "scale.h"
        static int boom = (abort(), 1);
        namespace demo {
        template <int N> static __global__ void put(unsigned* y) { y[threadIdx.x] = N * SCALE; }
        }
        int main() { demo::put<1><<<1, 1>>>(nullptr); std::cout << boom; }
    """)
    node = {
        "kernel": "k",
        "source": tmp_path / "program.cu",
        "function": "demo::put<2>",
        "grid": 1,
        "block": 8,
    }
    assert run(backend, buffer("y"), {**node, "args": ["y"]}, outputs=["y"])["y"].tolist() == [6] * 8


def test_macros_that_are_no_expressions_are_taken_as_written(backend):
    code = "__global__ void put(T* y) { y[threadIdx.x] = TEN * GAIN; }"
    macros = {"T": "unsigned int", "GAIN": "0.5f", "TEN": "'(5 << 1)'"}
    node = kernel("put", code, ["y"], block=8, defines=macros)
    assert run(backend, buffer("y"), node, outputs=["y"])["y"].tolist() == [5] * 8


def test_a_loop_reaches_the_sizes_of_the_buffers_that_it_makes(backend):
    level = buffer("level_{i}", ["level_{i - 1}.size // 2"], init={"random": "uniform"})
    nodes = buffer("level_0", init={"random": "uniform"}), {"for": {"i": "range(1, 3)"}, "nodes": [level]}
    result = run(backend, *nodes, outputs=["level_0", "level_2"])
    assert result["level_2"].shape == (2,) and (result["level_2"] != result["level_0"][:2]).all()


def test_a_variable_that_is_only_partly_refilled_is_state():
    fills = enumerate(["x[:2]", "x"])
    nodes = (kernel(f"k{i}", SYMBOLS, ["y"], function="weigh", symbols={"taps": part}) for i, part in fills)
    assert [state.name for state in load(buffer("x", init=1), buffer("y"), *nodes).program.written_state] == [
        "taps"
    ]


def test_on_the_cpu_a_kernel_without_its_guard_is_named_and_the_process_goes_on():
    code = "__global__ void spill(unsigned* y) { y[blockIdx.x * blockDim.x + threadIdx.x] = 1; }"
    with pytest.raises(gpuflow.RunError, match="'spill'"):
        run("cpu", buffer("y"), kernel("spill", code, ["y"], threads=[100_000]), outputs=["y"])
    assert run("cpu", buffer("y"), kernel("spill", code, ["y"]), outputs=["y"])["y"].tolist() == [1] * 8


@pytest.mark.parametrize(
    ("block", "mask"), [(32, "0xff"), (32, "~0u"), (8, "~0u")], ids=["masked", "returned", "short block"]
)
def test_a_shuffle_from_an_absent_lane_gives_zero(backend, block, mask):
    code = f"""__global__ void down(unsigned* y) {{
        if (threadIdx.x < 8) y[threadIdx.x] = __shfl_down_sync({mask}, 100 + threadIdx.x, 4);
    }}"""
    y = run(backend, buffer("y"), kernel("down", code, ["y"], block=block), outputs=["y"])["y"]
    assert y.tolist() == [104, 105, 106, 107, 0, 0, 0, 0]
