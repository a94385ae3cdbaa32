"""Clips as cameras, recorders and editors leave them: joined, cut, and with frames dropped."""

import io
import os
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow.data.video import clip as clips
from gpuflow.data.video import recordings
from gpuflow.data.video.units import Units
from tests.media.support import by_pyav, clip, frames, gap, remuxed

av = pytest.importorskip("av")
pytestmark = pytest.mark.usefixtures("many_sessions")
SIZE = (144, 160)
SHAPE = (*SIZE, 3)
X265 = "open-gop=0:keyint=25:scenecut=0:log-level=0"
#: By codec: two settings whose parameter sets differ, and the first bytes of those.
TWO_SETTINGS = {
    "h264": ({"qp": "20"}, {"qp": "32"}, b"\x67\x68"),
    "hevc": (
        {"codec": "libx265", "x265-params": X265},
        {"codec": "libx265", "x265-params": f"{X265}:cbqpoffs=9:crqpoffs=-9"},
        b"\x40\x42\x44",
    ),
}


@pytest.fixture
def shares(monkeypatch):
    """Those of each decoder that is started."""
    started, session = [], clips.session
    monkeypatch.setattr(clips, "session", lambda *given: started.append(given[1]) or session(*given))
    return started


def muxed(name, source, packets):
    """Packets of a clip without B-frames, one after another."""
    with av.open(source) as given, av.open(name, "w") as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number
            packet.duration, packet.time_base, packet.stream = 1, Fraction(1, 25), stream
            container.mux(packet)
    return name


def packets_in(name):
    with av.open(name) as container:
        return [it for it in container.demux(video=0) if it.size]


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
@pytest.mark.parametrize("codec", TWO_SETTINGS)
def test_parameter_sets_that_are_sent_once(backend, codec, suffix, shares):
    *settings, heads = TWO_SETTINGS[codec]
    parts = [clip(f"{n}.{codec}", 75, size=SIZE, bf="0", **keys) for n, keys in enumerate(settings)]
    with open(raw := f"raw.{codec}", "wb") as file:
        for part in parts:
            units = [it for it in re.split(b"\0?\0\0\1", Path(part).read_bytes()) if it]
            once = (it for n, it in enumerate(units) if n < len(heads) or it[0] not in heads)
            file.writelines(b"\0\0\0\1" + it for it in once)
    packets = packets_in(raw)
    if suffix == ".ts":  # or FFmpeg would repeat the first sets at each keyframe
        for packet in packets[1:]:
            packet.is_keyframe = False
    got, _, summary = frames(muxed(f"a{suffix}", raw, packets), shape=SHAPE, backend=backend)
    assert gap(got, np.concatenate([by_pyav(it)[0] for it in parts])) <= 3 * (backend == "cuda")
    assert len(shares) == 3 or backend == "cuda"
    assert summary["decoded"]["gpu"] == 150 * (backend == "cuda")


@pytest.mark.parametrize("suffix", [".mp4", ".h264"])
def test_a_parameter_set_between_keyframes_reaches_the_next_packet(suffix):
    with av.open(clip(f"a{suffix}", 3, bf="0")) as container:
        units = Units(container.streams.video[0].codec_context)
        first, plain, *_ = container.demux(video=0)
        sent = (b"\0\0\0\4" if suffix == ".mp4" else b"\0\0\0\1") + b"\x68\xce\x3c\x80"
        for packet in (plain, av.Packet(sent + bytes(plain)), plain):
            units.pass_over(packet)
        longer = bytes(units.caught_up(first))
        if suffix == ".mp4":  # also behind the picture
            units.pass_over(av.Packet(bytes(plain) + sent))
            assert bytes(units.caught_up(first)) == longer
        assert longer.removesuffix(bytes(first)).rstrip(b"\0") == sent and units.caught_up(first) is first


def test_parameter_sets_that_the_container_changes(backend, shares):
    parts = [clip(f"{qp}.flv", 75, size=SIZE, bf="0", qp=qp) for qp in ("20", "32")]
    Path("a.flv").write_bytes(Path(parts[0]).read_bytes() + Path(parts[1]).read_bytes()[13:])
    assert [it.has_sidedata("new_extradata") for it in packets_in("a.flv")].index(True, 1) == 75
    got, said, _ = frames("a.flv", shape=SHAPE, backend=backend)
    assert len(shares) == 3 or backend == "cuda"
    assert gap(got, np.concatenate([by_pyav(it)[0] for it in parts])) <= 3 * (backend == "cuda")
    assert [it["time"] for it in said] == pytest.approx(np.arange(150) / 25)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
