"""The ``item-groups`` rewrite."""

import itertools
import time

import numpy as np
import pytest

import gpuflow
from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Cutter, singly
from gpuflow.data.sources.opening import open_inputs
from gpuflow.data.values import FileSlice
from gpuflow.driver.api import cu
from gpuflow.plan.options import Options
from gpuflow.plan.rewrites import group_size
from gpuflow.ports import Port
from tests.running.test_executor import filled, quadrupling
from tests.serving.support import ledger
from tests.support import buffer, load, mix


def test_only_small_items_with_no_effect_but_their_results_are_grouped():
    call = {"call": "c", "function": "math:sqrt", "args": ["x"], "arrays": "cupy", "capture": True}
    assert group_size(quadrupling().plan()) == 16
    for pipeline, options in (
        (quadrupling(), Options(in_flight=4)),
        (quadrupling(), Options(graph=False)),
        (quadrupling(), Options(outputs_on="device")),
        (quadrupling(1 << 20), None),
        (quadrupling(memory="mapped"), None),
        (quadrupling(batch=True), None),
        (ledger(), None),
        (load(buffer("x"), call, inputs=["x"]), None),
    ):
        assert group_size(pipeline.plan(options)) == 0


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_arrays_give_every_row_once_in_any_mix_of_items_and_blocks(tmp_path, dtype):
    ports = {"x": Port("x", (1000,), np.dtype("int32")), "z": Port("z", (), np.dtype("int32"))}
    np.save(x := tmp_path / "x.npy", np.arange(700, dtype=np.int32).repeat(1000).reshape(700, -1))
    np.save(z := tmp_path / "z.npy", -np.arange(700, dtype=dtype))
    with open_inputs({"x": str(x), "z": str(z)}, ports, 690) as inputs:
        cutter, seen = Cutter(it.values for it in inputs.records([inputs.span], Decoder(), 16)), []
        for count in itertools.cycle((1, 16, 5)):
            if not (pieces := cutter.take(count)):
                break
            assert len(pieces) <= 2
            seen += [(loaded(it["x"])[-1], loaded(it["z"]).item()) for it in singly(pieces)]
    assert seen == [(number, -number) for number in range(690)]


def loaded(value):
    return value.load() if isinstance(value, FileSlice) else value


@pytest.fixture
def launches(monkeypatch):
    """Any pace counts as fast, so that a busy machine groups too."""
    launch, seen = cu.cuGraphLaunch, []
    monkeypatch.setattr("gpuflow.runtime.clients.streams._FAST_SECONDS", 1.0)
    monkeypatch.setattr(cu, "cuGraphLaunch", lambda *arguments: seen.append(1) or launch(*arguments))
    return seen


@pytest.mark.gpu
@pytest.mark.parametrize("count", [64, 65, 80, 1007])
@pytest.mark.parametrize("disable", [(), "item-groups"])
def test_each_item_runs_once_with_fewer_launches(count, disable, launches):
    with quadrupling().compile("cuda", disable=disable) as executor:
        results = list(executor.stream(filled(8, number) for number in range(count)))
    assert [result["y"].tolist() for result in results] == [[4 * number] * 8 for number in range(count)]
    assert len(launches) == count if disable else len(launches) <= 64 + 64 + count // 4


@pytest.mark.gpu
def test_counts_defaults_bad_items_gpu_arrays_and_other_callers_in_the_middle_of_groups(launches):
    cupy = pytest.importorskip("cupy")
    nodes = buffer("n", [], "int32"), buffer("x", count="n", init=1), buffer("y", count="n")

    def source():
        for number in range(1000):
            if number % 97 == 0:
                assert executor.run(filled(2, 5))["y"].tolist() == [20, 20]
            if number % 211 == 0:
                time.sleep(0.005)
            library = cupy if number == 900 else np
            yield {} if number % 41 == 0 else {"x": library.full(number % 10, number, np.uint32)}

    with load(*nodes, mix("k", "x", "x", "y"), inputs=["x"], outputs=["y"]).compile("cuda") as executor:
        for number, outcome in zip(range(1000), executor.stream(source(), errors="return"), strict=True):
            if number % 41 == 0:
                assert outcome["y"].tolist() == [4] * 8
            elif number % 10 == 9:
                assert isinstance(outcome, gpuflow.InputError)
            else:
                assert outcome["y"].tolist() == [4 * number] * (number % 10)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [[], [700]])
def test_rows_of_a_file_go_through_in_blocks(shape, launches, tmp_path):
    x = np.random.default_rng(0).integers(0, 999, (20_003, *shape), np.uint32)
    np.save(tmp_path / "x.npy", x)
    nodes = buffer("x", shape), buffer("y", shape), mix("k", "x", "x", "y", x[0].size)
    files = {"x": str(tmp_path / "x.npy")}, {"y": str(tmp_path / "y.npy")}
    load(*nodes, inputs=["x"], outputs=["y"]).process(*files, backend="cuda")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), 4 * x)
    assert len(launches) < len(x) // 2


@pytest.mark.gpu
def test_branches_and_shared_scratch_stay_in_order_within_a_group(launches):
    nodes = [
        mix("left", "x", "x", "a", delay=20_000),
        mix("right", "x", "z", "b", salt=1),
        mix("join", "a", "b", "c"),
        mix("again", "c", "x", "y", delay=5_000),
    ]
    pipeline = load(*map(buffer, "xzabcy"), *nodes, inputs=["x", "z"], outputs=["y", "b"])
    items = [{"x": x, "z": z} for x, z in np.random.default_rng(0).integers(0, 999, (2000, 2, 8), np.uint32)]
    with pipeline.compile("cuda") as grouped, pipeline.compile("cuda", serial=True) as serial:
        np.testing.assert_equal(list(grouped.stream(items)), list(serial.stream(items)))
    assert len(launches) < 1000
