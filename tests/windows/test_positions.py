import os
from pathlib import Path

import numpy as np
import pytest
import tifffile

from gpuflow import SpecError
from tests.media.support import clip, lines
from tests.support import buffer, load, write
from tests.windows.support import noise, process, saved


def spec(shape, dtype="uint8", batch=None, **keys):
    lead = [batch] * bool(batch)
    nodes = [
        buffer("at", lead, "int64"),
        buffer("x", [*lead, *shape], dtype, position="at", init=0, **keys),
        {"compute": "tell", "do": "place = at.copy()"},
    ]
    return {"nodes": nodes, "inputs": ["x"], "outputs": ["place"], "batch": bool(batch)}


def placing(*arguments, **keys):
    top = spec(*arguments, **keys)
    return load(*top.pop("nodes"), **top)


def places(pipeline, source, backend="cpu", **flags):
    process(pipeline, source, "found.jsonl", backend, **flags)
    return [it["place"] for it in lines("found.jsonl")]


@pytest.mark.parametrize("batch", [None, 4])
def test_rows_and_files(backend, batch):
    pipeline = placing([], batch=batch)
    np.save("x.npy", noise(70))
    assert places(pipeline, "x.npy", backend) == list(range(70))
    assert places(pipeline, saved(a=1, b=2), backend) == [0, 0]
    os.mkdir("tables")
    for name, rows in (("a", 3), ("b", 6)):
        Path(f"tables/{name}.csv").write_text("x\n" + "1\n" * rows)
    assert places(pipeline, "tables", backend) == [*range(3), *range(6)]
    with pipeline.compile(backend) as executor:
        assert executor.map({"x": noise(6)})["place"].tolist() == list(range(6))
        assert executor.map({"x": noise(2), "at": [5, 9]})["place"].tolist() == [5, 9]
        assert [it["place"] for it in executor.stream([{"x": 1}, {"x": 1}, {"x": 1, "at": 0}])] == [0, 1, 0]
        assert (executor.run({"x": 1})["place"], executor.submit({"x": 1, "at": 7}).result()["place"]) == (
            0,
            7,
        )


def test_pages():
    os.mkdir("in")
    for name in "ab":
        tifffile.imwrite(f"in/{name}.tif", noise(5, 8, 8, dtype="uint8"))
    assert places(placing([8, 8], batch=2), "in", every=2) == [0, 2, 4] * 2


def test_each_clip_starts_afresh(backend):
    os.mkdir("in")
    for name, frames in (("a", 3), ("b", 2)):
        clip(f"in/{name}.mp4", frames)
    pipeline = load(
        buffer("at", [], "int64"),
        buffer("x", [16, 16, 3], "uint8", position="at", fit="stretch"),
        buffer("place", [], "int32", init=0),
        {"if": "at == 0", "nodes": [{"compute": "reset", "do": "place = 0"}]},
        {"compute": "count", "do": "place += 10"},
        inputs=["x"],
        outputs=["place"],
    )
    assert places(pipeline, "in", backend) == [10, 20, 30, 10, 20]


def test_a_used_pipeline_gets_its_callers():
    inner = write(Path.cwd(), {"version": 1} | spec([]), "inner.yaml")
    use = {"use": "inner", "pipeline": str(inner), "inputs": ["twice"], "outputs": ["place"]}
    nodes = [{"compute": "double", "do": "twice = x * 2"}, use]
    np.save("x.npy", noise(3))
    top = {"inputs": ["x"], "outputs": ["place"]}
    assert places(load(*spec([])["nodes"][:2], *nodes, **top), "x.npy") == [0, 1, 2]
    with pytest.raises(
        SpecError, match="has a 'position', so give one to the input that its data comes from"
    ):
        load(buffer("x", [], "uint8"), *nodes, **top)


def test_with_buckets():
    top = spec(["n"], batch=2, count="used")
    pipeline = load(buffer("used", [2], "int32"), *top.pop("nodes"), params={"n": {"buckets": [2, 4]}}, **top)
    Path("x.jsonl").write_text("".join(f'{{"x": {[1] * n}}}\n' for n in (1, 4, 2, 3, 1)))
    assert places(pipeline, "x.jsonl") == list(range(5))
