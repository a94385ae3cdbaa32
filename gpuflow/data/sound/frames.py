"""A file's sound as it was recorded: its own rate, channels and length."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuflow.data import containers, media
from gpuflow.data.notices import notice_for_port
from gpuflow.data.sound import ogg, transport
from gpuflow.data.sound.lengths import Extent, bytes_left, ends_early, options_for
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import Array

_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
#: A recording of one of these may begin within a frame.
_BROADCAST = ("mpegts", "mpeg", "aac", "ac3", "eac3")
_BLOCK_VALUES = 1 << 17


class Block(NamedTuple):
    rate: int
    #: float64, of samples x channels. Full scale is 1.
    samples: Array


def blocks_of(file: media.File, name: str, port: Port) -> Generator[Block, None, None]:
    """``name`` is what a notice calls the file."""
    av, seconds = media.pyav(), 0.0
    for part in ogg.parts_of(file):
        with media.opened(file, "audio", None, part, **options_for(file)) as stream:
            containers.refuse_joined(file, media.container_of(stream))
            before, extent = seconds, Extent()
            try:
                for block in _without_padding(_frames(file, stream, extent, name, port), stream):
                    seconds += len(block.samples) / block.rate
                    yield block
            except av.FFmpegError as error:
                raise _damaged(seconds, error.strerror) from None
            if ends_early(file, stream, extent, seconds - before):
                raise _damaged(
                    seconds, "it is shorter than it states; if it was cut on purpose, encode it anew"
                )
            if media.container_of(stream) == "wav" and (left := bytes_left(file, extent)):
                message = f"{name} has {left:,} bytes past the length that it states; they are left out"
                notice_for_port(port, "surplus", message)
            if media.container_of(stream) == "mpegts":
                transport.require_one_recording(file, stream, extent.tracks)


def gathered(blocks: Iterator[Block]) -> Iterator[Block]:
    """Fewer and larger ones."""
    for (rate, _), alike in itertools.groupby(blocks, lambda it: (it.rate, it.samples.shape[1])):
        for first in alike:
            more = itertools.islice(alike, _BLOCK_VALUES // max(first.samples.size, 1024))  # noqa: B031
            yield Block(rate, np.concatenate([first.samples, *(it.samples for it in more)]))


def _damaged(seconds: float, cause: str) -> InputError:
    return InputError(f"the audio is damaged or truncated at {seconds:.3f} s ({cause})")


def _frames(
    file: media.File, stream: Any, extent: Extent, name: str, port: Port
) -> Iterator[tuple[Block, int]]:
    """Each with the duration of its packet."""
    av, codec, container, begun = media.pyav(), _codec_for(file, stream), media.container_of(stream), False
    is_vorbis = container == "ogg" and codec.name == "vorbis"
    for packet in stream.container.demux():
        if not packet.size and packet.dts is None:
            break  # PyAV's own packets at the end, which it fails to make if a stream has appeared
        extent.add(packet)
        if packet.stream_index != stream.index or not packet.size:
            continue
        try:
            # FFmpeg would cut a Vorbis file of one page at the wrong place.
            frames = codec.decode(av.Packet(bytes(packet)) if is_vorbis else packet)
        except av.FFmpegError as error:
            # MP3 files often have padding or tags among their frames.
            is_junk = container == "mp3" and isinstance(error, av.InvalidDataError)
            if not is_junk and (begun or container not in _BROADCAST):
                raise
            notice_for_port(port, "junk", f"{name} has parts that are not sound; they are left out")
            continue
        begun |= bool(frames)
        yield from ((_block(frame, codec), packet.duration or 0) for frame in frames)
    yield from ((_block(frame, codec), 0) for frame in codec.decode(None))


def _codec_for(file: media.File, stream: Any) -> Any:
    """FFmpeg takes the samples of a big-endian WAV for little-endian."""
    found = stream.codec_context
    with media.content(file) as content:
        if not (content.read(4) == b"RIFX" and found.name.endswith("le")):
            return found
    codec = media.pyav().CodecContext.create(found.name.removesuffix("le") + "be", "r")
    codec.sample_rate, codec.layout = found.sample_rate, found.layout
    return codec


def _without_padding(frames: Iterator[tuple[Block, int]], stream: Any) -> Iterator[Block]:
    """An encoder fills its last frame up. Ogg states the length of the whole, and MP4 that of each packet."""
    container, held, length, ticks = media.container_of(stream), None, 0, 0
    for block, duration in frames:
        if held:
            yield held
            length += len(held.samples)
        held, ticks = block, duration
    if not held:
        return
    tick = stream.time_base * held.rate
    kept = {"ogg": (stream.duration or 0) * tick - length, "mov": ticks * tick}.get(container, 0)
    yield Block(held.rate, held.samples[: round(kept) if kept > 0 else None])


def _block(frame: Any, codec: Any) -> Block:
    """FFmpeg converts at most 64 channels, and gives an MP3's frame the rate of the one before."""
    plane, channels = media.pyav().audio.plane.AudioPlane, frame.layout.nb_channels
    dtype = np.dtype(_DTYPES[frame.format.packed.name])
    if frame.format.is_planar:
        planes = [np.frombuffer(plane(frame, at), dtype, frame.samples) for at in range(channels)]
        samples = np.array(planes, np.float64).T
    else:
        values = np.frombuffer(plane(frame, 0), dtype, frame.samples * channels)
        samples = values.astype(np.float64).reshape(-1, channels)
    if dtype.kind != "f":
        samples = samples / 2.0 ** (8 * dtype.itemsize - 1) - (dtype.kind == "u")
    return Block(codec.sample_rate, samples)
