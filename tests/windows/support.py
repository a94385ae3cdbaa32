"""Pipelines with a window, and what they must give on a whole array."""

import wave
from pathlib import Path

import numpy as np

from tests.support import buffer, load

MODES = {"zeros": "constant", "edge": "edge", "reflect": "reflect"}


def passing(
    steps, margins=None, rest=(), dtype="int32", batch=None, edge="zeros", check=None, out=None, **keys
):
    """It joins its input again. ``check`` is asserted of each piece ``x``."""
    margins, lead = margins or [0] * len(steps), [batch] * bool(batch)
    shape = [step + 2 * margin for step, margin in zip(steps, margins, strict=True)]
    core = ", ".join([":"] * len(lead) + [f"{m}:{m + s}" for s, m in zip(steps, margins, strict=True)])
    return load(
        buffer("x", [*lead, *shape, *rest], dtype, window={"margin": margins, "edge": edge}, **keys),
        buffer("y", [*lead, *steps, *rest], dtype, join="x", **(out or {})),
        {"compute": "cut", "do": f'assert {check}, "no good"\n' * bool(check) + f"y = x[{core}]"},
        inputs=["x"],
        outputs=["y"],
        batch=bool(batch),
    )


def process(pipeline, source, place, backend="cpu", **flags):
    return pipeline.process(source, place, backend=backend, **flags)


def through(pipeline, source, **flags):
    process(pipeline, source, "y.npy", **flags)
    return np.load("y.npy")


def saved(folder="in", **arrays):
    Path(folder).mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(Path(folder, name), array)
    return folder


def noise(*shape, dtype="int32", seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 200, shape).astype(dtype)


def write_wav(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
