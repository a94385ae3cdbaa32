"""JSON lines, names, counts for each sample, and items that are skipped."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow.data.sinks.numbers import as_texts
from gpuflow.tensor import DTYPES
from tests.data.support import assert_same, port
from tests.failures.support import gated, holder, one_file_each, ramp, started, wait_until
from tests.media.support import lines, passing, run
from tests.support import buffer, command, load, visible, write


def arrays(named):
    os.mkdir("in")
    for name, values in named.items():
        np.save(f"in/{name}.npy", values)
    return "x=in"


@pytest.mark.parametrize(
    ("dtype", "values", "text"),
    [
        ("float32", [0.1, np.nan, -np.inf, 1e-30], "[0.1, null, null, 1e-30]"),
        ("float16", [0.1, np.inf], "[0.1, null]"),
        ("float64", [1 / 3], "[0.3333333333333333]"),
        ("bfloat16", [1.5, np.nan], "[1.5, null]"),
        ("uint64", [2**64 - 1], "[18446744073709551615]"),
        ("bool", [[True], [False]], "[[true], [false]]"),
        ("complex64", [1 + 0.1j], "[[1.0, 0.1]]"),
        ("float32", 2.5, "2.5"),
    ],
)
def test_values_are_strict_json(dtype, values, text):
    np.save("x.npy", np.array([values], DTYPES[dtype]))
    run(passing(np.shape(values), dtype), "-i", "x=x.npy", "-o", "y=y.jsonl")
    assert Path("y.jsonl").read_text() == f'{{"item": 0, "y": {text}}}\n'


@pytest.mark.parametrize(("dtype", "bits"), [("float16", np.uint16), ("float32", np.uint32)])
def test_floats_have_the_digits_that_numpy_prints(dtype, bits):
    values = np.random.default_rng(0).integers(0, np.iinfo(bits).max, 50_000, bits).view(dtype)
    values = values[np.isfinite(values)]
    got = np.array(json.loads(as_texts([values], port(values.shape, dtype))[0]))
    assert_same(got.astype(dtype), values)
    # Next to a power of two, the shortest need not be the nearest.
    assert np.mean(got == values.astype(str).astype(float)) > 0.99


def test_file_names_stay_text():
    names = ["007", "1e5", 'a}, {"item"\nc', "é", os.fsdecode(b"\xff")]
    run(passing([]), "-i", arrays(dict.fromkeys(names, 1)), "-o", "y=y.jsonl:value")
    assert {it["source"] for it in lines("y.jsonl")} == {f"in/{name}.npy" for name in names}
    assert 'in/é.npy", "value": 1}' in Path("y.jsonl").read_text()


def test_names_stand_for_numbers_in_lines_alone(caplog):
    Path("names.txt").write_bytes("\ufeffcat\r\n\r\n7\r\n".encode())
    nodes = [buffer("x", [2], "int8", names="names.txt"), {"allocate": "y", "view": "x"}]
    pipeline = write(Path.cwd(), {"version": 1, "inputs": ["x"], "outputs": ["x", "y"], "nodes": nodes})
    run(pipeline, "-i", source := arrays({"a": [2, 0], "b": [1, -1]}), "-o", "x=r.jsonl", "-o", "y=r.jsonl")
    assert [(it["x"], it["y"]) for it in lines("r.jsonl")] == [(["7", "cat"], [2, 0]), (["", -1], [1, -1])]
    assert "-1, which has no name" in caplog.text
    run(pipeline, "-i", source, "-o", "x=x.npy")
    assert np.load("x.npy").tolist() == [[2, 0], [1, -1]]


def test_lines_go_to_stdout_and_the_summary_does_not():
    done = command("run", passing([1]), "-i", arrays({"a": [3]}), "-o", "y=-.jsonl", "--backend", "cpu")
    assert json.loads(done.stdout) == {"item": 0, "source": "in/a.npy", "y": [3]} and "1 item" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "y=y.npy", "--on-error", "skip"], "by its position"),
        (["-o", "y=-.jsonl", "--resume"], "only in a folder"),
        (["-o", "y=y.jsonl:source"], "a 'source' of its own"),
        (["-o", "y=out/*.jsonl"], "holds all the items"),
        (["-o", "y=y.jsonl", "--dump", "x=y.jsonl:y"], "goes there too"),
        (["-o", "y=-.jsonl", "--dump", "x=-"], "goes there too"),
        (["-o", "y=y.mp3"], "only read"),
        (["--on-error", "retry"], "stop or skip"),
    ],
)
def test_refused_before_any_work(flags, message):
    with pytest.raises(gpuflow.UsageError, match=message):
        run(passing([1]), "-i", arrays({"a": [3]}), *flags)
    assert sorted(os.listdir()) == ["in", "pipeline.yaml"]


@pytest.mark.parametrize("batch", [None, 3])
def test_a_bad_item_stops_a_run_until_it_is_skipped(backend, batch, caplog):
    source = arrays({str(n): [300 if n in (4, 9) else n] for n in range(10)})
    flags = passing([1], batch=batch), "-i", source, "-o", "y=y.jsonl"
    Path("y.jsonl").write_text("older")
    with pytest.raises(gpuflow.InputError, match=r"4\.npy"):
        run(*flags, backend=backend)
    assert Path("y.jsonl").read_text() == "older" and len(lines("y.jsonl.part")) == 4
    summary = run(*flags, "--resume", "--on-error", "skip", backend=backend)
    assert [(it["item"], it["source"]) for it in summary["skipped"]] == [(4, "in/4.npy"), (9, "in/9.npy")]
    assert summary["items"] == 4 and "skipped item 4: " in caplog.text
    assert [(it["item"], it["y"]) for it in lines("y.jsonl")] == [(n, [n]) for n in range(9) if n != 4]
    assert not Path("y.jsonl.part").exists()


def test_rows_and_items_that_fail_in_a_node_are_skipped_too():
    Path("steps.py").write_text("def check(x):\n    assert x[0] != 2\n")
    nodes = [
        buffer("x", [1], "uint8"),
        {"call": "check", "function": "steps.py:check", "args": ["x"]},
    ]
    pipeline = write(Path.cwd(), {"version": 1, "inputs": ["x"], "outputs": ["x"], "nodes": nodes})
    np.save("x.npy", [[1], [2], [-3], [4]])
    done = command("run", pipeline, "-i", "x=x.npy", "-o", "x=out/", "--on-error", "skip")
    assert done.returncode == 0 and "skipped: 2 items" in done.stdout and "skipped item 1" in done.stderr
    assert sorted(visible("out")) == ["000000.npy", "000003.npy"]


def test_resume_goes_on_from_the_last_whole_line():
    source = arrays({str(n): np.full(30_000, n) for n in range(3)})
    flags = passing([30_000]), "-i", source, "-o", "y=y.jsonl"
    run(*flags)
    whole = Path("y.jsonl").read_bytes()
    first = whole.index(b"\n") + 1
    for length, left in [(0, 3), (9, 3), (first - 1, 3), (first, 2), (len(whole) - 5, 1), (len(whole), 0)]:
        os.truncate("y.jsonl", length)
        assert run(*flags, "--resume")["items"] == left and Path("y.jsonl").read_bytes() == whole
    np.save("in/0a.npy", np.zeros(30_000))
    os.unlink(".y.jsonl.job")
    with pytest.raises(gpuflow.UsageError, match="needs the same inputs"):
        run(*flags, "--resume")
    with pytest.raises(gpuflow.UsageError, match="did not write"):
        run(*flags, "--dump", "x=y.jsonl", "--resume")
    assert Path("y.jsonl").read_bytes() == whole and not Path("y.jsonl.part").exists()


def test_a_killed_run_leaves_the_older_result_and_resumes():
    items = ramp(20)
    one_file_each(items)
    flags = gated(12), "-i", "x=in/", "-o", "y=y.jsonl"
    Path("y.jsonl").write_text("older")
    with started(*flags[1:]) as process:
        holder()
        wait_until(lambda: Path("y.jsonl.part").read_text().count("\n") >= 10)
        with pytest.raises(gpuflow.UsageError, match="another run is writing it"):
            run(*flags)
        process.send_signal(signal.SIGKILL)
    os.unlink("gate")
    assert Path("y.jsonl").read_text() == "older" and run(*flags, "--resume")["items"] <= 10
    assert [it["y"] for it in lines("y.jsonl")] == (4 * np.array(items)).tolist()


def test_each_sample_has_its_count_and_a_bad_one_fails_alone(backend):
    code = "__global__ void twice(const int* n, int* m) { m[threadIdx.x] = 2 * n[threadIdx.x]; }"
    pipeline = load(
        *(buffer(name, [3], "int32") for name in "nm"),
        buffer("x", [3, 6, 2], count="n", init=5),
        buffer("y", [3, 6, 2], count="m", pad_to=[1, 4, 4]),
        {"copy": "pass", "from": "x", "to": "y"},
        {"kernel": "twice", "code": code, "grid": [1], "block": [3], "args": ["n", "m"]},
        batch=True, inputs=["x"], outputs=["y"],
    )  # fmt: skip
    given = [np.full((length, 2), length, np.uint32) for length in (3, 4, 0, 1, 2)]
    with pipeline.compile(backend) as executor:
        outcomes = list(executor.stream(({"x": x} for x in given), errors="return"))
    assert "'m' says that 'y' has 8 rows" in str(outcomes.pop(1))
    for outcome, x in zip(outcomes, [given[0], *given[2:]], strict=True):
        assert_same(outcome["y"], np.concatenate([x, 0 * x]))


def test_a_scalar_cannot_count_the_rows_of_each_sample():
    with pytest.raises(gpuflow.SpecError, match=r"int32\[3\] is needed.*batch: \{count"):
        load(buffer("n", [], "int32"), buffer("x", [3, 6], count="n"), batch=True, inputs=["x"])
