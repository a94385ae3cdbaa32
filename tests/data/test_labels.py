"""The files of ``names``."""

import json
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow.data.sinks.numbers import as_texts
from gpuflow.nodes.kinds.labels import read_names
from gpuflow.ports import Port
from tests.media.support import lines, run
from tests.support import buffer, write

ANIMALS = ("otter", "grey heron", "pike")


def names_in(text, name="labels.txt"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_names(Path(name))


@pytest.mark.parametrize("name", ["labels.json", "labels.txt"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value",
    [ANIMALS, {2: "pike", 0: "otter", 1: "grey heron"}, {"layers": 3, "id2label": dict(enumerate(ANIMALS))}],
)
def test_json(value, indent, name):
    assert names_in("\ufeff" + json.dumps(value, indent=indent), name) == ANIMALS


def test_a_number_that_an_object_leaves_out_stays_a_number(caplog):
    Path("labels.json").write_text(json.dumps({1: "otter", 3: ""}))
    np.save("x.npy", np.uint8([0, 1, 2, 3, 4]))
    spec = {
        "version": 1,
        "inputs": ["y"],
        "outputs": ["y"],
        "nodes": [buffer("y", [5], "uint8", names="labels.json")],
    }
    run(write(Path.cwd(), spec), "-i", "x.npy", "-o", "y.jsonl")
    assert lines("y.jsonl")[0]["y"] == [0, "otter", 2, "", 4] and "0, which has no name" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        " otter \r\n\tgrey heron\xa0\r\npike",
        "otter\rgrey heron\rpike\r  \r",
        "otter\r\r\ngrey heron\r\r\npike",
    ],
)
def test_spaces_around_a_name_are_dropped(text):
    assert names_in(text) == ANIMALS


@pytest.mark.parametrize(
    "names",
    [
        ("[PAD]", "[UNK]", ",", ";", " ", "a"),
        ("{", '"', "'", "[", "}"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("0", "1", "2"),
        ("#", "##ing", "-", "="),
        ("class 0", "class 1", "class 2"),
        ("1 star", "2 stars", "3 stars", "4 stars", "5 stars"),
        ("20 km/h", "30 km/h", "stop"),
        ("0-9", "10-19", "20-29"),
    ],
)
def test_lines_that_only_look_like_more(names):
    assert names_in("\n".join(names)) == names


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        *[
            ("a.txt", f"0{it}otter\n1{it}heron\n", "has numbered lines")
            for it in (" ", ": ", ",", "\t", " - ")
        ],
        ("a.txt", "1. otter\n2. heron\n4. pike\n", "has numbered lines"),
        ("a.txt", "otter 0\nheron 1\n", "has numbered lines"),
        ("a.txt", "id name\n0 otter\n1 heron\n", "has numbered lines"),
        ("a.txt", "n01\totter\nn07\theron\n", "is a table"),
        ("a.txt", "otter,heron,pike", "is a table"),
        ("a.CSV", "name\notter\nheron\n", "is a table"),
        ("a.txt", "# animals\notter\nheron\n", "starts with a comment"),
        ("a.txt", "names = [\n 'otter',\n 'heron'\n]", "is a program's text"),
        ("a.txt", "names:\n  - otter\n  - heron\n", "is YAML"),
        ("a.yaml", "names:\n- otter\n", "is YAML"),
        ("a.txt", "{0: 'otter',\n 1: 'heron'}", "is not valid JSON"),
        ("a.txt", "['otter',\n 'heron']", "is not valid JSON"),
        ("a.json", '{"otter": 0}', "has no 'id2label', and its key 'otter' is no number"),
        ("a.json", '{"99999999": "otter"}', "has no 'id2label', and its key '99999999' is no number"),
        ("a.json", '{"0": ["n01", "otter"]}', "has .* for 0, which is not text"),
        ("a.json", "7", "holds no list"),
        ("a.json", "[]", "is empty"),
        ("a.txt", " \n", "is empty"),
        ("a.txt", "otter".encode("utf-16-le"), "is not UTF-8"),
    ],
)
def test_another_form_is_refused_by_name(name, text, cause):
    with pytest.raises(gpuflow.SpecError, match=f"{name} {cause}"):
        names_in(text, name)


@pytest.mark.parametrize("shape", [(), (2,), (2, 3), (2, 0)])
def test_names_keep_the_shape_of_their_numbers(shape):
    names, values = (
        ("100%s", 'a "b"', "\u00e9"),
        np.arange(4 * np.prod(shape, dtype=int)).reshape(4, *shape) % 3,
    )
    texts = as_texts(values, Port("y", shape, values.dtype, names=names))
    assert texts == [json.dumps(it, ensure_ascii=False) for it in np.array(names)[values].tolist()]
