"""Texts into the ids of an input, many at a time; and the ids of an output into text."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpuflow.data.notices import notice_for_port
from gpuflow.data.ragged import Ragged
from gpuflow.engines import tokenizers
from gpuflow.engines.tokenizers import Text, Tokenizer
from gpuflow.engines.truncation import Cut, cut, parts_of
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import Array

#: Of a text, a table's cell or a line.
MOST_CHARACTERS = 1 << 24
#: Tokenising takes 100 bytes a character, so of a long text only a start is tried: this much for each token.
_CHARACTERS_A_TOKEN = 8
#: So many tokens must be left over. The last ones could be others, if the rest were there.
_SPARE_TOKENS = 32


class Tokenised(NamedTuple):
    rows: Ragged
    #: By position, for the texts whose rows are empty for that reason.
    errors: dict[int, InputError]
    truncated: int


def as_text(value: Any, port: Port) -> Text | None:
    """What a program gives, if it is a text or a pair."""
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode("utf-8-sig")
        except UnicodeError as error:
            raise InputError(f"the text for '{port.name}' is not UTF-8: {error}") from None
    if isinstance(value, str):
        return str(value)
    if isinstance(value, float):
        raise InputError(f"input '{port.name}' is {value}; expected a text")
    is_listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if not (is_listed and len(value) and isinstance(value[0], str)):
        return None
    if len(value) != 2 or not isinstance(value[1], str):
        raise InputError(f"input '{port.name}' takes a text or a pair of them; for many, use map")
    return str(value[0]), str(value[1])


def tokenise(texts: Sequence[Text], port: Port) -> Tokenised:
    """A text that fails spoils no other."""
    settings = port.tokenizer
    assert settings
    tokenizer, room = tokenizers.load(settings), port.shape[0]
    are_single = (kinds := set(map(type, texts))) <= {str}
    if settings.prefix:
        first = settings.prefix
        texts = [first + it if isinstance(it, str) else (first + it[0], it[1]) for it in texts]
    reach = _CHARACTERS_A_TOKEN * (room + _SPARE_TOKENS)
    are_pairs = kinds == {tuple}
    firsts, lasts = (
        zip(*texts, strict=True)
        if are_pairs
        else ((), texts if are_single else [parts_of(it)[-1] for it in texts])
    )
    sizes = np.fromiter(map(len, lasts), int, len(texts))
    errors: dict[int, InputError] = {}
    tried, shortened = list(texts), set[int]()
    are_usual = max(map(len, firsts)) <= reach if are_pairs else are_single
    are_usual = are_usual and settings.pair in (None, are_pairs)
    for at in np.flatnonzero(sizes > reach).tolist() if are_usual else range(len(texts)):
        if problem := _objection(texts[at], port):
            errors[at], tried[at] = InputError(f"the text for '{port.name}' {problem}"), ""
        elif sizes[at] > reach and (start := _start_of(texts[at], reach)):
            tried[at] = start
            shortened.add(at)

    encodings = _encoded(tokenizer, tried, errors, port)
    has_types = settings.has_types and (not are_single or _types_single_texts(tokenizer))
    ids, truncated = array.array("I"), 0
    lengths = np.fromiter(map(len, encodings), int, len(encodings))
    for at in shortened:
        first_tokens = 0 if isinstance(texts[at], str) else len(tokenizer.encode([texts[at][0]])[0])
        if at not in errors and lengths[at] - first_tokens < max(room, first_tokens) + _SPARE_TOKENS:
            (encodings[at],) = _encoded(tokenizer, [texts[at]], errors, port, at)
            lengths[at] = len(encodings[at])
    for at in np.flatnonzero(lengths > room).tolist():
        if settings.truncate:
            encodings[at], lengths[at] = cut(tokenizer, tried[at], encodings[at], room), room
            truncated += 1
        else:
            errors[at] = InputError(
                f"the text for '{port.name}' has {'over ' * (at in shortened)}{lengths[at]:,} tokens, and "
                f"the buffer has room for {room:,}; make it longer, or give its tokenizer 'truncate: true'"
            )
    for at in errors:
        encodings[at], lengths[at] = Cut([], []), 0
    for encoding in encodings:
        ids.fromlist(encoding.ids)
    types = np.frombuffer(b"".join([bytes(it.type_ids) for it in encodings]), np.uint8) if has_types else None
    rows = Ragged.packed(np.array(ids, port.dtype), lengths)
    rows = replace(rows, are_tokens=True, types=types)
    return Tokenised(rows, errors, truncated)


def _objection(text: Text, port: Port) -> str | None:
    if port.tokenizer and port.tokenizer.pair and isinstance(text, str):
        return (
            "is a single one, and a pair is needed: a list of two, or of a table two columns, as in FILE:A,B"
        )
    if port.tokenizer and port.tokenizer.pair is False and not isinstance(text, str):
        return "is a pair, and a single one is needed; each text is an item of its own"
    if max(map(len, parts_of(text))) > MOST_CHARACTERS:
        return f"is over the limit of {MOST_CHARACTERS:,} characters"
    return None


def _start_of(text: Text, reach: int) -> Text | None:
    """Up to the end of a word."""
    last = parts_of(text)[-1]
    if (end := last.find(" ", reach)) < 0:
        return None
    return last[:end] if isinstance(text, str) else (text[0], last[:end])


def _encoded(
    tokenizer: Tokenizer, texts: Sequence[Text], errors: dict[int, InputError], port: Port, first: int = 0
) -> list[Any]:
    """The library fails a whole call for one text, so that is halved until each bad one is alone."""
    try:
        return tokenizer.encode(texts)
    except Exception as error:
        if half := len(texts) // 2:
            return [
                *_encoded(tokenizer, texts[:half], errors, port, first),
                *_encoded(tokenizer, texts[half:], errors, port, first + half),
            ]
        reason = "it is not valid Unicode" if isinstance(error, TypeError | UnicodeError) else error
        errors[first] = InputError(f"the text for '{port.name}' cannot be tokenised: {reason}")
        return [()]


@functools.lru_cache(8)
def _types_single_texts(tokenizer: Tokenizer) -> bool:
    """Hardly any does, and reading the types takes as long as reading the ids."""
    return any(tokenizer.encode([tokenizer.decode(list(range(min(tokenizer.size, 1024))))])[0].type_ids)


def spelt(ids: Array, port: Port) -> str:
    """Without special tokens."""
    assert port.tokenizer
    tokenizer = tokenizers.load(port.tokenizer)
    if not (known := (ids >= 0) & (ids < tokenizer.size)).all():
        message = f"'{port.name}' has the id {ids[~known][0]}, which is no token, and is left out of its text"
        notice_for_port(port, "tokens", message)
    return tokenizer.decode(ids[known].tolist())
