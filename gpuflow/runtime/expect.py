"""``expect``: compares results with their references."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow import ops
from gpuflow.data.arrays import load_stored
from gpuflow.data.ragged import Ragged
from gpuflow.data.text import spelt
from gpuflow.data.values import Sample
from gpuflow.engines.python.functions import load_function
from gpuflow.errors import RunError, SpecError, located, suggest
from gpuflow.tensor import Array, describe


@dataclass(frozen=True)
class Difference:
    index: tuple[int, ...]
    got: Any
    expected: Any
    count: int
    total: int

    def __str__(self) -> str:
        place = f"at {list(self.index)} it is" if self.index else "it is"
        return f"{self.count:,} of {self.total:,} elements differ; {place} {self.got}, not {self.expected}"


def close(got: Array, expected: Array, rtol: float, atol: float) -> Array:
    """For each element, whether it is within ``atol + rtol * abs(expected)``. NaN equals NaN."""
    if got.dtype.kind in "iub" and expected.dtype.kind in "iub" and not (rtol or atol):
        return np.asarray(got == expected)
    wide = np.complex128 if "c" in (got.dtype.kind, expected.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        return np.asarray(np.isclose(got.astype(wide), expected.astype(wide), rtol, atol, equal_nan=True))


def difference(got: Array, expected: Array, rtol: float = 0.0, atol: float = 0.0) -> Difference | None:
    """The first element that is not ``close``."""
    right = close(got, expected, rtol, atol)
    if right.all():
        return None
    index = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
    return Difference(index, got[index], expected[index], int(right.size - right.sum()), right.size)


class Expectations:
    def __init__(self, program: ops.Program) -> None:
        self._program = program

    def check(self, name: str, got: Array, lookup: Callable[[str], Array], item: int = 0) -> None:
        """Raises if ``got`` is wrong. ``lookup`` gives an input, or state as it was before the item."""
        expectation = self._program.expect[name]
        with located(expectation.location):
            expected = self._expected(name, expectation, got, lookup, item)
            if expectation.compare:
                verdict = self._call(expectation.compare, got, expected)
                if verdict is not None and not np.all(verdict):
                    raise RunError(f"'{name}' is wrong: {expectation.compare} does not accept it")
                return
            if isinstance(expected, str) and (port := self._program.endpoints[name].port).tokenizer:
                if (text := spelt(got, port)) != expected:
                    raise RunError(f"'{name}' is wrong: it is {text!r}, not {expected!r}")
                return
            expected = np.asarray(expected)
            if expected.dtype.kind in "OUS":
                raise RunError(f"{expectation.reference} must return an array of numbers, not {expected!r}")
            if np.squeeze(expected).shape != np.squeeze(got).shape:
                shapes = describe(got.shape, got.dtype), describe(expected.shape, expected.dtype)
                raise RunError("'{}' is {}, but its reference is {}".format(name, *shapes))
            if found := difference(got, expected.reshape(got.shape), expectation.rtol, expectation.atol):
                raise RunError(
                    f"'{name}' is wrong: {found} (rtol {expectation.rtol:g}, atol {expectation.atol:g})"
                )

    def wanted(self, name: str) -> list[str]:
        """The inputs, state and params that the reference asks for."""
        program, reference = self._program, self._program.expect[name].reference
        if reference is None:
            return []
        buffers = (other for other, end in program.endpoints.items() if end.region.buffer.role == "state")
        known = [*program.fed, *buffers, *program.params]
        names = []
        with located(program.expect[name].location):
            for parameter in inspect.signature(load_function(reference, program.folder)).parameters.values():
                if parameter.kind is parameter.VAR_KEYWORD:
                    return known
                if parameter.name in known:
                    names.append(parameter.name)
                elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
                    problem = f"{reference} asks for '{parameter.name}', which is no input, state or param"
                    raise SpecError(problem + suggest(parameter.name, known))
        return names

    def _expected(
        self, name: str, expectation: ops.Expectation, got: Array, lookup: Callable[[str], Array], item: int
    ) -> Any:
        if expectation.reference:
            params = self._program.params
            values = {key: params[key] if key in params else lookup(key) for key in self.wanted(name)}
            return self._call(expectation.reference, **values)
        stored = load_stored(expectation.file or "", self._program.endpoints[name].port)
        if stored.ndim != got.ndim + 1 or stored.shape[1:] != got.shape:
            return stored
        if item >= len(stored):
            raise RunError(f"{expectation.file} holds {len(stored)} items, so there is none for item {item}")
        return stored[item]

    def _call(self, reference: str, /, *arguments: Any, **keywords: Any) -> Any:
        function = load_function(reference, self._program.folder)
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            raise RunError(f"{reference} raised {type(error).__name__}: {error}") from error


def item_values(program: ops.Program, samples: Mapping[str, Sample]) -> dict[str, Array]:
    """An item's inputs as a reference sees them, with the counts and sizes that gpuflow sets beside them."""
    values = {}
    for name, sample in samples.items():
        endpoint, (array, original_size) = program.endpoints[name], sample
        if text := endpoint.port.tokenizer:
            (tokens,) = Ragged.of_text(sample, text.pad)
            array, types = tokens.array, getattr(tokens, "types", None)
            for other, filling in ((endpoint.mask, 1), (endpoint.types, 0 if types is None else types)):
                if other:
                    values[other] = np.full(len(array), filling, program.endpoints[other].port.dtype)
        values[name] = np.array(array)
        if endpoint.port.fit == "pad":
            values[name] = np.pad(array, [(0, gap) for gap in np.subtract(endpoint.port.shape, array.shape)])
        if endpoint.count:
            values[endpoint.count] = np.array(getattr(sample, "length", len(array)), np.int32)
        if (position := endpoint.port.position) and position.name not in samples:
            values[position.name] = np.zeros(position.shape, position.dtype)
        if endpoint.size:
            values[endpoint.size] = np.array(original_size or array.shape[:2], np.int32)
    if program.batch_count:
        values[program.batch_count] = np.array(1, np.int32)
    return values
