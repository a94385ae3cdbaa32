"""Sounds in the forms that people have them: whole, joined, cut, tagged and misnamed."""

import io
import os
import struct
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.data.support import assert_same, port, read
from tests.media.support import folder_of, gap, lines, passing, photo, run, tone

av = pytest.importorskip("av")

RATE = 48_000


def encoded(container, codec, length=RATE, rate=RATE, layout="stereo", frames=0, title=None, **options):
    """A tone; and with ``frames``, a picture beside it, 10 a second."""
    with av.open(file := io.BytesIO(), "w", container, options=options) as out:
        out.metadata.update({"title": title} if title else {})
        settings = {"strict": "experimental", **({"b": "128k"} if codec == "wmav2" else {})}
        stream = out.add_stream(codec, rate, settings, layout=layout)
        video = frames and out.add_stream("flv" if container == "flv" else "mpeg4", 10, width=32, height=32)
        samples = np.float32(tone(length, rate)).repeat(av.AudioLayout(layout).nb_channels)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        out.mux([*stream.encode(frame), *stream.encode()])
        for number in range(frames):
            picture = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 99, np.uint8), "rgb24")
            picture.pts = number
            out.mux(video.encode(picture))
        out.mux(video.encode() if video else [])
    return file.getvalue()


def wav(samples, rate=RATE, stated=None, outer=None):
    """In the dtype and byte order of ``samples``, which has a column for each channel."""
    order, size = ">" if samples.dtype.byteorder == ">" else "<", samples.itemsize
    step, kind = size * samples.shape[1], 3 if samples.dtype.kind == "f" else 1
    form = struct.pack(f"{order}I2H2I2H", 16, kind, samples.shape[1], rate, rate * step, step, 8 * size)
    stated = struct.pack(f"{order}I", samples.nbytes if stated is None else stated)
    body = b"WAVEfmt " + form + b"data" + stated + samples.tobytes()
    return (b"RIFF", b"RIFX")[order == ">"] + struct.pack(f"{order}I", outer or len(body)) + body


def hear(data, name="a.wav", channels=(), dtype="float32", **keys):
    Path(name).write_bytes(data)
    return read(name, port([4 * RATE, *channels], dtype, counted=True, **keys))[0]


