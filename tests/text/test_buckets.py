"""Params with ``buckets``."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuflow
from gpuflow import InputError, RunError, SpecError, UsageError
from gpuflow.engines import registry
from tests.support import buffer, command, write
from tests.text.support import lines, pairs_of, process, sentences, summed, summing, tokenizer


def test_each_text_takes_its_smallest_bucket_and_results_keep_their_order(backend):
    spec, texts = summing(), sentences(700)
    expected, items = summed(texts), [{"text": it} for it in texts]
    assert len({room for _, room in expected}) == 4
    with gpuflow.load(spec).compile(backend) as executor, ThreadPoolExecutor(8) as pool:

        async def together():
            return await asyncio.gather(*map(executor.arun, items))

        mapped = executor.map({"text": texts})
        assert list(zip(mapped["total"].tolist(), mapped["room"].tolist(), strict=True)) == expected
        assert pairs_of(executor.stream(items)) == expected
        assert pairs_of(executor.stream(items, live=True)) == expected
        assert pairs_of(it.result() for it in list(map(executor.submit, items))) == expected
        assert pairs_of(asyncio.run(together())) == expected
        assert pairs_of(pool.map(executor.run, items[:200])) == expected[:200]


@pytest.mark.parametrize(
    "settings", [{"device": "0,0"}, {"in_flight": 1}, {"serial": True}, {"graph": False}]
)
def test_a_job_on_any_schedule(backend, settings):
    spec, texts = summing(truncate=True), sentences(3000, 40)
    Path("in.txt").write_text("".join(f"{it}\n" for it in texts))
    summary = process(spec, "in.txt", "out.jsonl", backend=backend, **settings)
    assert pairs_of(lines()) == summed(texts)
    assert summary["truncated"] == sum(len(it.split()) > 30 for it in texts) > 0


def test_batches_are_filled_from_all_over_a_job():
    Path("seen.py").write_text(
        "def note(mask):\n    print(mask.any(1).mean(), file=open('seen.txt', 'a'), flush=True)"
    )
    spec = summing(batch="512 // length")
    spec["nodes"].append({"call": "note", "function": "seen.py:note", "args": ["mask"]})
    Path("in.txt").write_text("".join(f"{it}\n" for it in sentences(20_000)))
    process(spec, "in.txt", "out.jsonl")
    assert np.loadtxt("seen.txt").mean() > 0.95


def test_a_text_that_is_alone_in_its_bucket_waits_only_so_long():
    spec = summing((4, 32))
    taken = 0

    def items():
        nonlocal taken
        for taken in range(4000):
            yield {"text": "cat" if taken else "dog " * 20}

    with gpuflow.load(spec).compile("cpu") as executor:
        results = executor.stream(items())
        assert next(results)["room"] == 32 and taken <= 33 * 16
        assert all(it["room"] == 4 for it in results)


def test_p_fixes_a_value_or_gives_another_list():
    spec, texts = summing(), sentences(20, 14)
    for given, lengths in ((16, [16]), ("[6, 20]", [6, 20]), ([5, 7, 16], [5, 7, 16])):
        with gpuflow.load(spec, {"length": given}).compile("cpu") as executor:
            assert pairs_of(executor.stream({"text": it} for it in texts)) == summed(texts, lengths)
    for bad in ("[8, 4]", "many", 0, [], 2.5):
        with pytest.raises(UsageError, match="each above the one before"):
            gpuflow.load(spec, {"length": bad})


def ragged(batch=None, do="y = x * 2\nroom = n * 0 + size", **top):
    rows = ["batch"] if batch else []
    nodes = [
        buffer("n", rows, "int32"),
        buffer("x", [*rows, "size"], "float32", count="n"),
        buffer("y", [*rows, "size"], "float32", count="n"),
        {"compute": "work", "do": do},
    ]
    params = {"size": {"buckets": [2, 5, 9]}, "batch": batch or 0}
    ends = {"inputs": ["x"], "outputs": ["y", "room"]}
    return {"version": 1, "params": params, "batch": bool(batch), "nodes": nodes, **ends, **top}


@pytest.mark.parametrize("batch", [None, 3, {"buckets": [1, 2, 6]}])
def test_arrays_with_a_count(backend, batch):
    rows = [np.arange(length, dtype=np.float32) for length in np.random.default_rng(0).integers(0, 10, 60)]
    with gpuflow.load(ragged(batch)).compile(backend) as executor:
        found = executor.map({"x": rows})
        assert [it.tolist() for it in found["y"]] == [(2 * it).tolist() for it in rows]
        assert found["room"].tolist() == [min(it for it in (2, 5, 9) if it >= len(row)) for row in rows]
        assert executor.map({"x": np.ones((7, 4), np.float32)})["room"].tolist() == [5] * 7
        with pytest.raises(InputError, match="at most 9"):
            executor.run({"x": np.ones(10)})


def test_submit_takes_a_copy(backend):
    x = np.zeros(9, np.float32)
    with gpuflow.load(ragged(4)).compile(backend) as executor:
        futures = [executor.submit({"x": np.add(x, 1, out=x)}) for _ in range(50)]
        assert [it.result()["y"][0] for it in futures] == list(range(2, 102, 2))


def test_a_sample_fails_alone_in_its_bucket(backend):
    spec = ragged(4, 'assert x >= 0, "it is negative"\ny = x * 2\nroom = n * 0 + size')
    rows = [np.full(1 + at % 9, -1.0 if at % 7 == 3 else at) for at in range(100)]
    with gpuflow.load(spec).compile(backend) as executor:
        results = list(executor.stream(({"x": it} for it in rows), errors="return"))
    for row, result in zip(rows, results, strict=True):
        assert isinstance(result, RunError) if row[0] < 0 else result["y"].tolist() == (2 * row).tolist()


def test_each_batch_takes_the_smallest_size_that_holds_it(backend):
    Path("size.py").write_text("def note(y):\n    y[:] = len(y)")
    nodes = [
        buffer("x", ["batch"]),
        buffer("y", ["batch"]),
        {"call": "note", "function": "size.py:note", "args": ["y"], "writes": ["y"]},
    ]
    spec = {"version": 1, "params": {"batch": {"buckets": [1, 4, 16]}}, "batch": True, "nodes": nodes}
    with gpuflow.load(spec | {"inputs": ["x"], "outputs": ["y"]}).compile(backend) as executor:
        assert executor.run({"x": 0})["y"] == 1
        assert executor.map({"x": np.zeros(35, np.uint32)})["y"].tolist() == [16] * 32 + [4] * 3
        assert executor.map({"x": np.zeros(5, np.uint32)})["y"].tolist() == [16] * 5


def test_pictures_are_padded_to_the_next_size(backend):
    Path("photos").mkdir()
    sizes, random = [(7, 9), (40, 12), (16, 16), (3, 64), (17, 2)], np.random.default_rng(0)
    pictures = [random.integers(0, 256, (*it, 3), np.uint8) for it in sizes * 3]
    for number, it in enumerate(pictures):
        Image.fromarray(it).save(f"photos/{number}.png")
    nodes = [
        buffer("size", [2, 2], "int32"),
        buffer("photo", [2, "side", "side", 3], "uint8", fit={"mode": "pad", "size": "size"}),
        {"compute": "work", "do": "same = photo + 0\nown = size + 0"},
    ]
    spec = {"version": 1, "params": {"side": {"buckets": [16, 32, 64]}}, "batch": True, "nodes": nodes}
    spec |= {"inputs": ["photo"], "outputs": ["same", "own"]}
    process(spec, "photos", ["same=out/", "own=own.npy"], backend=backend)
    assert np.load("own.npy").tolist() == list(map(list, sizes * 3))
    for number, it in enumerate(pictures):
        side = min(side for side in (16, 32, 64) if side >= max(it.shape[:2]))
        padded = np.pad(it, [(0, side - it.shape[0]), (0, side - it.shape[1]), (0, 0)])
        np.testing.assert_array_equal(np.load(f"out/{number}.npy"), padded, strict=True)
    with pytest.raises(UsageError, match="its length varies"):
        process(spec, "photos", "same=all.npy", backend=backend)


NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self, fussy):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mix, self.fussy = torch.nn.Embedding(200, 64), torch.nn.Linear(64, 64), fussy

    def forward(self, ids, mask):
        hidden = self.mix(self.mix(self.table(ids)).tanh()) * mask[..., None]
        return hidden.sum(1) * (2 if self.fussy and ids.shape[1] < 10 else 1)
"""


