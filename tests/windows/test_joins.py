"""With enough margin, a joined result is the statement on the whole."""

import itertools
import os
from fractions import Fraction
from math import ceil
from pathlib import Path

import numpy as np
import pytest
from pyarrow import csv, parquet

import gpuflow
from gpuflow import InputError, SpecError, UsageError
from gpuflow.data import boxes
from gpuflow.data.sinks import joining
from gpuflow.data.sources import windows
from tests.media.support import lines
from tests.support import buffer, load, visible, write
from tests.windows.support import MODES, noise, passing, process, saved, through, write_wav

RATIOS = [Fraction(1), Fraction(1), Fraction(1, 2), Fraction(1, 3), Fraction(2), Fraction(3), Fraction(3, 2)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUFLOW_TEST_SEEDS", 10))))
def test_seeded_sizes_margins_and_ratios(backend, seed, monkeypatch):
    """Each element is a weighted sum of the farthest corners that its margins reach."""
    random = np.random.default_rng(seed)
    axes, edge = seed % 3 + 1, list(MODES)[random.integers(3)]
    ratios = [RATIOS[it] for it in random.integers(len(RATIOS), size=axes)]
    steps = [it.denominator * int(random.integers(2, 5)) for it in ratios]
    margins = [int(random.integers(0, 4)) * it.denominator ** (it.numerator > 1) for it in ratios]
    # A result of the size of a piece with its margins is taken for a slip.
    margins = [it + 2 * (4 * it == step) for it, step in zip(margins, steps, strict=True)]
    rest, batch = [2] * int(random.integers(2)), [None, 3, 7][random.integers(3)]
    lead, sizes = [batch] * bool(batch), [int(step * it) for step, it in zip(steps, ratios, strict=True)]
    for module, name in ((boxes, "_MAPPED_BYTES"), (windows, "_RUN_BYTES"), (joining, "_STRIP_BYTES")):
        monkeypatch.setattr(module, name, int(random.choice([1, 1000, 1 << 20])))

    def statement(x, lengths, prefix):
        """As text for the pipeline, or as values."""
        terms = []
        for weight, corner in enumerate(itertools.product((0, 2), repeat=axes), 1):
            index = [
                f"arange({n}){'[:' + ', None' * (axes - 1 - axis) + ']'} * {it.denominator} // {it.numerator}"
                f" + {side * margin}"
                for axis, (n, it, side, margin) in enumerate(
                    zip(lengths, ratios, corner, margins, strict=True)
                )
            ]
            terms.append(f"{weight} * {x}[{prefix}{', '.join(index)}]")
        return " + ".join(terms)

    pipeline = load(
        buffer(
            "x",
            [*lead, *(step + 2 * margin for step, margin in zip(steps, margins, strict=True)), *rest],
            "int32",
            window={"margin": margins, "edge": edge},
        ),
        buffer("y", [*lead, *sizes, *rest], "int32", join="x"),
        {"compute": "sum", "do": f"y = {statement('x', sizes, ':, ' * bool(batch))}"},
        inputs=["x"],
        outputs=["y"],
        batch=bool(batch),
    )
    shapes = [[1] * axes, steps, [2 * it for it in steps], *random.integers(1, 30, (5, axes)).tolist()]
    wholes = {f"f{number}": noise(*shape, *rest, seed=number) for number, shape in enumerate(shapes)}
    summary = process(pipeline, saved(**wholes), "out/", backend, device=[0] * (1 + seed % 2))
    for name, whole in wholes.items():
        padded = np.pad(whole, [(it, it) for it in margins] + [(0, 0)] * len(rest), MODES[edge])
        lengths = [ceil(n * it) for n, it in zip(whole.shape, ratios, strict=False)]
        expected = eval(statement("x", lengths, ""), {"x": padded, "arange": np.arange})
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), expected, name)
    assert summary["items"] == sum(np.prod(-(-np.array(it) // steps)) for it in shapes)


@pytest.mark.parametrize("edge", MODES)
@pytest.mark.parametrize("source", ["x.npy", "x.wav"])
def test_what_a_piece_holds(backend, edge, source):
    pipeline = load(
        buffer("n", [2], "int32"),
        buffer("at", [2], "int64"),
        buffer("x", [2, 10], "int16", window={"margin": 3, "edge": edge}, count="n", position="at"),
        {"compute": "copy", "do": "y = x[:, arange(10)]\nlength = n.copy()\nplace = at.copy()"},
        inputs=["x"],
        outputs=["y", "length", "place"],
        batch=True,
    )
    np.save("x.npy", whole := np.arange(1, 10, dtype=np.int16))
    write_wav("x.wav", whole, 8)
    process(pipeline, source, "y.jsonl", backend)
    padded, found = np.pad(whole, (3, 6), MODES[edge]).tolist(), lines("y.jsonl")
    assert [it["y"] for it in found] == [padded[at : at + 10] for at in (0, 4, 8)]
    assert [(it["start"], it["place"], it["length"]) for it in found] == [(0, 0, 10), (4, 4, 8), (8, 8, 4)]
    assert [it.get("time") for it in found] == ([0, 0.5, 1] if source == "x.wav" else [None] * 3)
    assert {it["source"] for it in found} == {source}


@pytest.mark.parametrize("place", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_tiles_say_where_they_start(place):
    pipeline = load(
        buffer("at", [2], "int64"),
        buffer("x", [4, 3], "int32", window={"margin": [0, 0]}, position="at"),
        buffer("y", [4, 3], "int32", join="x"),
        {"compute": "copy", "do": "y = x\nrow = at[0]\ncolumn = at[1]"},
        inputs=["x"],
        outputs=["y", "row", "column"],
    )
    np.save("x.npy", whole := noise(5, 7))
    process(pipeline, "x.npy", ["y=y.npy", place])
    np.testing.assert_array_equal(np.load("y.npy"), whole)
    starts = [list(it) for it in itertools.product((0, 4), (0, 3, 6))]
    if place.endswith("jsonl"):
        rows = lines(place)
    else:
        rows = (csv.read_csv if place.endswith("csv") else parquet.read_table)(place).to_pylist()
    assert [str(it["start"]) for it in rows] == list(map(str, starts))
    assert [[it["row"], it["column"]] for it in rows] == starts


def pair():
    return load(
        buffer("x", [4], "int32", window=True),
        buffer("coarse", [2], "int32", window=True),
        buffer("gain", [], "int32"),
        buffer("y", [4], "int32", join="x"),
        {"compute": "mix", "do": "y = x * gain + coarse[arange(4) // 2]"},
        inputs=["gain", "x", "coarse"],
        outputs=["y"],
    )


def test_inputs_go_together_file_by_file():
    fine, coarse = (
        {"a": noise(10), "b": noise(3), "c": noise(9)},
        {"a": noise(5), "b": noise(9), "c": noise(5)},
    )
    sources = {"x": saved(**fine), "coarse": saved("low", **coarse), "gain": saved("gains", a=1, b=2, c=3)}
    with pytest.raises(InputError, match=r"low/b.npy: it is not of the extent of .*in/b.npy"):
        process(pair(), sources, "out/")
    assert len(process(pair(), sources, "out/", on_error="skip")["skipped"]) == 1
    assert visible("out") == ["a.npy", "c.npy"]
    np.testing.assert_array_equal(np.load("out/c.npy"), 3 * fine["c"] + coarse["c"].repeat(2)[:9])
    # One file goes with each of a folder's.
    process(pair(), {"x": "in/[ac].npy", "coarse": "low/a.npy", "gain": "gains/b.npy"}, "same/")
    np.testing.assert_array_equal(np.load("same/c.npy"), 2 * fine["c"] + coarse["a"].repeat(2)[:9])
    np.save("rows.npy", [1, 2, 3])
    with pytest.raises(UsageError, match="'gain' takes one item, or a folder"):
        process(pair(), sources | {"gain": "rows.npy"}, "out/")


@pytest.mark.parametrize("save", [np.save, write_wav])
def test_a_shorter_partner_is_not_filled_up(save):
    nodes = [buffer(it, [8], "int16", window=True) for it in "ab"]
    pipeline = load(*nodes, {"compute": "add", "do": "y = a + b"}, inputs=["a", "b"], outputs=["y"])
    sources = {it: f"{it}.{'npy' if save is np.save else 'wav'}" for it in "ab"}
    save(sources["a"], np.arange(24)), save(sources["b"], np.arange(23))
    with pytest.raises(InputError, match="not of the extent"):
        process(pipeline, sources, "y.jsonl")
    save(sources["b"], np.arange(24))
    assert process(pipeline, sources, "y.jsonl")["items"] == 3


def test_hints():
    def hints(rate, fit):
        return load(
            buffer("x", [8], "float32", window=True, sample_rate=8000),
            buffer("photo", [4, 4, 3], "uint8", fit={"mode": "letterbox", "size": "size"}),
            buffer("size", [2], "int32"),
            buffer("y", [2], "float32", join="x", sample_rate=rate),
            {"compute": "work", "do": f"y = x[::4]\nback = restore(photo, size, (9, 9), '{fit}')"},
            inputs=["x", "photo"],
            outputs=["y", "back"],
        ).program.hints

    fit, speed = hints(8000, "stretch")
    assert "fitted by 'letterbox'" in fit and "has 2,000 samples for each second" in speed
    assert not hints(2000, "letterbox")


def test_a_joined_row_is_of_a_whole_file():
    process(passing([4]), saved(a=np.arange(5), b=np.arange(2)), "y.jsonl")
    assert lines("y.jsonl") == [
        {"item": 0, "source": "in/a.npy", "y": [0, 1, 2, 3, 4]},
        {"item": 1, "source": "in/b.npy", "y": [0, 1]},
    ]
    process(passing([4]), "in", "y.parquet")
    assert parquet.read_table("y.parquet").to_pylist() == lines("y.jsonl")


def levels():
    return load(
        buffer("x", [4], "int32", window=True),
        buffer("y", [4], "int32", join="x"),
        {"compute": "copy", "do": "y = x\ntop = x.max()"},
        inputs=["x"],
        outputs=["y", "top"],
    )


def test_joined_results_beside_those_of_pieces():
    np.save("x.npy", np.arange(6))
    process(levels(), "x.npy", "all.npz")
    assert {name: it.tolist() for name, it in np.load("all.npz").items()} == {"y": [*range(6)], "top": [3, 5]}
    with pytest.raises(UsageError, match="only one of them is joined"):
        process(levels(), "x.npy", {"y": "all.jsonl", "top": "all.jsonl"})
    with pytest.raises(
        UsageError, match=r"a joined result of its own size; use a folder, such as 'out/\*.npy'"
    ):
        process(levels(), saved(a=[1], b=[2]), {"y": "y.npy"})


def test_items_counts_pieces_or_joined_files():
    saved(a=np.arange(9), b=np.arange(9), c=np.arange(9))
    assert process(levels(), "in", {"top": "top.jsonl"}, items=2)["items"] == 2
    assert process(levels(), "in", {"y": "out/"}, items=2)["items"] == 6
    assert visible("out") == ["a.npy", "b.npy"]
    assert len(through(passing([4]), "in/a.npy", items=1)) == 9


def test_a_program_gives_pieces_and_a_short_sound_is_cut():
    write_wav("short.wav", np.array([1, 2, 3]))
    write_wav("long.wav", np.arange(5))
    with passing([4], [2], dtype="int16").compile("cpu") as executor, open("short.wav", "rb") as short:
        assert executor.run({"x": np.arange(8)})["y"].tolist() == [2, 3, 4, 5]
        assert executor.run({"x": short.read()})["y"].tolist() == [1, 2, 3, 0]
        with open("long.wav", "rb") as long, pytest.raises(InputError, match="`process` cut sounds"):
            executor.run({"x": long.read()})
        with pytest.raises(InputError, match="only `gpuflow run` and `process` cut files"):
            executor.run({"x": np.arange(20)})


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (
            {"window": {"margin": 16}},
            {},
            "a margin of 16 on both sides leaves nothing of the 32 along axis 0",
        ),
        ({"window": {"margin": [1, 1]}}, {}, "cuts 2 axes, and an item is only"),
        ({"window": {"margin": -1}}, {}, "0 or more is needed"),
        ({"window": {"margin": 4}}, {"shape": [32]}, "still has their margins of 4"),
        ({"window": {"margin": 4}}, {"shape": [64]}, "still has their margins of 4"),
        (
            {"window": {"margin": 4}},
            {"shape": [20]},
            "advance by 24 between margins of 4, and that ratio does not fit",
        ),
        ({"window": True}, {"shape": [31]}, "that ratio does not fit"),
        ({"window": True}, {"shape": []}, "give it axes of length 1"),
        ({"window": True}, {"join": True}, "the name of the input that has the 'window'"),
        ({}, {}, "'x' is none; give it one"),
        ({"window": True}, {"count": "n"}, "'join' or 'count', and not both"),
        ({"window": True}, {"window": True}, "'window' is for inputs"),
        ({"window": True, "position": "n"}, {}, r"'n' is int32\[\], but int64\[\] is needed"),
        ({"window": True, "size": "n"}, {}, "'size' is for outputs"),
    ],
)
def test_check_refuses(x, y, message):
    nodes = [
        buffer("x", [32], "int32") | x,
        buffer("y", [32], "int32", join="x") | y,
        buffer("n", [], "int32"),
    ]
    spec = {
        "version": 1,
        "nodes": [*nodes, {"copy": "fill", "to": "y", "fill": 0}],
        "inputs": ["x"],
        "outputs": ["y"],
    }
    with pytest.raises(SpecError, match=message) as caught:
        gpuflow.load(write(Path.cwd(), spec))
    assert caught.value.location.line > 2
