"""A small tokenizer in BERT's manner, and pipelines that show what it gave them."""

import json
import string
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.support import buffer

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "mat", "good", "bad", "query", "привет", "你", "好"]
LETTERS = string.ascii_lowercase + string.digits + string.punctuation
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *WORDS, *LETTERS, *(f"##{it}" for it in LETTERS)]
PAD = VOCABULARY.index("[PAD]")


def tokenizer(path="tokenizer.json", **changes):
    """Its file asks for a padding and a truncation, which must not be followed."""
    tokenizers = pytest.importorskip("tokenizers")
    ids = {word: number for number, word in enumerate(VOCABULARY)}
    made = tokenizers.BertWordPieceTokenizer(ids)
    made.enable_truncation(5)
    made.enable_padding(length=5, pad_id=PAD)
    Path(path).write_text(json.dumps(json.loads(made.to_str()) | changes))
    return str(Path(path).absolute())


def by_the_library(text, most=None, path="tokenizer.json"):
    own = pytest.importorskip("tokenizers").Tokenizer.from_file(path)
    own.no_padding()
    own.enable_truncation(most) if most else own.no_truncation()
    return own.encode(*([text] if isinstance(text, str) else text))


def sentences(count, longest=30, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(longest))) for _ in range(count)]


def showing(length=12, batch=4, **keys):
    """Its outputs are all that the input got."""
    rows = ["batch"] if batch else []
    settings = {"file": tokenizer(), "mask": "mask", "types": "types", **keys}
    nodes = [
        buffer("text", [*rows, "length"], "int32", tokenizer=settings),
        buffer("mask", [*rows, "length"], "bool"),
        buffer("types", [*rows, "length"], "int64"),
        {"compute": "show", "do": "ids = text + 0\nreal = mask + 0\nkinds = types + 0"},
    ]
    params = {"length": length, "batch": batch}
    top = {"batch": bool(batch), "inputs": ["text"], "outputs": ["ids", "real", "kinds"]}
    return {"version": 1, "params": params, "nodes": nodes, **top}


def summing(lengths=(4, 8, 16, 32), batch="64 // length", **keys):
    """A number that depends on every token and its place, and the length of the bucket that it ran in."""
    nodes = [
        buffer("text", ["batch", "length"], "int64", tokenizer={"file": tokenizer(), "mask": "mask", **keys}),
        {"allocate": "mask", "like": "text"},
        {
            "compute": "add",
            "do": "total = sum(text * mask * arange(1, length + 1), 1)\nroom = 0 * total + length",
        },
    ]
    params = {"length": {"buckets": list(lengths)}, "batch": {"expr": batch}}
    top = {"batch": True, "inputs": ["text"], "outputs": ["total", "room"]}
    return {"version": 1, "params": params, "nodes": nodes, **top}


def summed(texts, lengths=(4, 8, 16, 32)):
    """What `summing` must give."""
    own = pytest.importorskip("tokenizers").Tokenizer.from_file("tokenizer.json")
    own.no_padding()
    own.enable_truncation(lengths[-1])
    return [
        (int(np.arange(1, len(it) + 1) @ it.ids), min(room for room in lengths if room >= len(it)))
        for it in own.encode_batch(texts)
    ]


def pairs_of(results):
    return [(int(it["total"]), int(it["room"])) for it in results]


def process(spec, *arguments, params=None, backend="cpu", **flags):
    return gpuflow.load(spec, params).process(*arguments, backend=backend, **flags)


def lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]
