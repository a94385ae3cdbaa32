"""What all of a server's processes are told."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuflow.serve.board import Board
from gpuflow.serve.settings import Settings


@dataclass(frozen=True)
class Site:
    settings: Settings
    names: Sequence[str]
    url: str
    grpc_address: str | None
    #: Descriptors: each worker's socket, and the board's memory.
    listeners: Sequence[int]
    counters: int
    #: For each pipeline, the arguments of ``load``; and the keywords of ``compile``.
    sources: Sequence[tuple[str, Mapping[str, Any]]]
    compiling: Mapping[str, Any]

    def board(self) -> Board:
        return Board(self.counters, self.settings.workers, self.settings.executors, len(self.names))

    def workers_of(self, executor: int) -> range:
        return range(executor, self.settings.workers, self.settings.executors)

    def listeners_of(self, executor: int) -> Sequence[int]:
        """The first holds all, so that they outlast any other."""
        return [self.listeners[it] for it in self.workers_of(executor)] if executor else self.listeners
