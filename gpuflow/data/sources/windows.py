"""The pieces of files as items: a source over the sources of all inputs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuflow import tracing
from gpuflow.data.background import read_ahead
from gpuflow.data.decoding import Decoder, decoding_threads
from gpuflow.data.formats.base import reading
from gpuflow.data.pieces import Run, grid_of, require_some
from gpuflow.data.record import Origin, PiecePlace, Record
from gpuflow.data.sources.inputs import Beside, Inputs
from gpuflow.data.sources.protocol import Records, Source, Spans
from gpuflow.data.sources.wholes import Opener, Whole
from gpuflow.data.values import Sample
from gpuflow.errors import InputError, Location, UsageError
from gpuflow.ports import Port, Window
from gpuflow.tensor import Array, Shape

#: Small pieces are read together, up to so many bytes and so many of them.
_RUN_BYTES, _RUN_PIECES = 8 << 20, 1024
_AHEAD_BYTES = 64 << 20


class _Job(NamedTuple):
    """A run of pieces of a file for each input; or, with no ``wholes``, an error in place of all the rest."""

    origins: list[Origin]
    #: Those of the inputs that are not cut.
    values: Mapping[str, Any]
    wholes: Mapping[str, Whole]
    #: By input, once the run is sure to be wanted.
    readers: Mapping[str, tuple[Run, Callable[[], Array]]]


class Windows(Source):
    """Where a file cannot be read on, one item stands for all the rest of it, and is its error."""

    file_holds = "stretch"
    noun = "in pieces"

    def __init__(self, wholes: Inputs, ports: Mapping[str, Port], leader: str) -> None:
        self._wholes, self.selection = wholes, wholes.opened[leader].selection
        self._ports = {name: it for name, it in ports.items() if name in wholes.opened and it.window}
        self._windows = {name: it.window for name, it in self._ports.items() if it.window}
        self._window: Window = next(iter(self._windows.values()))
        self.live = any(isinstance(it, Opener) and it.live for it in wholes.opened.values())
        nbytes = sum(it.nbytes for it in self._ports.values())
        self._run = 1 if self.live else max(min(_RUN_BYTES // nbytes, _RUN_PIECES), 1)
        self._depth = max(_AHEAD_BYTES // (nbytes * self._run), 2)
        #: The files that are opened, and those of them of which every piece is wanted.
        self.files: Sequence[range] = [wholes.span]
        self.again: Sequence[range] = ()

    def has(self, count: int) -> bool:
        return not self.live

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        (span,) = spans
        with contextlib.closing(self._jobs(span, decoder)) as jobs:
            if self.live:
                yield from itertools.chain.from_iterable(map(self._cut, jobs))
                return
            threads = min(decoding_threads(), self._depth)
            with contextlib.closing(read_ahead(self._cut, jobs, threads, self._depth)) as runs:
                yield from itertools.chain.from_iterable(runs)

    def _jobs(self, span: range, decoder: Decoder) -> Generator[_Job, None, None]:
        """A file before the span is opened too, and a sound decoded, since nothing else tells its pieces."""
        number = 0
        with contextlib.closing(self._wholes.records(self.files, decoder)) as records:
            for origin, values in (row for record in records for row in record.rows()):
                first = 0 if any(origin.item in it for it in self.again) else span.start
                for job in self._of_file(origin, values, number):
                    number += len(job.origins)
                    if wanted := [it for it in job.origins if first <= it.item < span.stop]:
                        yield self._begun(job._replace(origins=wanted))
                    if number >= span.stop:
                        return

    def _of_file(self, file: Origin, values: Mapping[str, Any], number: int) -> Iterator[_Job]:
        """Its first piece is the item ``number``."""
        wholes = {name: it for name, it in values.items() if isinstance(it, Whole)}
        others = {name: it for name, it in values.items() if name not in self._ports}
        (name, port), following = next(iter(self._ports.items())), (0,) * len(self._window.steps)

        def origin(place: Shape, shapes: Mapping[str, Shape], is_last: bool) -> Origin:
            start = tuple(it * step for it, step in zip(place, self._window.steps, strict=True))
            rate = wholes[name].rate if name in wholes else port.sample_rate
            piece = PiecePlace(file.item, shapes, place, start, rate, is_last, next(numbers))
            return Origin(number + piece.number, None if self.live else file.source, piece=piece)

        numbers = itertools.count()
        try:
            for error in (it for it in values.values() if isinstance(it, InputError)):
                raise error
            for key, opener in (it for it in values.items() if isinstance(it[1], Opener)):
                wholes[key] = opener.open()
            for (*outer, first), count, shapes, ends in self._runs(wholes):
                stop = first + count
                origins = [origin((*outer, at), shapes, ends and at == stop - 1) for at in range(first, stop)]
                yield _Job(origins, others, wholes, {})
                following = (*outer, stop)
        except InputError as error:
            yield _Job([origin(following, {}, True)], {name: error.bare()}, {}, {})
        finally:
            for whole in wholes.values():
                whole.close()

    def _runs(self, wholes: Mapping[str, Whole]) -> Iterator[tuple[Shape, int, dict[str, Shape], bool]]:
        """Of each: its first place, its number of pieces, the wholes' shapes, and whether it is the last."""
        if not any(it.is_sequential for it in wholes.values()):
            shapes, grid = self._measured(wholes, 1)
            for *outer, first in itertools.product(*map(range, grid[:-1]), range(0, grid[-1], self._run)):
                count = min(self._run, grid[-1] - first)
                is_last = (*outer, first + count - 1) == tuple(it - 1 for it in grid)
                yield (*outer, first), count, shapes, is_last
            return
        # One at a time, so that damage takes no piece that lies before it.
        for first in itertools.count():
            shapes, (reached,) = self._measured(wholes, first + 1)
            if reached <= first:
                return
            yield (first,), 1, shapes, reached == first + 1 and not self.live

    def _measured(self, wholes: Mapping[str, Whole], pieces: int) -> tuple[dict[str, Shape], Shape]:
        """As far as so many pieces reach; and just beyond, unless that would keep the last one waiting."""
        shapes, grids, has_ended = {}, {}, True
        is_open, beyond = any(it.is_sequential for it in wholes.values()), not self.live
        for name, whole in wholes.items():
            window = self._windows[name]
            reach = pieces * window.steps[0] + window.margins[0] + beyond
            shapes[name] = whole.shape(reach)
            with reading(whole.name):
                require_some(shapes[name], whole.port)
            grid = grid_of(shapes[name], window)
            grids[name] = (min(grid[0], pieces + beyond),) if is_open else grid
            has_ended &= not whole.is_sequential or shapes[name][0] < reach
        (first, grid), *others = grids.items()
        for name, own in others:
            if own != grid or (has_ended and not self._are_alike(shapes, first, name)):
                raise InputError(
                    f"it is not of the extent of {wholes[first].name}, which goes with it piece by piece",
                    Location(wholes[name].name),
                )
        return shapes, grid

    def _are_alike(self, shapes: Mapping[str, Shape], one: str, other: str) -> bool:
        """At the ratio of their steps; where those differ, to within an element of the coarser."""
        axes = zip(
            shapes[one], self._windows[one].steps, shapes[other], self._windows[other].steps, strict=False
        )
        return all(abs(a * q - b * p) <= max(p, q) * (p != q) for a, p, b, q in axes)

    def _begun(self, job: _Job) -> _Job:
        piece, readers = job.origins[0].piece, {}
        assert piece
        for name, whole in job.wholes.items():
            run = Run(whole.port, piece.shapes[name], piece.place, len(job.origins))
            readers[name] = run, whole.reader(run.box)
        return job._replace(readers=readers)

    def _cut(self, job: _Job) -> list[Record]:
        """Where a run cannot be read, each of its pieces is tried alone."""
        records = [Record(it, dict(job.values)) for it in job.origins]
        for name, (run, read) in job.readers.items():
            position = self._ports[name].position
            try:
                with tracing.span(f"read {name}", "decode"):
                    pieces: list[Any] = list(run.pieces(read()))
            except InputError as error:
                if len(records) > 1:
                    return [self._cut(self._begun(job._replace(origins=[it])))[0] for it in job.origins]
                pieces = [error.bare()]
            for (origin, values), piece in zip(records, pieces, strict=True):
                assert isinstance(values, dict) and origin.piece
                values[name] = piece
                if position:
                    start = np.multiply(origin.piece.place, self._windows[name].steps, dtype=np.int64)
                    values[position.name] = Sample(start.reshape(position.shape))
        return records


class Pieces(Inputs):
    """Its items are the pieces of those of ``wholes``, whose first input has a window."""

    def __init__(self, wholes: Inputs, ports: Mapping[str, Port], limit: int | None) -> None:
        for name, each in wholes.opened.items():
            if isinstance(each, Source) and each.file_holds != "item":
                raise UsageError(
                    f"beside an input that is cut into pieces, '{name}' takes one item, or a folder with a "
                    "file for each of that input's"
                )
        listed = [name for name, it in wholes.opened.items() if it.file_holds == "item"]
        leader = next(iter(listed), None) or next(iter(wholes.opened))
        self.windows, self._wholes = Windows(wholes, ports, leader), wholes
        if self.windows.live and listed:
            raise UsageError(f"stdin is cut into pieces, so '{leader}' takes one file, and not many")
        opened = {
            name: Beside(it.selection, "all" if name not in listed else "stretch")
            for name, it in wholes.opened.items()
        }
        super().__init__({**opened, leader: self.windows}, limit)

    @property
    def wholes(self) -> Inputs:
        return self._wholes

    def close(self) -> None:
        super().close()
        self._wholes.close()
