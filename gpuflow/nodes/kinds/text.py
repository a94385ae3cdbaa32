"""``tokenizer``: an input that takes text, or an output that gives it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow import cache
from gpuflow.engines import tokenizers, truncation
from gpuflow.engines.modules.source import Repository
from gpuflow.engines.resolve import is_repository
from gpuflow.errors import SpecError
from gpuflow.nodes.scope import Scope, Symbol
from gpuflow.ports import Tokenizing
from gpuflow.spec import expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Allocate, TextData, Tokenizer
from gpuflow.tensor import Array, DType, Shape

_FOR_INPUTS = ("mask", "types", "truncate", "pair", "prefix", "lowercase")


def described(
    node: Allocate, name: str, shape: Shape, dtype: DType, where: Cursor, scope: Scope
) -> dict[str, Any]:
    """The fields of ``Symbol`` that the key gives."""
    if node.tokenizer is None:
        return {}
    given = node.tokenizer if isinstance(node.tokenizer, Tokenizer) else Tokenizer(file=node.tokenizer)
    with where["tokenizer"] as place:
        if name not in scope.inputs:
            for key in (it for it in _FOR_INPUTS if it in given.model_fields_set):
                raise SpecError(f"'{key}' is for inputs; list '{name}' in 'inputs'", place[key].key_location)
        for key in (it for it in ("names", "fit", "sample_rate") if getattr(node, it) is not None):
            raise SpecError(f"a buffer has a 'tokenizer' or '{key}', and not both")
        if dtype.kind not in "iu" or len(shape) != 1 + scope.batched:
            axes = "[batch, length]" if scope.batched else "[length]"
            raise SpecError(f"'tokenizer' is for integers of {axes}, not for {dtype.name} of {list(shape)}")
        file = _file(given.file, place["file"] if given is node.tokenizer else place, scope)
        settings = Tokenizing(
            file,
            cache.remembered_digest(file),
            scope.text(given.prefix, place["prefix"]),
            scope.truth(given.lowercase, place["lowercase"]),
            scope.truth(given.truncate, place["truncate"]),
            None if given.pair is None else scope.truth(given.pair, place["pair"]),
            has_types=bool(given.types),
        )
        loaded = tokenizers.load(settings)
        if name in scope.inputs:
            if loaded.size - 1 > np.iinfo(dtype).max:
                raise SpecError(f"the tokenizer has {loaded.size:,} tokens, too many for {dtype.name}")
            special = len(loaded.encode([("", "") if settings.pair else ""])[0])
            if shape[-1] <= special:
                raise SpecError(f"the tokenizer adds {special} tokens, which leaves no room in {shape[-1]}")
        mask, types = (getattr(given, it) and scope.text(getattr(given, it), place) for it in _FOR_INPUTS[:2])
        return {"tokenizer": replace(settings, pad=loaded.pad), "mask": mask, "types": types}


def _file(template: str, where: Cursor, scope: Scope) -> Path:
    with where:
        if not is_repository(name := scope.text(template, where), scope.folder):
            return scope.path(template, where)
        if ("tokenizer", name) not in scope.memo:
            files = tokenizers.files_of(repository := Repository(name, scope.folder))
            scope.files.update(dict.fromkeys(files))
            scope.memo["tokenizer", name] = tokenizers.converted(repository, files)
    file: Path = scope.memo["tokenizer", name]
    return file


def initial_text(init: TextData, named: Symbol, where: Cursor, scope: Scope) -> Callable[[], Array]:
    """It is tokenised as one text, so its `types` are all 0."""
    if not (named.tokenizer and named.region.buffer.role == "input"):
        raise SpecError("'init: {text: ...}' is for an input with a 'tokenizer'")
    with where["text"]:
        text = named.tokenizer.prefix + expressions.fill_in(init.text, scope.names)
        tokenizer, (*rows, room) = tokenizers.load(named.tokenizer), named.region.shape
        (encoding,) = tokenizer.encode([text])
        # The largest bucket comes first. Only it cuts the text, as for any other.
        most = scope.memo.setdefault(("room", named.region.label), room)
        if named.tokenizer.truncate and len(encoding) > room >= most:
            encoding = truncation.cut(tokenizer, text, encoding, room)
        ids = np.array(encoding.ids, named.region.dtype)
        if len(ids) > room:
            raise SpecError(f"the text has {len(ids)} tokens, and the buffer has room for {room}")
    return lambda: np.broadcast_to(ids, (*rows, len(ids)))


def require_alike(given: Tokenizing, wanted: Tokenizing, name: str) -> None:
    """For the input of a used pipeline, which gets its caller's ids."""
    one, other = tokenizers.load(given), tokenizers.load(wanted)
    if one is not other and one.vocabulary() != other.vocabulary():
        raise SpecError(f"these ids come from another tokenizer than that of the input '{name}'")
    if wanted.prefix and not given.prefix:
        raise SpecError(f"the input '{name}' has the prefix {wanted.prefix!r}; give your tokenizer that too")
    if wanted.pair and not (given.pair and given.has_types >= wanted.has_types):
        raise SpecError(f"the input '{name}' takes pairs; give your tokenizer 'pair: true' and 'types'")