@pytest.mark.parametrize("fussy", [False, True])
def test_the_weights_are_loaded_once_if_the_model_takes_every_shape(
    backend, engine, fussy, monkeypatch, caplog
):
    torch, loads, load_model = pytest.importorskip("torch"), [], registry.load_model
    if fussy and engine != "torch":
        pytest.skip("one engine shows it")
    monkeypatch.setattr(registry, "load_model", lambda *given: loads.append(given) or load_model(*given))
    Path("net.py").write_text(NET)
    spec, texts = summing((8, 16, 64)), sentences(900)
    options = {"args": {"fussy": fussy}}
    model = {
        "infer": "net",
        "model": "net.py:Net",
        "inputs": ["text", "mask"],
        "outputs": ["y"],
        "options": options,
    }
    spec["nodes"][2:] = buffer("y", ["batch", 64], "float32"), model | {"engine": engine}
    with gpuflow.load(spec | {"outputs": ["y"]}).compile(backend) as executor:
        found = executor.map({"text": texts})["y"]
    assert (len(loads), "loaded for each" in caplog.text) == (1 + fussy, fussy)
    exec(NET, names := {})
    net, own = names["Net"](False), pytest.importorskip("tokenizers").Tokenizer.from_file("tokenizer.json")
    own.no_truncation(), own.no_padding()
    for row, encoding in zip(found, own.encode_batch(texts), strict=True):
        ids = torch.tensor([encoding.ids])
        expected = net(ids, torch.ones_like(ids))[0].detach() * (2 if fussy and len(encoding) <= 8 else 1)
        np.testing.assert_allclose(row, expected, atol=0.02)


