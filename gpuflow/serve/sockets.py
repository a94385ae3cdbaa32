"""Each worker has a listening socket of its own on the one port, and the kernel shares clients out."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from typing import Any

from gpuflow.errors import UsageError
from gpuflow.serve.settings import TOKEN_VARIABLE, Settings

BACKLOG = 4096


class Sockets:
    """They outlast a worker, so clients that come while it is replaced only wait."""

    def __init__(self, settings: Settings) -> None:
        self._family, self._address = resolved(settings)
        self._all: list[socket.socket] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            port = self._free(settings.port, "--port")
            self.listeners = [self._bound(port, True) for _ in range(settings.workers)]
            for listener in self.listeners:
                listener.listen(BACKLOG)
            self.url, self.grpc_address = f"http://{self._spelt(port)}", None
            if settings.grpc_port is not None:
                self._bound(port := self._free(settings.grpc_port, "--grpc-port"), True)
                self.grpc_address = self._spelt(port)
            on_failure.pop_all()

    def close(self) -> None:
        while self._all:
            self._all.pop().close()

    def _free(self, port: int, flag: str) -> int:
        """Sockets that share would share with another server too, so one that does not goes first."""
        try:
            with self._bound(port, False) as probe:
                return int(probe.getsockname()[1])
        except OSError as error:
            raise UsageError(
                f"cannot listen on {self._spelt(port)}: {error.strerror}; choose another {flag} or --host"
            ) from None

    def _bound(self, port: int, is_shared: bool) -> socket.socket:
        self._all.append(made := socket.socket(self._family))
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
        made.bind((self._address[0], port, *self._address[2:]))
        return made

    def _spelt(self, port: int) -> str:
        host = self._address[0]
        return f"[{host}]:{port}" if self._family == socket.AF_INET6 else f"{host}:{port}"


def resolved(settings: Settings) -> tuple[socket.AddressFamily, Any]:
    """Refuses an address that others can reach, if nothing guards it."""
    try:
        found = socket.getaddrinfo(settings.host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(f"--host is '{settings.host}', which is no address or name of a host") from None
    family, *_, address = min(found, key=lambda it: it[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or settings.token or settings.is_open):
        raise UsageError(
            f"other machines can reach --host {settings.host}; set {TOKEN_VARIABLE} to a secret that clients "
            "send as a bearer token, or let anyone in with --open"
        )
    return family, address
