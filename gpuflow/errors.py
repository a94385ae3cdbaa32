"""Errors that say where and how to mend, and notices for what must not happen silently."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import logging
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

log = logging.getLogger("gpuflow")
_TICK_SECONDS = 20
_URL = re.compile(r":/\S+")
#: Before the host, or where some cameras want it, among the settings behind it.
_PASSWORD = re.compile(
    r"(:/+[^:/\s]*:)\S+(?=@)|(?<=[?&;_/-])((?:pass(?:word|wd|phrase)?|p[sa]?wd|token|key|secret|auth|sig(?:nature)?)=)[^&;\s'\"]+",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Location:
    """A place in a file, counted from 1. Line 0 stands for the file as a whole."""

    file: str
    line: int = 0
    column: int = 0
    #: Where the file is a pipeline that another one uses.
    use: UseSite | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else self.file

    @property
    def uses(self) -> list[UseSite]:
        """From the innermost outwards."""
        return [self.use, *self.use.location.uses] if self.use else []


class UseSite(NamedTuple):
    """A ``use`` node."""

    name: str
    location: Location


class GpuflowError(Exception):
    """Base of every error that gpuflow raises."""

    exit_status = 1
    #: Its item may have left state half written, so a job cannot go on without that item.
    spoils_state = False

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        if not self.location:
            return printable(self.message)
        uses = (f"\n  in '{name}', used at {place}" for name, place in self.location.uses)
        return printable(f"{self.location}: {self.message}{''.join(uses)}")

    def bare(self) -> Self:
        """For keeping: its traceback and its causes would keep the data of their frames alive."""
        self.__context__ = self.__cause__ = None
        return self.with_traceback(None)


class SpecError(GpuflowError):
    """The pipeline, or a kernel or model that it names, is wrong."""

    exit_status = 2


class InputError(GpuflowError):
    """Data given to a pipeline does not fit it or cannot be read."""

    exit_status = 2


class UsageError(GpuflowError):
    """A flag or call is wrong, or asks for something that this machine lacks."""

    exit_status = 2


class BusyError(GpuflowError):
    """Every slot is full, and ``submit`` was told not to wait."""


class RunError(GpuflowError):
    """A valid pipeline failed while running, or gave a wrong result."""


class CheckError(RunError):
    """An item has failed a check of its values, such as an ``assert`` or the range of an index."""


class OutOfMemoryError(RunError):
    """The pipeline needs more memory than is free."""


class located:
    """Context manager that gives ``location`` to any error raised inside it without one."""

    __slots__ = ("location",)

    def __init__(self, location: Location | None) -> None:
        self.location = location

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GpuflowError) and error.location is None:
            error.location = self.location


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """The tail of a message that offers the nearest known name; empty when none is near."""
    folded = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(str(name).lower(), folded, n=1)
    return f"; did you mean '{folded[near[0]]}'?" if near else ""


def suggest(name: object, known: Iterable[str]) -> str:
    """The tail of a message about an unknown name: the nearest known one, else a short list."""
    names = list(dict.fromkeys(known))
    return did_you_mean(name, names) or (f"; choose from {', '.join(names)}" if 0 < len(names) <= 16 else "")


def abridged(names: Iterable[str], most: int) -> str:
    first = list(itertools.islice(names, most + 1))
    return ", ".join(first if len(first) <= most else [*first[:most], "..."])


def redacted(text: str) -> str:
    """With stars for the password of any URL in it."""
    return _URL.sub(lambda url: _PASSWORD.sub(r"\1\2***", url[0]), text) if ":/" in text else text


def printable(text: str) -> str:
    """Text comes from pipelines, models and file names, and must not be able to steer a terminal."""
    text = redacted(text)
    if text.replace("\n", "").isprintable():  # a plan can be megabytes long
        return text
    return "".join(
        letter if letter.isprintable() or letter in "\n\t" else repr(letter)[1:-1] for letter in text
    )


def notice(message: str) -> None:
    """Tell the user of a choice made for them. Reaches stderr unless logging is set up otherwise."""
    log.warning("%s", printable(message))


@contextlib.contextmanager
def told_once() -> Iterator[None]:
    """For work that is done again for each bucket: this thread gives no notice twice."""
    told, me = set[str](), threading.get_ident()

    def is_new(record: logging.LogRecord) -> bool:
        if record.thread == me and record.getMessage() in told:
            return False
        told.add(record.getMessage())
        return True

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextlib.contextmanager
def working(message: str) -> Iterator[None]:
    """For long work that reports no progress of its own: it is announced, and then timed."""
    ended = threading.Event()

    def tick() -> None:
        for seconds in itertools.count(_TICK_SECONDS, _TICK_SECONDS):
            if ended.wait(_TICK_SECONDS):
                return
            notice(f"still {message.partition(';')[0]}, after {seconds} s")

    notice(message)
    threading.Thread(target=tick, name="gpuflow-progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