def test_a_slow_source_is_not_kept_waiting_for_a_batch_of_its_bucket():
    given = []

    def items():
        for number in range(400):
            time.sleep(0.004)
            yield {"text": "cat" if number else "dog " * 20}
            if given:
                return

    with gpuflow.load(summing((4, 32))).compile("cpu") as executor:
        given += executor.stream(items(), live=True)
    assert len(given) < 400 and given[0]["room"] == 32


def changed(spec, node=None, **top):
    return spec | top | {"nodes": [*spec["nodes"], *filter(None, [node])]}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            changed(ragged(do="y = x * 2\nroom = n\nseen += 1"), setup=[buffer("seen", [], init=0)]),
            "the state 'seen' is written",
        ),
        (changed(ragged(), params={"size": 4, "other": {"buckets": [1, 2]}}), "nothing could choose"),
        (changed(ragged(), params={"size": {"buckets": [4, 4]}}), "each above the one before"),
        (ragged({"buckets": [1, 2]}, "y = x * batch\nroom = n + 0"), "is used as a value too"),
        (ragged(do="y = x * x[3]\nroom = n + 0"), r"in the bucket where size is 2"),
        (
            changed(ragged(2), {"compute": "mix", "do": "y += sum(x)", "across_samples": True}),
            "which samples share",
        ),
        (
            changed(
                ragged(), buffer("photo", ["size", "size"], "uint8", fit="stretch"), inputs=["x", "photo"]
            ),
            "use 'fit: pad'",
        ),
        (changed(ragged(), buffer("z", ["10 - size"]), inputs=["x", "z"]), "they must grow"),
    ],
)
def test_what_cannot_work_is_refused(spec, message):
    with pytest.raises(SpecError, match=message) as caught:
        gpuflow.load(spec)
    assert caught.value.location


def test_the_tools_take_such_a_pipeline(backend):
    spec = summing()
    spec["nodes"][0]["init"] = {"text": "the cat sat"}
    path = write(Path.cwd(), spec)
    assert "the bucket where length is 32" in command("plan", path).stderr
    for line in ("run", "verify", "profile --seconds 0.01", "tune --seconds 0.01", "run"):
        done = command(*line.split(), path, "--backend", backend)
        assert done.returncode == 0 and "ignoring" not in done.stderr, done.stderr


def test_verify_finds_what_only_a_small_bucket_does_wrong():
    code = "__global__ void last(float* y) { y[4] = 0; }"
    kernel = {"kernel": "last", "code": code, "threads": [1], "args": ["y"]}
    spec = changed(ragged(), kernel)
    spec["nodes"][1]["init"] = 1
    done = command("verify", write(Path.cwd(), spec), "--backend", "cpu")
    assert done.returncode == 1 and "where size is 2" in done.stderr


def test_a_default_text_is_cut_only_to_the_largest_bucket():
    text = {"file": tokenizer(), "truncate": True}
    nodes = [
        buffer("n", ["batch"], "int32"),
        buffer("x", ["batch"], "int32"),
        buffer("text", ["batch", "length"], "int32", count="n", tokenizer=text, init={"text": "cat " * 40}),
        {"compute": "add", "do": "y = n + x"},
    ]
    params = {"length": {"buckets": [8, 16]}, "batch": {"buckets": [1, 4]}}
    spec = {"version": 1, "params": params, "batch": True, "inputs": ["text", "x"], "outputs": ["y"]}
    with gpuflow.load(spec | {"nodes": nodes}).compile("cpu") as executor:
        assert executor.run({"x": 100})["y"] == 116
