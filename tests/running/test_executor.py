import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest

import gpuflow
from gpuflow.driver import device
from gpuflow.plan import planner
from gpuflow.runtime import machines
from tests.conftest import has_gpu
from tests.support import buffer, fold, load, mix, run

SIZES = [8, 1 << 20]


def quadrupling(n=8, memory="device", **top):
    nodes = (
        buffer("x", [n], memory=memory, init=2),
        buffer("y", [n], memory=memory),
        mix("k", "x", "x", "y", n),
    )
    return load(*nodes, inputs=["x"], outputs=["y"], **top)


def filled(n, value):
    return {"x": np.full(n, value, np.uint32)}


@pytest.mark.parametrize("memory", ["device", "mapped"])
@pytest.mark.parametrize("n", SIZES)
def test_one_array_may_be_refilled_and_results_outlive_the_executor(backend, n, memory):
    def refilled(array):
        for index in range(80):
            array[...] = index
            yield {"x": array}

    with quadrupling(n, memory).compile(backend, in_flight=3) as executor:
        results = list(executor.stream(refilled(np.empty(n, np.uint32))))
    del executor
    gc.collect()
    assert [(result["y"].min(), result["y"].max()) for result in results] == [
        (4 * i, 4 * i) for i in range(80)
    ]
    assert all(type(result["y"]) is np.ndarray and result["y"].flags.writeable for result in results)


@pytest.mark.parametrize("n", SIZES)
def test_pinned_arrays_and_default_data_take_turns(backend, n):
    pinned = gpuflow.pinned_empty((2, n), "uint32")
    pinned[0], pinned[1] = 5, 6
    items = [{}, {"x": pinned[0]}, {}, filled(n, 1), {"x": pinned[1]}, {"x": pinned[1, ::-1]}, {}, {}]
    with quadrupling(n).compile(backend, in_flight=2) as executor:
        assert [set(result["y"][:: n // 8]) for result in executor.stream(items)] == [
            {value} for value in (8, 20, 8, 4, 24, 24, 8, 8)
        ]


def test_the_callers_arrays_are_never_written(backend):
    n = SIZES[1]
    pipeline = load(buffer("x", [n], memory="mapped"), fold("k", "x", "x", n), inputs=["x"], outputs=["x"])
    x = gpuflow.pinned_empty(n, np.uint32)
    x[...] = 1
    with pipeline.compile(backend) as executor:
        assert (executor.run({"x": x})["x"] == 32).all() and (x == 1).all()


def test_a_stream_is_lazy_and_can_be_abandoned(backend):
    taken = []
    endless = (taken.append(index) or filled(8, index) for index in itertools.count())
    with quadrupling().compile(backend, in_flight=3) as executor:
        stream = executor.stream(endless)
        assert not taken
        assert [int(next(stream)["y"][0]) for _ in range(5)] == [0, 4, 8, 12, 16]
        assert len(taken) <= 5 + 3
        assert executor.run(filled(8, 100))["y"][0] == 400
        assert next(stream)["y"][0] == 20
        del stream
        assert [int(result["y"][0]) for result in executor.stream([filled(8, 7)] * 5)] == [28] * 5


@pytest.mark.parametrize("batch", [False, True])
def test_results_before_a_bad_item_are_given_first(backend, batch):
    good = [{"x": index} if batch else filled(8, index) for index in range(11)]
    found = []
    with quadrupling(batch=batch).compile(backend, in_flight=4) as executor:
        with pytest.raises(gpuflow.InputError, match=r"input 'x' is \w+\[3\]"):
            found.extend(
                int(result["y"].max()) for result in executor.stream([*good, {"x": [1, 2, 3]}, *good])
            )
        assert found == [4 * index for index in range(11)]
        assert executor.run(good[2])["y"].max() == 8


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"z": 1}, "no input 'z'"),
        ({"x": np.full(8, -1)}, "does not fit uint32"),
        (np.zeros(8), "an item is a mapping"),
    ],
)
def test_bad_items_are_refused(backend, item, message):
    with quadrupling().compile(backend) as executor, pytest.raises(gpuflow.InputError, match=message):
        executor.run(item)