@pytest.mark.parametrize(("form", "number"), [("gray", 0), ("gray", 5), ("yuv420p", 0), ("yuv420p", 31)])
def test_monochrome_is_known_by_its_parameter_set(name, form, number):
    with av.open(clip(name, 2, form=form, **{"x264-params": f"sps-id={number}"})) as container:
        units = Units(container.streams.video[0].codec_context)
        assert units.has_no_colours(next(container.demux(video=0))) == (form == "gray")


OTHER_RECORDINGS = {
    "pid": {"muxer": {"mpegts_start_pid": "512"}},
    "program": {"muxer": {"mpegts_start_pid": "512", "mpegts_pmt_start_pid": "32", "mpegts_service_id": "7"}},
    "codec": {"codec": "mpeg2video"},
    "clock": {"muxer": {"output_ts_offset": "5000"}},
}


@pytest.mark.parametrize("other", OTHER_RECORDINGS)
def test_joined_transport_streams_lose_no_part(backend, other, monkeypatch):
    monkeypatch.setattr(recordings, "_CHUNK_BYTES", 5000)
    parts = [clip("a,1.ts", 60), clip("b.ts", 30, **OTHER_RECORDINGS[other])]
    parts = [parts[1], parts[0], *parts[::-1]]
    Path("all, joined.ts").write_bytes(b"".join(Path(it).read_bytes() for it in parts))
    got, said, _ = frames("all, joined.ts", "--every", 7, backend=backend)
    assert gap(got, np.concatenate([by_pyav(it)[0] for it in parts])[::7]) <= 3 * (backend == "cuda")
    assert [it["frame"] for it in said] == list(range(0, 180, 7))
    assert [it["time"] for it in said] == pytest.approx(np.arange(0, 180, 7) / 25)


def broadcast(pid, videos, sounds):
    """With so many sounds that its table of streams takes several packets."""
    with av.open(file := io.BytesIO(), "w", "mpegts", options={"mpegts_start_pid": str(pid)}) as container:
        streams = [container.add_stream("mpeg2video", 25, width=160, height=96) for _ in range(videos)]
        for _ in range(sounds):
            container.add_stream("mp2", 48000).metadata["language"] = "eng"
        for frame in [*(av.VideoFrame(160, 96) for _ in range(20)), None]:
            container.mux([packet for stream in streams for packet in stream.encode(frame)])
    return file.getvalue()


@pytest.mark.parametrize(("videos", "sounds"), [(2, 0), (1, 40)])
def test_streams_side_by_side_are_one_recording(videos, sounds):
    Path("a.ts").write_bytes(broadcast(256, videos, sounds) + broadcast(512, videos, sounds))
    assert len(recordings.recordings_in(Path("a.ts"))) == 2 and len(frames("a.ts")[0]) == 40


