"""Audio files: one item each, of samples or of samples x channels."""

from __future__ import annotations

from pathlib import Path
from typing import NoReturn

from gpuflow.data.formats.base import Format, InMemory, Stored
from gpuflow.data.sound.samples import read
from gpuflow.ports import Port


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    samples = read(path, str(path), port).samples
    return InMemory(path, samples.shape, samples.dtype, array=samples)  # only decoding tells its length


def _write(*arguments: object) -> NoReturn:
    raise AssertionError("the objection keeps every output from audio")


FORMAT = Format(
    _inspect,
    _write,
    objection=lambda port, suffix: "audio is only read; use .npy",
    holds_many=False,
)
