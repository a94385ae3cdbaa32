import contextlib

import pytest

from tests.server.support import doubling, serving, spec
from tests.support import buffer
from tests.text import support as texts

DTYPES = "bool uint8 int16 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 float8_e5m2".split()  # noqa: SIM905


def pipelines():
    colours = [
        buffer("photo", [4, 32, 32, 3], "uint8", fit="crop"),
        buffer("strongest", [4], "int32", names=["red", "green", "blue"]),
        {"compute": "look", "do": "colour = photo.mean((1, 2))\nstrongest = argmax(colour, 1)"},
    ]
    sound = [
        buffer("length", [2], "int32"),
        buffer("sound", [2, 4000], "float32", count="length", sample_rate=8000),
        {"compute": "hear", "do": "loudest = abs(sound).max(1)"},
    ]
    echo = [
        buffer("length", [4], "int32"),
        buffer(
            "text", [4, 12], "int32", count="length", tokenizer={"file": texts.tokenizer(), "pair": False}
        ),
    ]
    kinds = [buffer(f"a_{it}", [2], it, init=0) for it in DTYPES] + [buffer("noise", [], "float32", init=7)]
    names = [it["allocate"] for it in kinds]
    return [
        doubling(),
        spec("colours", colours, ["photo"], ["colour", "strongest"]),
        spec("sound", sound, ["sound"], ["loudest", "sound"]),
        spec("echo", echo, ["text"], ["text"]),
        spec("kinds", kinds, names, names, batch=False),
        texts.summing() | {"name": "words"},
    ]


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    """One server for each back end, which many tests share."""
    servers = {}

    def on(backend):
        if backend not in servers:
            with contextlib.chdir(folder := tmp_path_factory.mktemp("server")):
                specs = pipelines()
            flags = "--grpc-port", 0, "--workers", 2, "--max-body", "8MiB", "--max-pixels", 1_000_000
            servers[backend] = stack.enter_context(serving(folder, specs, *flags, backend=backend))
            servers[backend].folder = folder
        return servers[backend]

    with contextlib.ExitStack() as stack:
        yield on


@pytest.fixture
def server(started, backend):
    return started(backend)
