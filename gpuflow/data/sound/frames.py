"""A file's sound as it was recorded: its own rate, channels and length."""

from __future__ import annotations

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
#: These say when each frame is heard. A shorter pause is jitter, and a longer one a new clock; in seconds.
_TIMED = ("mov", "matroska", "flv", "mpegts", "mpeg")
_LEAST_PAUSE, _LONGEST_PAUSE = 0.25, 3600


class Block(NamedTuple):
    rate: int
    #: Samples x channels, of float32 where that loses nothing, and else of float64. Full scale is 1.
    samples: Array


class _Form(NamedTuple):
    rate: int
    channels: int
    #: FFmpeg's name for the type and layout of the samples.
    name: str


class _Frame(NamedTuple):
    #: None for silence.
    frame: Any
    form: _Form
    #: How many of its samples count, and the duration of its packet.
    length: int
    ticks: int


def blocks_of(file: media.File, name: str, port: Port) -> Generator[Block, None, None]:
    """``name`` is what a notice calls the file."""
    av, seconds = media.pyav(), 0.0
    for part in ogg.parts_of(file):
        with media.opened(file, "audio", part, **options_for(file)) as stream:
            containers.refuse_joined(file, media.container_of(stream))
            before, extent = seconds, Extent()
            if len(tracks := list(stream.container.streams.audio)) > 1:
                number = [it.index for it in tracks].index(stream.index) + 1
                message = f"{name} has {len(tracks)} tracks of sound, and only track {number} is read"
                notice_for_port(port, "tracks", message)
            try:
                frames = _without_padding(_frames(file, stream, extent, name, port), stream)
                keeps_time = port.window and media.container_of(stream) in _TIMED
                for run in _gathered(_with_pauses(frames, stream) if keeps_time else frames):
                    seconds += len(run.samples) / run.rate
                    yield run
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


def _gathered(frames: Iterator[_Frame]) -> Iterator[Block]:
    """Frames are small, so as little as can be is done for each. At an error, those before it come first."""
    held: list[_Frame] = []
    length = 0
    try:
        for frame in frames:
            if held and (frame.form != held[0].form or length >= _BLOCK_VALUES):
                block, held, length = _block(held), [], 0
                yield block
            held.append(frame)
            length += frame.length * frame.form.channels
    except (InputError, media.pyav().FFmpegError):
        yield from [_block(held)] if held else ()
        raise
    yield from [_block(held)] if held else ()


def _damaged(seconds: float, cause: str) -> InputError:
    return InputError(f"the audio is damaged or truncated at {seconds:.3f} s ({cause})")


def _frames(file: media.File, stream: Any, extent: Extent, name: str, port: Port) -> Iterator[_Frame]:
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
        for frame in frames:
            yield _described(frame, codec, packet.duration or 0)
    yield from (_described(frame, codec, 0) for frame in codec.decode(None))


def _described(frame: Any, codec: Any, ticks: int) -> _Frame:
    """FFmpeg gives an MP3's frame the rate of the one before."""
    return _Frame(
        frame, _Form(codec.sample_rate, frame.layout.nb_channels, frame.format.name), frame.samples, ticks
    )


def _codec_for(file: media.File, stream: Any) -> Any:
    """FFmpeg takes the samples of a big-endian WAV for little-endian."""
    found = stream.codec_context
    with media.content(file) as content:
        if not (content.read(4) == b"RIFX" and found.name.endswith("le")):
            return found
    codec = media.pyav().CodecContext.create(found.name.removesuffix("le") + "be", "r")
    codec.sample_rate, codec.layout = found.sample_rate, found.layout
    return codec


def _without_padding(frames: Iterator[_Frame], stream: Any) -> Iterator[_Frame]:
    """An encoder fills its last frame up. Ogg states the length of the whole, and MP4 that of each packet."""
    container, held, length = media.container_of(stream), None, 0
    for frame in frames:
        if held:
            yield held
            length += held.length
        held = frame
    if not held:
        return
    tick = stream.time_base * held.form.rate
    kept = {"ogg": (stream.duration or 0) * tick - length, "mov": held.ticks * tick}.get(container, 0)
    yield held._replace(length=min(round(kept), held.length)) if kept > 0 else held


def _with_pauses(frames: Iterator[_Frame], stream: Any) -> Iterator[_Frame]:
    """With silence where the sound starts late or drops out, so that a piece's time is that of the file."""
    unit, start = float(stream.time_base), stream.container.start_time
    due = None if start is None else start / 1e6
    leap = _LONGEST_PAUSE if media.container_of(stream).startswith("mpeg") else 24 * _LONGEST_PAUSE
    for frame in frames:
        rate, time = frame.form.rate, due if frame.frame.pts is None else frame.frame.pts * unit
        if time is not None and due is not None and _LEAST_PAUSE < time - due < leap:
            length, step = round((time - due) * rate), max(_BLOCK_VALUES // frame.form.channels, 1)
            yield from (_Frame(None, frame.form, min(step, length - at), 0) for at in range(0, length, step))
        due = None if time is None else time + frame.length / rate
        yield frame


def _block(frames: list[_Frame]) -> Block:
    """Of frames of one form. FFmpeg itself converts at most 64 channels."""
    plane, (rate, channels, name) = media.pyav().audio.plane.AudioPlane, frames[0].form
    dtype, planes = np.dtype(_DTYPES[name.removesuffix("p")]), channels if name.endswith("p") else 1
    width = dtype.itemsize * channels // planes
    silence = b"\x80" if dtype.kind == "u" else b"\0"
    data = b"".join(
        silence * (it.length * width)
        if it.frame is None
        else memoryview(plane(it.frame, at))[: it.length * width]
        for at in range(planes)
        for it in frames
    )
    values = np.frombuffer(data, dtype)
    values = values.reshape(channels, -1).T if planes > 1 else values.reshape(-1, channels)
    if dtype.kind == "f":
        return Block(rate, values)
    samples = values * (np.float32 if dtype.itemsize < 4 else np.float64)(2.0 ** (1 - 8 * dtype.itemsize))
    return Block(rate, samples - 1 if dtype.kind == "u" else samples)
