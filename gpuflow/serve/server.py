"""A server's life: it listens, loads and checks its pipelines, serves, and stops."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from gpuflow.data.images import picture
from gpuflow.errors import RunError, notice
from gpuflow.runtime.executor import Executor
from gpuflow.serve import readiness
from gpuflow.serve.engine import Engine
from gpuflow.serve.settings import Settings
from gpuflow.serve.sockets import Sockets
from gpuflow.serve.supervisor import Supervisor
from gpuflow.threads import sleep_on
from gpuflow.tools.workload import Workload


def serve(settings: Settings, workloads: Sequence[Workload], start: Callable[[Workload], Executor]) -> None:
    """Returns after an interrupt, once all that was accepted has been answered."""
    with contextlib.ExitStack() as stack:
        sockets = stack.enter_context(contextlib.closing(Sockets(settings)))
        loop, engines, ended = asyncio.new_event_loop(), list[Engine](), SimpleQueue[None]()
        supervisor = Supervisor(settings, [it.pipeline.name for it in workloads], sockets, loop)

        def supervise() -> None:
            try:
                loop.run_until_complete(supervisor.run())
            except Exception as error:
                supervisor.failure = RunError(f"the server has failed: {error!r}")
            ended.put(None)

        thread = threading.Thread(target=supervise, name="gpuflow-serve", daemon=True)
        grpc = f", and for gRPC on {sockets.grpc_address}" * bool(sockets.grpc_address)
        notice(f"listening on {sockets.url}{grpc}; loading")
        thread.start()
        try:
            for number, workload in enumerate(workloads):
                readiness.require_apart(workload)
                readiness.warm(executor := stack.enter_context(start(workload)))
                row = supervisor.board.row(settings.workers, number)
                engines.append(Engine(executor, settings.room, row, supervisor.fail))
                stack.callback(engines[-1].close)
            picture.most_pixels = settings.max_pixels
            gc.freeze()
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
