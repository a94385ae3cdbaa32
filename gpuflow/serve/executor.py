"""The process of an executor beside the first. Its argument is the descriptor of its link."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterable

from gpuflow.errors import GpuflowError, RunError, log
from gpuflow.pipeline import Pipeline
from gpuflow.serve import link
from gpuflow.serve.server import run_executor
from gpuflow.serve.supervisor import Supervisor


def _main(end: socket.socket) -> None:
    first = link.ThreadLink(end)
    while not (messages := first.receive()):
        if messages is None:
            return
    (_, site, number), *others = messages
    supervisors: list[Supervisor] = []

    def obey(orders: Iterable[link.Message]) -> None:
        for (kind,) in orders:
            if not supervisors[0].engines:
                os._exit(0)
            supervisors[0].stop(None if kind == link.DRAIN else RunError("the server has failed"))

    async def supervise(supervisor: Supervisor) -> None:
        def listen() -> None:
            if (heard := first.receive()) is None:
                supervisor.loop.remove_reader(end)
            obey([(link.ABORT,)] if heard is None else heard)

        supervisors.append(supervisor)
        # The first says all that there is to say while they load.
        log.addFilter(lambda _: bool(supervisor.engines))
        supervisor.loop.add_reader(end, listen)
        obey(others)
        await supervisor.run()

    try:
        run_executor(site, number, (Pipeline(*it) for it in site.sources), supervise)
    except GpuflowError as error:
        first.send([(link.FAILED, error.message, error.location)])
        sys.exit(1)


if __name__ == "__main__":
    logging.basicConfig(format="gpuflow: %(message)s")
    # A service manager signals every process, and the first then tells this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.closing(socket.socket(fileno=int(sys.argv[1]))) as own:
        _main(own)
