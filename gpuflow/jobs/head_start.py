"""Decodes a job's first pictures or texts while its models load. Starting nvJPEG takes half a second."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from gpuflow import ops
from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Record
from gpuflow.data.sources.inputs import Inputs
from gpuflow.ports import is_image_shape


class HeadStart:
    def __init__(self, program: ops.Program, inputs: Inputs, spans: Sequence[range]) -> None:
        self._program, self._inputs, self._spans = program, inputs, spans
        self._thread = ThreadPoolExecutor(1, "gpuflow-head-start")
        self._begun: Future[Iterable[Record]] | None = None

    def begin(self, decoder: Decoder) -> None:
        """Not for a source that may keep its reader waiting."""
        program, inputs = self._program, self._inputs
        ports = [program.input_ports[name] for name in inputs.opened]
        is_finite = (
            self._spans and (inputs.count is not None or inputs.tables) and not (inputs.live or inputs.timed)
        )
        are_decoded = ports and all(is_image_shape(it.shape) or it.tokenizer for it in ports)
        if is_finite and are_decoded and program.find_with_setup(ops.Infer):
            self._begun = self._thread.submit(self._opened, decoder, program.most_rows)

    def close(self) -> None:
        self._thread.shutdown()

    def records(self, decoder: Decoder, unit: int) -> Iterable[Record]:
        """The first has been read."""
        return self._begun.result() if self._begun else self._opened(decoder, unit)

    def _opened(self, decoder: Decoder, unit: int) -> Iterable[Record]:
        records = self._inputs.records(self._spans, decoder, unit)
        return itertools.chain(list(itertools.islice(records, 1)), records)
