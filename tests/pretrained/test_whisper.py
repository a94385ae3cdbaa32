"""Whisper's text is that of `generate` on each window; and a decoder's cache in a pipeline of one's own."""

import json
import shutil

import numpy as np
import pytest

import gpuflow
from gpuflow import SpecError
from tests.examples.support import from_hub, save, spoken
from tests.media.support import lines
from tests.pretrained.support import edit
from tests.support import buffer, load

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
WORDS = [f"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}w{number}" for number in range(12)]
MARKS = ["endoftext", "startoftranscript", "en", "de", "no", "translate", "transcribe", "notimestamps"]
END, START, EN, DE, NO, TRANSLATE, TRANSCRIBE, UNTIMED = range(12, 20)
RATE, SECONDS = 16000, 2


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """With seeded weights, windows of two seconds, and so few words that texts end at all lengths."""
    folder, marks = tmp_path_factory.mktemp("whisper"), [f"<|{it}|>" for it in MARKS]
    ends = dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), END) | {
        "decoder_start_token_id": START
    }
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.4}
    sizes |= {"vocab_size": 20, "max_source_positions": 50 * SECONDS, "max_target_positions": 24}
    torch.manual_seed(3)
    config = transformers.WhisperConfig(**sizes, **ends, tie_word_embeddings=False)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=SECONDS).save_pretrained(folder)
    tokenizer = transformers.WhisperTokenizer(
        vocab={it: at for at, it in enumerate([*WORDS, *marks])}, merges=[]
    )
    tokenizer.add_special_tokens({"additional_special_tokens": marks[1:]})
    tokenizer.save_pretrained(folder)
    settings = {
        "suppress_tokens": [3, *range(START, 20)], "begin_suppress_tokens": [5, END], "max_length": 24,
        "lang_to_id": dict(zip(marks[2:5], (EN, DE, NO), strict=True)), "is_multilingual": True,
        "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE}, "no_timestamps_token_id": UNTIMED,
        "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    }  # fmt: skip
    (folder / "generation_config.json").write_text(json.dumps(settings | ends))
    return folder


def tones(folder):
    """Each second has a pitch and a loudness of its own."""
    folder.mkdir()
    random, time = np.random.default_rng(0), np.arange(RATE) / RATE
    seconds = (
        random.uniform(0.01, 0.5) * np.sin(random.uniform(500, 45_000) * time)
        + random.normal(0, 10 ** random.uniform(-4, -1), RATE)
        for _ in range(99)
    )
    lengths = {"a": 13 * RATE + 5, "b": 700, "c": 4 * RATE}
    return {
        name: save(folder / f"{name}.wav", np.concatenate([next(seconds) for _ in range(14)])[:length])
        for name, length in lengths.items()
    }


def by_generate(name, sounds, seconds, **keywords):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor, step = transformers.WhisperProcessor.from_pretrained(name), seconds * RATE
    found = []
    for source, sound in sounds.items():
        for start in range(0, len(sound), step):
            features = processor(sound[start : start + step], sampling_rate=RATE, return_tensors="pt")
            ids = model.generate(features.input_features, **keywords)
            found.append((source, start / RATE, processor.batch_decode(ids, skip_special_tokens=True)[0]))
    return found


def by_gpuflow(model, folder, backend, **params):
    if backend == "cuda":
        pytest.importorskip("nvmath")
    gpuflow.load(model, params).process(folder, results := folder.with_suffix(".jsonl"), backend=backend)
    return [(it["source"].rpartition("/")[2][:-4], it["time"], it["text"]) for it in lines(results)]


@pytest.mark.parametrize("language", [None, "german", "no"])
def test_seeded(backend, narrow, tmp_path, language):
    expected = by_generate(narrow, tones(tmp_path / "in"), SECONDS, language=language)
    assert len({len(text.split()) for _, _, text in expected}) > 2
    params = {"dtype": "float32", "batch": 4} | ({"language": language} if language else {})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert by_gpuflow(narrow, tmp_path / "in", backend, **params) == expected


def test_half_precision_on_each_engine(backend, engine, narrow, tmp_path):
    expected = by_generate(narrow, tones(tmp_path / "in"), SECONDS, max_new_tokens=3)
    found = by_gpuflow(narrow, tmp_path / "in", backend, dtype="float16", batch=4, tokens=3, engine=engine)
    assert sum(one == other for one, other in zip(found, expected, strict=True)) >= len(expected) - 2


def test_a_model_for_english_alone(narrow, tmp_path):
    settings = json.loads(
        (model := shutil.copytree(narrow, tmp_path / "model") / "generation_config.json").read_text()
    )
    del settings["lang_to_id"], settings["task_to_id"]
    model.write_text(json.dumps(settings | {"is_multilingual": False, "forced_decoder_ids": [[1, UNTIMED]]}))
    expected = by_generate(model.parent, tones(tmp_path / "in"), SECONDS)
    assert by_gpuflow(model.parent, tmp_path / "in", "cpu", dtype="float32", batch=4) == expected
    with pytest.raises(SpecError, match="'de' is not in the list"):
        gpuflow.load(model.parent, {"language": "de"})
    edit(model, repetition_penalty=1.2)
    with pytest.raises(SpecError, match="cannot be matched, as it sets 'repetition_penalty'"):
        gpuflow.load(model.parent)


def test_real_weights(tmp_path):
    from_hub(name := "openai/whisper-tiny", "model.safetensors")
    (folder := tmp_path / "in").mkdir()
    morning, yes = spoken("ɡˈʊd mˈɔːɹnɪŋ."), spoken("jˈɛs.")  # noqa: RUF001
    sounds = {"a": save(folder / "a.wav", np.concatenate([morning, np.zeros(29 * RATE), yes, morning]))}
    found = by_gpuflow(f"hf://{name}", folder, "cpu", dtype="float32", batch=1)
    assert found == by_generate(name, sounds, 30) and all("morning" in text.lower() for _, _, text in found)


def stepping(model, shape=(2, 2, 2, 2, 8, 8), **changes):
    step = {
        "infer": "step",
        "model": str(model),
        "inputs": {"input_ids": "token", "past_key_values": "past", "past_length": "at"},
        "outputs": {"logits": "logits"},
        "writes": ["past"],
    }
    passes = [
        {"compute": "feed", "do": "token = text[:, at, None]"},
        step | changes,
        {"compute": "keep", "do": "scores[:, at] = logits[:, 0]"},
    ]
    return load(
        buffer("text", [2, 6], "int64"),
        {"compute": "start", "do": f"past = zeros({shape})\nscores = zeros((2, 6, 30))"},
        {"repeat": 6, "index": "at", "nodes": passes},
        inputs=["text"],
        outputs=["scores"],
        batch=True,
    )


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_any_decoder_steps_through_a_cache(backend, name, tmp_path):
    kind, text = getattr(transformers, name), np.random.default_rng(0).integers(0, 30, (2, 6))
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    (
        model := kind(kind.config_class(**sizes, intermediate_size=16, initializer_range=0.3)).eval()
    ).save_pretrained(tmp_path)
    with stepping(tmp_path).compile(backend) as executor, torch.no_grad():
        np.testing.assert_allclose(
            executor.map({"text": text})["scores"], model(torch.tensor(text)).logits, atol=1e-3
        )
    if name == "GPT2LMHeadModel":
        with (
            stepping(tmp_path, (2, 2, 2, 2, 5, 8)).compile(backend) as executor,
            pytest.raises(gpuflow.RunError, match="no room for another token"),
        ):
            executor.run({"text": text[0]})
        for keys, message in (
            ({"shape": (2, 3, 2, 2, 8, 8)}, r"must be \[batch, 2, 2, heads, room, width\]"),
            ({"shape": (2, 2, 2, 4, 8, 4)}, r"must be \[2, layers, 2, 2, room, 8\]"),
            ({"writes": []}, "list 'past_key_values' in 'writes'"),
            ({"inputs": {"input_ids": "token", "past_key_values": "past"}}, "needs both"),
        ):
            with pytest.raises(SpecError, match=message):
                stepping(tmp_path, **keys)
