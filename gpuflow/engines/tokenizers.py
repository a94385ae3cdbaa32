"""A ``tokenizer.json``, loaded; and the one that transformers makes of a model's files."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gpuflow import cache
from gpuflow.engines import libraries
from gpuflow.engines.modules.source import CONFIG, Repository, read_json
from gpuflow.errors import SpecError
from gpuflow.ports import Tokenizing

Text: TypeAlias = str | tuple[str, str]

_FILE = "tokenizer.json"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARIES = (
    "vocab.txt", "vocab.json", "merges.txt", "spiece.model", "spm.model", "sentencepiece.bpe.model",
    "tokenizer.model",
)  # fmt: skip
_PAD = re.compile(r"\W+pad(ding)?\W+", re.IGNORECASE)


class Tokenizer:
    """It neither pads nor truncates, whatever its file says. Any number of threads may use it at once."""

    def __init__(self, path: Path, lowercase: bool) -> None:
        tokenizers, settings = libraries.require("tokenizers", "a 'tokenizer'"), read_json(path)
        changes: dict[str, Any] = {"padding": None, "truncation": None}
        if lowercase:
            steps = [{"type": "Lowercase"}, *filter(None, [settings.get("normalizer")])]
            changes["normalizer"] = {"type": "Sequence", "normalizers": steps}
        try:
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings | changes))
            # From version 1 on, a tokenizer is compiled before it encodes, and works out no offsets.
            self._own = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library has no class of its own for them
            raise SpecError(f"{path} is no {_FILE} that tokenizers can read: {error}") from None
        self._encode = getattr(self._own, "encode_batch_fast", self._own.encode_batch)
        named = (it["id"] for it in settings.get("added_tokens") or () if _PAD.fullmatch(it["content"]))
        #: None if it has no token to pad with.
        self.pad: int | None = (settings.get("padding") or {}).get("pad_id", next(named, None))
        self.size: int = self._own.get_vocab_size()

    def encode(self, texts: Sequence[Text], special: bool = True) -> list[Any]:
        """On the library's own threads. Each result has ``ids`` and ``type_ids``."""
        encodings: list[Any] = self._encode(texts, add_special_tokens=special)
        return encodings

    def decode(self, ids: list[int]) -> str:
        return str(self._own.decode(ids, skip_special_tokens=True))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._own.get_vocab())


def load(settings: Tokenizing) -> Tokenizer:
    return _loaded(settings.file, settings.lowercase, settings.digest)


@functools.lru_cache(8)
def _loaded(path: Path, lowercase: bool, digest: str) -> Tokenizer:
    return Tokenizer(path, lowercase)


def files_of(repository: Repository) -> list[Path]:
    """Those that transformers makes the model's tokenizer from."""
    whole = repository.find(_FILE)
    vocabularies = [whole] if whole else list(filter(None, map(repository.find, _VOCABULARIES)))
    if not vocabularies:
        raise SpecError(f"{repository.shown} has no {_FILE}; save its tokenizer there")
    return [*vocabularies, *filter(None, map(repository.find, (*_SETTINGS, CONFIG)))]


def converted(repository: Repository, files: Sequence[Path]) -> Path:
    """A model's settings can overrule its own ``tokenizer.json``, and an older model has none."""
    libraries.require_transformers(f"the tokenizer of {repository.shown}")

    def write(folder: Path) -> None:
        from gpuflow.engines.modules import pretrained

        own = pretrained.tokenizer(repository, files)
        if own.pad_token_id is not None:
            own.backend_tokenizer.enable_padding(pad_id=own.pad_token_id, pad_token=own.pad_token)
        own.backend_tokenizer.save(str(folder / _FILE), pretty=False)

    versions = map(libraries.version, ("transformers", "tokenizers"))
    key = cache.digest(*versions, *map(cache.remembered_digest, files))
    return cache.folder("tokenizers", key, write) / _FILE
