"""The sources of all inputs, side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from gpuflow.data.arrays import check_item, load_item, load_or_slice
from gpuflow.data.decoding import Decoder
from gpuflow.data.formats.base import Stored, reading
from gpuflow.data.formats.image import StoredImage
from gpuflow.data.record import Origin, Record, Rows, count_of
from gpuflow.data.sources import naming, numbers
from gpuflow.data.sources.positions import with_positions
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.values import InputValue, Sample
from gpuflow.errors import InputError, notice
from gpuflow.ports import Port


class Repeated:
    """A file that is one item, which is repeated for as long as there are others."""

    file_holds = "all"

    def __init__(self, stored: Stored, port: Port, selection: Selection) -> None:
        check_item(stored, port)
        self._stored, self._port, self.selection = stored, port, selection

    def load(self, once: bool, decoder: Decoder) -> InputValue:
        if not isinstance(self._stored, StoredImage):
            with reading(self._stored.path):
                return (load_or_slice if once else load_item)(self._stored, self._port)
        if isinstance(image := decoder.load(self.selection.paths, self._port)[0], InputError):
            raise image
        return image


class Beside(NamedTuple):
    """The files of an input whose values come from another's source."""

    selection: Selection
    file_holds: Literal["all", "stretch"]


class Inputs:
    """A sequence of items. It can be pickled if it is ``addressable``. Leaving it ends its threads."""

    def __init__(
        self,
        opened: Mapping[str, Source | Repeated | Beside],
        limit: int | None,
        keep: Sequence[str] = (),
        positions: Mapping[str, Port] | None = None,
    ) -> None:
        self.opened, self._limit, self.keep, self._positions = opened, limit, keep, positions or {}
        # One that feeds several inputs goes by the first.
        firsts = {id(it): name for name, it in reversed(list(opened.items()))}
        self._sources = {
            name: it for name, it in opened.items() if isinstance(it, Source) and firsts[id(it)] == name
        }
        self.tables = [it for it in self._sources.values() if it.is_table]
        self._counts = {name: it.count for name, it in self._sources.items() if it.count is not None}
        self._reading: weakref.WeakSet[Records] = weakref.WeakSet()
        sources = self._sources.values()
        #: Whether output files get a leading item axis.
        self.many = bool(sources) or limit is not None
        self.live, self.timed = any(it.live for it in sources), any(it.timed for it in sources)
        self.cameras = [it for it in sources if it.is_camera]
        stretches = [name for name, it in self._sources.items() if it.file_holds == "stretch"]
        #: The input of clips, or else of stacks or tables, whose files the items' origins name.
        self.leader = max(stretches, key=lambda name: self._sources[name].timed, default=None)
        self.addressable = all(it.addressable for it in sources)
        #: No item is a row or a frame, so each is known by its files alone.
        self.only_files = all(it.file_holds == "item" for it in sources)
        listed = {name: it.selection for name, it in self._sources.items() if it.file_holds == "item"}
        try:
            length = self._agreed_length()
        except InputError as error:
            error.message += naming.without_partner(listed)
            raise
        #: None when only reading to the end tells.
        self.count = None if len(self._counts) < len(sources) else 1 if length is None else length
        #: The numbers that its items may have.
        self.span = range((limit or sys.maxsize) if self.count is None else self.count)
        #: The files of the first input that has one for each item. Results are named after them.
        self.item_files = next(iter(listed.values()), Selection())
        naming.require_aligned(listed, length)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Inputs, (self.opened, self._limit and self.count, (), self._positions)

    @property
    def wholes(self) -> Inputs:
        """Where its items are pieces: the same inputs, with an item for each file."""
        return self

    def stop_cameras(self) -> None:
        for camera in self.cameras:
            camera.stop()

    def close(self) -> None:
        for source in self._sources.values():
            source.stop()
        for records in list(self._reading):
            with contextlib.suppress(ValueError):  # another thread is inside it, and will drop it
                records.close()

    @property
    def files(self) -> list[str]:
        """Every input file, also those past ``--items``."""
        return [path for each in self.opened.values() for path in each.selection.paths]

    @functools.cached_property
    def stems(self) -> list[str]:
        """The names of all items' results if they are named after files, else nothing."""
        if self.item_files.paths:
            return self.stems_for(self.item_files.paths)
        return [] if self.many or not self.opened else naming.output_stems(self.files[:1])

    def stems_for(self, paths: Sequence[str]) -> list[str]:
        """If these were the ``item_files``."""
        return naming.output_stems(paths, self.item_files.root if self.item_files.recursive else None)

    def has(self, count: int) -> bool:
        """Whether that many more items can be read without waiting for stdin."""
        return all(it.has(count) for it in self._sources.values())

    def origin(self, index: int) -> Origin:
        """As far as it is known without reading the item."""
        if self.item_files.paths:
            return Origin(index, self.item_files.shown(self.item_files.paths[index]))
        only = None if self.many else next((it.selection for it in self.opened.values()), None)
        return Origin(index, only.shown(only.paths[0]) if only and only.paths else None)

    def records(self, spans: Spans, decoder: Decoder, unit: int = 1) -> Records:
        """Each has a dict of its own, and arrays that are never reused. See `Source.records`."""
        self._reading.add(records := self._records(spans, decoder, unit))
        return records

    def items(
        self, spans: Spans | None = None, decoder: Decoder | None = None, numbered: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The values of each item, or of all. One that cannot be read raises its error."""
        with contextlib.ExitStack() as stack:
            decoder = decoder or stack.enter_context(contextlib.closing(Decoder()))
            records = self.records([self.span] if spans is None else spans, decoder)
            for record in stack.enter_context(contextlib.closing(records)):
                for _, item in (numbers.by_origin(record) if numbered else record).rows():
                    for error in (it for it in item.values() if isinstance(it, InputError)):
                        raise error
                    yield {name: Sample(it) if type(it) is np.ndarray else it for name, it in item.items()}

    def _records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        once = self.count == 1
        shared = {
            name: it.load(once, decoder) for name, it in self.opened.items() if isinstance(it, Repeated)
        }
        if not self._sources:
            for span in filter(None, spans):
                yield Record(
                    self.origin(span.start), Rows({}, len(span), shared) if self.many else dict(shared)
                )
            return
        with contextlib.ExitStack() as stack:
            columns = {
                name: stack.enter_context(contextlib.closing(self._column(source, own, decoder, unit)))
                for (name, source), own in zip(
                    self._sources.items(), itertools.tee(spans, len(self._sources)), strict=True
                )
            }
            yield from (
                next(iter(columns.values()))
                if len(columns) == 1 and not shared
                else self._joined(columns, shared)
            )

    def _column(self, source: Source, spans: Spans, decoder: Decoder, unit: int) -> Records:
        """A file that is one item has it at 0, which is a position's default."""
        records = source.records(_within(spans, source.count), decoder, unit)
        own = [it for name, it in self._positions.items() if self.opened.get(name) is source]
        return with_positions(records, own) if own and source.file_holds != "item" else records

    def _joined(self, columns: Mapping[str, Records], shared: Mapping[str, InputValue]) -> Records:
        """Rows stay a block for as far as they are one in every column."""
        heads: dict[str, Record | None] = dict.fromkeys(columns)
        end = 0
        while True:
            for name, column in columns.items():
                heads[name] = heads[name] or next(column, None)
            present = {name: head for name, head in heads.items() if head}
            if len(present) < len(heads):
                if present and not any(self._sources[it].is_camera for it in heads if it not in present):
                    raise self._uneven(next(name for name in heads if name not in present), *present.items())
                self._require_same_gaps(end)
                return
            count = min(count_of(it.values) for it in present.values())
            origins = [it.origin for it in present.values()]
            telling = (it for it in origins if self.leader and it is present[self.leader].origin)
            origin = next(telling, None) or max(origins, key=lambda it: it.source is not None)
            origin = origin._replace(kept=next((it.kept for it in origins if it.kept), None))
            arrays: dict[str, Any] = {}
            values = dict(shared)
            for name, (its_origin, own) in present.items():
                heads[name] = None
                if not isinstance(own, Rows):
                    values |= own
                    continue
                arrays |= own.part(0, count).arrays
                if own.count > count:
                    heads[name] = Record(its_origin.after(count), own.part(count, own.count))
            rows = Rows(arrays, count, values)
            yield Record(origin, rows if count > 1 else next(iter(rows)))
            end = origin.item + count

    def _require_same_gaps(self, end: int) -> None:
        """Where only one table has empty rows, the equal numbers of items show that they stand for none."""
        gaps = {name: own for name, it in self._sources.items() if (own := [n for n in it.gaps if n < end])}
        for (one, first), (other, second) in itertools.pairwise(gaps.items()):
            if first != second:
                raise InputError(
                    f"the tables for '{one}' and '{other}' have empty rows at different places, so their "
                    "rows may not belong together; fill or delete the empty ones"
                )

    def _uneven(self, ended: str, longer: tuple[str, Record], *others: tuple[str, Record]) -> InputError:
        def has(name: str, otherwise: object) -> str:
            if name in self._counts:
                return f"'{name}' has {self._counts[name]} items"
            return f"'{name}' {self._sources[name].noun} has {otherwise}"

        both = sorted(
            [(ended, longer[1].origin.item), (longer[0], "more")], key=lambda it: it[0] not in self._counts
        )
        return InputError(f"{', and '.join(has(*it) for it in both)}; they must agree")

    def _agreed_length(self) -> int | None:
        """How many items the files and ``--items`` allow, if they set any bound."""
        limit = self._limit
        lengths = {min(count, limit or count) for count in self._counts.values()}
        if len(lengths) > 1:
            counts = ", ".join(f"'{name}' has {count}" for name, count in self._counts.items())
            raise InputError(
                f"the inputs differ in their number of items: {counts}; they must agree, unless one is "
                "a single item with no item axis, or --items stops short of the difference"
            )
        length = lengths.pop() if lengths else limit
        if limit and length != limit:
            notice(f"--items is {limit}, but the input has only {length}")
        return length


def _within(spans: Spans, count: int | None) -> Spans:
    return spans if count is None else filter(None, (range(it.start, min(it.stop, count)) for it in spans))
