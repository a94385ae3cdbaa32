"""What Whisper's template needs: its spectrogram, its prompt, and the tokens that it may not give."""

from __future__ import annotations

import json
from typing import Any

from gpuflow.engines.modules import pretrained
from gpuflow.engines.modules.source import GENERATION, Repository, read_json
from gpuflow.errors import SpecError

#: With any other value, greedy decoding would choose other tokens.
_PLAIN: dict[str, Any] = {
    "repetition_penalty": 1, "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0,
    "min_new_tokens": 0, "bad_words_ids": [], "sequence_bias": [],
}  # fmt: skip
#: What the caches of a batch may take in half precision, and the most windows in one.
_CACHE_BYTES, _MOST_WINDOWS = 2 << 30, 64
_DETECTED = -1


def described(repository: Repository, config: Any) -> dict[str, Any]:
    with pretrained.library(repository.name, "the feature extractor") as transformers:
        sound = transformers.WhisperFeatureExtractor.from_pretrained(repository.folder)
        names = transformers.models.whisper.tokenization_whisper.LANGUAGES
    path = repository.find(GENERATION)
    settings = read_json(path) if path else repository.config
    odd = [key for key, plain in _PLAIN.items() if settings.get(key) not in (None, plain)]
    odd += [key for key in ("dither", "padding_value") if getattr(sound, key)]
    if odd:
        raise SpecError(f"{repository.shown} cannot be matched, as it sets '{odd[0]}'")
    ids = {token.strip("<|>"): it for token, it in (settings.get("lang_to_id") or {}).items()}
    codes, first = sorted(ids, key=ids.__getitem__), min(ids.values(), default=0)
    if sorted(ids.values()) != list(range(first, first + len(ids))):
        raise SpecError(f"{repository.shown} cannot be matched, as its languages' tokens are not consecutive")
    usual, told = (_prompt(settings, repository, bool(ids), it) for it in (False, True))
    other = f"[{', '.join(map(str, [told[0], f'{first} + chosen', *told[2:]]))}]"
    positions, heads = config.max_target_positions, config.decoder_attention_heads
    cache = 4 * config.decoder_layers * config.d_model * (positions + config.max_source_positions)
    never, not_first = (settings.get(it) or [-1] for it in ("suppress_tokens", "begin_suppress_tokens"))
    language = str(settings.get("language") or "auto").strip("<|>").lower()
    spellings = [it for code in codes or ["en"] for it in (code, names.get(code, code))]
    return {
        "seconds": sound.chunk_length, "rate": sound.sampling_rate, "points": sound.n_fft,
        "hop": sound.hop_length, "frames": sound.nb_max_frames, "bands": sound.feature_size,
        "layers": config.decoder_layers, "heads": heads, "width": config.d_model // heads,
        "positions": positions, "vocabulary": config.vocab_size,
        "end": settings.get("eos_token_id", config.eos_token_id),
        "never": never, "never_count": len(never), "not_first": not_first, "not_first_count": len(not_first),
        "language": json.dumps(language), "first_language": first, "after_languages": first + (len(ids) or 1),
        "languages": json.dumps(["auto", *spellings]),
        "prompt": f"{usual} if chosen < 0 else {other}" if ids else usual,
        "tokens": min(
            settings.get("max_new_tokens") or settings.get("max_length") or positions,
            positions - max(len(usual), len(told)),
        ),
        "batches": (min(1 << max((_CACHE_BYTES // cache).bit_length() - 1, 0), _MOST_WINDOWS), 1),
    }  # fmt: skip


def _prompt(
    settings: dict[str, Any], repository: Repository, has_languages: bool, is_told: bool
) -> list[Any]:
    """The tokens that ``generate`` starts with, if it is told a language or if it is not."""
    tokens, task = (
        [settings.get("decoder_start_token_id", repository.config.get("decoder_start_token_id"))],
        settings.get("task"),
    )
    if not (is_told or task):
        forced = settings.get("forced_decoder_ids") or repository.config.get("forced_decoder_ids") or ()
        tokens += [token for _, token in forced]
    if has_languages and (len(tokens) == 1 or tokens[1] is None):
        tokens[1:2] = [_DETECTED]
    if (is_told or task) and "task_to_id" in settings:
        tokens.append(settings["task_to_id"][task or "transcribe"])
    if (untimed := settings.get("no_timestamps_token_id")) not in (None, tokens[-1]):
        tokens.append(untimed)
    if (None in tokens or len(tokens) < 2) and not is_told:
        raise SpecError(
            f"{repository.shown} needs a {GENERATION} that names its languages and its first tokens"
        )
    return tokens
