import os
import pickle
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from gpuflow.data.background import WriteBehind
from gpuflow.data.record import Origin, Record
from gpuflow.data.sources.opening import open_inputs
from gpuflow.errors import InputError, RunError, UsageError
from tests.data.support import assert_same, copy, open_outputs, pipe_in, port, put, ramp
from tests.support import buffer, load, visible

LOADERS = {
    "out.npy": np.load,
    "out.NPZ": lambda path: np.load(path)["x"],
    "out.safetensors": lambda path: safetensors.numpy.load_file(path)["x"],
}
PORTS = {"a": port([3], "uint8", "a"), "b": port([2], name="b"), "total": port([], "int64", "total")}


def outputs_for(bindings, count=2, **options):
    return open_outputs(bindings, PORTS, ["total"], open_inputs({}, {}, count), **options)


def run(bindings):
    with outputs_for(bindings) as outputs:
        for index in range(2):
            put(outputs, index, {"a": ramp(2, 3, dtype="uint8")[index], "b": ramp(2, 2)[index]})
        outputs.write_final({"total": np.array(7)})


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("shape", [(2, 3), (0, 2, 3), (1, 2, 3), (12_345, 2, 3)])
def test_a_file_has_the_item_axis_that_its_input_had(name, shape):
    np.save("in.npy", ramp(*shape))
    copy("in.npy", name, port([2, 3]))
    assert_same(LOADERS[name](name), ramp(*shape))
    assert sorted(os.listdir()) == ["in.npy", name]


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("shape", [(), (5000,)])
def test_stdin_of_unknown_length(name, shape, monkeypatch):
    pipe_in(monkeypatch, ramp(11, *shape).tobytes())
    copy("-", name, port(shape))
    assert_same(LOADERS[name](name), ramp(11, *shape))


@pytest.mark.parametrize("size", [3, 100])
def test_strided_results(size):
    np.save("in.npy", ramp(size, size).T)
    for destination in ("out.npy", "out/"):
        copy("in.npy", destination, port([size, size]))
    assert_same(np.load("out.npy"), ramp(size, size).T)
    assert_same(np.load("out/in.npy"), ramp(size, size).T)


@pytest.mark.parametrize(
    ("name", "read"), [("o.npz", np.load), ("o.safetensors", safetensors.numpy.load_file)]
)
def test_outputs_share_a_file_under_their_keys(name, read):
    run({"a": name, "b": f"./{name}:layer/b", "total": name})
    saved = read(name)
    assert set(saved) == {"a", "layer/b", "total"}
    assert_same(saved["a"], ramp(2, 3, dtype="uint8"))
    assert_same(saved["layer/b"], ramp(2, 2))
    assert_same(saved["total"], np.array(7))


def test_stdout_raw_and_folders(capfdbinary):
    run({"a": "-", "b": "deep/out/", "total": "deep/out/"})
    assert capfdbinary.readouterr().out == bytes(range(6))
    assert sorted(visible("deep/out")) == ["000000.npy", "000001.npy", "total.npy"]
    assert_same(np.load("deep/out/000001.npy"), ramp(2, 2)[1])
    run({"a": "a.bin"})
    assert Path("a.bin").read_bytes() == bytes(range(6))


def test_a_buffers_name_does_not_steer_its_path():
    ports, inputs = {"../up": port([], name="../up")}, open_inputs({}, {}, None)
    with open_outputs({"../up": "out/"}, ports, ["../up"], inputs) as outputs:
        outputs.write_final({"../up": ramp()})
    assert [str(path) for path in Path().rglob("*.npy")] == ["out/___up.npy"]
    with pytest.raises(UsageError, match="out of the archive"):
        open_outputs({"../up": "out.npz"}, ports, [], inputs)


def test_counted_outputs():
    os.mkdir("in")
    for length in (1, 3):
        np.save(f"in/{length}.npy", ramp(length, 2))
    counted = port([1000, 2], counted=True)
    with pytest.raises(UsageError, match=r"length varies.*folder"):
        copy("in", "out.npy", counted)
    copy("in", "out/", counted)
    assert_same(np.load("out/3.npy"), ramp(3, 2))
    copy("in/3.npy", "out.npy", counted)
    assert_same(np.load("out.npy"), ramp(3, 2))


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ({"aa": "a.npy"}, "did you mean 'a'"), ({"a": "a.xls"}, r"unknown format '.xls'.* \.jsonl \.csv, a"),
        ({"a": "out"}, "no suffix.*ends in '/'"), ({"a": ""}, "bound to nothing"),
        ({"a": "o.npy", "b": "./o.npy"}, "'a' goes there too"), ({"a": "-", "b": "-"}, "goes there too"),
        ({"a": "o.npz:k", "b": "o.npz:k"}, "goes there too"),
        ({"a": "out/", "b": "./out/*.npy"}, "goes there too"),
        ({"a": "out/000001.npy", "b": "out/"}, "goes there too"), ({"a": "file/"}, "it is a file"),
        ({"a": "new/", "b": "missing/b.npy"}, "there is no folder"), ({"a": "file/a.npy"}, "Not a directory"),
        ({"a": "pipe.raw"}, "not a regular file"), ({"a": "a" * 300 + ".npy"}, "too long"),
        ({"a": "a" * 300 + "/"}, "too long"),
    ],
)  # fmt: skip
def test_refused_before_any_work(bindings, message):
    Path("file").touch()
    os.mkfifo("pipe.raw")
    with pytest.raises(UsageError, match=message):
        outputs_for(bindings)
    assert sorted(os.listdir()) == ["file", "pipe.raw"]


