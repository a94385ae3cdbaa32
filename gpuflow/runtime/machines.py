"""Chooses a back end, and builds a machine that fits the memory there is."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuflow import ops, tracing
from gpuflow.backends.binding import Shared
from gpuflow.backends.protocol import Instrument, Machine, NotCapturable
from gpuflow.data.decoding import Decoder
from gpuflow.driver import device
from gpuflow.errors import OutOfMemoryError, UsageError, notice, suggest
from gpuflow.kernels import nvrtc
from gpuflow.plan import methods, planner
from gpuflow.plan.options import GRAPH_DRIVER, Options

BACKENDS = ("auto", "cuda", "cpu")
DECODERS = ("auto", "gpu", "cpu")


def choose_backend(backend: str, ordinals: Sequence[int] = ()) -> str:
    """To name another GPU than the first is to ask for one."""
    if backend == "auto" and any(ordinals):
        return "cuda"
    if backend not in BACKENDS:
        raise UsageError(
            f"unknown back end '{backend}'{suggest('cuda' if backend == 'gpu' else backend, BACKENDS)}"
        )
    if backend != "auto":
        return backend
    if reason := device.why_no_gpu():
        notice(f"running on the CPU, because {reason}")
    return "cpu" if reason else "cuda"


def check_decode(decode: str, backend: str) -> None:
    if decode not in DECODERS:
        raise UsageError(f"decode (--decode) is auto, gpu or cpu, not {decode!r}")
    if decode == "gpu" and backend == "cpu":
        reason = device.why_no_gpu() or "the back end is cpu"
        raise UsageError(f"--decode gpu needs a GPU, but {reason}; --decode auto needs none")
    if decode == "gpu":
        from gpuflow.backends.cuda.decoding import nvjpeg

        nvjpeg.library()


def decoder(decode: str, ordinals: Sequence[int | None]) -> Decoder:
    """For a machine on these GPUs, with None for the CPU. It takes nothing until it has a file."""
    if not (gpus := [ordinal for ordinal in ordinals if ordinal is not None]):
        return Decoder()
    from gpuflow.backends.cuda.decoding.decoder import GpuDecoder

    return GpuDecoder(gpus, decode)


def target_of(ordinal: int | None) -> ops.Target:
    """With None, that of the first GPU, or the stand-in where there is none to compile for."""
    if ordinal is None and device.why_no_gpu():
        return ops.Target()
    found = device.device(ordinal or 0)
    too_old = found.capability < (7, 0)
    if ordinal is None and (too_old or (found.capability < (7, 5) and not nvrtc.version().startswith("12"))):
        notice(f"kernels cannot be compiled for {found.name}, so they are checked for {ops.Target().arch}")
        return ops.Target()
    if too_old:
        raise UsageError(f"{found.name} is {found.arch}, and gpuflow needs sm_70 or later; use --backend cpu")
    return ops.Target(found.arch, found.sm_count)


def for_driver(options: Options) -> Options:
    return replace(options, driver=device.driver_version())


def free_host_bytes() -> int:
    try:
        lines = Path("/proc/meminfo").read_text().splitlines()
        return 1024 * sum(
            int(line.split()[1]) for line in lines if line.startswith(("MemAvailable:", "SwapFree:"))
        )
    except OSError:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def cpu_machine(
    program: ops.Program,
    options: Options,
    shuffle: int | None = None,
    instrument: Instrument | None = None,
    shared: Shared | None = None,
) -> Machine:
    from gpuflow.backends.cpu.machine import CpuMachine

    with tracing.span("plan"):
        plan = planner.make_plan(program, options)
    if not (options.in_flight or options.preferred_in_flight) and shuffle is None:
        # Each kernel already has every core. The second slot gathers a shared batch while the first runs.
        plan = replace(plan, in_flight=2 if program.batch else 1)
    spaces = ("device", "managed", "pinned", "host")
    return CpuMachine(
        planner.fit(plan, spaces, free_host_bytes(), fixed=options.in_flight is not None),
        shuffle,
        instrument,
        shared,
    )


def cuda_machine(
    program: ops.Program,
    options: Options,
    ordinal: int,
    most_in_flight: int | None = None,
    instrument: Instrument | None = None,
    shared: Shared | None = None,
) -> Machine:
    from gpuflow.backends.cuda.machine import CudaMachine

    wanted, options = options.resolved().graph, for_driver(options)
    if wanted and not options.resolved().graph:
        notice(f"running without CUDA graphs, which {methods.needs_driver(GRAPH_DRIVER, options)}")
    fixed = options.in_flight is not None
    while True:
        with tracing.span("plan"):
            plan = planner.make_plan(program, options)
        if most_in_flight and not fixed:
            plan = replace(plan, in_flight=min(plan.in_flight, most_in_flight))
        plan = planner.fit(plan, ("device", "managed"), device.context(ordinal).free_bytes(), fixed)
        plan = planner.fit(plan, ("pinned", "host"), free_host_bytes(), fixed)
        try:
            return CudaMachine(plan, ordinal, instrument, shared)
        except NotCapturable as refusal:
            notice(f"{', '.join(sorted(refusal.names))} cannot be captured, and runs outside the CUDA graph")
            options = replace(options, direct=options.direct | refusal.names)
        except OutOfMemoryError as error:
            # Engines and staging take memory that the plan does not show.
            if fixed or plan.in_flight == 1:
                raise
            most_in_flight = plan.in_flight - 1
            notice(f"{error.message}; trying {most_in_flight} of {plan.in_flight} items in flight")
