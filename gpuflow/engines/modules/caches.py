"""A decoder's keys and values in a node's own buffers, behind transformers' static cache."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers.cache_utils import Cache, EncoderDecoderCache, StaticCache, StaticLayer

from gpuflow.engines.modules.source import CROSS, LENGTH, PAST
from gpuflow.errors import SpecError


class _Layer(StaticLayer):  # type: ignore[misc]
    """Of batch x 2 x heads x room x width. New tokens go to ``places``; without those, they fill it."""

    def __init__(self, name: str, both: Any, length: Any, places: dict[int, Any] | None) -> None:
        super().__init__(both.shape[3])
        self.keys, self.values = both[:, 0], both[:, 1]
        self.is_initialized, self.cumulative_length = True, length
        self.dtype, self.device, self.batch_size = both.dtype, both.device, both.shape[0]
        self._name, self._places = name, places

    def update(self, keys: Any, values: Any, *others: Any, **keywords: Any) -> tuple[Any, Any]:
        batch, heads, count, width = keys.shape
        room = count if self._places is None else self.max_cache_len
        if not (batch, heads, room, width) == self.keys.shape == (*values.shape[:2], room, values.shape[3]):
            wanted = (
                f"[{batch}, layers, 2, {heads}, {'room' if self._places is not None else count}, {width}]"
            )
            raise SpecError(f"'{self._name}' must be {wanted}")
        if self._places is None:
            return self.keys.copy_(keys), self.values.copy_(values)
        if count not in self._places:
            self._places[count] = torch.arange(count, device=self.device) + self.cumulative_length
        return tuple(
            it.index_copy_(2, self._places[count], new)
            for it, new in ((self.keys, keys), (self.values, values))
        )


def with_cache(
    given: Mapping[str, Any], writes: Collection[object], keyword: str, config: Any
) -> dict[str, Any]:
    """The keywords for a model that takes its cache as ``keyword``."""
    layers = StaticCache(config=config, max_cache_len=1).layers
    if any(type(it) is not StaticLayer for it in layers):
        raise SpecError(f"this model has layers with a sliding window or a state, which '{PAST}' cannot hold")
    count = getattr(config, "decoder_layers", None) or len(layers)
    for name in (it for it in (PAST, CROSS) if it in given):
        if given[name].ndim != 6 or given[name].shape[1:3] != (count, 2):
            raise SpecError(
                f"'{name}' must be [batch, {count}, 2, heads, room, width], not {list(given[name].shape)}"
            )
    length, places = given[LENGTH].reshape(()).long(), dict[int, Any]()
    cache = Cache([_Layer(PAST, given[PAST][:, at], length, places) for at in range(count)])
    if CROSS in given:
        filled = 0 if CROSS in writes else given[CROSS].shape[4]
        cache = EncoderDecoderCache(
            cache, Cache([_Layer(CROSS, given[CROSS][:, at], filled, None) for at in range(count)])
        )
    elif config.is_encoder_decoder:
        raise SpecError(f"this model has an encoder, so bind '{CROSS}' beside '{PAST}'")
    others = {name: it for name, it in given.items() if name not in (PAST, CROSS, LENGTH)}
    return others | {keyword: cache, "use_cache": True}
