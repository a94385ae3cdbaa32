"""The rows of an array, in a file or in memory, in blocks."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from gpuflow.data.arrays import slice_offset
from gpuflow.data.background import read_ahead
from gpuflow.data.convert import check_numeric, conform, convert_for_port
from gpuflow.data.decoding import Decoder, cpu_read_ahead
from gpuflow.data.formats.base import Stored, reading
from gpuflow.data.record import Origin, Record, Rows, rows_of
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.values import FileSlice, SharedFile
from gpuflow.errors import InputError
from gpuflow.ports import Port, as_picture, check_shape, is_fitted, subject
from gpuflow.tensor import Array

BLOCK_BYTES = 1 << 20
#: Each block of a Fortran-order file costs a pass over the whole file, so these are large.
_FORTRAN_BLOCK_BYTES = 32 << 20
#: A block is no larger than this for the sake of whole batches.
_MOST_BLOCK_BYTES = 64 << 20


class RowSource(Source):
    """One item for each entry of the leading axis."""

    def __init__(self, stored: Stored, port: Port, selection: Selection) -> None:
        check_numeric(stored.dtype, port.dtype, subject(port))
        what = f"{subject(port)} has {stored.shape[0]} items, and each"
        check_shape(as_picture(stored.shape[1:], port), stored.dtype, port, what)
        self._stored, self._port, self.selection = stored, port, selection
        self.count, self.addressable = stored.shape[0], stored.file_offset is not None

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        stored, port = self._stored, self._port
        if (offset := slice_offset(stored, (unit, *stored.shape[1:]), port)) is not None:
            whole = FileSlice(SharedFile(stored.path), offset, stored.shape, port.dtype)
            for span in spans:
                yield Record(Origin(span.start), Rows({port.name: whole[span.start : span.stop]}, len(span)))
            return
        with reading(stored.path), stored.open() as stream:

            def read(span: range) -> list[Record]:
                block = stored.rows(stream, span)
                if is_fitted(port):
                    return [Record(Origin(at), {port.name: it}) for at, it in zip(span, block, strict=True)]
                return list(self._converted(span.start, block))

            with contextlib.closing(
                read_ahead(read, self._blocks(spans, unit), threads=1, depth=2)
            ) as blocks:
                records = (record for block in blocks for record in block)
                yield from (
                    read_ahead(self._conformed, records, *cpu_read_ahead(port)[1:])
                    if is_fitted(port)
                    else records
                )

    def _blocks(self, spans: Spans, unit: int) -> Iterator[range]:
        item_bytes = max(math.prod(self._stored.shape[1:]) * self._stored.dtype.itemsize, 1)
        rows = max((_FORTRAN_BLOCK_BYTES if self._stored.fortran_order else BLOCK_BYTES) // item_bytes, 1)
        if not is_fitted(self._port) and unit * item_bytes <= _MOST_BLOCK_BYTES:
            rows = max(rows // unit, 1) * unit
        return (span[start : start + rows] for span in spans for start in range(0, len(span), rows))

    def _converted(self, first: int, block: Array) -> Iterator[Record]:
        """A block that does not fit the port's dtype is halved, until each bad row is alone."""
        port = self._port
        try:
            converted = convert_for_port(block, port, subject(port))
        except InputError:
            converted = None
        if converted is not None:
            yield Record(Origin(first), Rows({port.name: converted}, len(block)))
        elif half := len(block) // 2:
            yield from self._converted(first, block[:half])
            yield from self._converted(first + half, block[half:])
        else:
            yield self._conformed(Record(Origin(first), {port.name: next(rows_of(np.asarray(block)))}))

    def _conformed(self, record: Record) -> Record:
        port, ((origin, values),) = self._port, record.rows()
        try:
            with reading(self._stored.path):
                values[port.name] = conform(values[port.name], port, f"item {origin.item} of {subject(port)}")
        except InputError as error:
            values[port.name] = error.bare()
        return record
