"""Parquet files and tar shards as sources."""

import decimal
import io
import os
import subprocess
import sys
import tarfile
import threading
import wave
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow import InputError
from gpuflow.backends.copier.files import FileReader
from gpuflow.data.values import Encoded
from tests.media.support import folder_of, photo
from tests.support import write
from tests.tables.support import parquet, passing, reading, results, shard
from tests.text.support import lines, pairs_of, process, sentences, summed, summing

pa = pytest.importorskip("pyarrow")


@pytest.mark.parametrize(
    ("column", "shape", "keys", "expected"),
    [
        (pa.array([1, None, 300, 4]), [], {}, [1, None, None, 4]),
        (pa.array([True, False]), [1], {}, [[1], [0]]),
        (pa.array([decimal.Decimal(7), decimal.Decimal("0.5")]), [], {}, [7, None]),
        (pa.array(["3", "x"]).dictionary_encode(), [], {}, [3, None]),
        (pa.array([[1, 2], [3], None, [4, None], [5, 6]]), [2], {}, [[1, 2], None, None, None, [5, 6]]),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)), [2], {}, [[1, 2], [3, 4]]),
        (
            pa.array([[1], [], [1, 2, 3], [4, 5]], pa.large_list(pa.int8())),
            [2],
            {"count": "n"},
            [[1], [], None, [4, 5]],
        ),
        (pa.array([[[1], [2]], [[3, 4], []], [[5], [6]]]), [2, 1], {}, [[[1], [2]], None, [[5], [6]]]),
    ],
)
def test_numbers_and_lists_and_the_rows_that_do_not_fit(column, shape, keys, expected, backend):
    source = parquet("in.parquet", {"x": column})
    found = results(passing(shape, "uint8", **keys), source, on_error="skip", backend=backend)
    assert {it["item"]: it["x"] for it in found} == {
        at: it for at, it in enumerate(expected) if it is not None
    }


def test_the_only_column_that_suits_is_taken_and_a_null_text_fails():
    source = parquet("in.parquet", {"id": [1, 2, 3], "body": ["the cat", None, ""]}, row_group_size=2)
    summary = process(reading(), source, "out.jsonl", on_error="skip")
    assert [it["tokens"] for it in lines()] == [2, 0]
    assert "in.parquet: row 1: 'body' is null" in summary["skipped"][0]["error"]
    Path(source).write_bytes(Path(source).read_bytes()[:-20])
    with pytest.raises(InputError, match="damaged, or is no Parquet"):
        process(reading(), source, "out.jsonl")


def test_numbers_take_no_python_for_a_row():
    calls = []
    for rows in (1000, 1000, 100_000):
        column = pa.FixedSizeListArray.from_arrays(np.arange(2.0 * rows), 2)
        source, spec = parquet("in.parquet", {"id": np.arange(rows), "x": column}), passing([2], batch=50_000)
        counts = [0]

        def count(*event, counts=counts):
            counts[0] += 1

        threading.setprofile(count), sys.setprofile(count)
        try:
            process(spec, source, "out.parquet", keep="id")
        finally:
            threading.setprofile(None), sys.setprofile(None)
        calls += counts
    assert calls[2] < calls[1] + 30_000


