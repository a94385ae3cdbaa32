"""Cuts a text that has been tokenised whole down to a number of tokens."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuflow.engines.tokenizers import Text, Tokenizer


def parts_of(text: Text) -> Sequence[str]:
    return (text,) if isinstance(text, str) else text


class Cut(NamedTuple):
    ids: list[int]
    type_ids: list[int]


def cut(tokenizer: Tokenizer, text: Text, encoding: Any, room: int) -> Cut:
    """As the library's ``longest_first``, which would also make every combination of what it cuts off."""
    ids, types, parts = encoding.ids, encoding.type_ids, parts_of(text)
    before, *gaps = _special_tokens(tokenizer, len(parts))
    own = [len(it) for it in tokenizer.encode(parts[:-1], special=False)]
    own.append(len(ids) - before - sum(gaps) - sum(own))
    room -= before + sum(gaps)
    kept = [room]
    if len(own) == 2:
        shorter = min(*own, room // 2)
        kept = [shorter, room - shorter][:: 1 if own[0] <= own[1] else -1]
    end = len(ids)
    for length, keep, gap in reversed(list(zip(own, kept, gaps, strict=True))):
        end -= gap
        del ids[end - length + keep : end], types[end - length + keep : end]
        end -= length
    return Cut(ids, types)


@functools.lru_cache(16)
def _special_tokens(tokenizer: Tokenizer, parts: int) -> list[int]:
    """How many stand before the first text, and after each."""
    probe = tokenizer.decode(list(range(max(tokenizer.size - 512, 0), tokenizer.size)))
    own = tokenizer.encode([probe], special=False)[0].ids
    ids, gaps = tokenizer.encode([probe if parts == 1 else (probe, probe)])[0].ids, []
    for _ in range(parts):
        gaps.append(start := next(at for at in range(len(ids) + 1) if ids[at : at + len(own)] == own))
        ids = ids[start + len(own) :]
    return [*gaps, len(ids)]
