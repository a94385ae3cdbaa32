"""Finds a module's files. Nothing here imports PyTorch or transformers."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuflow import cache
from gpuflow.engines import hub, libraries
from gpuflow.errors import SpecError

CONFIG, GENERATION = "config.json", "generation_config.json"
#: The inputs that stand for a decoder's cache: its own keys and values, those of the encoder's output, and
#: how many tokens it has had.
PAST, CROSS, LENGTH = "past_key_values", "cross_key_values", "past_length"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Source:
    #: What messages call it.
    name: str
    #: That of a transformers model; for a function, the pipeline's.
    folder: Path
    #: All that it is known to read.
    files: tuple[Path, ...]
    function: str | None = None
    #: ``class``, ``part``, ``dtype`` and ``args``.
    options: Mapping[str, Any] = field(default_factory=dict)

    def key(self) -> str:
        """Of a transformers model: all that decides what is exported from it."""
        versions = libraries.version("transformers"), libraries.version("torch")
        return cache.digest(sorted(self.options.items()), versions, *map(cache.remembered_digest, self.files))


class Repository:
    """One on the hub, or a folder from ``save_pretrained``."""

    def __init__(self, text: str, relative_to: Path) -> None:
        self._address = hub.parse(text) if text.startswith(hub.PREFIX) else None
        if self._address:
            self.name, self.shown = self._address.repository.partition("/")[2], str(self._address)
            found = self._address.find(CONFIG)
        else:
            self.folder = Path(os.path.abspath(relative_to / os.path.expanduser(text)))
            self.name, self.shown = self.folder.name, str(self.folder)
            found = self.find(CONFIG)
        if not found:
            remedy = f"name a file in it, as in {text.rstrip('/')}/model.onnx"
            raise SpecError(f"{self.shown} has no {CONFIG}, so it is no transformers model; {remedy}")
        self.folder, self.config = found.parent, read_json(found)

    def find(self, name: str) -> Path | None:
        """A file that the model may lack. Offline, one that is not in the cache counts as lacking."""
        if self._address:
            return self._address.find(name, may_be_uncached=True)
        return self.folder / name if (self.folder / name).is_file() else None

    def refuse_custom_code(self, has_class: bool = False) -> None:
        own_classes = any(name.startswith("AutoModel") for name in self.config.get("auto_map") or ())
        if (own_classes and not has_class) or _names_kernels(self.config):
            raise SpecError(
                f"{self.shown} needs code from a repository, which gpuflow never runs; if you trust it, "
                'load the model in a function of your own, and name that: model: "net.py:build"'
            )
        if self.config.get("quantization_config"):
            raise SpecError(f"{self.shown} is quantised, which cannot be exported; take the original model")

    def source(self, has_class: bool) -> Source:
        self.refuse_custom_code(has_class)
        return Source(self.name, self.folder, (self.folder / CONFIG, *self._weights()))

    def _weights(self) -> list[Path]:
        if whole := self.find(_WEIGHTS):
            return [whole]
        if not (index := self.find(_INDEX)):
            if self._address:  # if the hub cannot be asked, this says so
                self._address.find(_WEIGHTS)
            raise SpecError(
                f"{self.shown} has no {_WEIGHTS}, and gpuflow never unpickles weights; if you trust the "
                "model, load it with transformers, write it with save_pretrained, and name that folder"
            )
        files = [index]
        for name in sorted(set(map(str, read_json(index).get("weight_map", {}).values()))):
            is_plain = name.endswith(".safetensors") and "/" not in name
            if not (shard := is_plain and (self._address.fetch if self._address else self.find)(name)):
                raise SpecError(f"{index} lists '{name}', which is no safetensors file beside it")
            files.append(shard)
        return files


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SpecError(f"cannot read {path}: {error}") from None
    if not isinstance(found, dict):
        raise SpecError(f"{path} holds no JSON object")
    return found


def _names_kernels(config: Mapping[str, Any]) -> bool:
    """transformers would fetch and import them."""
    return any(
        ("_implementation" in key and "/" in str(value))
        or (isinstance(value, dict) and _names_kernels(value))
        for key, value in config.items()
    )
