"""``load``, ``compile`` and ``process``: from a pipeline's file to its executor, or to a job's results."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from gpuflow import ops
from gpuflow.data.decoding import Decoder
from gpuflow.errors import UsageError, notice, suggest
from gpuflow.plan.options import Options
from gpuflow.runtime import lifetime, machines
from gpuflow.runtime.definition import Definition
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.lanes import spread

if TYPE_CHECKING:
    from gpuflow.jobs.bindings import Places
    from gpuflow.jobs.job import Watcher
    from gpuflow.jobs.summary import Summary

_BATCHES_FOR_A_SLOT = 8


def load(
    source: str | os.PathLike[str] | Mapping[str, Any], params: Mapping[str, Any] | None = None
) -> Pipeline:
    """Reads and checks a pipeline, and compiles its kernels. Needs no GPU and runs none of the user's code.

    Paths in a pipeline that is given as a mapping are relative to the current folder.
    """
    return Pipeline(source, params)


class Pipeline(Definition):
    def compile(
        self,
        backend: str = "auto",
        *,
        device: int | str | Sequence[int] | None = None,
        ray: str | None = None,
        streams: int | None = None,
        in_flight: int | None = None,
        graph: bool = True,
        no_graph: bool = False,
        serial: bool = False,
        disable: Iterable[str] | None = None,
        outputs_on: Literal["host", "device"] = "host",
        shuffle: int | None = None,
        items: int | None = None,
        max_wait: float = 0.0,
        decode: str = "auto",
        _head_start: Callable[[Decoder], None] | None = None,
    ) -> Executor:
        """Allocates, loads the models and captures the graphs. The keywords are ``gpuflow run``'s flags.

        ``disable`` names rewrites to switch off. ``items``, the number to come, spares the memory of
        slots that would stay empty. ``shuffle`` seeds a hostile order of steps on the CPU back end.
        A shared batch that is not full waits ``max_wait`` seconds for more samples.
        """
        if isinstance(max_wait, bool) or not (isinstance(max_wait, numbers.Real) and max_wait >= 0):
            raise UsageError(f"max_wait (--max-wait) is a number of seconds, 0 or more, not {max_wait!r}")
        lifetime.wait_for_dropped()
        disabled = frozenset([disable] if isinstance(disable, str) else disable or ())
        options = Options(streams, in_flight, graph and not no_graph, serial, disabled, outputs_on)
        ordinals = parse_devices(device)
        if ray is not None or len(ordinals) > 1:
            spread.refuse_written_state(self.program)
        if ray is not None:
            from gpuflow.runtime.lanes.ray.cluster import RayLanes

            if device is not None or shuffle is not None:
                raise UsageError("Ray chooses the devices; leave out --device (and shuffle), or --ray")
            return Executor(RayLanes(self, ray, backend, options, decode), max_wait, spells=True)
        backend = machines.choose_backend(backend, ordinals)
        if backend == "cuda" and shuffle is not None:
            raise UsageError("shuffle is for the cpu back end")
        machines.check_decode(decode, backend)
        # A model's start in one more slot takes longer than that saves on a few batches.
        each = _BATCHES_FOR_A_SLOT if self.program.find(ops.Infer) else 1
        most_in_flight = items and -(-items // (each * self.program.most_rows * len(ordinals)))
        if shuffle is not None and len(ordinals) > 1:
            raise UsageError("shuffle is for one device")
        with contextlib.ExitStack() as on_failure:
            decoder = machines.decoder(decode, ordinals if backend == "cuda" else ())
            on_failure.callback(decoder.close)
            if _head_start:
                _head_start(decoder)
            lanes = self.lanes(backend, options, decoder, ordinals, most_in_flight, shuffle)
            on_failure.pop_all()
        return Executor(lanes, max_wait, spells=True)

    def process(self, sources: Places = None, destinations: Places = None, **flags: Any) -> dict[str, Any]:
        """``gpuflow run``: from files to results. Returns what ``--json`` prints.

        Each of the two is what ``-i`` or ``-o`` takes, a list of those, or a dict by name. The flags are
        ``items``, ``resume``, ``on_error``, ``recursive``, ``keep``, ``every``, ``live``, ``fps``, ``dump``,
        and `compile`'s.
        """
        known = {*inspect.signature(self.run_job).parameters, *inspect.signature(self.compile).parameters}
        known -= {"sources", "destinations", "settings", "watcher", "quiet", "outputs_on", "_head_start"}
        for name in flags.keys() - known:
            hint = "; give them to load" if name == "params" else suggest(name, known)
            raise UsageError(f"process has no flag '{name}'{hint}")
        return self.run_job(sources, destinations, **flags).as_json()

    def run_job(
        self,
        sources: Places,
        destinations: Places,
        *,
        items: int | None = None,
        resume: bool = False,
        on_error: str = "stop",
        recursive: bool = False,
        keep: str | Sequence[str] | None = None,
        every: int = 1,
        live: bool = False,
        fps: float | str | None = None,
        dump: Places = None,
        max_wait: float | None = None,
        watcher: Watcher | None = None,
        quiet: bool = False,
        **settings: Any,
    ) -> Summary:
        """What `process` and the command line share."""
        from gpuflow.data.sources.opening import is_stdin
        from gpuflow.data.video.feed import Feed
        from gpuflow.jobs import bindings
        from gpuflow.jobs.job import Job, run_job

        if on_error not in ("stop", "skip"):
            raise UsageError(f"--on-error is stop or skip, not '{on_error}'")
        dumped, given = bindings.dumps(dump), bindings.sources(sources, self.program)
        places = bindings.destinations(destinations, self.program, dumped)
        for name in places.keys() & dumped.keys():
            raise UsageError(f"--output and --dump both name '{name}'; give one of them")
        ports, is_piped = self.program.input_ports, any(map(is_stdin, given.values()))
        feeds = filter(None, (Feed.of(it, ports[name]) for name, it in given.items() if name in ports))
        has_camera = any(live or it.is_camera for it in feeds)
        if max_wait is not None and not (self.program.batch and (is_piped or has_camera)):
            notice("--max-wait has no effect here; it is for a pipeline with 'batch' on stdin or a camera")
        usual_wait = 0 if has_camera else math.inf
        pipeline, wait = self.with_dumps(dumped), usual_wait if max_wait is None else max_wait
        skipping, kept = on_error == "skip", bindings.kept(keep)
        job = Job(
            pipeline, given, places | dumped, items, resume, skipping, recursive, every, fps, kept, live
        )
        start = functools.partial(pipeline.compile, **settings, max_wait=wait)
        return run_job(job, lambda count, early: start(items=count, _head_start=early), watcher, quiet)


def parse_devices(device: int | str | Sequence[int] | None) -> tuple[int, ...]:
    listed = (
        device.split(",")
        if isinstance(device, str)
        else device
        if isinstance(device, Sequence)
        else [device or 0]
    )
    if not listed or not all(str(each).strip().isdecimal() for each in listed):
        raise UsageError(f"a device is a GPU's number, or several as in 0,1; not {device!r}")
    return tuple(map(int, listed))