def test_a_damaged_table_starts_no_recording():
    data = bytearray(Path(clip("a.ts", 30)).read_bytes())
    data[data.index(b"\x1b\xe1\x00\xf0", len(data) // 2) + 2] = 1
    Path("a.ts").write_bytes(data)
    assert len(recordings.recordings_in(Path("a.ts"))) == 1


def test_damage_in_a_later_recording_is_given_its_time():
    later = Path(clip("b.ts", 30, bf="0", **OTHER_RECORDINGS["pid"])).read_bytes()
    cut = packets_in("b.ts")[25].pos + 3 * 188
    Path("a.ts").write_bytes(Path(clip("a.ts", 50)).read_bytes() + later[:cut])
    with pytest.raises(gpuflow.InputError, match=r"a\.ts: the clip is damaged or truncated at 3\.000 s"):
        frames("a.ts")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("a.mp4", {"bf": "0"}),
        ("a.mp4", {"codec": "libx265", "x265-params": "keyint=25:scenecut=0:log-level=0"}),
        ("a.mkv", {"x264-params": "open-gop=1"}),
        ("a.ts", {}),
        ("a.ts", {"codec": "mpeg2video"}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.webm", {"codec": "libvpx-vp9", "cpu-used": "8", "deadline": "realtime"}),
    ],
)
def test_a_clip_that_starts_between_keyframes_begins_at_the_first(backend, name, keys):
    whole, _ = by_pyav(source := clip(f"whole{name}", 80, size=SIZE, **keys))
    with av.open(source) as container:
        first = [n for n, it in enumerate(container.decode(video=0)) if it.key_frame][1]
    got, said, _ = frames(remuxed(source, name, slice(5, None)), shape=SHAPE, backend=backend)
    assert gap(got, whole[first:]) <= 3 * (backend == "cuda")
    assert [it["frame"] for it in said] == list(range(80 - first))
    assert np.diff([it["time"] for it in said]) == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("a.avi", {"codec": "mjpeg", "form": "yuvj420p", "bf": "0"}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.avi", {}),
        ("a.wmv", {"codec": "wmv2", "bf": "0"}),
        ("a.flv", {}),
    ],
)
def test_dropped_frames_leave_their_time(backend, name, keys):
    times = [40 * n for n in (*range(12), *range(60, 72))]
    clip(name, 24, times=times, **keys)
    assert [1000 * it["time"] for it in frames(name, backend=backend)[1]] == pytest.approx(times)


def test_an_avi_whose_last_frames_were_dropped_is_whole():
    source = clip("whole.avi", 40, codec="mjpeg", form="yuvj420p", bf="0")
    packets = packets_in(source)
    packets[-1].duration = 30
    with av.open(source) as given, av.open("a.avi", "w") as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        for packet in packets:
            packet.stream = stream
            container.mux(packet)
    with av.open("a.avi") as container:
        assert container.streams.video[0].frames * container.streams.video[0].time_base > 2
    assert len(frames("a.avi")[0]) == 40


@pytest.mark.parametrize(
    ("name", "codec"), [("a.flv", "libx264"), ("a.wmv", "wmv2"), ("a.avi", "mpeg4"), ("a.mkv", "libx264")]
)
def test_a_clip_that_is_cut_between_two_frames(name, codec):
    os.truncate(name, packets_in(clip(name, 60, codec, bf="0"))[40].pos - 8 * name.endswith("avi"))
    left = len(packets_in(name)) / 25
    with pytest.raises(gpuflow.InputError, match=f"{name}: the clip is damaged or truncated at {left:.3f}"):
        frames(name)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.avi", "mjpeg")])
def test_a_clip_that_has_lost_packets_is_refused_there(name, codec):
    data = bytearray(Path(clip(name, 50, codec, form="yuvj420p", bf="0")).read_bytes())
    with av.open(name) as container:
        places = [it.pos for it in container.demux(video=0)]
    head = 8 if name == "a.avi" else 0
    data[places[30] - head : places[33] - head] = bytes(places[33] - places[30])
    Path(name).write_bytes(data)
    with pytest.raises(gpuflow.InputError, match=r"damaged or truncated at 1\.[12]\d+ s \(a packet is"):
        frames(name)


def test_an_avi_from_a_pipe_is_whole():
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as source, open(write_end, "wb") as pipe:
        clip(f"pipe:{pipe.fileno()}", 3, "mpeg4", size=(32, 32), container="avi")
        pipe.close()
        Path("a.avi").write_bytes(source.read())
    assert len(frames("a.avi")[0]) == 3


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.flv", "flv"), ("a.wmv", "wmv2")])
def test_files_end_to_end_of_which_ffmpeg_reads_the_first_are_refused(name, codec):
    Path(name).write_bytes(2 * Path(clip(name, 5, codec, bf="0")).read_bytes())
    with pytest.raises(gpuflow.InputError, match=f"{name}: it is several files"):
        frames(name)


def test_each_recording_keeps_its_own_shape_of_pixels():
    tags = [{"sample_aspect_ratio": Fraction(it)} for it in (1, 2)]
    parts = [Path(clip("a.ts", 26, g="12", tags=it)).read_bytes() for it in tags]
    Path("a.ts").write_bytes(b"".join(parts))
    found = frames("a.ts", fit="letterbox")[1]
    assert [it["size"] for it in found] == [[96, 160]] * 26 + [[96, 320]] * 26
