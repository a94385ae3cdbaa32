"""Parquet and CSV as destinations, ``--keep``, and resuming them."""

import csv
import datetime
import decimal
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from gpuflow import InputError, UsageError
from gpuflow.data.tables import lines as line_tables
from tests.support import buffer, visible, write
from tests.tables.support import parquet, passing, results, rows_of
from tests.text.support import lines, process, sentences, summed, summing

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
SUFFIXES = pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl"])


def read(path):
    if path.endswith(".csv"):
        with open(path, newline="") as file:
            return list(csv.DictReader(file))
    return lines(path) if path.endswith(".jsonl") else rows_of(path)


def test_every_kind_of_output_has_the_values_of_json_lines(backend):
    do = """
        half = float16(x[:, :2] / 4)
        grid = x.reshape(3, 2, 2) > 2
        wave = complex64(x[:, 0] * 1j)
        one = x[:, 0] + 0
        kind[...] = int32(x[:, 0]) % 2
        n[...] = kind + 1
        part[...] = x
    """
    nodes = [
        buffer("x", [3, 4], "float32"),
        buffer("kind", [3], "int32", names=["even", "odd"]),
        buffer("n", [3], "int32"),
        buffer("part", [3, 4], "float32", count="n"),
        {"compute": "work", "do": "\n".join(map(str.strip, do.splitlines()))},
    ]
    spec = {"version": 1, "batch": True, "inputs": ["x"], "nodes": nodes}
    spec["outputs"] = ["half", "grid", "wave", "one", "kind", "part"]
    np.save("x.npy", np.arange(7, dtype=np.float32)[:, None] + np.float32([0, 1, 2, 3]))
    for suffix in (".jsonl", ".parquet", ".csv"):
        process(spec, "x.npy", f"out{suffix}", backend=backend)
    assert rows_of("out.parquet") == lines()
    assert [
        {k: it if k == "kind" else json.loads(it) for k, it in row.items()} for row in read("out.csv")
    ] == lines()
    schema = pq.read_schema("out.parquet")
    assert schema.field("half").type == pa.list_(pa.float32(), 2)
    assert schema.field("part").type == pa.list_(pa.float32())
    assert visible() == ["out.csv", "out.jsonl", "out.parquet", "x.npy"]


def test_kept_columns_are_unchanged():
    columns = {
        "id": ["007", "1e3"],
        "big": pa.array([2**63 + 1, None], pa.uint64()),
        "small": pa.array([0.1, float("nan")], pa.float32()),
        "price": [decimal.Decimal("1.50"), None],
        "day": [datetime.date(2026, 1, 2), None],
        "tags": [["a"], []],
        "kind": pa.array(["u", "v"]).dictionary_encode(),
        "x": [1, 2],
        "item": [8, 9],
    }
    source = parquet("in.parquet", columns, row_group_size=1)
    for suffix in (".jsonl", ".parquet", ".csv"):
        process(passing(), source, f"out{suffix}", keep="*")
    found, given = pq.read_table("out.parquet"), pq.read_table(source)
    for name in columns:
        own = found[f"input.{name}" if name in ("x", "item") else name]
        assert own.type == given[name].type and repr(own.to_pylist()) == repr(given[name].to_pylist())
    first = {"item": 0, "id": "007", "big": 2**63 + 1, "small": 0.1, "price": "1.50", "day": "2026-01-02"}
    first |= {"tags": ["a"], "kind": "u", "input.x": 1, "input.item": 8, "x": 1.0}
    assert lines()[0] == first and lines()[1]["small"] is None
    assert read("out.csv")[0] == {
        key: json.dumps(it) if key == "tags" else str(it) for key, it in first.items()
    }


def test_json_values_of_changing_types_are_not_lost(monkeypatch):
    monkeypatch.setattr(line_tables, "_READ_BYTES", 16)
    rows = [{"x": 0, "late": None, "id": 1}] * 2000 + [
        {"x": 1, "late": 2.5, "id": "a", "new": {"k": [1]}}
    ] * 2
    Path("in.jsonl").write_text("".join(json.dumps(it) + "\n" for it in rows))
    assert results(passing(), "in.jsonl", keep="*")[-1]["new"] == {"k": [1]}
    process(passing(), "in.jsonl", "out.parquet", keep="*")
    found = [(it["late"], it["id"], it["new"]) for it in rows_of("out.parquet")]
    assert found == [(None, "1", None)] * 2000 + [(2.5, "a", {"k": [1]})] * 2


@pytest.mark.parametrize("rows", [1, 70_000])
def test_kept_columns_of_files_that_differ_take_the_wider_type(rows):
    Path("all").mkdir()
    first = {"x": 1, "id": np.int32(1), "stars": 9, "large": 2**53 + 1, "at": np.datetime64(1, "s")}
    second = {"x": 2, "id": 2**40, "stars": 2.5, "large": 0.5, "at": np.datetime64(2000, "us")}
    for number, row in enumerate((first, second)):
        parquet(f"all/{number}.parquet", {name: np.full(rows, it) for name, it in row.items()})
    process(passing(batch=4096), "all/", "out.parquet", keep="*")
    found = rows_of("out.parquet")
    assert [[it["id"], it["stars"], it["large"], it["at"].microsecond] for it in (found[0], found[-1])] == [
        [1, 9, str(2**53 + 1), 0],
        [2**40, 2.5, "0.5", 2000],
    ]


def test_times_that_python_cannot_hold_are_kept():
    arrow = pytest.importorskip("pyarrow")
    times = {"until": ([2**31 - 1, 0], arrow.date32()), "took": ([1, 10**10], arrow.duration("ns"))}
    source = parquet("in.parquet", {"x": [1, 2]} | {name: arrow.array(*it) for name, it in times.items()})
    never, usual = results(passing(), source, keep="until,took")
    assert str(2**31 - 1) in never["until"] and usual["until"] == "1970-01-01"
    assert (never["took"], usual["took"]) == ("PT0.000000001S", "PT10S")


