import os
import pickle
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpuflow.data import background
from gpuflow.data.sinks.stacked import StackedSink
from gpuflow.data.sources.naming import index_stem
from gpuflow.data.sources.opening import open_inputs
from gpuflow.data.values import FileSlice
from gpuflow.errors import InputError, UsageError
from tests.data.support import assert_same, open_outputs, pipe_in, port, put, ramp, read
from tests.data.test_arrays import SAVERS

PORTS = {"x": port([2]), "y": port([2], name="y")}
LARGE = 1 << 18


def save_each(*names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with open(name, "wb") as file:
            np.save(file, np.full(2, number, np.float32))


def names_of(source, limit=None):
    with open_inputs({"x": source}, PORTS, limit) as inputs:
        return inputs.stems[: inputs.count] or list(map(index_stem, inputs.span))


@pytest.mark.parametrize(
    ("bindings", "limit", "count", "many"),
    [
        ({}, None, 1, False), ({}, 3, 3, True), ({"x": "one.npy"}, None, 1, False),
        ({"x": "one.npy"}, 1, 1, True), ({"x": "one.npy"}, 4, 4, True), ({"x": "1.npy"}, None, 1, True),
        ({"x": "0.npy"}, None, 0, True), ({"x": "3.npy"}, 2, 2, True), ({"x": "3.npy"}, 9, 3, True),
        ({"x": "on?.npy"}, None, 1, True), ({"x": "3.npy", "y": "one.npy"}, None, 3, True),
        ({"x": "3.npy", "y": "1.npy"}, 1, 1, True),
    ],
)  # fmt: skip
def test_count_and_item_axis(bindings, limit, count, many):
    np.save("one.npy", ramp(2))
    for length in (0, 1, 3):
        np.save(f"{length}.npy", ramp(length, 2))
    original = open_inputs(bindings, PORTS, limit)
    for inputs in (original, pickle.loads(pickle.dumps(original))):
        assert (inputs.count, inputs.many) == (count, many)
        assert [set(item) for item in inputs.items()] == [set(bindings)] * count


def test_a_single_item_is_one_object_beside_many():
    np.save("one.npy", ramp(2))
    np.save("many.npy", ramp(3, 2))
    with open_inputs({"x": "many.npy", "y": "one.npy"}, PORTS, None) as inputs:
        items = list(inputs.items())
        assert list(map(Path, inputs.files)) == [Path.cwd() / "many.npy", Path.cwd() / "one.npy"]
    assert items[0]["y"] is items[2]["y"]
    assert_same([item["x"].array for item in items], ramp(3, 2))


@pytest.mark.parametrize(
    ("bindings", "limit", "message"),
    [
        ({"x": "2.npy", "y": "3.npy"}, None, "'x' has 2, 'y' has 3"),
        ({"x": "wide.npy"}, None, r"wide.npy: .*3 items, and each is float32\[5\]; expected float32\[2\]"),
        ({"xx": "2.npy"}, None, "did you mean 'x'"), ({"x": ""}, None, "bound to nothing"),
        ({"x": "-", "y": "-"}, None, "stdin can feed one"), ({}, 0, "--items is 0"),
        ({"x": "empty"}, None, "empty: the folder is empty"), ({"x": "*.jpg"}, None, "no file matches"),
        ({"x": "nested"}, None, "subfolders"), ({"x": "pipe.raw"}, None, "a pipe"),
        ({"x": "odd.raw"}, None, "odd.raw: it has 12 bytes.*8 bytes each"),
    ],
)  # fmt: skip
def test_refused_when_opened(bindings, limit, message):
    for name, shape in {"2": (2, 2), "3": (3, 2), "wide": (3, 5)}.items():
        np.save(name, ramp(*shape))
    os.mkdir("empty")
    os.mkfifo("pipe.raw")
    save_each("nested/inner/a.npy")
    ramp(3).tofile("odd.raw")
    with pytest.raises((InputError, UsageError), match=message):
        open_inputs(bindings, PORTS, limit)


@pytest.mark.parametrize("names", [["a008", "a010", "a100"], ["a8", "a10", "B1"], ["1_9", "1_10", "10_1"]])
def test_padded_and_plain_numbers_sort_by_value(names):
    Path("in").mkdir()
    for number, name in reversed(list(enumerate(names))):
        np.save(f"in/{name}.npy", np.float32([number]))
    assert [it.item() for it in read("in", port([1]))] == [0, 1, 2]


def test_folders_are_in_natural_order_without_strays(caplog):
    stems = ["2", "10", "a", "a 1", "B2", "b10", "été ²"]
    save_each(*(f"mes données [1]/{stem}.{'NPY' if stem == 'a' else 'npy'}" for stem in stems))
    for stray in (".DS_Store", "._2.npy", "Thumbs.db", "notes.txt"):
        Path("mes données [1]", stray).write_text("stray")
    os.mkdir("mes données [1]/old.npy")
    for source in ("mes données [1]", "mes données [1]/", "mes données [1]/*"):
        assert names_of(source) == stems
        assert [item[0] for item in read(source, port([2]))] == list(range(7))
    assert "skipped 3 of 10" in caplog.text
    assert "notes.txt, old.npy, Thumbs.db" in caplog.text


def test_globs_recurse_take_keys_and_yield_to_real_names():
    save_each("d2/a.npy", "d10/deep/b.npy", "scan[1].npy")
    assert names_of("d*/**/*.npy") == ["a", "b"]
    assert_same(read("scan[1].npy", port([2]))[0], np.full(2, 2, np.float32))
    for number in range(2):
        np.savez(f"{number}.npz", a=ramp(2), b=ramp(2) + 2 * number)
    assert_same(read("*.npz:b", port([2])), ramp(2, 2))


def test_names():
    save_each("in/a.npy", "in/a.NPY", "in/b.npy", "left/a.npy", "right/a.npy", "right/c.npy")
    assert names_of("in") == ["a.NPY", "a.npy", "b"]
    assert names_of("in", limit=1) == ["a.NPY"]
    assert names_of("[lr]*/*.npy") == ["left_a", "right_a", "c"]
    assert names_of("in/b.npy") == ["b"]
    assert names_of("in/b.npy", limit=2) == ["000000", "000001"]
    long = "é" * 120
    save_each("odd/a_b/c.npy", "odd/a/b/c.npy", "odd/a_b_c.npy", f"odd/{long}1.npy", f"odd/{long}2.npy")
    assert len(set(names_of("odd/**/*.npy"))) == 5


@pytest.mark.parametrize("source", ["all.npy", "each"])
def test_a_bad_item_is_raised_when_it_is_reached(source):
    data = np.zeros((1000, 2), np.int64)
    data[900, 1] = 2**40 + 1
    np.save("all.npy", data)
    os.mkdir("each")
    for index in range(1000 * (source == "each")):
        np.save(f"each/{index}.npy", data[index])
    seen = []
    with pytest.raises(InputError, match=r"all.npy: item 900 |each/900.npy: "):
        seen.extend(open_inputs({"x": source}, PORTS, None).items())
    assert len(seen) == 900
    assert len(read(source, port([2]), indexes=[899, 901])) == 2


def test_counted_items_may_be_shorter():
    np.save("a.npy", ramp(1, 2))
    ramp(3, 2).tofile("b.raw")
    np.save("c.npy", ramp(0, 2))
    assert [len(item) for item in read(".", port([4, 2], counted=True))] == [1, 3, 0]


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.raw"])
def test_large_items_stay_in_their_file_and_outlive_their_source(name):
    data = ramp(3, LARGE)
    SAVERS[name](name, data)
    with open_inputs({"x": name}, {"x": port([LARGE])}, None) as inputs:
        slices = [item["x"] for item in inputs.items()]
    assert all(isinstance(item, FileSlice) and item.nbytes == 4 * LARGE for item in slices)
    memory = memoryview(bytearray(4 * LARGE))
    with ThreadPoolExecutor(4) as pool:
        starts = range(0, 4 * LARGE, 100_001)
        list(pool.map(lambda start: slices[1].read_into(memory[start : start + 100_001], start), starts))
    assert memory == data[1].tobytes()
    assert_same(pickle.loads(pickle.dumps(slices[2])).load(), data[2])
    with pytest.raises(ValueError, match="outside"):
        slices[0].read_into(memory, 1)
    os.truncate(name, 10 * LARGE)
    with pytest.raises(InputError, match=f"{name}: .*truncated"):
        slices[2].load()


def test_large_items_that_need_work_are_converted():
    data = ramp(2, LARGE)
    np.save("swapped.npy", data.astype(">f4"))
    np.save("fortran.npy", np.asfortranarray(data))
    np.savez_compressed("packed.npz", data)
    for name in ("swapped.npy", "fortran.npy", "packed.npz"):
        assert_same(read(name, port([LARGE])), data)


def test_leaving_early_ends_threads_and_closes_files():
    np.save("a.npy", ramp(100_000, 2))
    before = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))
    with open_inputs({"x": "a.npy"}, PORTS, None) as inputs:
        items = inputs.items()
        next(items)
    assert set(threading.enumerate()) <= before[0]
    assert set(os.listdir("/proc/self/fd")) <= before[1]


