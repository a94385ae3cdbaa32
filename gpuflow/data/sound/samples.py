"""A file's sound with the rate, channels and dtype of its port."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpuflow.data import media
from gpuflow.data.notices import notice_for_port
from gpuflow.data.pieces import only_piece
from gpuflow.data.sound.frames import blocks_of
from gpuflow.data.values import Sample
from gpuflow.errors import InputError
from gpuflow.ports import Port, can_hold_sound, describe_port, subject
from gpuflow.tensor import Array, is_float

#: FFmpeg resamples no more at once.
_MOST_CHANNELS = 64


class Sound(NamedTuple):
    sample: Sample
    #: None if there are no samples.
    rate: int | None


def read(file: media.File, name: str, port: Port) -> Sound:
    """As one item. ``name`` is what a notice calls the file."""
    parts, length, rate = [np.empty((0, *port.shape[1:]), port.dtype)], 0, port.sample_rate
    room = port.window.steps[0] if port.window else port.shape[0] if port.shape else 0
    with contextlib.closing(parts_of(file, name, port)) as decoded:
        for rate, part in decoded:
            parts.append(part)
            if (length := length + len(part)) > room:
                remedy = "enlarge the buffer, or give it a `window`"
                if port.window:
                    remedy = "only `gpuflow run` and `process` cut sounds, from files of their own"
                raise InputError(
                    f"{subject(port)} is longer than the buffer's {room:,} samples, at {rate:,} a "
                    f"second; {remedy}"
                )
    if port.window:
        return Sound(only_piece(np.concatenate(parts), port), rate)
    if length < room and not port.counted:
        raise InputError(
            f"{subject(port)} has {length:,} samples, and the buffer {room:,}; "
            "give the buffer a `count` to take shorter files"
        )
    return Sound(Sample(np.concatenate(parts)), rate)


def parts_of(file: media.File, name: str, port: Port) -> Generator[tuple[int, Array], None, None]:
    """All of it, from start to end. Each part comes with the rate, which is the same for all."""
    if not can_hold_sound(port) or (port.window and len(port.window.steps) > 1):
        raise InputError(
            f"{subject(port)} is audio, and the buffer is {describe_port(port)}; audio needs [samples] or "
            "[samples, channels] (under `batch`, after the batch axis) of floats, int16 or int32"
            + ", with a window that cuts only the samples"
            * bool(port.window)
        )
    rate, is_complex = port.sample_rate, port.dtype.kind == "c"
    real = replace(port, shape=(*port.shape, 2), dtype=np.finfo(port.dtype).dtype) if is_complex else port
    with contextlib.closing(blocks_of(file, name, port)) as blocks:
        for own, alike in itertools.groupby(blocks, lambda it: it.rate):
            if (rate := rate or own) != own and not port.sample_rate:
                raise InputError(
                    f"its rate changes from {rate:,} to {own:,} samples a second; "
                    "give the buffer a `sample_rate`"
                )
            mixed = (_with_channels(it.samples, real, is_complex) for it in alike)
            for part in mixed if own == rate else _resampled(mixed, own, rate):
                yield rate, _quantised(part, real).view(port.dtype).reshape(len(part), *port.shape[1:])


def as_channels(samples: Array) -> Array:
    """Samples x channels."""
    real = samples.view(samples.real.dtype) if samples.dtype.kind == "c" else samples
    return real.reshape(len(samples), math.prod(samples.shape[1:]) * samples.itemsize // real.itemsize)


def rate_of(file: media.File, name: str, port: Port) -> int | None:
    """That of its first samples."""
    with contextlib.closing(blocks_of(file, name, port)) as blocks:
        return next((it.rate for it in blocks), None)


def _with_channels(samples: Array, port: Port, is_complex: bool) -> Array:
    found, wanted = samples.shape[1], port.shape[1] if port.shape[1:] else 1
    if is_complex and found == 1:
        return np.pad(samples, ((0, 0), (0, 1)))
    if found > wanted == 1:
        notice_for_port(port, "mono", f"{subject(port)} has {found} channels, which are averaged")
        return np.asarray(functools.reduce(np.add, samples.T.astype(np.float64))[:, None] / found)
    if found not in (1, wanted):
        raise InputError(f"{subject(port)} has {found} channels, and the buffer {wanted}")
    return np.broadcast_to(samples, (len(samples), wanted))


def _resampled(pieces: Iterable[Array], own: int, rate: int) -> Iterator[Array]:
    av = media.pyav()
    resamplers: dict[int, Any] = {}
    # Little goes in at a time where much comes out, so that a sound that is too long is refused early.
    step = max(1, (own << 20) // rate)

    def frame_of(samples: Array) -> Any:
        packed = np.ascontiguousarray(samples, np.float64).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(packed, "dbl", f"{samples.shape[1]}C")
        frame.sample_rate = own
        return frame

    def joined(groups: list[list[Any]]) -> Iterator[Array]:
        for frames in zip(*groups, strict=True):
            yield np.hstack([it.to_ndarray().reshape(it.samples, -1) for it in frames])

    try:
        for piece in (it[start : start + step] for it in pieces for start in range(0, len(it), step)):
            firsts = range(0, piece.shape[1], _MOST_CHANNELS)
            resamplers = resamplers or {first: av.AudioResampler(rate=rate) for first in firsts}
            yield from joined(
                [it.resample(frame_of(piece[:, at : at + _MOST_CHANNELS])) for at, it in resamplers.items()]
            )
        yield from joined([it.resample(None) for it in resamplers.values()])
    except av.FFmpegError as error:
        raise InputError(f"it cannot be resampled from {own:,} to {rate:,} ({error.strerror})") from None


def _quantised(samples: Array, port: Port) -> Array:
    if is_float(port.dtype):
        with np.errstate(over="ignore"):
            result = np.ascontiguousarray(samples, port.dtype)
        if np.isfinite(result).all():
            return result
        lost = np.isfinite(samples) & ~np.isfinite(result)
    else:
        samples = samples.astype(np.float64)
        full, lost = 2.0 ** (8 * port.dtype.itemsize - 1), np.isnan(samples)
        if (abs(samples) > 1).any():
            message = f"{subject(port)} goes beyond full scale, and is clipped to fit {port.dtype.name}"
            notice_for_port(port, "clipped", message)
        result = np.rint(np.where(lost, 0, samples).clip(-1, 1 - 1 / full) * full).astype(port.dtype)
    if lost.any():
        raise InputError(
            f"{subject(port)} has the value {samples[lost][0]}, which does not fit {port.dtype.name}"
        )
    return result