def test_a_csv_runs_no_formula(caplog):
    harmless = ["-5", "+1.5e3", "-0,5", "a=b", "'=x", "007"]
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=x", "\r=x", "  =x", "-"]
    source = parquet("in.parquet", {"=note": harmless + formulas, "x": np.full(14, -5.0)})
    process(passing(), source, "out.csv", keep="=note")
    assert [it["'=note"] for it in read("out.csv")] == harmless + [f"'{it}" for it in formulas]
    assert {it["x"] for it in read("out.csv")} == {"-5.0"} and caplog.text.count("an apostrophe") == 1


@SUFFIXES
def test_a_killed_run_resumes_to_the_same_rows(suffix, backend):
    spec, texts = summing(), sentences(6000)
    texts[17] = texts[5555] = None
    Path("gate.py").write_text(
        "import os, time\nseen = 0\ndef hold(total):\n    global seen\n    seen += 1\n"
        "    while seen > 1200 and os.path.exists('closed'):\n        time.sleep(0.05)"
    )
    spec["nodes"].append({"call": "hold", "function": "gate.py:hold", "args": ["total"]})
    path = write(Path.cwd(), spec)
    source = parquet(
        "in.parquet", {"id": [f"{n:05}" for n in range(6000)], "text": texts}, row_group_size=700
    )
    process(path, source, f"whole{suffix}", keep="id", on_error="skip", backend=backend)
    assert [int(it["total"]) for it in read(f"whole{suffix}")] == [
        it for it, _ in summed(list(filter(lambda it: it is not None, texts)))
    ]

    Path("closed").touch()
    flags = ["-i", source, "-o", f"out{suffix}", "--keep", "id", "--on-error", "skip", "--backend", backend]
    with subprocess.Popen([sys.executable, "-m", "gpuflow", "run", path, *flags]) as running:
        part, due = Path(f"out{suffix}.part"), time.monotonic() + 120
        while not (part.exists() and part.stat().st_size > 30_000):
            assert running.poll() is None and time.monotonic() < due
            time.sleep(0.01)
        running.send_signal(signal.SIGKILL)
    Path("closed").unlink()
    os.truncate(part, part.stat().st_size - 5)
    summary = process(path, source, f"out{suffix}", keep="id", on_error="skip", resume=True, backend=backend)
    assert 0 < summary["resumed"] < 6000 and not part.exists()
    assert read(f"out{suffix}") == read(f"whole{suffix}")


@SUFFIXES
def test_resume_follows_a_folder_of_files(suffix):
    Path("in").mkdir()
    for name in "bdf":
        np.save(f"in/{name}.npy", ord(name))
    process(passing(dtype="int64"), "in", place := f"out{suffix}")
    for name in "ace":
        np.save(f"in/{name}.npy", ord(name))
    Path("in/d.npy").unlink()
    assert process(passing(dtype="int64"), "in", place, resume=True)["resumed"] == 2
    found = [(int(it["item"]), it["source"], int(it["x"])) for it in read(place)]
    assert found == [(at, f"in/{name}.npy", ord(name)) for at, name in enumerate("abcef")]
    Path(f"{place}.stale").rename(f"stale{suffix}")
    assert [it["source"] for it in read(f"stale{suffix}")] == ["in/d.npy"]


@SUFFIXES
@pytest.mark.parametrize("kind", [".parquet", ".csv"])
def test_resume_runs_only_the_new_or_changed_tables(suffix, kind):
    def save(number, values):
        path = Path(f"in/{number}{kind}")
        parquet(path, {"x": values}) if kind == ".parquet" else path.write_text(
            "\n".join(map(str, ["x", *values]))
        )

    def resumed(**flags):
        count = process(passing(dtype="int64"), "in", f"out{suffix}", resume=True, keep="x", **flags)[
            "resumed"
        ]
        assert all(it["x"] == it["input.x"] or kind == ".csv" for it in read(f"out{suffix}"))
        return count, [int(it["x"]) for it in read(f"out{suffix}")]

    Path("in").mkdir()
    save(1, [1, 2, 3]), save(2, [4, 5])
    assert resumed() == (0, [1, 2, 3, 4, 5])
    save(3, [6, 7])
    assert resumed() == (5, [1, 2, 3, 4, 5, 6, 7])
    save(2, [40])
    assert resumed() == (3, [1, 2, 3, 40, 6, 7])
    with pytest.raises(UsageError, match="--keep was x, and is not given"):
        process(passing(dtype="int64"), "in", f"out{suffix}", resume=True)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_failed_run_leaves_the_older_file_and_its_own_rows(suffix):
    Path(place := f"out{suffix}").write_text("older")
    source = parquet("in.parquet", {"x": [1, 2, 3, 4, 5, None, 7]})
    with pytest.raises(InputError, match=r"row 5: .*\(in item 5\)"):
        process(passing(), source, place)
    assert Path(place).read_text() == "older"
    assert process(passing(), source, place, resume=True, on_error="skip")["resumed"] == 5
    assert [float(it["x"]) for it in read(place)] == [1, 2, 3, 4, 5, 7]
    Path(place).write_text("older")
    with pytest.raises(UsageError, match="--resume"):
        process(passing(), source, place, resume=True)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_table_with_no_rows_gives_one_with_none(suffix):
    process(passing([2]), parquet("in.parquet", {"x": pa.array([], pa.list_(pa.int8()))}), f"out{suffix}")
    assert read(f"out{suffix}") == []
