"""Whatever NVDEC would decode otherwise than the CPU goes to the CPU, and ordinary clips do not."""

import itertools
from pathlib import Path

import pytest

from tests.media.support import clip, frames, gap

av = pytest.importorskip("av")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("many_sessions")]
CODECS = {
    "h264": {"preset": "veryfast"},
    "hevc": {"codec": "libx265", "preset": "ultrafast", "x265-params": "log-level=0:pools=2"},
    "vp8": {"codec": "libvpx", "cpu-used": "8", "deadline": "realtime"},
    "vp9": {"codec": "libvpx-vp9", "cpu-used": "8", "deadline": "realtime"},
}
SIZE = (240, 320)


def compared(name, size):
    """The share of the frames that the GPU decoded."""
    expected, lines, _ = frames(name, shape=(*size, 3))
    got, said, summary = frames(name, shape=(*size, 3), backend="cuda")
    assert gap(got, expected) <= 3 and said == lines
    return summary["decoded"]["gpu"] / len(got)


@pytest.mark.parametrize("size", [(1080, 1920), (854, 480), (242, 322), (16, 32), (34, 50), (64, 4200)])
@pytest.mark.parametrize("codec", CODECS)
def test_sizes(codec, size):
    on_gpu = compared(clip("a.mkv", 6, size=size, **CODECS[codec]), size)
    assert on_gpu == 1 or min(size) < 144


@pytest.mark.parametrize("size", [(241, 321), (240, 321), (241, 320)])
@pytest.mark.parametrize("codec", ["vp8", "vp9"])
def test_odd_sizes(codec, size):
    assert compared(clip("a.mkv", 6, size=size, **CODECS[codec]), size) == 0


@pytest.mark.parametrize("crop", [(0, 0, 6, 10), (64, 16, 0, 0), (2, 0, 0, 0), (0, 2, 0, 0), (8, 8, 8, 8)])
@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_crops(codec, crop):
    sides = ":".join(
        f"crop_{side}={n}" for side, n in zip(("left", "top", "right", "bottom"), crop, strict=True)
    )
    with av.open(clip("whole.ts", 6, size=SIZE, **CODECS[codec])) as given, av.open("a.ts", "w") as container:
        stream = container.add_stream_from_template(source := given.streams.video[0])
        cropping = av.bitstream.BitStreamFilterContext(f"{codec}_metadata={sides}", source, stream)
        for packet in [it for old in given.demux(source) if old.size for it in cropping.filter(old)]:
            packet.stream = stream
            container.mux(packet)
    assert frames("a.ts", shape=(*SIZE, 3))[1][0]["size"] == [
        240 - crop[1] - crop[3],
        320 - crop[0] - crop[2],
    ]
    assert compared("a.ts", SIZE) == (crop[:2] == (0, 0))


@pytest.mark.parametrize("colours", list(itertools.product([1, 2, 4, 5, 6, 7, 8, 9], [1, 2])))
@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9"])
def test_matrices_and_ranges(codec, colours):
    if codec == "vp9" and colours[0] in (4, 8):
        pytest.skip("VP9 has no such matrix")
    on_gpu = compared(clip("a.mkv", 4, size=SIZE, colours=colours, **CODECS[codec]), SIZE)
    assert on_gpu == (colours[0] not in (4, 7, 8))


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
@pytest.mark.parametrize("setting", ["tff=1", "bff=1", "fake-interlaced=1", "qp=0", "cqm=jvt", "slices=4"])
def test_field_orders_and_other_tools_of_h264(name, setting):
    on_gpu = compared(clip(name, 8, size=SIZE, **{"x264-params": setting}), SIZE)
    assert on_gpu == (not setting.endswith("ff=1")) or setting == "qp=0"


@pytest.mark.parametrize("setting", ["interlace=tff", "interlace=bff", "lossless=1", "scaling-list=default"])
def test_field_orders_and_other_tools_of_hevc(setting):
    keys = CODECS["hevc"] | {"x265-params": f"log-level=0:pools=2:{setting}"}
    assert compared(clip("a.mp4", 8, size=SIZE, **keys), SIZE) == 1 or setting.startswith("interlace")


@pytest.mark.parametrize("form", ["gray", "yuv422p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.ts", "h264"), ("a.mp4", "hevc")])
def test_other_samplings(name, codec, form):
    assert compared(clip(name, 4, size=SIZE, form=form, **CODECS[codec]), SIZE) == 0


@pytest.mark.parametrize(
    "later",
    [
        {"x264-params": "tff=1"},
        {"x264-params": "crop-rect=16,16,0,0", "size": (256, 336)},
        {"colours": (7, 1)},
        {"form": "gray"},
        {"size": (144, 160)},
    ],
)
def test_the_cpu_takes_over_within_a_clip(later):
    parts = [clip("a.ts", 200, size=SIZE, bf="0"), clip("b.ts", 60, **{"size": SIZE, "bf": "0"} | later)]
    Path("all.ts").write_bytes(b"".join(Path(it).read_bytes() for it in parts))
    with av.open("all.ts") as given, av.open("all.mkv", "w") as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        for number, packet in enumerate(it for it in given.demux(video=0) if it.size):
            packet.pts = packet.dts = 3600 * number
            packet.stream, packet.is_corrupt = stream, False
            container.mux(packet)
    assert 0 < compared("all.mkv", SIZE) <= 200 / 260
