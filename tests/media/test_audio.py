import os
import wave
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.data.support import assert_same, port, read
from tests.media.support import gap, lines, passing, run, tone

av = pytest.importorskip("av")


def sound(name, samples, rate=48_000):
    """``samples`` has a column for each of one or two channels. Gives them as 16 bits."""
    whole = np.rint(samples * 32768).astype(np.int16)
    if name.endswith(".wav"):
        with wave.open(name, "wb") as file:
            file.setparams((whole.shape[1], 2, rate, 0, "NONE", ""))
            file.writeframes(whole.tobytes())
        return whole
    with av.open(name, "w") as container:
        codec = {"flac": "flac", "mp3": "libmp3lame", "ogg": "libopus"}[name.rpartition(".")[2]]
        layout = ("mono", "stereo")[whole.shape[1] - 1]
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(whole.reshape(1, -1), "s16", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return whole


STEREO = np.stack([tone(24_000, 48_000), tone(24_000, 48_000, 1000)], axis=1)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_lossless_files_keep_every_sample(name, caplog):
    whole = sound(name, STEREO)
    assert_same(read(name, port([24_000, 2], "int16"))[0], whole)
    assert_same(read(name, port([24_000, 2], "int32"))[0], whole.astype(np.int32) << 16)
    assert_same(read(name, port([30_000, 2], counted=True))[0], whole / np.float32(32768))
    assert not caplog.text
    assert_same(read(name, port([24_000], "float64"))[0], whole.mean(axis=1) / 32768)
    assert "2 channels, which are averaged" in caplog.text


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg"])
def test_resampling_keeps_the_pitch_the_length_and_the_phase(name):
    sound(name, STEREO[:, :1])
    (got,) = read(name, port([9000], counted=True, sample_rate=16_000))
    assert len(got) == 8000 and gap(got[500:-500], tone(8000, 16_000)[500:-500]) < (
        0.04 if name[2] in "mo" else 1e-3
    )


def test_a_pitch_too_high_for_the_new_rate_is_filtered_out():
    sound("a.wav", tone(24_000, 48_000, 12_000)[:, None])
    assert np.abs(read("a.wav", port([8000], sample_rate=16_000))[0][200:-200]).max() < 1e-3


@pytest.mark.parametrize(
    ("into", "message"),
    [
        (port([1000], counted=True), "longer than the buffer's 1,000 samples"),
        (port([30_000]), "give the buffer a `count`"),
        (port([24_000, 3]), "has 2 channels, and the buffer 3"),
        (port([24_000], "uint8"), "floats, int16 or int32"),
    ],
)
def test_a_sound_that_does_not_fit(into, message):
    sound("a.wav", STEREO)
    with pytest.raises(gpuflow.InputError, match=f"a.wav: .*{message}"):
        read("a.wav", into)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
@pytest.mark.parametrize("kept", [0.0005, 0.7])
def test_a_truncated_sound_is_refused(name, kept):
    sound(name, STEREO)
    os.truncate(name, int(os.path.getsize(name) * kept))
    with pytest.raises(gpuflow.InputError, match="damaged or truncated"):
        read(name, port([24_000], counted=True))


def test_a_wav_from_a_pipe_states_no_length_and_is_whole():
    whole, data = sound("a.wav", STEREO), Path("a.wav").read_bytes()
    Path("a.wav").write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert_same(read("a.wav", port([24_000, 2], "int16"))[0], whole)


def test_padding_after_an_mp3_is_left_out(caplog):
    sound("a.mp3", STEREO)
    Path("b.mp3").write_bytes(Path("a.mp3").read_bytes() + bytes(2000))
    whole, padded = (read(name, port([30_000, 2], counted=True))[0] for name in ("a.mp3", "b.mp3"))
    assert_same(padded[:20_000], whole[:20_000])
    assert "b.mp3 has parts that are not sound" in caplog.text


def test_sounds_of_different_lengths_share_a_batch(backend):
    os.mkdir("in")
    expected = [sound(f"in/{n}.wav", STEREO[:length, :1])[:, 0] for n, length in enumerate([9, 0, 16, 3, 1])]
    pipeline = passing([16], "int16", batch=3, count="n")
    run(pipeline, "-i", "x=in", "-o", "y=y.jsonl", backend=backend)
    assert [it["y"] for it in lines("y.jsonl")] == [it.tolist() for it in expected]
    with gpuflow.load(pipeline).compile(backend) as executor:
        assert_same(executor.run({"x": Path("in/3.wav")})["y"], expected[3])
