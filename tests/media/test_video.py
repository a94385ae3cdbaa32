import os
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow.data import media
from gpuflow.data.video import clip as clips
from gpuflow.data.video.stretches import Share, packets_of
from tests.media.support import by_pyav, clip, frames, gap, lines, moving, passing, photo, run
from tests.support import buffer, write

av = pytest.importorskip("av")
pytestmark = pytest.mark.usefixtures("many_sessions")
SHAPE = (96, 160, 3)
X265 = {"codec": "libx265", "size": (144, 160)}
KINDS = {
    "b.mp4": {"frames": 210},
    "fragments.mov": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "open.mkv": {"x264-params": "open-gop=1"},
    "refresh.mp4": {"x264-params": "intra-refresh=1"},
    "stream.ts": {},
    "variable.mkv": {"times": np.cumsum([0, *np.random.default_rng(0).integers(10, 120, 99)]).tolist()},
    "709.mp4": {"colours": (1, 1)},
    "709full.mp4": {"colours": (1, 2)},
    "601full.mkv": {"colours": (6, 2)},
    "closed.mp4": X265 | {"x265-params": "open-gop=0:keyint=25:log-level=0"},
    "hevc.mkv": X265 | {"x265-params": "keyint=25:log-level=0"},
    "vp9.webm": {"codec": "libvpx-vp9", "size": (144, 160), "cpu-used": "8", "deadline": "realtime"},
    "old.avi": {"codec": "mpeg4"},
    "h264.avi": {},
    "deep.mp4": {"form": "yuv420p10le"},
    "leading.mp4": X265 | {"x265-params": "open-gop=0:keyint=25:min-keyint=25:scenecut=0:radl=2:log-level=0"},
    "film.m4v": {"container": "mp4"},
    "camera.mts": {},
    "disc.m2ts": {},
    "web.flv": {},
    "phone.3gp": {"codec": "h263", "size": (96, 128), "bf": "0"},
    "spark.flv": {"codec": "flv", "bf": "0"},
    "dvd.mpg": {"codec": "mpeg2video"},
    "vcd.mpeg": {"codec": "mpeg1video"},
    "windows.wmv": {"codec": "wmv2", "bf": "0"},
    "h264.wmv": {},
    "raw.m4v": {"codec": "mpeg4", "container": "m4v"},
    "raw.mpg": {"codec": "mpeg2video", "container": "mpeg2video"},
}


@pytest.mark.parametrize("name", KINDS)
def test_a_clip_gives_the_frames_of_pyav(backend, name):
    expected, _ = by_pyav(clip(name, **KINDS[name]))
    got, said, summary = frames(name, shape=expected.shape[1:], backend=backend)
    on_gpu = backend == "cuda" and name != "deep.mp4" and KINDS[name].get("codec", "lib").startswith("lib")
    assert gap(got, expected) <= (3 if on_gpu or name == "deep.mp4" else 0)
    assert summary["decoded"]["gpu" if on_gpu else "cpu"] == len(expected)
    assert [(it["item"], it["source"], it["frame"]) for it in said] == [(n, name, n) for n in range(len(got))]
    times = np.divide(KINDS[name]["times"], 1000) if "times" in KINDS[name] else np.arange(len(got)) / 25
    assert [it["time"] for it in said] == pytest.approx(times, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("b.mp4", 9),
        ("stream.ts", 4),
        ("closed.mp4", 4),
        ("vp9.webm", 4),
        ("leading.mp4", 3),
        ("open.mkv", 1),
        ("refresh.mp4", 1),
        ("hevc.mkv", 1),
    ],
)
def test_a_clip_is_cut_only_where_nothing_looks_back_and_is_decoded_once(name, count, monkeypatch):
    with media.opened(Path(clip(name, **KINDS[name])), "video") as stream:
        assert len({stretch for stretch, _ in packets_of(stream, Share(0, 1))}) == count
    shares, session = [], clips.session
    monkeypatch.setattr(clips, "session", lambda *given: shares.append(given[1]) or session(*given))
    frames(name, shape=(144, 160, 3))
    assert shares == [Share(turn, 3) for turn in range(3)]


