"""Carries a plan out on one GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gpuflow import dlpack, ops, tracing
from gpuflow.backends import binding
from gpuflow.backends.copier import Copier
from gpuflow.backends.cuda.copies import Copies
from gpuflow.backends.cuda.launching import Action
from gpuflow.backends.cuda.loans import wrong_device
from gpuflow.backends.cuda.queue import Carried
from gpuflow.backends.cuda.resources import Resources
from gpuflow.backends.cuda.slot import CudaSlot, MachineParts
from gpuflow.backends.protocol import Instrument, NotCapturable, Slot
from gpuflow.backends.state import InitialState
from gpuflow.driver import compat, device
from gpuflow.driver.api import call, cu, failure
from gpuflow.driver.memory import beside_captures
from gpuflow.engines.capture import succeeds
from gpuflow.plan.model import Arena, Plan
from gpuflow.tensor import ALIGNMENT, Array, Region, align
from gpuflow.threads import cores


class CudaMachine:
    backend = "cuda"

    def __init__(
        self,
        plan: Plan,
        ordinal: int,
        instrument: Instrument | None = None,
        shared: binding.Shared | None = None,
    ) -> None:
        self.plan = plan
        self._initial_state = InitialState(plan)
        self.ordinal: int | None = ordinal
        context = device.context(ordinal)
        self.context: contextlib.AbstractContextManager[Any] = context
        self.description = f"cuda ({context.device.name})"
        steps = [step for step in plan.schedule.walk() if step.programmatic]
        modules = {step.op.module if isinstance(step.op, ops.Launch) else None for step in steps}
        with (shared or binding.Shared()).adding() as own:
            self._resources = Resources(context, modules, own.streams)
            try:
                with context:
                    self._build(instrument, own)
            except BaseException:
                self.close()
                raise

    def _build(self, instrument: Instrument | None, held: binding.Shared) -> None:
        plan, resources = self.plan, self._resources
        self._stream = resources.stream("state")
        self._lenders = resources.stream("borrowed inputs")
        self._pageable: list[Array] = []
        resources.cleanup.callback(self._pageable.clear)
        with tracing.span("load"):
            models = binding.load_models(plan, resources.device.ordinal, resources.cleanup, held)
            self.engines = binding.engines_of(plan, models)
            variables = {
                buffer: int(call(cu.cuModuleGetGlobal, resources.module(module), variable.symbol.encode())[0])
                for buffer, (module, variable) in plan.program.variables.items()
            }
        with tracing.span("allocate"):
            copier = resources.cleanup.enter_context(contextlib.closing(Copier()))
            shared = MachineParts(plan, resources, models, copier, instrument)
            state = self._allocate(plan, resources, state=True)
            recorded = {
                earlier for step in plan.schedule.steps for earlier in step.carried if plan.in_flight > 1
            }
            events = [{index: resources.event() for index in recorded} for _ in range(plan.in_flight)]
            self._slots = [
                CudaSlot(
                    shared,
                    number,
                    binding.Addresses(
                        plan.layout, state | self._allocate(plan, resources, state=False), variables
                    ),
                    Carried(events[number], events[number - 1]),
                )
                for number in range(plan.in_flight)
            ]
            self.slots: Sequence[Slot] = self._slots
            self._locate = self._slots[0].addresses.of
            self._initial_variables = {buffer: self.read(buffer.region()) for buffer in variables}
        with tracing.span("warm up"):
            self.reset()
            self._make_first_runs()
            for slot in self._slots:
                if refused := slot.warm_up():
                    raise NotCapturable(refused)
        with tracing.span("capture"):
            for number, slot in enumerate(self._slots):
                slot.prepare(self._slots[number - 1])
                self._attach_managed(slot)
            if any(step.op.has_runner for step in plan.schedule.walk()):
                self.reset()  # warming up ran them
        if status := resources.drain():
            raise failure(status, "preparing the pipeline failed")
        # Last, because a machine that has come this far is not built again.
        if plan.setup:
            with tracing.span("setup"), contextlib.closing(resources.child()) as own:
                models = binding.load_models(
                    plan.setup, resources.device.ordinal, own.cleanup, binding.Shared()
                )
                self.engines.update(binding.engines_of(plan.setup, models))
                arenas = state | self._allocate(plan.setup, own, state=False)
                addresses = binding.Addresses(plan.setup.layout, arenas, variables)
                slot = CudaSlot(MachineParts(plan.setup, own, models, copier, None), 0, addresses, Carried())
                slot.prepare(slot)
                self._initial_state.set_up(plan.setup.program, slot, self.read)
            self._initial_variables = {buffer: self.read(buffer.region()) for buffer in variables}

    def _make_first_runs(self) -> None:
        """cuDNN takes a while to choose its kernels, in each session anew. `warm_up` reports what fails."""

        def attempt(run: Action) -> None:
            with beside_captures(self._resources.context):
                succeeds(run)

        if len(runs := [run for slot in self._slots for run in slot.first_runs()]) > 1:
            with ThreadPoolExecutor(cores(), "gpuflow-warm-up") as pool:
                list(pool.map(attempt, runs))

    def _allocate(self, plan: Plan, resources: Resources, state: bool) -> dict[Arena, int]:
        """Zeroed, so that warming up sees harmless data."""
        addresses = {}
        for arena, size in plan.layout.sizes.items():
            if arena.state != state:
                continue
            if arena.space == "host":
                self._pageable.append(np.zeros(size + ALIGNMENT, np.uint8))
                addresses[arena] = align(self._pageable[-1].ctypes.data)
                continue
            address = addresses[arena] = resources.allocate(arena.space, size)
            ordinal = resources.device.ordinal
            if size and arena.space == "managed" and device.attribute(ordinal, "CONCURRENT_MANAGED_ACCESS"):
                compat.prefetch(address, size, ordinal, self._stream)
            call(cu.cuMemsetD8Async, address, 0, size, self._stream)
        call(cu.cuStreamSynchronize, self._stream)
        return addresses

    def _attach_managed(self, slot: CudaSlot) -> None:
        """State stays global, since every slot uses it; so does what a forked graph or a body uses."""
        streams: dict[Arena, set[int | None]] = {}
        for segment in self.plan.schedule.segments:
            for step in self.plan.schedule.steps[segment.steps.start : segment.steps.stop]:
                forks = step.bodies or (segment.graph and self.plan.schedule.stream_count > 1)
                for use in step.op.uses:
                    if use.region.buffer.memory == "managed" and use.region.buffer.role != "state":
                        arena = self.plan.layout.places[use.region.buffer][0]
                        streams.setdefault(arena, set()).add(None if forks else segment.stream)
        for arena, (stream, *others) in streams.items():
            if stream is not None and not others:
                single = cu.CUmemAttach_flags.CU_MEM_ATTACH_SINGLE
                call(
                    cu.cuStreamAttachMemAsync,
                    slot.queue.stream(stream),
                    slot.addresses.arenas[arena],
                    0,
                    single,
                )

    def borrow(self, name: str, value: Any) -> dlpack.Borrowed:
        if (found := value.__dlpack_device__()[1]) != self.ordinal:
            raise wrong_device(name, found, self._resources.device.ordinal)
        with self.context:
            return dlpack.borrow(value, int(self._lenders))

    def read(self, region: Region) -> Array:
        source = self._locate(region)
        if region.buffer.on_host:
            return source.numpy().copy()
        result = np.empty(region.shape, region.dtype)
        if result.size:
            call(cu.cuMemcpyAsync, result.ctypes.data, source.address, result.nbytes, self._stream)
            call(cu.cuStreamSynchronize, self._stream)
        return result

    def _write(self, region: Region, data: Array) -> None:
        destination = self._locate(region)
        if region.buffer.on_host:
            destination.numpy()[...] = data
            return
        if data.nbytes > 2**20 and not any(
            data.strides
        ):  # one value, which need not be spelt out on the host
            Copies(self._resources, self._stream).fill(destination, data.flat[:1].tobytes())()
        else:
            data = np.ascontiguousarray(data)
            call(cu.cuMemcpyAsync, destination.address, data.ctypes.data, data.nbytes, self._stream)
        call(cu.cuStreamSynchronize, self._stream)

    def reset(self) -> None:
        for buffer, data in self._initial_state:
            self._write(buffer.storage(), data)
        for buffer, data in self._initial_variables.items():
            self._write(buffer.region(), data)

    def close(self) -> None:
        self._resources.close()
