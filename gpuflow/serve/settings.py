"""Where a server listens, who may call it, and how much it takes."""

from __future__ import annotations

from dataclasses import dataclass, field

TOKEN_VARIABLE = "GPUFLOW_TOKEN"
STOPPING, FAILED = "the server is stopping", "the server has failed, and is stopping"


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    grpc_port: int | None
    token: str = field(repr=False)
    #: Anyone may call it, from any host or web page.
    is_open: bool
    #: The processes that talk to clients, and those that run the models.
    workers: int
    executors: int
    max_body: int
    #: Requests that are accepted and not answered yet, for each model.
    max_queue: int
    max_pixels: int

    @property
    def room(self) -> int:
        """The bytes that one request may take once it is parsed, and that its results may."""
        return max(4 * self.max_body, 256 << 20)


class Refusal(Exception):
    """A request gets no result. The message is for its client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


def bad(message: str) -> Refusal:
    return Refusal(400, message)


def shown(value: object) -> str:
    """A client's own value, short enough for a message."""
    if isinstance(value, str):
        return repr(value[:60]) + "..." * (len(value) > 60)
    return {list: "a list", dict: "an object", type(None): "missing"}.get(type(value)) or f"{value!s:.60}"
