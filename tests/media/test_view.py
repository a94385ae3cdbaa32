"""A clip's crop, shape of pixels, alpha and colours."""

import os
import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuflow
from tests.media.support import by_pyav, clip, frames, gap, moving, passing, run

av = pytest.importorskip("av")
pytestmark = pytest.mark.usefixtures("many_sessions")
#: Of 1,000 nits.
DISPLAY = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,1)"


def flat(name, levels, form="yuv420p", size=(48, 64), codec="libx264", count=3, options=None, **tags):
    """A clip with one level in each plane."""
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 25, options, height=size[0], width=size[1], pix_fmt=form)
        for key, value in tags.items():
            setattr(stream.codec_context, key, value)
        for number in range(count):
            frame, dtype = av.VideoFrame(size[1], size[0], form), np.dtype("<u2" if "10" in form else "u1")
            for key, value in (tags | {"pts": number}).items():
                setattr(frame, key, value)
            for plane, level in zip(frame.planes, levels, strict=True):
                plane.update(np.full(plane.buffer_size // dtype.itemsize, level, dtype))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return name


def cropped_by_matroska(name, left, top, right, bottom):
    """The crop takes the place of a long name of the track."""
    with (
        av.open(clip(f"whole{name}", 60)) as given,
        av.open(name, "w", options={"write_crc32": "0"}) as container,
    ):
        stream = container.add_stream_from_template(given.streams.video[0])
        stream.metadata["title"] = 13 * "x"
        for packet in filter(lambda it: it.size, given.demux(video=0)):
            packet.stream = stream
            container.mux(packet)
    data = Path(name).read_bytes().replace(b"\x53\x6e\x8d" + 13 * b"x", b"")
    crop = bytes(
        [0x54, 0xCC, 0x81, left, 0x54, 0xBB, 0x81, top, 0x54, 0xDD, 0x81, right, 0x54, 0xAA, 0x81, bottom]
    )
    at = data.index(b"\xb0\x81\xa0")  # the width, behind the length of the settings for video
    Path(name).write_bytes(data[: at - 1] + bytes([data[at - 1] + 16]) + crop + data[at:])
    return name


def cropped_by_quicktime(name, left, top, right, bottom):
    """A clean aperture, whose offsets are from the centre."""
    data = bytearray(Path(clip(name, 60)).read_bytes())
    numbers = 160 - left - right, 1, 96 - top - bottom, 1, left - right, 2, top - bottom, 2
    at = data.rindex(b"avcC") - 4
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        head = data.rindex(parent, 0, at) - 4
        data[head : head + 4] = (int.from_bytes(data[head : head + 4]) + 40).to_bytes(4)
    Path(name).write_bytes(data[:at] + struct.pack(">I4s8i", 40, b"clap", *numbers) + data[at:])
    return name


@pytest.mark.parametrize("crop", [(8, 8, 8, 8), (64, 16, 0, 0), (0, 2, 0, 0), (2, 0, 6, 10)])
@pytest.mark.parametrize("form", ["yuv420p", "yuv444p10le"])
def test_the_codec_crops_on_any_side(backend, crop, form):
    left, top, right, bottom = crop
    with av.open(
        clip("a.mp4", 6, form=form, **{"x264-params": "crop-rect={},{},{},{}".format(*crop)})
    ) as file:
        codec = av.CodecContext.create("h264", "r")
        codec.extradata, codec.options = (
            file.streams.video[0].codec_context.extradata,
            {"flags2": "ignorecrop"},
        )
        whole = np.stack(
            [it.to_ndarray(format="rgb24") for packet in file.demux() for it in codec.decode(packet)]
        )
    expected = whole[:, top : 96 - bottom, left : 160 - right]
    assert whole.shape[1:3] == (96, 160)
    assert gap(frames("a.mp4", shape=expected.shape[1:], backend=backend)[0], expected) == 0


@pytest.mark.parametrize(("name", "make"), [("a.mkv", cropped_by_matroska), ("a.mov", cropped_by_quicktime)])
def test_the_container_crops(backend, name, make):
    expected = by_pyav(make(name, 9, 4, 21, 16))[0][:, 4:-16, 9:-21]
    got, said, _ = frames(name, shape=(76, 130, 3), backend=backend)
    assert gap(got, expected) == 0 and said[-1]["size"] == [76, 130]
    assert av.logging.get_level() is None


def wide(name, aspect=Fraction(3, 2), **keys):
    return clip(name, 6, tags={"sample_aspect_ratio": aspect}, **keys)


@pytest.mark.parametrize("turned", [False, True])
def test_fit_honours_wide_pixels(backend, turned):
    """160 of them are as wide as 240."""
    stored = by_pyav(wide("a.mp4", turn=(90 * turned,)))[0][0]

    def fitted(fit, height, width):
        shape = (width, height, 3) if turned else (height, width, 3)
        got, said, _ = frames("a.mp4", shape=shape, fit=fit, backend=backend)
        return np.rot90(got[0], -turned), said[0]["size"][:: -1 if turned else 1]

    def resized(height, width, box=None):
        return np.asarray(Image.fromarray(stored).resize((width, height), Image.Resampling.BILINEAR, box))

    expected = {
        ("letterbox", 60, 120): np.pad(resized(48, 120), [(6, 6), (0, 0), (0, 0)]),
        ("letterbox", 96, 160): np.pad(resized(64, 160), [(16, 16), (0, 0), (0, 0)]),
        ("crop", 48, 48): resized(48, 48, (48, 0, 112, 96)),
        ("crop", 96, 240): resized(96, 240),
        ("stretch", 50, 50): resized(50, 50),
        ("pad", 96, 160): stored,
    }
    for (fit, *size), pixels in expected.items():
        got, original = fitted(fit, *size)
        assert gap(got, pixels) <= turned + 3 * (backend == "cuda")
        assert original == ([96, 160] if fit == "pad" else [96, 240])


def test_the_shape_of_pixels_changes_with_the_stream():
    parts = [wide("a.ts"), clip("b.ts", 6), wide("c.ts", Fraction(3, 4))]
    Path("all.ts").write_bytes(b"".join(Path(it).read_bytes() for it in parts))
    said = frames("all.ts", fit="letterbox")[1]
    assert [it["size"][1] for it in said] == 6 * [240] + 6 * [160] + 6 * [120]


@pytest.mark.parametrize("name", ["y.mp4", "y.mkv"])
@pytest.mark.parametrize(
    ("shape", "fit", "turn", "aspect"),
    [
        ((96, 160, 3), None, 0, Fraction(64, 45)),
        ((160, 96, 3), None, 90, Fraction(45, 64)),
        ((48, 80, 3), "stretch", 0, Fraction(64, 45)),
        ((96, 160, 3), "letterbox", 0, 1),
    ],
)
def test_written_clips_keep_the_shape_of_their_pixels(name, shape, fit, turn, aspect):
    wide("a.mp4", Fraction(64, 45), turn=(turn,))
    run(passing(shape, fit=fit), "-i", "x=a.mp4", "-o", f"y={name}")
    with av.open(name) as container:
        assert (container.streams.video[0].sample_aspect_ratio or 1) == aspect


def test_one_clip_from_pixels_of_two_shapes_has_a_notice(caplog):
    os.mkdir("in")
    wide("in/a.mp4"), clip("in/b.mp4", 6)
    run(passing((96, 160, 3)), "-i", "x=in", "-o", "y=y.mp4")
    assert caplog.text.count("only one shape of pixels") == 1


@pytest.mark.parametrize(
    ("name", "codec", "form"),
    [
        ("a.mov", "qtrle", "argb"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mkv", "ffv1", "yuva420p"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.webm", "libvpx", "yuva420p"),
    ],
)
def test_alpha_is_kept_or_said_to_be_dropped(backend, name, codec, form, caplog):
    given = [np.dstack([moving(0), np.full((96, 160), 20 * n, np.uint8)]) for n in range(8)]
    with av.open(name, "w") as container:
        options = {"auto-alt-ref": "0", "b": "2M"} if "vpx" in codec else {}
        stream = container.add_stream(codec, 25, options, height=96, width=160, pix_fmt=form)
        for frame in [*(av.VideoFrame.from_ndarray(it, "rgba") for it in given), None]:
            container.mux(stream.encode(frame))
    got = frames(name, shape=(96, 160, 4), backend=backend)[0]
    assert gap(got[..., 3], np.array(given)[..., 3]) <= 2 and "alpha" not in caplog.text
    assert gap(frames(name, backend=backend)[0], got[..., :3]) <= 3 and "alpha channel" in caplog.text


@pytest.mark.parametrize(
    ("transfer", "form", "levels"),
    [
        (16, "yuv420p10le", {64: 0, 300: 62, 573: 254}),
        (18, "yuv420p", {16: 0, 75: 77, 180: 254}),
    ],
)
@pytest.mark.parametrize("display", ["", f"mastering-display={DISPLAY}"])
def test_hdr_is_tone_mapped(backend, transfer, form, levels, display, caplog):
    """PQ and HLG: black, a shadow, and the reference white, which is at 58% and at 75%."""
    for level, expected in levels.items():
        grey = 512 if "10" in form else 128
        tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9}
        flat("a.mov", (level, grey, grey), form, options={"x264-params": display}, **tags)
        got = frames("a.mov", shape=(48, 64, 3), backend=backend)[0]
        assert gap(got, np.full_like(got, expected)) <= 3
    assert "tone-mapped" in caplog.text


@pytest.mark.parametrize(
    ("form", "levels", "limits", "rgb"),
    [
        ("yuv444p", (100, 108, 168), 2, (160, 80, 80)),
        ("yuv420p", (100, 148, 98), 2, (50, 120, 110)),
        ("yuv420p", (126, 128, 237), 1, (255, 128, 1)),
        ("yuv420p10le", (400, 432, 672), 2, (160, 80, 80)),
    ],
)
def test_ycgco(backend, form, levels, limits, rgb):
    """R = Y - Cg + Co, G = Y + Cg, and B = Y - Cg - Co."""
    flat("a.mp4", levels, form, options={"qp": "0"}, colorspace=8, color_range=limits)
    got = frames("a.mp4", shape=(48, 64, 3), backend=backend)[0]
    assert gap(got, np.broadcast_to(rgb, got.shape)) <= 3 * ("10" in form)


@pytest.mark.parametrize(("matrix", "name"), [(10, "constant luminance"), (14, "ICtCp")])
def test_colours_that_cannot_be_converted_are_named(backend, matrix, name):
    with pytest.raises(gpuflow.InputError, match=rf"a\.mp4: its colours are coded as .*{name}"):
        frames(flat("a.mp4", (100, 90, 170), colorspace=matrix), backend=backend)


@pytest.mark.parametrize(
    ("size", "matrix", "rgb", "told"),
    [
        ((720, 1280), 2, (165, 78, 21), 1),
        ((720, 1280), 1, (173, 84, 18), 0),
        ((576, 720), 2, (165, 78, 21), 0),
    ],
)
def test_an_hd_clip_that_names_no_matrix_has_a_notice(backend, size, matrix, rgb, told, caplog):
    flat("a.mp4", (100, 90, 170), size=size, colorspace=matrix)
    got = frames("a.mp4", shape=(2, 2, 3), fit="stretch", backend=backend)[0]
    assert gap(got[0, 0, 0], rgb) <= 3 and caplog.text.count("names no colour matrix") == told
