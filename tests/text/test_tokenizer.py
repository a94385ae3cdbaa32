"""``tokenizer`` on inputs and outputs, against the library's own padding and truncation."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow import InputError, SpecError
from tests.support import buffer, command, load, write
from tests.text.support import (
    PAD,
    VOCABULARY,
    by_the_library,
    lines,
    process,
    sentences,
    showing,
    tokenizer,
)

TEXTS = ["the cat", "", "Привет 你好", ("good dog", "ran"), "   ", "a\x00b\n\tc", ("", ""), "the [PAD]", "😀"]


def assert_shows(result, text, length=12):
    wanted = by_the_library(text, length)
    gap = length - len(wanted)
    assert result["ids"].tolist() == wanted.ids + [PAD] * gap
    assert result["real"].tolist() == wanted.attention_mask + [0] * gap
    assert result["kinds"].tolist() == wanted.type_ids + [0] * gap


@pytest.mark.parametrize("batch", [0, 4])
def test_every_way_in_gives_the_librarys_tokens(backend, batch):
    items = [{"text": it} for it in TEXTS]
    with gpuflow.load(showing(batch=batch)).compile(backend) as executor:

        async def together():
            return await asyncio.gather(*map(executor.arun, items))

        mapped = executor.map({"text": TEXTS})
        for results in (
            map(executor.run, items),
            executor.stream(items),
            executor.stream(items, live=True),
            [it.result() for it in list(map(executor.submit, items))],
            asyncio.run(together()),
            [{name: it[row] for name, it in mapped.items()} for row in range(len(TEXTS))],
        ):
            for result, text in zip(results, TEXTS, strict=True):
                assert_shows(result, text)
        assert_shows(executor.run({"text": "привет".encode()}), "привет")
        assert_shows(executor.run({"text": ["cat", "dog"]}), ("cat", "dog"))
        assert executor.map({"text": np.array(["cat", "dog"])})["ids"][:, 1].tolist() == [6, 7]
        assert executor.map({"text": []})["ids"].shape == (0, 12)


def test_ids_are_taken_too_with_or_without_their_padding(backend):
    tokenizer()
    ids = by_the_library("the cat").ids
    np.save("ids.npy", padded := np.array([ids + [PAD] * 8] * 5))
    with gpuflow.load(showing()).compile(backend) as executor:
        for given in (ids, np.array(ids), padded[0]):
            assert_shows(executor.run({"text": given}), "the cat")
    process(showing(), "ids.npy", "real=real.npy", backend=backend)
    assert np.load("real.npy").sum(1).tolist() == [4] * 5


@pytest.mark.parametrize("length", [8, 9])
def test_truncation_is_the_librarys_and_is_counted(length):
    some = [" ".join(["cat", "dog", "on"] * 4000)[:size] for size in (0, 7, 11, 15, 24, 60, 400, 900)]
    hard = [
        "cat" + " " * 5000 + "dog on " * 9,
        "x" * 5000 + " cat",
        "你好" * 2000,
        "[CLS] " * 500,
        "cat" + " " * 999,
    ]
    texts = [*some, *hard, *((one, other) for one in some for other in some), ("cat", hard[0])]
    with gpuflow.load(showing(length, truncate=True)).compile("cpu") as executor:
        for result, text in zip(executor.stream({"text": it} for it in texts), texts, strict=True):
            assert_shows(result, text, length)
        assert executor.truncated == sum(len(by_the_library(it)) > length for it in texts)


def test_a_bad_text_fails_alone(backend):
    bad = {
        "has 14 tokens, and the buffer has room for 12": "cat " * 12,
        "not valid Unicode": "\ud800",
        "is not UTF-8": b"caf\xe9",
        "expected a text": None,
        "takes a text or a pair": ["a", "b", "c"],
        "over the limit of 16,777,216": "a" * (2**24 + 1),
    }
    items = [{"text": it} for text in bad.values() for it in ("the cat", text)]
    with gpuflow.load(showing()).compile(backend) as executor:
        futures = list(map(executor.submit, items))
        for results in (
            list(executor.stream(items, errors="return")),
            [it.exception() or it.result() for it in futures],
        ):
            for good, error, message in zip(results[::2], results[1::2], bad, strict=True):
                assert_shows(good, "the cat")
                assert isinstance(error, InputError) and message in str(error)
        with pytest.raises(InputError, match=r"room for 12.*in sample 2"):
            executor.map({"text": ["cat", "dog", "cat " * 12, "on"]})


def test_prefix_pair_and_lowercase():
    with gpuflow.load(showing(prefix="query: ")).compile("cpu") as executor:
        assert_shows(executor.run({"text": "cat"}), "query: cat")
        assert_shows(executor.run({"text": ("cat", "dog")}), ("query: cat", "dog"))
    with (
        gpuflow.load(showing(pair=True)).compile("cpu") as executor,
        pytest.raises(InputError, match="a pair is"),
    ):
        executor.run({"text": "cat"})
    cased = tokenizer("cased.json", normalizer=None)
    for lowercase, word in ((False, "[UNK]"), (True, "cat")):
        with gpuflow.load(showing(file=cased, lowercase=lowercase)).compile("cpu") as executor:
            assert VOCABULARY[executor.run({"text": "CAT"})["ids"][1]] == word


def test_the_token_that_pads_is_found_by_its_name():
    with gpuflow.load(showing(file=tokenizer("plain.json", padding=None))).compile("cpu") as executor:
        assert_shows(executor.run({"text": "cat"}), "cat")


def echo(**top):
    nodes = [
        buffer("n", [3], "int32"),
        buffer("text", [3, 40], "int32", count="n", tokenizer=tokenizer(), init={"text": "good dog"}),
        buffer("said", [3, 40], "int32", count="n", tokenizer="tokenizer.json"),
        {"compute": "copy", "do": "said[...] = text"},
    ]
    return {"version": 1, "batch": True, "inputs": ["text"], "outputs": ["said"], "nodes": nodes, **top}


def test_an_output_is_text_in_python_and_in_tables(backend):
    parquet = pytest.importorskip("pyarrow.parquet")
    texts = sentences(7)
    with gpuflow.load(echo()).compile(backend) as executor:
        items = [{"text": it} for it in texts]
        assert executor.map({"text": texts})["said"] == texts
        assert [it["said"] for it in executor.stream(items)] == texts
        assert [executor.submit(it).result()["said"] for it in items] == texts
        assert executor.run()["said"] == "good dog"
    Path("in.txt").write_text("".join(f"{it}\n" for it in texts))
    for place in ("out.jsonl", "out.parquet", "out/"):
        process(echo(), "in.txt", place, backend=backend)
    assert [it["said"] for it in lines()] == parquet.read_table("out.parquet")["said"].to_pylist() == texts
    assert np.load("out/000001.npy").tolist() == by_the_library(texts[1]).ids


@pytest.mark.parametrize(("said", "status"), [("good dog", 0), ("bad dog", 1)])
def test_a_reference_may_give_text(said, status):
    Path("reference.py").write_text(
        f"def said(text, n):\n    assert len(text) == n == 4\n    return {said!r}"
    )
    path = write(Path.cwd(), echo(expect={"said": {"reference": "reference.py:said"}}))
    for verb in ("run", "verify"):
        done = command(verb, path, "--backend", "cpu")
        assert done.returncode == status and ("not 'bad dog'" in done.stderr) == status, done.stderr


def test_a_used_pipeline_gets_its_callers_mask_and_types(backend):
    write(Path.cwd(), showing(), "inner.yaml")
    use = {"use": "inner", "pipeline": "inner.yaml", "inputs": ["text"], "outputs": ["ids", "real", "kinds"]}
    whole = showing()
    with gpuflow.load(whole | {"nodes": [*whole["nodes"][:3], use]}).compile(backend) as executor:
        for text in TEXTS:
            assert_shows(executor.run({"text": text}), text)
    bare = [buffer("text", [4, 12], "int32", tokenizer="tokenizer.json"), use]
    with gpuflow.load(whole | {"nodes": bare}).compile(backend) as executor:
        assert_shows(executor.run({"text": "the cat"}), "the cat")
    Path("other.json").write_text(Path("tokenizer.json").read_text().replace('"cat"', '"cow"'))
    bare[0]["tokenizer"] = "other.json"
    with pytest.raises(SpecError, match="come from another tokenizer"):
        gpuflow.load(whole | {"nodes": bare})


@pytest.mark.parametrize(
    ("shape", "dtype", "keys", "message"),
    [
        ([8], "float32", {}, "is for integers"),
        ([2, 8], "int32", {}, r"of \[length\]"),
        ([8], "int8", {}, "too many for int8"),
        ([2], "int32", {}, "adds 2 tokens"),
        ([8], "int32", {"mask": "short"}, "like: text"),
        ([8], "int32", {"mask": "same", "types": "same"}, "a buffer of its own"),
        ([8], "int32", {"mask": "masc"}, "unknown buffer 'masc'"),
        ([8], "int32", {"file": "bad.json"}, "no tokenizer.json that tokenizers can read"),
        ([8], "int32", {"file": "none.json"}, "there is no file"),
    ],
)
def test_what_is_wrong_is_told_by_check(shape, dtype, keys, message):
    Path("bad.json").write_text("{}")
    nodes = (
        buffer("short", [4]),
        buffer("same"),
        buffer("text", shape, dtype, tokenizer={"file": tokenizer(), **keys}),
    )
    with pytest.raises(SpecError, match=message) as caught:
        load(*nodes, inputs=["text"], outputs=["text"])
    assert "tokenizer" in str(caught.value.location)