@pytest.mark.parametrize("name", ["a.npy", "packed.npz"])
def test_memory_is_far_below_the_size_of_the_data_even_on_a_slow_disk(name, monkeypatch):
    def slowly(sink, records, write=StackedSink.write):
        time.sleep(0.02 * len(records) / 256)
        write(sink, records)

    monkeypatch.setattr(StackedSink, "write", slowly)
    # At its usual size, the queue would hold all the data of this test.
    monkeypatch.setattr(background, "_QUEUE_BYTES", 4 << 20)
    SAVERS[name](name, np.zeros((16_000, 1024), np.float32))
    ports = {"x": port([1024])}
    tracemalloc.start()
    try:
        with (
            open_inputs({"x": name}, ports, None) as inputs,
            open_outputs({"x": "out.npz"}, ports, (), inputs) as outputs,
        ):
            for index, item in enumerate(inputs.items()):
                put(outputs, index, {"x": item["x"].array})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < os.path.getsize("out.npz") / 2


@pytest.mark.parametrize("shape", [(), (3,), (LARGE + 1,)])
def test_stdin(monkeypatch, shape):
    data = ramp(3, *shape)
    pipe_in(monkeypatch, data.tobytes())
    assert_same(read("-", port(shape)), data)


def test_arrays_that_were_appended_to_a_npy_file_get_a_notice(tmp_path, caplog):
    with open(path := tmp_path / "x.npy", "wb") as file:
        for row in ramp(3, 4):
            np.save(file, row)
    assert_same(read(path, port((4,))), ramp(1, 4))
    assert caplog.text.count("288 bytes after its first array") == 1


