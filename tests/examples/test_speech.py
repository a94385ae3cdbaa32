"""The speech example, from a folder of sound files of different lengths."""

import json

import numpy as np
import pytest

from gpuflow.engines.python.functions import load_function
from tests.examples.support import PIPELINES, from_hub, pipeline_file, python, run_command, save, spoken

MODEL = "facebook/wav2vec2-base-960h"
PHRASES = {"YES": "jˈɛs.", "GOOD MORNING": "ɡˈʊd mˈɔːɹnɪŋ."}  # noqa: RUF001


def reference(sound, source, seconds=20, margin=32000):
    """For each piece."""
    tokens, padded = load_function("reference.py:tokens", PIPELINES / "speech"), np.pad(sound, (margin, 0))
    step = 16000 * seconds
    return [
        tokens(padded[start : start + step + 2 * margin], start, margin, seconds, source)
        for start in range(0, len(sound), step)
    ]


def heard(folder, backend, params):
    pytest.importorskip("av")
    lines = folder / "heard.jsonl"
    run_command(
        pipeline_file("speech"), backend, params, f"--input=audio={folder / 'in'}", f"--output=tokens={lines}"
    )
    return [json.loads(line)["tokens"] for line in lines.read_text().splitlines()]


def test_each_piece_gives_the_tokens_of_the_model_at_its_exact_length(backend, small_wav2vec2, tmp_path):
    (tmp_path / "in").mkdir()
    sounds = [np.random.default_rng(n).uniform(-0.5, 0.5, n) for n in (16000, 900, 7001, 5, 50_001, 32_003)]
    stored = [save(tmp_path / "in" / f"{number}.wav", sound) for number, sound in enumerate(sounds)]
    source = small_wav2vec2["source"]
    expected = [it for sound in stored for it in reference(sound, source, 1, 3200)]
    assert heard(tmp_path, backend, small_wav2vec2 | {"letters": ""}) == expected
    assert reference(np.pad(stored[2], (0, 8999)), source)[0][: len(expected[2])] != expected[2]


def test_the_real_model_writes_down_synthetic_speech(backend, tmp_path):
    pytest.importorskip("transformers")
    from_hub(MODEL, "model.safetensors")
    (tmp_path / "in").mkdir()
    stored = save(tmp_path / "in" / "0.wav", np.concatenate([spoken(it) for it in PHRASES.values()] * 2))
    python(PIPELINES / "speech" / "export.py", "--out", tmp_path)
    found = heard(tmp_path, backend, {"model": tmp_path / "wav2vec2.pt2", "letters": "", "seconds": 2})
    assert found == reference(stored, MODEL, 2) and len(found) > 2
    letters = np.array((tmp_path / "letters.txt").read_text().split())
    assert (
        "".join(letters[np.concatenate(found).astype(int)]).replace("|", " ").split()
        == " ".join(PHRASES).split() * 2
    )
