"""The speech example, from a folder of sound files of different lengths."""

import json
import wave

import numpy as np
import pytest

from gpuflow.engines.python.functions import load_function
from tests.examples.support import PIPELINES, from_hub, pipeline_file, python, run_command

MODEL = "facebook/wav2vec2-base-960h"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHRASES = {"YES": "jˈɛs.", "GOOD MORNING": "ɡˈʊd mˈɔːɹnɪŋ."}  # noqa: RUF001


def reference(sound, source):
    return load_function("reference.py:tokens", PIPELINES / "speech")(sound, source)


def save(path, samples):
    """Gives the samples as the file has them."""
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes((whole := np.int16(samples * 32767)).tobytes())
    return np.float32(whole / 32768)


def heard(folder, backend, params):
    pytest.importorskip("av")
    lines = folder / "heard.jsonl"
    run_command(
        pipeline_file("speech"), backend, params, f"--input=audio={folder / 'in'}", f"--output=tokens={lines}"
    )
    return [json.loads(line)["tokens"] for line in lines.read_text().splitlines()]


def test_each_file_gives_the_tokens_of_the_model_at_its_exact_length(backend, small_wav2vec2, tmp_path):
    (tmp_path / "in").mkdir()
    sounds = [np.random.default_rng(n).uniform(-0.5, 0.5, n) for n in (16000, 900, 7001, 720, 12345)]
    stored = [save(tmp_path / "in" / f"{number}.wav", sound) for number, sound in enumerate(sounds)]
    source = small_wav2vec2["source"]
    expected = [reference(sound, source) for sound in stored]
    assert heard(tmp_path, backend, small_wav2vec2 | {"letters": ""}) == expected
    assert reference(np.pad(stored[2], (0, 8999)), source)[: len(expected[2])] != expected[2]


def test_the_real_model_writes_down_synthetic_speech(backend, tmp_path):
    onnxruntime, signal, _ = map(pytest.importorskip, ("onnxruntime", "scipy.signal", "transformers"))
    from_hub(MODEL, "model.safetensors")
    voice = onnxruntime.InferenceSession(from_hub(*VOICE), providers=["CPUExecutionProvider"])
    settings = json.loads(from_hub(VOICE[0], f"{VOICE[1]}.json").read_bytes())
    (tmp_path / "in").mkdir()
    stored = []
    for number, phonemes in enumerate(PHRASES.values()):
        ids = [settings["phoneme_id_map"][sign][0] for sign in "_".join(f"^{phonemes}$")]
        given = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1.1, 0])}
        sound = voice.run(None, {name: np.asarray(value) for name, value in given.items()})[0].ravel()
        sound = signal.resample_poly(np.pad(sound, 4000), 16000, settings["audio"]["sample_rate"])
        stored.append(save(tmp_path / "in" / f"{number}.wav", sound))
    python(PIPELINES / "speech" / "export.py", "--out", tmp_path)
    found = heard(tmp_path, backend, {"model": tmp_path / "wav2vec2.pt2", "letters": ""})
    assert found == [reference(sound, MODEL) for sound in stored]
    letters = np.array((tmp_path / "letters.txt").read_text().split())
    assert ["".join(letters[it]).replace("|", " ").strip() for it in found] == list(PHRASES)
