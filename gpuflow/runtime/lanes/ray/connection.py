"""This process's one connection to Ray, which its executors share."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from gpuflow.driver import device
from gpuflow.errors import UsageError

#: The environment of a private cluster. Despite its name, the first keeps Ray on loopback on Linux too.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_DEDUP_LOGS": "0",
}
_CONNECT_SECONDS = 10
#: Ray puts sockets deep inside its folder, and a socket's path has at most 107 bytes.
_LONGEST_TEMPORARY_PATH = 20


@dataclass
class _Connection:
    lock: threading.RLock = field(default_factory=threading.RLock)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    #: As it was asked for, while the connection is one that gpuflow made.
    address: str | None = None
    users: int = 0


@functools.cache
def _connection() -> _Connection:
    return _Connection()


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the ``ray`` module. The last user to leave ends the connection, unless the program made it."""
    shared = _connection()
    with shared.lock:
        with _environment(PRIVATE if address == "local" else {}):
            ray = _import_ray()
            if not ray.is_initialized():
                shared.cleanup, shared.address = _open(ray, address), address
        if address not in ("auto", shared.address) and address != ray.get_runtime_context().gcs_address:
            raise UsageError("this process is connected to another Ray cluster; ray='auto' uses that one")
        shared.users += 1
    try:
        yield ray
    finally:
        with shared.lock:
            shared.users -= 1
            if not shared.users:
                shared.address = None
                shared.cleanup.close()


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("spreading items over a cluster needs Ray: pip install 'gpuflow[ray]'") from None
    return ray


def _open(ray: Any, address: str) -> contextlib.ExitStack:
    with contextlib.ExitStack() as cleanup, _keeping_sigterm():
        if address == "local":
            settings = _private_settings(cleanup)
        else:
            _check_reachable(address)
            settings = {}
        cleanup.callback(_shut_down, ray)
        try:
            ray.init(address, logging_level=logging.ERROR, **settings)
        except Exception as error:  # Ray's have no common base
            action = "start Ray" if address == "local" else f"connect to Ray at '{address}'"
            raise UsageError(f"cannot {action}: {error}") from None
        return cleanup.pop_all()


def _shut_down(ray: Any) -> None:
    with _keeping_sigterm():
        ray.shutdown()


def _private_settings(cleanup: contextlib.ExitStack) -> dict[str, Any]:
    """Ray has no switch for cloud detection, so the process that does it is never started.

    That is the API server, which asks the clouds' metadata addresses even with the dashboard and usage
    reports off. With no TPU, Ray has no other reason to ask them.
    """
    try:
        from ray._private import node, ray_constants

        for owner, name, value in (
            (node.Node, "start_api_server", lambda *arguments, **keywords: None),
            # Read as Ray is imported, which the program may have done already.
            (ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            cleanup.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
    except (AttributeError, ImportError):
        raise UsageError(
            "this version of Ray cannot be kept to loopback; start it yourself, and give its address"
        ) from None
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH else "/tmp"
    folder = tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)
    return {
        "include_dashboard": False,
        # Ray starts an idle process for each. Workers use every core whatever this says.
        "num_cpus": 2,
        "num_gpus": len(device.devices()),
        "resources": {"TPU": 0},
        "_temp_dir": cleanup.enter_context(folder),
    }


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise UsageError(f"a Ray address is HOST:PORT, ray://HOST:PORT, auto or local; not '{address}'")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UsageError(
            f"cannot connect to Ray at '{address}': {error.strerror or error}; "
            "give the address that `ray start --head` printed, or local"
        ) from None


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray replaces the program's handler."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