def test_a_clip_whose_start_is_edited_out(backend):
    with av.open(clip("whole.mp4")) as source, av.open("cut.mp4", "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda it: it.size, source.demux(video=0)):
            packet.pts, packet.dts, packet.stream = (
                packet.pts - 7 * packet.duration,
                packet.dts - 7 * packet.duration,
                stream,
            )
            cut.mux(packet)
    expected, _ = by_pyav("cut.mp4")
    assert len(expected) == 93 and gap(frames("cut.mp4", backend=backend)[0], expected) <= 3


def test_open_groups_that_were_cut_at_a_keyframe_are_not_damage(backend):
    whole = clip("whole.mkv", 40, **{"x264-params": "open-gop=1:keyint=10:b-pyramid=2:bframes=3"})
    with av.open(whole) as source, av.open("cut.mkv", "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        packets = [it for it in source.demux(video=0) if it.size]
        for packet in packets[[n for n, it in enumerate(packets) if it.is_keyframe][1] :]:
            packet.stream = stream
            cut.mux(packet)
    assert gap(frames("cut.mkv", backend=backend)[0], by_pyav(whole)[0][10:]) <= 3


def test_joined_recordings_run_on(backend):
    once, _ = by_pyav(clip("a.ts", 30))
    Path("twice.ts").write_bytes(2 * Path("a.ts").read_bytes())
    got, said, _ = frames("twice.ts", backend=backend)
    assert gap(got, np.concatenate([once, once])) <= 3
    assert [it["time"] for it in said] == pytest.approx(np.arange(60) / 25)


def test_no_frame_beyond_a_gap_is_given():
    expected, _ = by_pyav(clip("a.mp4", 20, muxer={"movflags": "faststart"}, **{"x264-params": "b-adapt=0"}))
    with av.open("a.mp4") as container:
        starts = [it.pos for it in container.demux(video=0) if it.size]
    for start in starts[12:5:-1]:
        os.truncate("a.mp4", start + 3)
        summary = run(passing(SHAPE), "-i", "x=a.mp4", "-o", f"y={start}/", "--on-error", "skip")
        got = [np.load(path) for path in sorted(Path(str(start)).glob("[!.]*"))]
        assert len(summary["skipped"]) == 1 and gap(got, expected[: len(got)]) == 0


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frames_are_upright(backend, degrees, mirrored):
    stored, _ = by_pyav(clip("a.mp4", 60, turn=(degrees, mirrored)))
    expected = np.rot90(stored, degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    assert gap(frames("a.mp4", shape=expected.shape[1:], backend=backend)[0], expected) <= 3


def test_clips_follow_each_other_thinned_and_limited(backend, caplog):
    os.mkdir("in")
    expected = [by_pyav(clip(f"in/{name}", count))[0][::7] for name, count in (("2.mp4", 60), ("10.mkv", 30))]
    Path("in/sound.wav").touch()
    got, said, _ = frames("in", "--every", 7, backend=backend)
    assert gap(got, np.concatenate(expected)) <= 3 and "sound.wav" in caplog.text
    assert said[9] == {"item": 9, "source": "in/10.mkv", "frame": 0, "time": 0.0, "size": [96, 160]}
    assert (said[-1]["frame"], said[-1]["time"]) == (28, 1.12)
    assert len(frames("in/*.mp4", "--items", 11, backend=backend)[0]) == 11
    Path("in/still.jpg").write_bytes(photo(20, 20))
    assert [it["source"] for it in frames("in")[1]] == ["in/still.jpg"]
    with pytest.raises(gpuflow.UsageError, match="no input takes those"):
        frames("in", "--every", 2)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_truncated_clip_gives_its_good_frames_and_then_the_time(backend, name):
    keys = {"a.mp4": {"muxer": {"movflags": "faststart"}}, "a.avi": {"codec": "mpeg4"}}.get(name, {})
    expected, _ = by_pyav(clip(name, bf="0", **keys))
    os.truncate(name, os.path.getsize(name) * 2 // 3)
    with pytest.raises(gpuflow.InputError, match=f"{name}: the clip is damaged or truncated at") as caught:
        run(passing(SHAPE, batch=8), "-i", f"x={name}", "-o", "y=out/", backend=backend)
    got = [np.load(path) for path in sorted(Path("out").glob("[!.]*"))]
    assert 45 < len(got) < 80 and gap(got, expected[: len(got)]) <= 3
    assert f"at {len(got) / 25:.3f} s" in str(caught.value)


def test_damage_within_a_clip_is_skipped_to_the_next_clip():
    os.mkdir("in")
    expected, _ = by_pyav(clip("in/a.mp4", bf="0"))
    with av.open("in/a.mp4") as container:
        start, size = [(it.pos, it.size) for it in container.demux(video=0)][50]
    with open("in/a.mp4", "r+b") as file:
        file.seek(start + size // 4)
        file.write(bytes(size // 2))
    Path("in/b.mp4").write_text("#EXTM3U\n#EXTINF:1,\nc.mp4\n")
    clip("in/c.mp4", 5)
    summary = run(passing(SHAPE), "-i", "x=in", "-o", "y=out/", "--on-error", "skip")
    assert [(it["item"], it["source"], it["time"]) for it in summary["skipped"]] == [
        (50, "in/a.mp4", 2),
        (51, "in/b.mp4", 0),
    ]
    assert "at 2.000 s" in summary["skipped"][0]["error"] and summary["items"] == 55
    assert gap(np.load("out/000049.npy"), expected[49]) == 0


@pytest.mark.parametrize("place", ["size=y.jsonl", "size=out/"])
@pytest.mark.parametrize("recorded", [True, False])
def test_video_resumes(place, recorded):
    os.mkdir("in")
    clip("in/a.mp4", 40), clip("in/b.mp4", 60)
    flags = passing((8, 8), fit="crop"), "-i", "x=in", "--every", 3
    run(*flags, "-o", "y=whole.jsonl")
    run(*flags, "-o", "y=y.jsonl", "-o", place, "--items", 20)
    with pytest.raises(gpuflow.UsageError, match="--every was 3, and is 2"):
        run(*flags[:-1], 2, "-o", "y=y.jsonl", "-o", place, "--resume")
    if not recorded:
        for journal in Path().rglob(".*.job"):
            journal.unlink()
        with pytest.raises(
            gpuflow.UsageError, match=r"item 19 was b\.mp4, frame 15, and is a\.mp4, frame 38"
        ):
            run(*flags[:-1], 2, "-o", "y=y.jsonl", "-o", place, "--resume")
    assert run(*flags, "-o", "y=y.jsonl", "-o", place, "--resume")["items"] == (14 if recorded else 15)
    assert [it["y"] for it in lines("y.jsonl")] == [it["y"] for it in lines("whole.jsonl")]


def test_two_inputs_must_agree_in_length():
    nodes = [buffer(name, (8, 8), "uint8", fit="crop") for name in "ab"]
    pipeline = write(Path.cwd(), {"version": 1, "inputs": ["a", "b"], "outputs": ["a"], "nodes": nodes})
    clip("5.mp4", 5), clip("6.mp4", 6), np.save("5.npy", np.zeros((5, 8, 8), np.uint8))
    assert run(pipeline, "-i", "a=5.mp4", "-i", "b=5.npy")["items"] == 5
    for one, other in [("5.mp4", "6.mp4"), ("6.mp4", "5.mp4"), ("6.mp4", "5.npy")]:
        with pytest.raises(gpuflow.InputError, match="must agree"):
            run(pipeline, "-i", f"a={one}", "-i", f"b={other}")


@pytest.mark.parametrize("name", ["y.mp4", "y.mkv"])
def test_written_video_keeps_the_times_of_its_sources(name):
    os.mkdir("in")
    times = [0, 40, 50, 200, 240, 280]
    first, second = by_pyav(clip("in/a.mp4", 10))[0], by_pyav(clip("in/b.mkv", 6, times=times))[0]
    run(passing(SHAPE), "-i", "x=in", "-o", f"y={name}")
    got, found = by_pyav(name)
    assert found == pytest.approx([n / 25 for n in range(10)] + [0.4 + it / 1000 for it in times], abs=1e-3)
    assert np.abs(got - np.concatenate([first, second]).astype(float)).mean() < 3


@pytest.mark.parametrize("shape", [(33, 47, 3), (32, 48), (32, 48, 1)])
def test_other_items_are_written_at_fps(shape):
    colours = np.stack([moving(n, *shape[:2]) for n in range(12)])
    given = colours if shape[2:] == (3,) else colours[..., :1]
    np.save("x.npy", given.reshape(12, *shape))
    run(passing(shape), "-i", "x=x.npy", "-o", "y=y.mp4", "--fps", 12.5)
    got, times = by_pyav("y.mp4")
    assert times == pytest.approx(np.arange(12) / 12.5) and np.abs(got - given.astype(float)).mean() < 4
    with av.open("y.mp4") as container:
        assert container.duration == 960_000 and container.streams.video[0].codec_context.name == "h264"


@pytest.mark.parametrize("fps", ["30000/1001", Fraction(30000, 1001), 30000 / 1001])
def test_fps_may_be_a_ratio(fps):
    np.save("x.npy", np.zeros((6, 16, 16), np.uint8))
    run(passing((16, 16)), "-i", "x=x.npy", "-o", "y=command.mp4", "--fps", fps)
    gpuflow.load(passing((16, 16))).process("x.npy", "python.mp4", fps=fps, backend="cpu")
    for name in ("command.mp4", "python.mp4"):
        assert by_pyav(name)[1] == pytest.approx(np.arange(6) * 1001 / 30000, abs=1e-9)
        with av.open(name) as container:
            assert container.streams.video[0].average_rate == Fraction(30000, 1001)


@pytest.mark.parametrize("fps", ["30/0", "30/", "1/2/3", "nan", "0", "-25", "1001", True])
def test_other_fps_are_refused(fps):
    with pytest.raises(gpuflow.UsageError, match=f"--fps is {fps}; expected"):
        gpuflow.load(passing((16, 16), init=0)).process(None, "y.mp4", fps=fps, backend="cpu")


def test_video_that_cannot_be_written_leaves_the_older_file():
    Path("y.mp4").write_text("older")
    os.truncate(clip("a.mkv"), os.path.getsize("a.mkv") // 2)
    with pytest.raises(gpuflow.InputError, match="truncated"):
        run(passing(SHAPE), "-i", "x=a.mkv", "-o", "y=y.mp4")
    with pytest.raises(gpuflow.UsageError, match="video takes uint8"):
        run(passing(SHAPE, "float32"), "-i", "x=a.mkv", "-o", "y=y.mp4")
    assert Path("y.mp4").read_text() == "older" and len(os.listdir()) == 3


def test_without_pyav_the_message_has_the_pip_command(monkeypatch):
    clip("a.mp4", 2)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(gpuflow.UsageError, match=r"pip install 'gpuflow\[media\]'"):
        frames("a.mp4")
