"""``map``: any number of samples from memory, and their outputs stacked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from gpuflow import dlpack
from gpuflow.backends.copier import Copier
from gpuflow.data.convert import as_array
from gpuflow.data.decoding import Decoder
from gpuflow.data.formats.base import InMemory
from gpuflow.data.record import Origin, Record, Rows, singly
from gpuflow.data.sources.arrays import RowSource
from gpuflow.data.sources.files import FileSource
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.sources.positions import positions_of
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.sources.sounds import SoundSource, as_file, is_sound
from gpuflow.data.sources.undecoded import decoded
from gpuflow.data.text import as_text
from gpuflow.engines.tokenizers import Text
from gpuflow.errors import GpuflowError, InputError
from gpuflow.ports import Port, can_hold_sound, describe_port, holds_items
from gpuflow.runtime.lanes.protocol import Lanes
from gpuflow.runtime.results import Piece, Speller
from gpuflow.tensor import describe


class _Listed(Source):
    """Values that are checked one by one, as those of any item are."""

    def __init__(self, name: str, values: Sequence[Any]) -> None:
        self._name, self._values, self.count = name, values, len(values)

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        return (Record(Origin(at), {self._name: self._values[at]}) for span in spans for at in span)


class _Texts(_Listed):
    def __init__(self, port: Port, values: Sequence[Text]) -> None:
        super().__init__(port.name, values)
        self._port = port

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        parts = ((span, list(self._values[span.start : span.stop])) for span in spans if span)
        blocks = (Record(Origin(span.start), Rows({self._name: it}, len(it))) for span, it in parts)
        return decoded(blocks, {self._name: self._port}, decoder)


def map_all(
    lanes: Lanes,
    given: Mapping[str, Any],
    stream: Callable[[Iterator[Any]], Iterator[Piece]],
    spell: Speller | None,
) -> dict[str, Any]:
    program = lanes.plan.program
    if not isinstance(given, Mapping):
        raise InputError(
            f"map takes a mapping of names to samples, not {type(given).__name__}; for items, use stream"
        )
    lanes.preparer.check_names(given)
    if not given:
        raise InputError(
            "map needs an input, to tell the number of samples; for one item of defaults, use run"
        )
    sources = {
        name: _source(given[name], program.endpoints[name].port) for name in program.taken if name in given
    }
    positions = {name: it for name, it in positions_of(program.input_ports).items() if it.name not in given}
    if len({it.count for it in sources.values()}) > 1:
        counts = ", ".join(f"'{name}' has {it.count}" for name, it in sources.items())
        raise InputError(f"the inputs differ in their number of samples: {counts}")
    for name in program.inputs:
        if name not in sources:
            lanes.preparer.defaults.sample(name)
    with Inputs(sources, None, positions=positions) as inputs, contextlib.closing(Copier()) as copier:
        ports = [program.endpoints[name].port for name in program.outputs]
        on_host = lanes.plan.options.outputs_on == "host"
        stacks = {
            it.name: np.empty((len(inputs.span), *it.shape), it.dtype)
            for it in ports
            if on_host and not (it.varies or (spell and it.tokenizer))
        }
        lists: dict[str, list[Any]] = {it.name: [] for it in ports if it.name not in stacks}
        records, done = inputs.records([inputs.span], lanes.decoder, lanes.unit), 0
        try:
            for piece in stream(values for _, values in records):
                assert not isinstance(piece, Exception)
                block = piece if isinstance(piece, Rows) else None
                count, arrays = (piece.count, piece.arrays) if isinstance(piece, Rows) else (1, piece)
                for name, stack in stacks.items():
                    copier.copy(stack[done : done + count] if block else stack[done, ...], arrays[name])
                for result in singly([piece]) if lists else ():
                    result = spell(result) if spell else result
                    for name, listed in lists.items():
                        listed.append(result[name])
                done += count
        except GpuflowError as error:
            error.message += f" (in sample {done})"
            raise
    return {name: stacks[name] if name in stacks else lists[name] for name in program.outputs}


def _source(values: Any, port: Port) -> Source:
    what = f"input '{port.name}'"
    if isinstance(values, str | bytes | bytearray | PurePath | Mapping):
        raise InputError(
            f"{what} is one {type(values).__name__}; map takes an array of samples, or a list of them"
        )
    if dlpack.on_gpu(values):
        return _Listed(port.name, list(values))
    if isinstance(values, Iterator | range):
        values = list(values)
    if port.tokenizer:
        values = _texts_listed(values, port, what)
        if isinstance(values, list | tuple) and not any(isinstance(it, PurePath) for it in values[:1]):
            return _text_source(values, port)
    if isinstance(values, list | tuple):
        kinds = (PurePath, bytes, bytearray) if len(port.shape) > 1 or can_hold_sound(port) else (PurePath,)
        if values and all(isinstance(it, kinds) for it in values):
            files = [as_file(it, port.name) for it in values]
            has_sounds = can_hold_sound(port) and any(is_sound(it, port) for it in files)
            return (SoundSource if has_sounds else FileSource)(files, port, Selection())
        return _Listed(port.name, values)
    if not holds_items((array := as_array(values, port, what)).shape, port):
        raise InputError(
            f"{what} is {describe(array.shape, array.dtype)}; map takes one more leading axis than "
            f"a sample's {describe_port(port)}"
        )
    return RowSource(InMemory(Path(what), array.shape, array.dtype, array=array), port, Selection())


def _texts_listed(values: Any, port: Port, what: str) -> Any:
    """A column of Arrow, pandas or NumPy becomes a list. An array of ids stays as it is."""
    if hasattr(values, "to_pylist"):
        return values.to_pylist()
    if not isinstance(values, list | tuple) and (array := as_array(values, port, what)).dtype.kind in "OUT":
        return array.tolist()
    return values


def _text_source(values: Sequence[Any], port: Port) -> Source:
    with contextlib.suppress(InputError):  # it comes again, with its sample's number
        texts = values if set(map(type, values)) == {str} else [as_text(it, port) for it in values]
        if None not in texts:
            return _Texts(port, texts)  # type: ignore[arg-type]
    return _Listed(port.name, values)