def test_a_short_batch_is_padded_counted_and_trimmed(backend):
    pipeline = load(
        buffer("x", [4, 2]),
        buffer("y", [4, 2]),
        buffer("real", [], "int32"),
        buffer("last", [4, 2], init=0),
        buffer("last_real", [], "int32", init=0),
        mix("k", "x", "x", "y"),
        {"copy": "keep", "items": [{"from": "x", "to": "last"}, {"from": "real", "to": "last_real"}]},
        inputs=["x"],
        outputs=["y"],
        batch={"count": "real"},
    )
    with pipeline.compile(backend, in_flight=2) as executor:
        results = executor.stream({"x": np.array([i, i + 1], np.uint32)} for i in range(1003))
        assert [result["y"].tolist() for result in results] == [[4 * i, 4 * i + 4] for i in range(1003)]
        assert executor.read("last_real") == 3
        assert executor.read("last").tolist() == [[1000, 1001], [1001, 1002], [1002, 1003], [0, 0]]


@pytest.mark.parametrize("batch", [False, True])
def test_fit_gives_each_images_original_size(backend, batch):
    rows = [2] * batch
    pipeline = load(
        buffer("size", [*rows, 2], "int32"),
        buffer("image", [*rows, 4, 4, 3], "uint8", fit={"mode": "stretch", "size": "size"}),
        inputs=["image"],
        outputs=["image", "size"],
        batch=batch,
    )
    sizes = [[9, 5], [4, 4], [2, 30]]
    with pipeline.compile(backend) as executor:
        results = list(executor.stream({"image": np.full((*size, 3), size[0], np.uint8)} for size in sizes))
    assert [result["size"].tolist() for result in results] == sizes
    assert [set(result["image"].ravel()) for result in results] == [{9}, {4}, {2}]


def test_a_count_beyond_the_buffer_is_an_error(backend):
    pipeline = load(buffer("n", [], "int32"), buffer("y", init=1, count="n"), inputs=["n"], outputs=["y"])
    with pipeline.compile(backend) as executor:
        with pytest.raises(gpuflow.RunError, match="has 9 rows, but it has room for 8"):
            executor.run({"n": 9})
        assert executor.run({"n": 2})["y"].tolist() == [1, 1]


def test_threads_share_an_executor(backend):
    found = {}

    def work(value):
        found[value] = {int(executor.run(filled(8, value))["y"][0]) for _ in range(50)}
        found[value] |= {int(result["y"][0]) for result in executor.stream([filled(8, value)] * 50)}

    with quadrupling().compile(backend, in_flight=3) as executor:
        threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert found == {value: {4 * value} for value in range(4)}


def test_a_closed_executor_says_so(backend):
    executor = quadrupling().compile(backend, in_flight=3)
    stream = executor.stream([{}] * 9)
    next(stream)
    executor.close()
    executor.close()
    for use in (executor.run, executor.reset, lambda: list(stream)):
        with pytest.raises(gpuflow.UsageError, match="closed"):
            use()


def test_only_state_can_be_read(backend):
    with quadrupling().compile(backend) as executor, pytest.raises(gpuflow.UsageError, match="not state"):
        executor.read("y")


def test_memory_does_not_grow_with_the_number_of_items(backend):
    peaks = []
    with quadrupling().compile(backend) as executor:
        for count in (300, 3000):
            tracemalloc.start()
            assert sum(1 for _ in executor.stream(filled(8, 1) for _ in range(count))) == count
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < peaks[0] + 20_000


def test_running_out_of_memory_names_the_need_and_the_largest_buffers(backend):
    with pytest.raises(
        gpuflow.OutOfMemoryError, match=r"needs 8\.0 TiB with one item.*are free.*x \(4\.0 TiB\)"
    ):
        load(*(buffer(name, [2**40]) for name in "xy"), inputs=["x", "y"], outputs=["x", "y"]).compile(
            backend
        )


def test_fewer_items_in_flight_are_tried_unless_the_user_chose(caplog):
    plan = quadrupling(1024).plan()
    assert planner.fit(plan, ("device",), 20_000, fixed=False).in_flight == 2
    assert "enough for 2 of 4 items" in caplog.text
    with pytest.raises(gpuflow.OutOfMemoryError, match="4 items in flight"):
        planner.fit(plan, ("device",), 20_000, fixed=True)


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_auto_says_that_it_takes_the_cpu_and_cuda_never_does(caplog):
    assert machines.choose_backend("auto") == "cpu" and device.why_no_gpu() in caplog.text
    with pytest.raises(gpuflow.UsageError, match="needs a GPU"):
        quadrupling().compile("cuda")


