"""The disk cache for compiled kernels, built engines and exported models.

Entries are named by a digest of all that they depend on, so none ever needs clearing. Each carries a
checksum and appears by rename: a damaged entry is a miss, and processes may fill one cache together.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from gpuflow.errors import notice

_CHECKSUM_BYTES = 32
_LARGE_BYTES = 4 << 20


def directory() -> Path:
    return Path(os.environ.get("GPUFLOW_CACHE_DIR") or platformdirs.user_cache_dir("gpuflow"))


def digest(*parts: object) -> str:
    """A key made of bytes, and of values whose ``repr`` is the same in every process."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path) -> str:
    """As `file_digest`, but a large file is read again only after it has changed."""
    status = path.stat()
    if status.st_size < _LARGE_BYTES:
        return file_digest(path)
    key = digest(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cached("digests", key, lambda: file_digest(path).encode()).decode()


def get(kind: str, key: str) -> bytes | None:
    try:
        with (directory() / kind / key).open("rb") as file:
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return data if hashlib.sha256(data).digest() == checksum else None


def put(kind: str, key: str, data: bytes) -> None:
    folder = directory() / kind
    temporary = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=folder, prefix=".")
        with os.fdopen(handle, "wb") as file:
            file.write(hashlib.sha256(data).digest())
            file.write(data)
        os.replace(temporary, folder / key)
    except OSError as error:
        if temporary:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        _report_unwritable(directory(), error.strerror)


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    data = get(kind, key)
    if data is None:
        data = make()
        put(kind, key, data)
    return data


def folder(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """For files that are too large to hold in memory. While one process fills it, others wait."""
    path = directory() / kind / f"{key}.files"

    def is_whole() -> bool:
        with contextlib.suppress(OSError):
            listed = json.loads(get(kind, key) or "{}")
            return bool(listed) and all(remembered_digest(path / name) == it for name, it in listed.items())
        return False

    if is_whole():
        return path
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("wb")), fcntl.LOCK_EX)
        except OSError as error:
            _report_unwritable(directory(), error.strerror)
            atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(prefix="gpuflow-"), ignore_errors=True)
            fill(Path(scratch))
            return Path(scratch)
        if not is_whole():
            shutil.rmtree(path, ignore_errors=True)
            try:
                path.mkdir()
                fill(path)
            except BaseException:
                shutil.rmtree(path, ignore_errors=True)
                raise
            put(kind, key, json.dumps({it.name: remembered_digest(it) for it in path.iterdir()}).encode())
    return path


@functools.cache
def _report_unwritable(folder: Path, reason: str | None) -> None:
    notice(f"cannot write the cache at {folder} ({reason}); set GPUFLOW_CACHE_DIR to keep compiled code")