def test_a_npy_file_on_stdin_is_not_taken_for_raw_items(monkeypatch, tmp_path):
    np.save(tmp_path / "x.npy", ramp(3, 4))
    pipe_in(monkeypatch, (tmp_path / "x.npy").read_bytes())
    with pytest.raises(InputError, match=r"stdin: it is a \.npy file.*-i x=FILE\.npy"):
        read("-", port((4,)))


def test_stdin_gives_each_item_as_it_arrives_then_refuses_a_partial_one(monkeypatch):
    reader, writer = os.pipe()
    with open(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        inputs = open_inputs({"x": "-"}, PORTS, None)
        assert (inputs.count, inputs.many) == (None, True)
        assert not inputs.addressable
        items, data = inputs.items(), ramp(3, 2)
        for index, piece in enumerate([data.tobytes()[:11], data.tobytes()[11:21]]):
            os.write(writer, piece)
            assert_same(next(items)["x"].array, data[index])
        os.close(writer)
        with pytest.raises(InputError, match=r"stdin: it ended 5 bytes into item 2.*8 bytes"):
            next(items)


@pytest.mark.parametrize(
    ("piped", "limit", "error"), [(2, None, "2"), (4, None, "more"), (3, None, ""), (4, 2, "")]
)
def test_stdin_must_agree_with_files(monkeypatch, piped, limit, error):
    np.save("a.npy", ramp(3, 2))
    pipe_in(monkeypatch, ramp(piped, 2).tobytes())
    items = open_inputs({"x": "a.npy", "y": "-"}, PORTS, limit).items()
    if error:
        with pytest.raises(InputError, match=f"'x' has 3 items, and 'y' on stdin has {error}"):
            list(items)
    else:
        assert_same([item["y"].array for item in items], ramp(limit or 3, 2))


def test_a_pause_on_a_non_blocking_pipe_is_not_its_end(monkeypatch):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with open(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        threading.Timer(0.1, lambda: (os.write(writer, ramp(2, 2).tobytes()), os.close(writer))).start()
        assert_same(read("-", port([2])), ramp(2, 2))