def is_tone(samples, rate=RATE):
    """Whatever its phase."""
    middle = samples[len(samples) // 4 :][: rate // 4]
    return abs(abs(np.fft.rfft(middle)[110]) * 2 / len(middle) - 0.5) < 0.05


STEPS = np.arange(-500, 500, dtype=np.int16)[:, None]
#: By suffix and name: a container, a codec, the muxer's options, and whether the length is kept exactly.
FORMS = {
    "rf64.wav": ("wav", "pcm_s24le", {"rf64": "always"}, True),
    "w64.wav": ("w64", "pcm_s16le", {}, True),
    "a.aiff": ("aiff", "pcm_s16be", {}, True),
    "a.flac": ("flac", "flac", {}, True),
    "a.mp3": ("mp3", "libmp3lame", {}, True),
    "a.m4a": ("ipod", "aac", {"movflags": "faststart+frag_keyframe"}, False),
    "a.aac": ("adts", "aac", {}, False),
    "a.opus": ("ogg", "libopus", {}, True),
    "a.ogg": ("ogg", "vorbis", {}, True),
    "a.wma": ("asf", "wmav2", {}, False),
    "a.webm": ("webm", "libopus", {}, True),
    "a.avi": ("avi", "pcm_s16le", {}, True),
    "a.flv": ("flv", "aac", {}, False),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_whole_file_is_read_whatever_its_name_and_a_cut_one_is_refused(name):
    container, codec, options, exact = FORMS[name]
    samples = hear(data := encoded(container, codec, **options), name)
    assert is_tone(samples) and abs(len(samples) - RATE) <= (0 if exact else 2048)
    assert_same(hear(data, "other.mp3"), samples)
    with pytest.raises(gpuflow.InputError, match=f"{name}: .*damaged or truncated"):
        hear(data[: len(data) * 6 // 10 + 1], name)


@pytest.mark.parametrize(
    ("name", "container", "codec"),
    [("a.mp3", "mp3", "libmp3lame"), ("a.flac", "flac", "flac"), ("a.mkv", "matroska", "pcm_s16le")],
)
def test_a_cut_between_two_packets_is_refused(name, container, codec):
    with av.open(io.BytesIO(data := encoded(container, codec))) as whole:
        places = [packet.pos for packet in whole.demux() if packet.size]
    with pytest.raises(gpuflow.InputError, match="shorter than it states"):
        hear(data[: places[len(places) * 2 // 3]], name)


def test_a_length_that_ffmpeg_only_estimates_is_not_held_to():
    quiet, loud = (encoded("adts", "aac", rate=it) for it in (8000, RATE))
    assert len(hear(quiet + loud, "a.aac", sample_rate=8000)) == pytest.approx(56_000, abs=2048)
    padded = encoded("mp3", "libmp3lame", write_xing="0") + bytes(20_000)
    assert len(hear(padded, "a.mp3")) == pytest.approx(RATE, abs=2304)
    assert len(hear(encoded("matroska", "pcm_s16le", live="1") + bytes(50_000), "a.mkv")) == RATE


@pytest.mark.parametrize("stated", [0, 2**31 - 1, 2**31, 2**32 - 1, 0x7FFFF000, 10**9, 2 * 10**9, 2044])
def test_a_stand_in_for_the_length(stated):
    assert_same(hear(wav(STEPS, stated=stated), dtype="int16"), STEPS[:, 0])


def test_an_rf64_from_a_pipe():
    data = encoded("wav", "pcm_s16le", rf64="always")
    assert_same(hear(data[:20] + bytes(24) + data[44:]), hear(data))


def test_an_ogg_may_start_late_but_not_lack_a_page():
    assert len(hear(encoded("ogg", "flac", output_ts_offset="10"), "a.ogg")) == RATE
    pages = encoded("ogg", "libopus", page_duration="200000").split(b"OggS")
    for others in [], [pages[4][:-1] + b"?"], [pages[4] + b"???"]:
        with pytest.raises(gpuflow.InputError, match=r"damaged .*a page is"):
            hear(b"OggS".join(pages[:4] + others + pages[5:]), "a.opus")


@pytest.mark.parametrize("order", "<>")
def test_the_size_of_the_sound_counts_and_not_that_of_its_container(order):
    steps = STEPS.astype(f"{order}i2")
    assert_same(hear(wav(steps, outer=9000), dtype="int16"), STEPS[:, 0])
    for data in (*(wav(steps, stated=it) for it in (2002, 3_100_000_000)), wav(steps[:0], stated=2000)):
        with pytest.raises(gpuflow.InputError, match="truncated"):
            hear(data)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("code", "full"), [("i2", 2**15), ("i4", 2**31), ("f4", 1), ("f8", 1)])
def test_each_width_and_byte_order_keeps_its_values(order, code, full):
    samples = np.hstack([STEPS, -STEPS]).astype(order + code)
    assert_same(hear(wav(samples), channels=[2], dtype="float64"), samples.astype(np.float64) / full)


def test_eight_bits_are_centred():
    assert hear(wav(np.uint8([[0], [128], [192]]))).tolist() == [-1, 0, 0.5]


def test_floats_beyond_full_scale(caplog):
    loud = wav(np.float32([[3], [-0.5], [-70_000]]))
    assert hear(loud).tolist() == [3, -0.5, -70_000] and not caplog.text
    assert hear(loud, dtype="int16").tolist() == [32767, -16384, -32768] and "clipped" in caplog.text
    with pytest.raises(gpuflow.InputError, match=r"-70000\.0, which does not fit float16"):
        hear(loud, dtype="float16")
    with pytest.raises(gpuflow.InputError, match="nan, which does not fit int16"):
        hear(wav(np.float32([[np.nan]])), dtype="int16")


def test_more_channels_than_ffmpeg_converts():
    gains = np.linspace(0.1, 1, 65)
    data = wav(samples := np.float32(tone(4800, RATE)[:, None] * gains))
    assert_same(hear(data, channels=[65]), samples)
    expected = tone(1600, 16_000)[100:-100, None] * gains
    assert gap(hear(data, channels=[65], sample_rate=16_000)[100:-100], expected) < 1e-3
    assert gap(hear(data, sample_rate=16_000)[100:-100], expected.mean(axis=1)) < 1e-3


def test_eight_channels_in_planes():
    samples = hear(encoded("ogg", "libopus", layout="7.1"), "a.opus", [8])
    assert samples.shape == (RATE, 8) and is_tone(samples[:, 7])


@pytest.mark.parametrize("length", [128, 1024, 8000, 60_032])
def test_a_vorbis_file_has_the_length_that_it_states(length):
    samples = hear(encoded("ogg", "vorbis", length), "a.ogg")
    assert gap(samples, tone(length, RATE)) < 0.2


def test_the_padding_of_an_m4a_is_left_out():
    assert len(hear(encoded("ipod", "aac"), "a.m4a")) == RATE


@pytest.mark.parametrize(
    ("name", "container", "codec", "slack"),
    [("a.mp3", "mp3", "libmp3lame", 1500), ("a.aac", "adts", "aac", 1500), ("a.ogg", "ogg", "flac", 0)],
)
def test_files_that_were_joined(name, container, codec, slack):
    data = encoded(container, codec, 44_100, 44_100, "mono") + encoded(container, codec)
    samples = hear(data, name, [2], sample_rate=16_000)
    assert len(samples) == pytest.approx(32_000, abs=slack)
    assert is_tone(samples[:16_000, 1], 16_000) and is_tone(samples[16_000:, 1], 16_000)
    with pytest.raises(gpuflow.InputError, match=r"from 44,100 to 48,000 .*`sample_rate`"):
        hear(data, name)


@pytest.mark.parametrize("frames", [0, 10])
def test_joined_transport_streams_lose_no_part(frames):
    one, other = (encoded("mpegts", "aac", frames=frames, mpegts_start_pid=it) for it in ("256", "512"))
    assert len(hear(one + one, "a.ts")) == 2 * len(hear(one, "a.ts"))
    for data in one + other, other + one * 2, one * 40 + other:
        Path("a.ts").write_bytes(data)
        with pytest.raises(gpuflow.InputError, match="joined"):
            read("a.ts", port([50 * RATE], counted=True))


def test_a_second_language_is_no_other_recording():
    with av.open("a.ts", "w") as out:
        tracks = [out.add_stream("mp2", RATE, layout="mono") for _ in range(2)]
        for track, length in zip(tracks, (RATE, 2 * RATE), strict=True):
            frame = av.AudioFrame.from_ndarray(np.float32([tone(length, RATE)]), "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            out.mux([*track.encode(frame), *track.encode()])
    assert is_tone(hear(Path("a.ts").read_bytes(), "a.ts"))


@pytest.mark.parametrize("name", ["rf64.wav", "a.aiff", "a.flac", "a.webm", "a.m4a", "a.avi", "a.flv"])
def test_a_tag_that_is_not_utf_8(name):
    container, codec, options, _ = FORMS[name]
    data = encoded(container, codec, title="Cafe!", **options)
    assert b"Cafe!" in data
    assert_same(hear(data.replace(b"Cafe!", b"Caf\xe9!"), name), hear(data, name))


@pytest.mark.parametrize("name", ["a.mp3", "a.aac", "a.flac", "a.opus", "rf64.wav"])
def test_a_tag_at_the_end(name):
    container, codec, options, _ = FORMS[name]
    data = encoded(container, codec, **options)
    tag = b"TAG" + "Café".encode("latin-1").ljust(124, b"\0") + b"\xff"
    assert_same(hear(data + tag, name)[:RATE], hear(data, name)[:RATE])


def test_a_playlist_in_disguise_is_not_followed():
    Path("b.wav").write_bytes(wav(STEPS))
    for text in (
        "ffconcat version 1.0\nfile b.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nb.wav\n",
    ):
        with pytest.raises(gpuflow.InputError, match="not audio"):
            hear(text.encode(), "a.m4a")


@pytest.mark.parametrize(
    ("name", "container", "codec"),
    [
        *[(f"a.{it}", "mp4", "aac") for it in ("mp4", "m4v")],
        *[(f"a.{it}", "mpegts", "ac3") for it in ("mts", "m2ts")],
        *[(f"a.{it}", "mpeg", "mp2") for it in ("mpg", "mpeg")],
        ("a.3gp", "3gp", "aac"),
        ("a.mkv", "matroska", "flac"),
        ("a.flv", "flv", "aac"),
        ("a.wmv", "asf", "wmav2"),
    ],
)
def test_the_buffer_decides_between_the_sound_and_the_frames_of_a_clip(name, container, codec):
    samples = hear(encoded(container, codec, frames=20), name)
    assert is_tone(samples) and len(samples) == pytest.approx(RATE, abs=2048)
    assert gap(read(name, port([32, 32], "uint8")), np.full((20, 32, 32), 99)) <= 3


def sources(pipeline, *flags):
    run(pipeline, "-i", "x=in", "-o", "y=y.jsonl", *flags)
    return list(dict.fromkeys(os.path.basename(it["source"]) for it in lines("y.jsonl")))


def test_the_buffer_decides_which_files_of_a_folder_are_taken():
    film, still = encoded("mp4", "aac", 1024, frames=1), photo(8, 8)
    folder_of({"a.mp4": film, "a.JPG": still, "b.wav": wav(STEPS), "c.mov": film, "c.png": still})
    assert sources(passing([2, 2, 3], fit="stretch")) == ["a.mp4", "c.mov"]
    Path("in/cover.jpg").write_bytes(still)
    assert sources(passing([2, 2, 3], fit="stretch")) == ["cover.jpg"]
    assert sources(passing([2048], "float32", count="n")) == ["a.mp4", "b.wav", "c.mov"]
    assert sources(passing([2048, 2], "float32", count="n")) == ["a.mp4", "b.wav", "c.mov"]
    np.save("in/d.npy", np.float32([1]))
    assert sources(passing([2048], "float32", count="n")) == ["d.npy"]
    assert sources(passing([2048], "float32", count="n", sample_rate=RATE)) == ["a.mp4", "b.wav", "c.mov"]


TAKES = {"0.wav": b"", "1.wav": wav(STEPS, 8000), "2.wav": wav(STEPS, 16_000), "3.wav": wav(STEPS, 8000)}
UNEQUAL = "has 16,000 samples a second, and .* has 8,000; give 'x' a `sample_rate`"


def test_the_files_of_a_folder_must_have_one_rate():
    folder_of(TAKES)
    assert sources(passing([1000], "int16", count="n"), "--on-error", "skip") == ["1.wav", "3.wav"]
    with pytest.raises(gpuflow.InputError, match=f"2.wav: it {UNEQUAL}"):  # as a resumed run asks for it
        read("in", port([1000]), indexes=[2])
    resampled = read("in", port([1000], counted=True, sample_rate=8000), indexes=[1, 2])
    assert list(map(len, resampled)) == [1000, 500]


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize("shape", [[2000], [2000, 1]])
@pytest.mark.parametrize("kind", [bytes, bytearray, Path])
def test_sounds_that_a_program_gives(kind, shape, batch):
    folder_of(TAKES)
    empty, slow, quick, _ = (Path("in", name) if kind is Path else kind(it) for name, it in TAKES.items())
    expected = STEPS.reshape(-1, *shape[1:])
    with gpuflow.load(passing(shape, "int16", batch, count="n")).compile("cpu") as executor:
        for each in slow, quick:
            assert_same(executor.run({"x": each})["y"], expected)
            assert_same(executor.submit({"x": each}).result()["y"], expected)
            assert_same(executor.map({"x": [each] * 3})["y"][2], expected)
        with pytest.raises(gpuflow.InputError, match=UNEQUAL):
            executor.map({"x": [slow, quick]})
        for live in False, True:
            items = ({"x": it} for it in (empty, slow, quick, slow))
            bad, _, other, good = executor.stream(items, live=live, errors="return")
            assert "not audio" in str(bad) and "`sample_rate`" in str(other)
            assert_same(good["y"], expected)


def test_the_content_of_bytes_tells_an_image_from_a_sound():
    with gpuflow.load(passing([2048, 2], "float32", count="n")).compile("cpu") as executor:
        results = executor.map({"x": [photo(5, 2, mode="L"), encoded("mp4", "aac", 1024, frames=1)]})
    assert [it.shape for it in results["y"]] == [(5, 2), (1024, 2)]


@pytest.mark.parametrize(
    ("container", "codec"), [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("ipod", "aac"), ("asf", "wmav2")]
)
def test_files_end_to_end_of_which_ffmpeg_reads_the_first_are_refused(container, codec):
    with pytest.raises(gpuflow.InputError, match="it is several files"):
        hear(2 * encoded(container, codec))


def test_a_cut_wma_is_refused():
    data = encoded("asf", "wmav2", 3 * RATE)
    with pytest.raises(gpuflow.InputError, match="damaged or truncated"):
        hear(data[: len(data) - 5 * 3200], "a.wma")


@pytest.mark.parametrize(
    ("rest", "told"),
    [(b"\x01\x80" * 9000, True), (b"JUNK" + (9000).to_bytes(4, "little") + bytes(9000), False)],
    ids=["sound", "chunk"],
)
def test_what_a_wav_holds_past_its_length_gets_a_notice_unless_it_is_a_chunk(rest, told, caplog):
    assert len(hear(wav(np.ones((800, 1), "<i2")) + rest)) == 800
    assert ("18,000 bytes past the length" in caplog.text, bool(caplog.text)) == (told, told)


def test_a_memoryview_is_a_files_bytes():
    with gpuflow.load(passing([800], "float32")).compile("cpu") as executor:
        heard = executor.run({"x": memoryview(wav(np.full((800, 1), 1 << 14, "<i2")))})["y"]
    assert heard.tolist() == [0.5] * 800


def test_a_cover_is_no_frame():
    with av.open("a.mp4", "w") as out:
        sound, cover = out.add_stream("aac", RATE), out.add_stream("png", width=8, height=8, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic
        frame = av.AudioFrame.from_ndarray(np.zeros((2, 4096), np.float32), "fltp", "stereo")
        frame.sample_rate = RATE
        out.mux([*cover.encode(av.VideoFrame(8, 8, "rgb24")), *sound.encode(frame), *sound.encode()])
    with pytest.raises(gpuflow.InputError, match="holds no video"):
        run(passing([8, 8, 3]), "-i", "a.mp4")
