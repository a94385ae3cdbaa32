"""Decoders that go from clip to clip, and frames that are never decoded."""

import os
import random
from pathlib import Path

import numpy as np
import pytest

from gpuflow.data.sources import clips
from gpuflow.data.video import codecs, session
from gpuflow.data.video.frames import FrameMaker
from tests.media.support import by_pyav, clip, frames, gap, lines, passing, remuxed, run
from tests.media.test_clips import muxed, packets_in

av = pytest.importorskip("av")
SIZE = (144, 160)
OWN_DECODER = FrameMaker.decoder
X265 = {"codec": "libx265", "preset": "ultrafast"}
CODECS = {
    "h264.mp4": {"bf": "3"},
    "h264.ts": {},
    "plain.mkv": {"bf": "0"},
    "closed.mp4": X265 | {"x265-params": "open-gop=0:keyint=25:scenecut=0:log-level=0"},
    "open.mp4": X265 | {"x265-params": "keyint=25:scenecut=0:log-level=0"},
    "layers.mkv": X265 | {"x265-params": "keyint=25:scenecut=0:temporal-layers=3:log-level=0"},
    "vp9.webm": {"codec": "libvpx-vp9", "cpu-used": "8", "deadline": "realtime"},
}


@pytest.fixture
def made(monkeypatch):
    """The decoders that are made. The CPU's are lent as a GPU's are, and three clips are decoded at once."""
    idle, create, found = codecs.IdleCodecs(), codecs.Settings.create, []
    monkeypatch.setattr(FrameMaker, "decoder", lambda self, settings, *_: idle.lend(settings, lambda: None))
    monkeypatch.setattr(codecs.Settings, "create", lambda *given: found.append(given[0]) or create(*given))
    monkeypatch.setattr(clips, "decoding_threads", lambda: 3)
    return found


@pytest.fixture
def given(monkeypatch):
    """The packets that are decoded."""
    decode, found = session._Decoder.decode, []
    monkeypatch.setattr(
        session._Decoder, "decode", lambda *it: found.extend(filter(None, it[1:])) or decode(*it)
    )
    return found


def each(name, backend, *flags):
    """The frames at their own sizes, by the name of their clip."""
    got, said, summary = frames(name, *flags, shape=(176, 176, 3), backend=backend)
    found = {}
    for pixels, line in zip(got, said, strict=True):
        found.setdefault(Path(line["source"]).name, []).append(pixels[: line["size"][0], : line["size"][1]])
    return found, summary


def test_clips_that_are_alike_share_decoders(backend, made):
    os.mkdir("in")
    for number in range(24):
        clip(f"in/{number}.mp4", 3 + number % 7, size=SIZE, times=[40 * (it + number) for it in range(10)])
    found, summary = each("in", backend)
    for name, pixels in found.items():
        assert gap(pixels, by_pyav(f"in/{name}")[0]) <= 3 * (backend == "cuda")
    assert len(found) == 24 and len(made) <= (8 if backend == "cuda" else 3)
    assert summary["decoded"]["gpu" if backend == "cuda" else "cpu"] == summary["items"]


@pytest.mark.parametrize("every", [1, 4])
def test_nothing_of_a_clip_reaches_the_next(backend, made, every):
    kinds = [clip(name, 30, size=SIZE, **keys) for name, keys in CODECS.items()]
    kinds += [
        clip("small.mp4", 7, size=(160, 144), bf="3"),
        clip("turned.mp4", 7, size=SIZE, bf="3", turn=(90,)),
        clip("colours.mp4", 7, size=SIZE, bf="3", colours=(1, 2)),
        remuxed(clip("whole.ts", 60, size=SIZE, **{"x264-params": "open-gop=1"}), "late.ts", slice(10, None)),
    ]
    # One has the header of the other, and changes its parameter sets on the way.
    parts = [clip(f"{qp}.h264", 10, size=SIZE, bf="0", qp=qp) for qp in ("20", "32")]
    kinds += [muxed("changes.mp4", parts[0], [*packets_in(parts[0]), *packets_in(parts[1])])]
    kinds += [muxed("stays.mp4", parts[0], packets_in(parts[0]))]
    data = Path(clip("all.mp4", 30, size=SIZE, bf="3", muxer={"movflags": "faststart"})).read_bytes()
    Path("cut.mp4").write_bytes(data[: len(data) * 3 // 4])
    Path("junk.mp4").write_bytes(b"junk")
    kinds += ["cut.mp4", "junk.mp4"]
    os.mkdir("in")
    order = random.Random(every).choices(kinds, k=30) + kinds + ["changes.mp4", "stays.mp4"] * 5
    for number, kind in enumerate(order):
        os.link(kind, f"in/{number:02}_{kind}")

    def results(source):
        flags = (
            "-i",
            f"x={source}",
            "-o",
            "y=out/",
            "-o",
            "size=y.jsonl",
            "--on-error=skip",
            f"--every={every}",
        )
        run(passing((176, 176, 3), batch=4, fit="pad"), *flags, backend=backend)
        found = {}
        for line in lines("y.jsonl"):
            pixels = np.load(f"out/{line['item']:06}.npy")
            found.setdefault(Path(line["source"]).name, []).append(
                (line["frame"], line["time"], line["size"], pixels.tobytes())
            )
        return found

    together = results("in")
    for kind in set(kinds) - {"junk.mp4"}:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FrameMaker, "decoder", OWN_DECODER)
            alone = results(kind)[kind]
        assert all(it == alone for name, it in together.items() if name[3:] == kind), kind
    assert len(together) == len(order) - order.count("junk.mp4")


@pytest.mark.usefixtures("many_sessions")
@pytest.mark.parametrize("name", CODECS)
def test_every_decodes_only_what_it_needs(backend, name, given):
    expected, times = by_pyav(clip(name, 110, size=SIZE, **CODECS[name]))
    for every, most in ((2, 115), (7, 105), (24, 110), (50, 3), (52, 12), (200, 1)):
        given.clear()
        got, said, summary = frames(name, "--every", every, shape=(*SIZE, 3), backend=backend)
        assert gap(got, expected[::every]) <= 3 * (backend == "cuda")
        assert [it["frame"] for it in said] == list(range(0, 110, every))
        assert [it["time"] for it in said] == pytest.approx(np.subtract(times, times[0])[::every])
        assert len(given) <= most and summary["decoded"]["gpu"] == len(got) * (backend == "cuda")


@pytest.mark.parametrize("kind", ["untimed", "open", "edited"])
def test_every_where_packets_do_not_tell_their_frames(backend, kind):
    source = clip("a.mp4", 80, size=SIZE, **({"x264-params": "open-gop=1"} if kind == "open" else {}))
    if kind == "untimed":
        source = muxed("b.mkv", source, packets_in(source))
    elif kind == "edited":
        with av.open(source) as whole, av.open(source := "b.mp4", "w") as container:
            stream = container.add_stream_from_template(own := whole.streams.video[0])
            for packet in (it for it in whole.demux(own) if it.size):
                shift = 5 * packet.duration
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                container.mux(packet)
    expected, _, _ = frames(source, shape=(*SIZE, 3), backend=backend)
    assert len(expected) == (75 if kind == "edited" else 80)
    np.testing.assert_array_equal(
        frames(source, "--every", 9, shape=(*SIZE, 3), backend=backend)[0], expected[::9]
    )


def test_a_lone_frame_is_at_the_start():
    assert frames(clip("a.mpg", 1, "mpeg2video"))[1][0]["time"] == 0
