"""A block of rows that differ in length: texts' tokens, or the lists of a table's column."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuflow.data.values import Sample
from gpuflow.tensor import Array


class Tokens(Sample):
    """A text's ids, with no padding."""

    types: Array | None = None

    @classmethod
    def of(cls, ids: Array, types: Array | None) -> Tokens:
        tokens = cls(ids)
        tokens.types = types
        return tokens


@dataclass(frozen=True, slots=True)
class Ragged:
    #: Each row is a stretch of these, along their leading axis.
    values: Array
    starts: Array
    lengths: Array
    are_tokens: bool = False
    #: Beside ``values``.
    types: Array | None = None

    @classmethod
    def packed(cls, values: Array, lengths: Array) -> Ragged:
        return cls(values, np.cumsum(lengths) - lengths, lengths)

    @classmethod
    def of_ids(cls, rows: Array, pad: int | None) -> Ragged:
        """Ids that come as numbers may have their padding already."""
        count, width = rows.shape
        lengths = np.full(count, width)
        if pad is not None:
            lengths = ((rows != pad) * np.arange(1, width + 1)).max(1, initial=0)
        return cls(rows.reshape(-1), np.arange(count) * width, lengths, are_tokens=True)

    @classmethod
    def of_text(cls, sample: Sample, pad: int | None) -> Ragged:
        if not isinstance(sample, Tokens):
            return cls.of_ids(sample.array[None], pad)
        return cls(sample.array, np.zeros(1, int), np.array([len(sample.array)]), True, sample.types)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | Array) -> Ragged:
        return replace(self, starts=self.starts[rows], lengths=self.lengths[rows])

    def __iter__(self) -> Iterator[Sample]:
        for row in map(slice, self.starts.tolist(), (self.starts + self.lengths).tolist()):
            types = None if self.types is None else self.types[row]
            yield Tokens.of(self.values[row], types) if self.are_tokens else Sample(self.values[row])

    def spread(self, width: int) -> tuple[Array, Array]:
        """Which places are in use once the rows are padded to that width, and which value is at each."""
        places = np.arange(width)
        used = places < self.lengths[:, None]
        return used, (self.starts[:, None] + places)[used]