@pytest.mark.parametrize("source", ["in/a.npy", "in", "in/*.npy"])
@pytest.mark.parametrize(
    "destination", ["in/a.npy", "soft.npy", "hard.npy", "alias/a.npy", "alias", "in/../in/"]
)
def test_an_input_is_never_overwritten(source, destination):
    os.mkdir("in")
    np.save("in/a.npy", ramp(2))
    os.symlink("in/a.npy", "soft.npy")
    os.link("in/a.npy", "hard.npy")
    os.symlink("in", "alias")
    with pytest.raises(UsageError, match=r"would overwrite the input .*in/a.npy"):
        copy(source, destination, port([2]))


def test_results_inside_an_inputs_glob_are_not_read_as_input():
    os.makedirs("all/in")
    np.save("all/in/a.npy", ramp(2))
    assert copy("all/**/*.npy", "all/out/", port([2])) == [0]
    with pytest.raises(UsageError, match="match the input's pattern"):
        copy("all/**/*.npy", "all/out/", port([2]), resume=True)
    assert visible("all/out") == ["a.npy"]
    for _ in range(2):
        assert copy("all/in/*.npy", "all/in/*.bin", port([2])) == [0]


@pytest.mark.parametrize("name", ["o.npz", "o.safetensors"])
def test_arrays_that_an_archive_will_lose_are_named(name, caplog):
    Path(name).write_bytes(b"damaged")
    for _ in range(2):
        run({"a": name, "b": f"{name}:precious"})
    assert not caplog.text
    run({"a": name})
    assert caplog.text.endswith("loses these arrays: precious\n")


def test_an_interrupt_names_the_files_that_it_discards(caplog):
    with pytest.raises(KeyboardInterrupt), outputs_for({"total": "total.npy"}):
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), outputs_for({"a": "a.npy", "b": "out/"}) as outputs:
        put(outputs, 0, {"a": ramp(3, dtype="uint8"), "b": ramp(2)})
        raise KeyboardInterrupt
    assert ["a.npy is not written" in message for message in caplog.messages] == [True]
    assert os.listdir() == ["out"]


def test_other_files_that_the_run_reads_are_guarded(monkeypatch):
    os.mkdir("in")
    ramp(2).tofile("in/a.raw")
    with pytest.raises(UsageError, match="input folder"):
        copy("in", "in", port([2]))
    with pytest.raises(UsageError, match="which the pipeline uses"):
        load(buffer("x", [2], "float32", init={"file": "in/a.raw"}), outputs=["x"]).process(None, "in/a.raw")
    with open("in/a.raw") as stdin, pytest.raises(UsageError, match="overwrite the input"):
        monkeypatch.setattr(sys, "stdin", stdin)
        copy("-", "in/a.raw", port([2]))


def test_replacing_a_file_keeps_its_mode_and_links_to_it():
    Path("real.npy").touch(0o600)
    os.symlink("real.npy", "link.npy")
    run({"b": "link.npy"})
    assert_same(np.load("real.npy"), ramp(2, 2))
    assert (os.stat("real.npy").st_mode & 0o777, os.path.islink("link.npy")) == (0o600, True)


@pytest.mark.parametrize(
    ("items", "message"),
    [([(0, 2)], "1 of 2"), ([(1, 2), (0, 2)], "out of order"), ([(0, 2), (1, 3)], r"expected float32\[2\]")],
)
def test_missing_or_wrong_results_are_not_committed(items, message):
    with pytest.raises(RunError, match=message), outputs_for({"b": "b.npy"}) as outputs:
        for index, length in items:
            put(outputs, index, {"b": ramp(length)})
    assert not os.listdir()


def test_finished_items_stay_and_resume_does_the_rest():
    os.mkdir("in")
    for index in range(6):
        np.save(f"in/{index}.npy", ramp(3 if index == 4 else 2))
    with pytest.raises(InputError, match=r"4\.npy"):
        copy("in", "out/", port([2]))
    assert sorted(visible("out")) == ["0.npy", "1.npy", "2.npy", "3.npy"]
    np.save("in/4.npy", ramp(2))
    os.truncate("out/1.npy", 130)
    np.save("out/2.npy", ramp(2, dtype="int32"))
    assert copy("in", "out/", port([2]), resume=True) == [1, 2, 4, 5]
    assert copy("in", "out/", port([2]), resume=True) == []
    assert_same(np.load("out/1.npy"), ramp(2))


def test_resume_needs_every_output_in_a_folder():
    run({"a": "a/", "b": "b/"})
    os.remove("b/000000.npy")
    with outputs_for({"a": "a/", "b": "b/"}, count=3, resume=True) as outputs:
        assert outputs.resume() == [range(1), range(2, 3)]
    for bindings in ({}, {"a": "a/", "b": "b.npy"}, {"a": "-"}):
        with pytest.raises(UsageError, match=r"--resume.*folder"):
            outputs_for(bindings, resume=True)


def test_a_worker_elsewhere_reads_and_writes_its_own_items(monkeypatch):
    os.mkdir("in")
    np.save("in/cat.npy", ramp(2))
    inputs = open_inputs({"b": "in"}, PORTS, None)
    with open_outputs({"b": "out/"}, PORTS, [], inputs) as outputs:
        their_inputs, (folder,) = pickle.loads(pickle.dumps((inputs, outputs.delegate())))
        monkeypatch.chdir("in")
        folder.write([Record(Origin(0), {"b": next(their_inputs.items())["b"].array})])
    assert_same(np.load("../out/cat.npy"), ramp(2))


def test_a_slow_disk_holds_the_run_back():
    written, ahead, full = [], [], threading.Event()

    def write(indexes):
        full.wait(0 if written else 0.2)
        written.extend(indexes)

    behind = WriteBehind(write)
    for index in range(40):
        behind.put([index], 16 << 20)
        ahead.append(index - len(written))
    full.set()
    behind.close()
    assert written == list(range(40))
    assert max(ahead) <= 5
