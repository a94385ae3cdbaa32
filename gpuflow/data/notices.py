"""Notices that are given once, though their cause returns with every item."""

from __future__ import annotations

import functools
import weakref

from gpuflow.errors import notice
from gpuflow.ports import Port

# By identity: a pipeline that is loaded again has equal ports, and its user is told again.
_told: dict[tuple[int, str], object] = {}


def notice_for_port(port: Port, topic: str, message: str) -> None:
    """Give ``message`` unless this port has had one on ``topic``. Safe on any thread."""
    key = id(port), topic
    ticket = weakref.ref(port, functools.partial(_told.pop, key))
    if _told.setdefault(key, ticket) is ticket:
        notice(message)


@functools.lru_cache(maxsize=1024)
def notice_once(message: str) -> None:
    notice(message)
