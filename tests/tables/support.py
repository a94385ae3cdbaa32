import io
import tarfile

import pytest

from tests.support import buffer
from tests.text.support import lines, process, tokenizer


def passing(shape=(), dtype="float64", batch=4, **keys):
    """Gives its input ``x`` back."""
    nodes = [buffer("x", [batch, *shape], dtype, **keys), buffer("n", [batch], "int32")]
    return {
        "version": 1,
        "batch": True,
        "inputs": ["x"],
        "outputs": ["x"],
        "nodes": nodes[: 1 + ("count" in keys)],
    }


def reading():
    """Gives the number of tokens in its input ``text``."""
    nodes = [
        buffer("n", [4], "int32"),
        buffer("text", [4, 64], "int32", count="n", tokenizer={"file": tokenizer(), "truncate": True}),
        {"compute": "count", "do": "tokens = n - 2"},
    ]
    return {"version": 1, "batch": True, "inputs": ["text"], "outputs": ["tokens"], "nodes": nodes}


def results(spec, source, **flags):
    process(spec, source, "out.jsonl", **flags)
    return lines()


def parquet(path, columns, **settings):
    arrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(arrow.table(columns), path, **settings)
    return str(path)


def rows_of(path):
    return pytest.importorskip("pyarrow.parquet").read_table(path).to_pylist()


def shard(path, members, mode="w", **settings):
    with tarfile.open(path, mode, **settings) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    return str(path)
