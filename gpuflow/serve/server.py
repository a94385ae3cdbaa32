"""A server's life: it listens, loads and checks its pipelines, serves, and stops."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any

from gpuflow.data.images import picture
from gpuflow.errors import RunError, notice
from gpuflow.pipeline import Pipeline
from gpuflow.serve import readiness
from gpuflow.serve.engine import Engine
from gpuflow.serve.settings import Settings
from gpuflow.serve.site import Site
from gpuflow.serve.sockets import Sockets
from gpuflow.serve.supervisor import Supervisor
from gpuflow.threads import sleep_on
from gpuflow.tools.workload import Workload

#: A thread that launches a batch queues for the interpreter many times, behind those that read tokens.
_SWITCH_SECONDS = 0.0005


def serve(settings: Settings, workloads: Mapping[str, Workload], compiling: Mapping[str, Any]) -> None:
    """``workloads`` are by their source. After an interrupt, it answers what was accepted, and returns."""

    def checked() -> Iterator[Pipeline]:
        for workload in workloads.values():
            readiness.require_apart(workload)
            yield workload.pipeline

    with contextlib.closing(Sockets(settings)) as sockets:
        site = Site(
            settings,
            [it.pipeline.name for it in workloads.values()],
            sockets.url,
            sockets.grpc_address,
            [it.detach() for it in sockets.listeners],
            os.memfd_create("gpuflow-board"),
            [(source, it.pipeline.overrides) for source, it in workloads.items()],
            compiling,
        )
        grpc = f", and for gRPC on {site.grpc_address}" * bool(site.grpc_address)
        notice(f"listening on {site.url}{grpc}; loading")
        run_executor(site, 0, checked(), Supervisor.run)


def run_executor(
    site: Site, number: int, pipelines: Iterable[Pipeline], supervise: Callable[[Supervisor], Awaitable[None]]
) -> None:
    """Workers answer from the start, while this thread loads."""
    loop, engines, ended = asyncio.new_event_loop(), list[Engine](), SimpleQueue[None]()
    settings, supervisor = site.settings, Supervisor(site, number, loop)

    def run_loop() -> None:
        try:
            loop.run_until_complete(supervise(supervisor))
        except Exception as error:
            supervisor.failure = RunError(f"the server has failed: {error!r}")
        ended.put(None)

    (thread := threading.Thread(target=run_loop, name="gpuflow-serve", daemon=True)).start()
    with contextlib.ExitStack() as stack:
        try:
            for at, pipeline in enumerate(pipelines):
                readiness.warm(executor := stack.enter_context(pipeline.compile(**site.compiling)))
                row = supervisor.board.row(settings.workers + number, at)
                engines.append(Engine(executor, settings, row, supervisor.fail))
                stack.callback(engines[-1].close)
            picture.most_pixels = settings.max_pixels
            gc.freeze()
            sys.setswitchinterval(_SWITCH_SECONDS)
            loop.call_soon_threadsafe(supervisor.serve, engines)
            while not sleep_on(ended):
                pass
        except KeyboardInterrupt:
            pass
        finally:
            loop.call_soon_threadsafe(supervisor.stop)
            thread.join()
    if supervisor.failure:
        raise supervisor.failure