def test_device_outputs_are_dlpack_producers_on_the_cpu_too():
    with quadrupling().compile("cpu", outputs_on="device") as executor:
        assert np.from_dlpack(executor.run()["y"]).tolist() == [8] * 8


def test_a_batch_of_frames_may_mix_pinned_ordinary_and_resized_ones(backend):
    frames = buffer("x", [4, 200, 200, 3], "uint8", fit="crop")
    pinned = gpuflow.pinned_empty((200, 200, 3), "uint8")
    pinned[...] = 1
    arrays = [pinned, np.full((200, 200, 3), 2, np.uint8), np.full((50, 90, 3), 3, np.uint8)] * 7
    with load(frames, inputs=["x"], outputs=["x"], batch=True).compile(backend, in_flight=2) as executor:
        found = [np.unique(result["x"]).tolist() for result in executor.stream({"x": x} for x in arrays)]
    assert found == [[1], [2], [3]] * 7


@pytest.mark.parametrize("memory", ["device", "mapped"])
@pytest.mark.parametrize("batch", [False, True])
def test_frames_that_threads_stage_arrive_whole_from_one_refilled_array(backend, batch, memory):
    shape = [256, 256, 3]
    frames = np.random.default_rng(0).integers(0, 256, (37, *shape), np.uint8)
    node = buffer("x", [8, *shape] if batch else shape, "uint8", memory=memory)

    def refilled(array):
        for frame in itertools.islice(itertools.cycle(frames), 501):
            array[...] = frame
            yield {"x": array}

    with load(node, inputs=["x"], outputs=["x"], batch=batch).compile(backend) as executor:
        results = executor.stream(refilled(np.empty(shape, np.uint8)))
        same = [np.array_equal(result["x"], frames[index % 37]) for index, result in enumerate(results)]
    assert same == [True] * 501


def test_a_torch_tensor_with_a_pending_minus_sign_keeps_it(backend):
    torch = pytest.importorskip("torch")
    x = torch.tensor([1j, 2j], device=backend).conj().imag
    assert x.is_neg()
    with load(buffer("x", [2], "float32"), inputs=["x"], outputs=["x"]).compile(backend) as executor:
        assert executor.run({"x": x})["x"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("disable", "names"), [(None, set()), ("lone-item", {"lone-item"}), (["graph-loop"], {"graph-loop"})]
)
def test_disable_takes_nothing_a_name_or_a_list(disable, names):
    with quadrupling().compile("cpu", disable=disable) as executor:
        assert executor.plan.options.disable == names


@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_reset_gives_the_values_that_files_had_at_the_start(backend, tmp_path, change):
    np.save(file := tmp_path / "w.npy", np.arange(8, dtype=np.uint32))
    state = (buffer(name, init={"file": str(file)}) for name in ("weights", "total"))
    with load(*state, fold("add", "weights", "total")).compile(backend) as executor:
        np.save(file, np.full(8, 9, np.uint32)) if change == "rewritten" else file.unlink()
        for _ in range(2):
            executor.run()
            assert executor.read("total").tolist() != list(range(8))
            executor.reset()
            assert executor.read("total").tolist() == executor.read("weights").tolist() == list(range(8))


@pytest.mark.parametrize("length", [0, 2, 3])
def test_a_result_on_the_device_can_be_copied_through_dlpack(backend, length):
    nodes = buffer("n", [], "int32"), buffer("x", [3, 5], count="n", pad_to=[1, 8])
    x = np.arange(5 * length, dtype=np.uint32).reshape(length, 5)
    result = run(
        backend, *nodes, inputs=["x"], outputs=["x"], given={"x": x}, settings={"outputs_on": "device"}
    )
    np.from_dlpack(result["x"], device="cpu", copy=True)[...] = 99
    np.testing.assert_array_equal(np.from_dlpack(result["x"], device="cpu"), x, strict=True)
    with pytest.raises(TypeError, match="from_dlpack"):
        np.asarray(result["x"])
    with pytest.raises(BufferError, match="copied to the host"):
        result["x"].__dlpack__(dl_device=(2, 7))
