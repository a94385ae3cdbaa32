import random

import numpy as np
import pytest

from gpuflow.backends.cuda.copies import option_runs
from gpuflow.ops import CopyOptions
from gpuflow.plan.options import REWRITES
from gpuflow.tensor import DTYPES
from tests.support import buffer, command, load, mix, run, write

MEMORY = ["device", "pinned", "mapped", "managed", "host"]
SETTINGS = [{}, {"disable": REWRITES}, {"graph": False, "disable": REWRITES}, {"serial": True}]


def random_bytes(shape, dtype, seed):
    limit = 2 if dtype == np.bool_ else 256
    raw = np.random.default_rng(seed).integers(0, limit, (*shape, dtype.itemsize), np.uint8)
    return raw.view(dtype).reshape(shape)


def random_place(chooser, shape):
    """A buffer's shape, and an index into it that has ``shape``."""
    whole, index = [], []
    for length in shape:
        step, start = chooser.choice([1, 1, 1, 2, 3]), chooser.choice([0, 0, 1, 5])
        index.append(slice(start, start + (length - 1) * step + 1, step))
        whole.append(index[-1].stop + chooser.choice([0, 0, 3]))
    if chooser.random() < 0.3:
        axis = chooser.randint(0, len(shape))
        whole.insert(axis, 3)
        index.insert(axis, chooser.randint(-3, 2))
    text = ", ".join(f"{i.start}:{i.stop}:{i.step}" if isinstance(i, slice) else str(i) for i in index)
    return whole, tuple(index), f"[{text}]"