PEAK = """
import sys, gpuflow
from gpuflow.data import background
from gpuflow.data.sinks.arrow import formats
background._QUEUE_BYTES = formats._GROUP_BYTES = 4 << 20  # so that the smaller run fills them too
gpuflow.load("pipeline.yaml").process(sys.argv[1], sys.argv[2], backend="cpu", keep="*")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_memory_is_the_same_at_ten_times_the_rows(suffix):
    """In one row group; and the first text, which is very long, is alone in its bucket."""
    write(Path.cwd(), summing((8, 64), "4096 // length", truncate=True))
    peaks = []
    for rows in (40_000, 400_000):
        columns = {
            "text": ["dog " * 500_000] + ["cat"] * rows,
            "filling": [os.urandom(200).hex() for _ in range(rows + 1)],
        }
        if suffix == ".csv":
            pytest.importorskip("pyarrow.csv").write_csv(pa.table(columns), "in.csv")
        else:
            parquet("in.parquet", columns, row_group_size=rows + 1)
        done = subprocess.run(
            [sys.executable, "-c", PEAK, f"in{suffix}", f"out{suffix}"], capture_output=True, check=True
        )
        peaks.append(int(done.stdout) >> 10)
    assert peaks[1] < peaks[0] + 100, peaks


def test_photos_from_a_column_or_a_shard_are_those_from_a_folder(backend):
    photos = {f"{number:03}.jpg": photo(40 + number, 30, number) for number in range(300)}
    photos["007.jpg"] = photos["007.jpg"][:200]
    spec = passing([4, 4, 3], "uint8", fit="stretch")
    expected = [
        (it["item"], it["x"]) for it in results(spec, folder_of(photos), on_error="skip", backend=backend)
    ]
    members = {
        key: it for name, data in photos.items() for key, it in ((name, data), (name[:3] + ".cls", b"1"))
    }
    files = [{"bytes": data, "path": name} for name, data in photos.items()]
    for source in (
        parquet("plain.parquet", {"name": list(photos), "data": list(photos.values())}),
        parquet("hub.parquet", {"image": files, "label": range(300)}),
        shard("in.tar", members),
        shard("in.tar.gz", members, "w:gz") + ":jpg",
    ):
        summary = process(spec, source, "out.jsonl", on_error="skip", backend=backend)
        assert [(it["item"], it["x"]) for it in lines()] == expected and len(expected) == 299
        assert any(it in summary["skipped"][0]["error"] for it in (": row 7: ", ": 007: "))


def test_a_cell_with_only_a_path_opens_no_file():
    Path("a.jpg").write_bytes(photo(8, 8))
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    for column in (pa.array([{"bytes": None, "path": "a.jpg"}], kind), ["a.jpg"]):
        with pytest.raises(InputError, match=r"row 0: 'x' is .*a\.jpg"):
            process(passing([8, 8, 3], "uint8"), parquet("in.parquet", {"x": column}), "out.jsonl")


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_shard_has_a_row_for_each_stem_in_every_kind_of_tar(kind):
    stems = ["./a", "deep/" * 24 + "b", "v1.0/é"]
    np.save(array := io.BytesIO(), np.float32([1, 2]))
    members = {"._a.txt": b"junk"}
    for number, stem in enumerate(stems):
        members |= {
            f"{stem}.TXT": b"cat " * number,
            f"{stem}.cls": b"%d" % number,
            f"{stem}.x.npy": array.getvalue(),
        }
    source = shard("in.tar", members, format=kind)
    found = results(reading(), source, keep="__key__,cls")
    assert [(it["__key__"], it["cls"], it["tokens"]) for it in found] == [
        (stem.removeprefix("./"), str(number), number) for number, stem in enumerate(stems)
    ]
    assert [it["x"] for it in results(passing(), f"{source}:cls")] == [0, 1, 2]
    assert [it["x"] for it in results(passing([2]), source)] == [[1, 2]] * 3
    assert sorted(it for it in os.listdir() if it[0] != ".") == ["in.tar", "out.jsonl", "tokenizer.json"]


def test_a_shard_of_sounds_has_one_rate():
    pytest.importorskip("av")

    def sound(rate):
        with wave.open(data := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes(np.int16([1, 2, 3]).tobytes())
        return data.getvalue()

    source = shard("in.tar", {"a.wav": sound(8000), "b.wav": sound(16000), "c.wav": sound(8000)})
    summary = process(passing([8], "int16", count="n"), source, "out.jsonl", on_error="skip")
    assert [it["x"] for it in lines()] == [[1, 2, 3]] * 2 and "16,000" in summary["skipped"][0]["error"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: 150 * 1024 + 600], "damaged or truncated"),
        (lambda data: data[: 150 * 1024], "damaged or truncated"),
        (lambda data: data[: 150 * 1024] + b"x" + data[150 * 1024 + 1 :], "damaged from byte 153,600"),
        (lambda data: data + data, "goes on behind its end"),
        (lambda data: b"hello" * 200, "is no tar archive"),
    ],
)
def test_a_damaged_shard_loses_no_row_in_silence(change, message):
    source = Path(shard("in.tar", {f"{n}.txt": b"cat" for n in range(200)}, format=tarfile.GNU_FORMAT))
    source.write_bytes(change(source.read_bytes()))
    with pytest.raises(InputError, match=message):
        process(reading(), source, "out.jsonl", on_error="skip")


def test_a_member_that_is_too_large_missing_or_a_link_fails_its_row():
    huge, link = tarfile.TarInfo("a.txt"), tarfile.TarInfo("b.txt")
    huge.size, link.type, link.linkname = 1 << 34, tarfile.SYMTYPE, "/etc/passwd"
    rest = Path(shard("rest.tar", {"c.cls": b"1", "d.txt": b"cat"})).read_bytes()
    with open("in.tar", "wb") as file:
        file.write(huge.tobuf(tarfile.GNU_FORMAT))
        file.seek(huge.size, os.SEEK_CUR)
        file.write(link.tobuf() + rest)
    skipped = process(reading(), "in.tar", "out.jsonl", on_error="skip")["skipped"]
    for failure, cause in zip(skipped, ("over the limit of 256 MiB", "is a link", "missing"), strict=True):
        assert cause in failure["error"]
    assert lines() == [{"item": 3, "tokens": 1}]


def test_map_takes_a_column_of_arrow_and_names_a_text_that_is_missing():
    column = pytest.importorskip("pyarrow").chunked_array([["the cat"], ["dog"]])
    with gpuflow.load(reading()).compile("cpu") as executor:
        assert executor.map({"text": column})["tokens"].tolist() == [2, 1]
        with pytest.raises(InputError, match="is nan; expected a text"):
            executor.map({"text": ["cat", float("nan")]})


def test_a_pair_comes_from_two_columns():
    spec, first, second = summing(pair=True, truncate=True), sentences(9), sentences(9, seed=1)
    source = parquet("in.parquet", {"a": first, "b": second, "both": list(zip(first, second, strict=True))})
    for key in ("a,b", "both"):
        assert pairs_of(results(spec, f"{source}:{key}")) == summed(list(zip(first, second, strict=True)))
    for key in ("", ":a"):
        with pytest.raises(InputError, match="takes a pair of texts; name two"):
            process(spec, source + key, "out.jsonl")


def test_neighbouring_views_are_copied_together_and_keep_their_content():
    arrays = [np.random.default_rng(seed).integers(0, 256, 3 << 20, np.uint8) for seed in range(2)]
    files = [Encoded(it.data[at : at + 999], "", at) for it in arrays for at in (5, 1004, 2 << 20)]
    reader = FileReader(np.empty)
    reader.read([Encoded(bytes(3 << 20), "makes room")])
    places = reader.read(files[:2] + files[3:])
    assert [reader.data[start : start + size] for start, size in places] == [
        it.data for it in files[:2] + files[3:]
    ]
    places = reader.read(files[3:] + files[:2])
    assert [reader.data[start : start + size] for start, size in places] == [
        it.data for it in files[3:] + files[:2]
    ]
