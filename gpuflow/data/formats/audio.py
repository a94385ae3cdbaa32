"""Audio files: one item each, of samples or of samples x channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from gpuflow.data import media
from gpuflow.data.formats.base import Contents, Format, InMemory, Stored
from gpuflow.data.sound.samples import as_channels, read
from gpuflow.errors import RunError
from gpuflow.ports import Port, can_hold_sound
from gpuflow.tensor import Array, describe

#: By the dtype of a sample: FFmpeg's name for it, and the codec of a WAV.
_FORMS = {
    "int16": ("s16", "pcm_s16le"), "int32": ("s32", "pcm_s32le"),
    "float32": ("flt", "pcm_f32le"), "float64": ("dbl", "pcm_f64le"),
}  # fmt: skip
_MOST_CHANNELS = {"wav": 64, "flac": 8}
_FLAC_BITS, _FLAC_MOST_RATE = 24, (1 << 20) - 1


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    samples = read(path, str(path), port).sample.array
    return InMemory(path, samples.shape, samples.dtype, array=samples)  # only decoding tells its length


def _write(form: str, file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    av, ((shape, port, chunks),) = media.pyav(), arrays.values()

    def prepared(chunk: bytes | memoryview) -> Array:
        samples = as_channels(np.frombuffer(chunk, port.dtype).reshape(-1, *shape[1:]))
        if samples.dtype.name not in _FORMS:
            samples = samples.astype(np.float32)
        return _for_flac(samples, port) if form == "flac" else samples

    empty = prepared(b"")
    (kind, codec), layout = (
        _FORMS[empty.dtype.name],
        f"{empty.shape[1]}c" if empty.shape[1] < 3 else f"{empty.shape[1]}C",
    )
    try:
        with av.open(
            file, "w", form, container_options={"rf64": "auto"} if form == "wav" else {}
        ) as container:
            stream = container.add_stream(
                "flac" if form == "flac" else codec, port.sample_rate, format=kind, layout=layout
            )
            container.start_encoding()
            for samples in map(prepared, filter(len, chunks)):
                frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), kind, stream.layout)
                frame.sample_rate = port.sample_rate
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from None


def _for_flac(samples: Array, port: Port) -> Array:
    """Floats become whole numbers, in the upper bits of 32."""
    if samples.dtype.kind != "f":
        return samples
    if (beyond := ~(abs(samples) <= 1)).any():
        raise RunError(
            f"'{port.name}' has the value {samples[beyond][0]}, and FLAC holds only -1 to 1; write "
            ".wav, or clip it"
        )
    full = 1 << _FLAC_BITS - 1
    return np.asarray(np.rint(samples * full).clip(-full, full - 1).astype(np.int32) << 32 - _FLAC_BITS)


def _objection(form: str, port: Port, suffix: str) -> str | None:
    if not form:
        return f"{suffix} is only read; use .wav or .flac"
    if not (can_hold_sound(port) and 0 < math.prod(port.shape[1:]) <= _MOST_CHANNELS[form]):
        return (
            f"it is {describe(port.shape, port.dtype)}, and {suffix} takes [samples] or [samples, at most "
            f"{_MOST_CHANNELS[form]} channels] of floats, int16 or int32; use .npy"
        )
    if not port.sample_rate:
        return "sound needs a rate; give the buffer a `sample_rate`"
    if form == "flac" and (port.dtype == np.int32 or port.sample_rate > _FLAC_MOST_RATE):
        return f"FLAC holds at most {_FLAC_BITS} bits, and {_FLAC_MOST_RATE:,} samples a second; use .wav"
    media.pyav()
    return None


def _format_for(form: str) -> Format:
    write, objection = functools.partial(_write, form), functools.partial(_objection, form)
    return Format(_inspect, write, objection=objection, holds_many=False, keeps_dtype=False)


WAV, FLAC, OTHER = map(_format_for, ("wav", "flac", ""))
