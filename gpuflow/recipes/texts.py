"""What the templates for text have in common: the tokenizer, the model's inputs, and the lengths."""

from __future__ import annotations

import inspect
from typing import Any

from gpuflow.engines import tokenizers
from gpuflow.engines.modules import pretrained
from gpuflow.engines.modules.source import Repository
from gpuflow.errors import SpecError

#: Each wastes a fifth of its room on average. From there on they double.
_LENGTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
#: transformers' stand-in for no limit is larger.
_NO_LIMIT = 1 << 24


def described(repository: Repository, config: Any, kind: Any, longest: int | None = None) -> dict[str, Any]:
    """``longest`` overrules the tokenizer's and the model's own limits."""
    tokenizer = pretrained.tokenizer(repository, tokenizers.files_of(repository))
    if tokenizer.truncation_side != "right":
        raise SpecError(
            f"the tokenizer of {repository.shown} cannot be matched, as it cuts off a text's start"
        )
    longest = longest or min(tokenizer.model_max_length, _positions(config, kind))
    if longest > _NO_LIMIT:
        raise SpecError(f"{repository.shown} states no longest text; give its tokenizer a model_max_length")
    lengths = [it for it in (*_LENGTHS, *(1024 << n for n in range(14))) if it < 0.9 * longest]
    inputs = {"input_ids": "text", "attention_mask": "mask"}
    takes = inspect.signature(kind.forward).parameters
    if "token_type_ids" in tokenizer.model_input_names and "token_type_ids" in takes:
        inputs["token_type_ids"] = "types"
    companions = list(inputs.values())[1:]
    return {
        "lengths": str([*lengths, longest]),
        "tokenizer": "".join(f"{it}: {it}, " for it in companions) + "truncate: true",
        "companions": "".join(f"  - {{allocate: {it}, like: text}}\n" for it in companions),
        "inputs": f"{{{', '.join(f'{name}: {it}' for name, it in inputs.items())}}}",
    }


def _positions(config: Any, kind: Any) -> int:
    """Some models number their positions from behind the padding's id, and so take fewer tokens."""
    import torch

    if (most := getattr(config, "max_position_embeddings", -1)) <= 0:
        return _NO_LIMIT + 1
    with torch.device("meta"):
        tables = [
            it for name, it in kind._from_config(config).named_modules() if "position_embeddings" in name
        ]
    return int(
        most - max((it + 1 for table in tables if (it := getattr(table, "padding_idx", None))), default=0)
    )
