"""Audio files: one item each, of samples or of samples x channels."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from gpuflow.data import media
from gpuflow.data.formats.base import Format, InMemory, Stored
from gpuflow.data.notices import notice_for_port
from gpuflow.errors import InputError
from gpuflow.ports import Port, describe_port, subject
from gpuflow.tensor import Array, is_float

_WHOLE_DTYPES = ("int16", "int32")
#: Programs that write a WAV to a pipe give it a length of about this or more.
_UNKNOWN_BYTES = 0x7FFF0000


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    if (
        port.fit
        or len(port.shape) not in (1, 2)
        or not (is_float(port.dtype) or port.dtype.name in _WHOLE_DTYPES)
    ):
        raise InputError(
            f"{subject(port)} is audio, and the buffer is {describe_port(port)}; audio needs [samples] or "
            "[samples, channels] (under `batch`, after the batch axis) of floats, int16 or int32"
        )
    pieces, length = [np.empty((0, *port.shape[1:]), port.dtype)], 0
    with media.opened(path, "audio") as stream:
        for piece in _pieces(stream, port):
            pieces.append(_quantised(_with_channels(piece, port), port))
            if (length := length + len(piece)) > port.shape[0]:
                raise InputError(
                    f"{subject(port)} is longer than the buffer's {port.shape[0]:,} samples, at "
                    f"{port.sample_rate or stream.rate:,} a second; enlarge the buffer, or cut the file"
                )
    if length < port.shape[0] and not port.counted:
        raise InputError(
            f"{subject(port)} has {length:,} samples, and the buffer {port.shape[0]:,}; "
            "give the buffer a `count` to take shorter files"
        )
    samples = np.concatenate(pieces)
    return InMemory(path, samples.shape, samples.dtype, array=samples)  # only decoding tells its length


def _pieces(stream: Any, port: Port) -> Iterator[Array]:
    """Of float64 samples x channels."""
    av, decoded = media.pyav(), 0
    resampler = av.AudioResampler("dbl", rate=port.sample_rate)

    def resampled(frame: Any) -> Iterator[Array]:
        return (piece.to_ndarray().reshape(piece.samples, -1) for piece in resampler.resample(frame))

    def refuse(cause: str) -> NoReturn:
        seconds = decoded / (stream.rate or 1)
        raise InputError(f"the audio is damaged or truncated at {seconds:.3f} s ({cause})") from None

    try:
        for frame in _frames(stream, port):
            decoded += frame.samples
            yield from resampled(frame)
        yield from resampled(None)
    except (av.FFmpegError, ValueError) as error:
        refuse(getattr(error, "strerror", None) or str(error))
    if _ends_early(stream, decoded):
        refuse("it ends early")


def _frames(stream: Any, port: Port) -> Iterator[Any]:
    """MP3 files often have padding or tags among their frames."""
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except media.pyav().InvalidDataError:
            if stream.container.format.name != "mp3":
                raise
            notice_for_port(
                port, "junk", f"{stream.container.name} has parts that are not sound; they are left out"
            )


def _ends_early(stream: Any, decoded: int) -> bool:
    """Only FLAC and WAV state their exact length, and FFmpeg trims that of a WAV to what is there."""
    container = stream.container
    if container.format.name == "flac":
        return decoded < (stream.duration or 0)
    with open(container.name, "rb") as file:
        head = file.read(8)
    return head[:4] == b"RIFF" and bool(container.size < int.from_bytes(head[4:], "little") < _UNKNOWN_BYTES)


def _with_channels(samples: Array, port: Port) -> Array:
    found, wanted = samples.shape[1], port.shape[1] if port.shape[1:] else 1
    if found > wanted == 1:
        notice_for_port(port, "mono", f"{subject(port)} has {found} channels, which are averaged")
        samples = samples.mean(axis=1, keepdims=True)
    elif found not in (1, wanted):
        raise InputError(f"{subject(port)} has {found} channels, and the buffer {wanted}")
    return np.broadcast_to(samples, (len(samples), wanted)).reshape(len(samples), *port.shape[1:])


def _quantised(samples: Array, port: Port) -> Array:
    if is_float(port.dtype):
        return samples.clip(-1, 1).astype(port.dtype)
    full = 2.0 ** (8 * port.dtype.itemsize - 1)
    return np.asarray(np.rint(samples * full).clip(-full, full - 1), port.dtype)


def _write(*arguments: object) -> NoReturn:
    raise AssertionError("the objection keeps every output from audio")


FORMAT = Format(
    _inspect,
    _write,
    objection=lambda port, suffix: "audio is only read; use .npy",
    holds_many=False,
)
