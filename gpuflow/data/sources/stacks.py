"""The pages of TIFF stacks, one after another, as the items of an input."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuflow import tracing
from gpuflow.data import registry
from gpuflow.data.arrays import load_image
from gpuflow.data.background import read_ahead
from gpuflow.data.decoding import Decoder, cpu_read_ahead
from gpuflow.data.formats.base import reading
from gpuflow.data.images import pages
from gpuflow.data.record import Origin, Record
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.values import Loaded
from gpuflow.errors import InputError, Location
from gpuflow.ports import Port


class _Page(NamedTuple):
    path: str
    number: int
    #: None in a file that is no stack; or why this page and all later ones cannot be found.
    place: pages.Place | InputError | None


def has_stacks(selection: Selection, port: Port) -> bool:
    """Whose pages are items. Among many files, only those are looked into that are named as TIFFs."""
    suffixes = (".tif", ".tiff") if selection.listed else registry.IMAGE_SUFFIXES
    return any(_is_stack(path, port) for path in selection.paths if path.lower().endswith(suffixes))


def _is_stack(path: str, port: Port) -> bool:
    """What is wrong with a file is told when its turn comes."""
    with contextlib.suppress(InputError, OSError, ValueError):
        registry.require_file(Path(path))
        with open(path, "rb") as file:
            return pages.is_tiff(file) and not (pages.only_place(file) or pages.are_volume(file, port))
    return False


class Stacks(Source):
    """Any other file among them has one page."""

    file_holds = "stretch"

    def __init__(self, selection: Selection, port: Port, every: int) -> None:
        self.selection, self._port, self._every = selection, port, every

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        def load(item: tuple[int, _Page]) -> Record:
            index, page = item
            origin = Origin(index, self.selection.shown(page.path), page=page.number)
            return Record(origin, {self._port.name: self._load(page, decoder)})

        (span,) = spans
        items = enumerate(page for path in self.selection.paths for page in self._pages_of(path))
        return read_ahead(
            load, itertools.islice(items, span.start, span.stop), *cpu_read_ahead(self._port)[1:]
        )

    def _pages_of(self, path: str) -> Iterator[_Page]:
        if not _is_stack(path, self._port):
            yield _Page(path, 0, None)
            return
        number = 0
        try:
            with open(path, "rb") as file:
                for place in pages.places(file):
                    if number % self._every == 0:
                        yield _Page(path, number, place)
                    number += 1
        except (OSError, ValueError) as error:
            problem = f"the stack is damaged or truncated from frame {number} on ({error})"
            yield _Page(path, number, InputError(problem, Location(path)))

    def _load(self, page: _Page, decoder: Decoder) -> Loaded:
        if page.place is None:
            return decoder.load([page.path], self._port, self.selection.key)[0]
        if isinstance(page.place, InputError):
            return page.place
        try:
            with (
                reading(page.path),
                open(page.path, "rb") as file,
                tracing.span(f"decode {self._port.name}", "decode"),
            ):
                sample = load_image(file, self._port, page.place)
        except InputError as error:
            error.message += f" (in frame {page.number})"
            return error.bare()
        decoder.count("cpu")
        return sample
