"""Files that get their name only when they are whole."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpuflow.errors import Location, RunError

_NO_UNNAMED_FILES = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)
_OPEN_FILES = "/proc/self/fd"


def write_error(label: object, error: OSError) -> RunError:
    remedy = "; make room, or write elsewhere" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return RunError(f"cannot write it: {error.strerror or error}{remedy}", Location(str(label)))


@contextlib.contextmanager
def writing(label: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_error(label, error) from None


class PendingFile:
    """A file on its way to ``path``. Call `close` whatever happens: before `publish`, that discards it.

    It has no name at all where the file system allows, so that even a killed process leaves nothing.
    Elsewhere it has a hidden one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._hidden: Path | None = None
        descriptor = _open_unnamed(path.parent)
        if descriptor is None:
            descriptor = os.open(self._hide(), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.file = os.fdopen(descriptor, "w+b")

    def sync(self) -> None:
        """Put the data on the disk. Some file systems report that they are full only now."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        self.file.flush()
        with contextlib.suppress(FileNotFoundError, PermissionError):
            os.fchmod(self.file.fileno(), stat.S_IMODE(self.path.stat().st_mode))
        if self._hidden is None:
            try:
                self._link(self.path)
                return
            except FileExistsError:  # only a rename replaces a file in one step
                self._link(self._hide())
        self.file.close()
        os.replace(str(self._hidden), self.path)
        self._hidden = None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        if self._hidden:
            with contextlib.suppress(OSError):
                self._hidden.unlink()

    def _hide(self) -> Path:
        self._hidden = self.path.with_name(f".gpuflow-{os.urandom(8).hex()}.part")
        return self._hidden

    def _link(self, path: Path) -> None:
        # The source is absolute, so src_dir_fd only makes Python use linkat, which can follow the link.
        descriptor = self.file.fileno()
        os.link(f"{_OPEN_FILES}/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


def _open_unnamed(folder: Path) -> int | None:
    if not os.path.isdir(_OPEN_FILES):
        return None
    try:
        return os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666)
    except OSError as error:
        if error.errno in _NO_UNNAMED_FILES:
            return None
        raise


def close_quietly(stream: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        stream.close()