@pytest.mark.parametrize("seed", range(150))
def test_random_copies_and_fills_match_numpy_byte_for_byte(backend, seed):
    chooser = random.Random(seed)
    name = chooser.choice(sorted(DTYPES))
    axes = chooser.choice([1, 2, 2, 3, 3, 4, 5])
    shape = [chooser.choice([1, 2, 3, 8, 32] if axes < 4 else [1, 2, 4]) for _ in range(axes)]
    (from_shape, from_index, origin), (to_shape, to_index, to) = (random_place(chooser, shape) for _ in "ab")
    fill_shape, fill_index, filled = random_place(chooser, shape)
    value = 1 if name == "bool" else chooser.choice([0, 3, 96])
    pipeline = load(
        buffer("a", from_shape, name, memory=MEMORY[seed % 5]),
        buffer("b", to_shape, name, memory=MEMORY[seed // 5 % 5]),
        buffer("c", fill_shape, name, memory=chooser.choice(MEMORY)),
        {"copy": "move", "from": "a" + origin, "to": "b" + to},
        {"copy": "set", "fill": value, "to": "c" + filled},
        inputs=["a", "b", "c"],
        outputs=["b", "c"],
    )
    shapes = {"a": from_shape, "b": to_shape, "c": fill_shape}
    item = {key: random_bytes(size, DTYPES[name], seed + ord(key)) for key, size in shapes.items()}
    expected = {key: item[key].copy() for key in "bc"}
    expected["b"][to_index] = item["a"][from_index]
    expected["c"][fill_index] = value
    for settings in SETTINGS[:3]:
        with pipeline.compile(backend, in_flight=1, **settings) as executor:
            result = executor.run(item)
        assert {key: result[key].tobytes() for key in "bc"} == {key: expected[key].tobytes() for key in "bc"}


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("order", ["stream", "during_api_call", "any"])
@pytest.mark.parametrize("memory", ["pinned", "managed", "host", "device"])
def test_a_batch_of_copies_sees_earlier_writes_whatever_its_options(backend, memory, order, settings):
    rows = [5, 0, 3, 7, 1]
    items = [{"from": f"table[{row}]", "to": f"out[{place}]"} for place, row in enumerate(rows)]
    items[1]["options"] = {"overlap_mode": "prefer_overlap_with_compute", "dst_location_hint": "device"}
    items[2]["options"] = {"src_location_hint": "host"}
    x = np.arange(8 * 5001, dtype=np.uint32).reshape(8, 5001)
    result = run(
        backend,
        buffer("x", x.shape),
        buffer("slow", x.shape),
        buffer("table", x.shape, memory=memory),
        buffer("out", [5, 5001]),
        mix("compute", "x", "x", "slow", x.size, delay=500_000 * (backend == "cuda")),
        {"copy": "publish", "from": "slow", "to": "table"},
        {"copy": "gather", "items": items, "options": {"src_access_order": order}},
        inputs=["x"],
        outputs=["out"],
        given={"x": x},
        settings=settings,
    )
    np.testing.assert_array_equal(result["out"], 4 * x[rows])


def test_equal_options_collapse_into_runs():
    plain, eager = CopyOptions(), CopyOptions(src_access_order="any")
    assert option_runs([plain, CopyOptions(), eager, eager, plain]) == [(0, plain), (2, eager), (4, plain)]


def test_unrolled_copies_of_odd_sizes_are_merged_and_right(backend):
    loop = {"for": {"i": "range(20)"}, "nodes": [{"copy": "c{i}", "from": "x[i, 1:]", "to": "y[19 - i]"}]}
    buffers = buffer("x", [20, 20_002], "uint8"), buffer("y", [20, 20_001], "uint8")
    pipeline = load(*buffers, loop, inputs=["x"], outputs=["y"])
    assert [step.method.name for step in pipeline.plan().schedule.steps if step.op.kind == "copy"] == [
        "gather"
    ]
    x = random_bytes((20, 20_002), DTYPES["uint8"], 0)
    with pipeline.compile(backend) as executor:
        np.testing.assert_array_equal(executor.run({"x": x})["y"], x[::-1, 1:])


@pytest.mark.parametrize("memory", MEMORY)
def test_state_of_every_memory_kind_is_kept_read_and_reset(backend, memory):
    pipeline = load(
        buffer("x", [2]),
        buffer("history", [3, 2], memory=memory, init=[[1, 2], [3, 4], [5, 6]]),
        buffer("big", [300_000], memory=memory, init=9),
        buffer("older", [2, 2]),
        {"copy": "keep", "from": "history[1:]", "to": "older"},
        {"copy": "shift", "from": "older", "to": "history[:2]"},
        {"copy": "add", "from": "x", "to": "history[-1]"},
        inputs=["x"],
        outputs=["history"],
    )
    with pipeline.compile(backend, in_flight=3) as executor:
        results = [result["history"].tolist() for result in executor.stream({"x": [i, i]} for i in (7, 8, 9))]
        assert results == [[[3, 4], [5, 6], [7, 7]], [[5, 6], [7, 7], [8, 8]], [[7, 7], [8, 8], [9, 9]]]
        assert executor.read("history").tolist() == results[-1]
        assert (executor.read("big") == 9).all()
        executor.reset()
        assert executor.read("history").tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_view_and_its_parent_are_ordered_by_their_bytes(backend):
    x = np.arange(16, dtype=np.uint32).reshape(2, 8)
    result = run(
        backend,
        buffer("x", [2, 8]),
        {"allocate": "octets", "view": "x[1]", "dtype": "uint8"},
        {"allocate": "square", "view": "x", "shape": [4, 4]},
        {"copy": "mark", "fill": 1, "to": "octets[1::4]"},
        inputs=["x"],
        outputs=["square", "octets"],
        given={"x": x},
    )
    expected = x + np.array([[0], [256]], np.uint32)
    np.testing.assert_equal(result, {"square": expected.reshape(4, 4), "octets": expected[1].view(np.uint8)})
    assert x[1, 0] == 8


@pytest.mark.parametrize("memory", ["device", "mapped"])
def test_padding_is_zero_for_kernels_and_hidden_from_arrays(backend, memory):
    pipeline = load(
        buffer("x", [2, 3], pad_to=[1, 4], memory=memory),
        buffer("ones", [2, 3], pad_to=[1, 4], init=1),
        buffer("y", [2, 3], pad_to=[1, 4]),
        buffer("flat", ["2 * x.stride[0]"]),
        mix("padded", "x", "ones", "y"),
        mix("whole", "x", "ones", "flat"),
        inputs=["x"],
        outputs=["y", "flat"],
    )
    with pipeline.compile(backend) as executor:
        result = executor.run({"x": [[1, 2, 3], [4, 5, 6]]})
        assert executor.read("ones").tolist() == [[1, 1, 1]] * 2
    assert result["y"].tolist() == [[4, 7, 10], [13, 16, 19]] and result["y"].flags.c_contiguous
    assert result["flat"].tolist() == [4, 7, 10, 0, 13, 16, 19, 0]


def test_counted_items_vary_in_length(backend):
    pipeline = load(
        buffer("n", [], "int32"),
        buffer("x", count="n"),
        buffer("y", count="n"),
        buffer("all"),
        mix("trimmed", "x", "x", "y"),
        mix("padded", "x", "x", "all"),
        inputs=["x"],
        outputs=["y", "all"],
    )
    rows = [list(range(1, length + 1)) for length in (8, 3, 0, 5, 1, 8, 2)]
    with pipeline.compile(backend, in_flight=2) as executor:
        for row, result in zip(rows, executor.stream({"x": row} for row in rows), strict=True):
            assert result["y"].tolist() == [4 * value for value in row]
            assert result["all"].tolist() == [4 * value for value in row] + [0] * (8 - len(row))


def test_empty_buffers_copies_and_launches_do_nothing(backend):
    result = run(
        backend,
        buffer("x", [0]),
        buffer("y", [0]),
        buffer("z", init=5),
        {"copy": "none", "from": "x", "to": "z[3:3]"},
        {"copy": "nothing", "fill": 1, "to": "z[8:]"},
        mix("never", "x", "x", "y", n=0),
        inputs=["x"],
        outputs=["y", "z"],
        given={"x": np.empty(0, np.uint32)},
    )
    assert result["y"].shape == (0,) and result["z"].tolist() == [5] * 8


@pytest.mark.parametrize(
    ("dtype", "ctype"),
    [("bfloat16", "__nv_bfloat16"), ("float8_e4m3fn", "__nv_fp8_e4m3"), ("float8_e5m2", "__nv_fp8_e5m2")],
)
def test_small_floats_go_from_file_to_kernel_to_file(backend, tmp_path, dtype, ctype):
    code = f"""#include <cuda_bf16.h>
#include <cuda_fp8.h>
__global__ void twice({ctype}* x) {{ x[threadIdx.x] = {ctype}(2 * float(x[threadIdx.x])); }}"""
    nodes = [buffer("x", [4], dtype), {"kernel": "twice", "code": code, "grid": 1, "block": 4, "args": ["x"]}]
    path = write(tmp_path, {"version": 1, "inputs": ["x"], "outputs": ["x"], "nodes": nodes})
    np.save(tmp_path / "in.npy", np.array([0.5, -1.5, 3, 0], DTYPES[dtype]))
    done = command("run", path, "-i", "x=in.npy", "-o", "x=out.npy", "--backend", backend, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert np.load(tmp_path / "out.npy").view(DTYPES[dtype]).tolist() == [1, -3, 6, 0]


@pytest.mark.parametrize(
    ("dtype", "written", "value"),
    [
        ("complex128", "1.5 - 2e3j", 1.5 - 2e3j), ("complex64", "-3j", 0 - 3j),
        ("float16", float("nan"), np.nan),
        ("bfloat16", float("-inf"), -np.inf), ("uint64", "2**64 - 1", 2**64 - 1), ("int8", -128, -128),
    ],
)  # fmt: skip
def test_fill_takes_any_value_of_any_dtype(backend, dtype, written, value):
    nodes = buffer("y", [3, 5], dtype, init=1), {"copy": "set", "fill": written, "to": "y[1:, ::2]"}
    expected = np.ones((3, 5), DTYPES[dtype])
    expected[1:, ::2] = value
    assert run(backend, *nodes, outputs=["y"])["y"].tobytes() == expected.tobytes()


def test_a_large_copy_within_the_device_is_right_at_any_offset(backend):
    x = np.arange(2**18, dtype=np.uint32)
    copies = (
        {"copy": f"c{start}", "from": f"x[{start}:{start - 8}]", "to": f"y[{row}]"}
        for row, start in enumerate([4, 1])
    )
    nodes = buffer("x", x.shape), buffer("y", [2, x.size - 8]), *copies
    result = run(backend, *nodes, inputs=["x"], outputs=["y"], given={"x": x})
    np.testing.assert_array_equal(result["y"], [x[4:-4], x[1:-7]])
