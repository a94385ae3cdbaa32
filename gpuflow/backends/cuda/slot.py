"""One item in flight on a GPU: its memory, and each step bound to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, assert_never

import numpy as np

from gpuflow import dlpack, ops, tracing
from gpuflow.backends import binding
from gpuflow.backends.copier import Copier
from gpuflow.backends.cuda import launching, repeats, textures
from gpuflow.backends.cuda.copies import Copies
from gpuflow.backends.cuda.launching import Action
from gpuflow.backends.cuda.pools import DevicePool, PinnedPool
from gpuflow.backends.cuda.queue import Carried, Placement, Queue
from gpuflow.backends.cuda.resources import Resources
from gpuflow.backends.cuda.transfers import PooledDownload, StagedDownload, Upload
from gpuflow.backends.protocol import Instrument, Site
from gpuflow.driver.api import call, cu, failure
from gpuflow.driver.memory import pinned_empty
from gpuflow.engines.protocol import Model, Runner
from gpuflow.errors import InputError
from gpuflow.plan.methods import SMALL_COPY_BYTES
from gpuflow.plan.model import Plan, Schedule, Step
from gpuflow.plan.rewrites import lone_segments
from gpuflow.tensor import Array, Tensor

_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY


@dataclass(frozen=True)
class Shared:
    """What all the slots of a machine use."""

    plan: Plan
    resources: Resources
    models: Mapping[str, Model]
    copier: Copier
    instrument: Instrument | None
    pools: dict[str, PinnedPool | DevicePool] = field(default_factory=dict)


class CudaSlot:
    """All slots are bound before any has its ``warm_up``, and warmed up before any has its ``prepare``."""

    def __init__(self, shared: Shared, number: int, addresses: binding.Addresses, carried: Carried) -> None:
        self._shared = shared
        self._resources = shared.resources
        self._number = number
        self._name = f"slot {number}"
        self.addresses = addresses
        self.uploaded: dict[str, Upload] = {}
        self._takers: dict[str, Callable[[], Array | dlpack.DeviceArray]] = {}
        self._runners: list[tuple[ops.Op, Runner, bool]] = []
        self._host_loops: list[Queue] = []
        #: Uploads that have a loan for this item, and those whose graph node is switched off.
        self._lent: set[Upload] = set()
        self._disabled: set[Upload] = set()

        plan, program = shared.plan, shared.plan.program
        self.queue = Queue(
            plan.schedule, self._resources, self._name, self._bind, None, carried, plan.options.serial
        )
        self._main = self.queue.main
        self.staging = {name: upload.staging for name, upload in self.uploaded.items()}
        for name in set(program.fed) - set(self.uploaded):
            self.staging[name] = addresses.of(program.endpoints[name].storage).numpy()
        for name in set(program.fetched) - set(self._takers):
            self._takers[name] = self._taker_in_place(name)

    def _taker_in_place(self, name: str) -> Callable[[], Array | dlpack.DeviceArray]:
        plan = self._shared.plan
        tensor = self.addresses.of(plan.program.endpoints[name].storage)
        if plan.options.outputs_on == "device" and not tensor.nbytes:
            return functools.partial(dlpack.DeviceArray, tensor, self._resources.device.ordinal)
        return self._copying(tensor.numpy())

    def _copying(self, array: Array) -> Callable[[], Array]:
        small = array.nbytes <= SMALL_COPY_BYTES
        return array.copy if small else functools.partial(self._shared.copier.duplicate, array)

    def _bind(self, step: Step, place: Placement) -> Action:
        action, instrument = self._action(step, place), self._shared.instrument
        if instrument is None:
            return action
        return instrument(Site(step, self._number, self.addresses, place.stream, place.in_graph), action)

    def _action(self, step: Step, place: Placement) -> Action:
        resources, locate = self._resources, self.addresses.of
        copies = Copies(resources, place.stream, step.programmatic)
        match op := step.op:
            case ops.Copy():
                return copies.bind(op, step.method, locate, place.in_graph)
            case ops.Fill() if step.method.name == "host":
                value = np.frombuffer(op.value, op.destination.dtype).reshape(())
                return functools.partial(np.copyto, locate(op.destination).numpy(), value)
            case ops.Fill():
                return copies.fill(locate(op.destination), op.value)
            case ops.Launch():
                return self._launch(op, copies)
            case ops.Infer() | ops.Call():
                ordinal = resources.device.ordinal
                runner = binding.bind_runner(
                    op, self.addresses, self._shared.models, ordinal, int(place.stream)
                )
                resources.cleanup.callback(runner.close)
                self._runners.append((op, runner, place.in_graph))
                return runner.enqueue
            case ops.Upload():
                queued = Copies(resources, place.segment_stream)
                self.uploaded[op.port] = Upload(op, step.method, locate(op.region), copies, queued)
                return self.uploaded[op.port].enqueue
            case ops.Download():
                return self._download(op, step, copies)
            case ops.Repeat():
                return self._repeat(op, step.bodies[0], place)
        assert_never(op)

    def _repeat(self, op: ops.Repeat, schedule: Schedule, place: Placement) -> Action:
        resources, locate, serial = self._resources, self.addresses.of, self._shared.plan.options.serial
        body = Queue(schedule, resources, f"{self._name} {op.name}", self._bind, place.stream, serial=serial)
        until = locate(op.until) if op.until else None
        if place.in_graph:
            return repeats.graph_loop(body, op.times, until, resources, place.stream)
        self._host_loops.append(body)
        return repeats.host_loop(
            body, op.times, until, bool(op.until and op.until.buffer.memory == "host"), resources
        )

    def _launch(self, op: ops.Launch, copies: Copies) -> Action:
        locate = self.addresses.of
        actions = [copies.linear(locate(pair.source), locate(pair.destination)) for pair in op.symbols]
        arguments = []
        for argument in op.arguments:
            if isinstance(argument, ops.Sampled):
                handle, refresh = textures.bind(argument, locate(argument.region), copies)
                arguments.append(launching.pointer(handle))
                actions.append(refresh)
            else:
                arguments.append(self.addresses.fill_in(argument))
        actions.append(launching.launch(op, arguments, self._resources, copies.stream, copies.programmatic))
        return launching.in_order(actions)

    def _download(self, op: ops.Download, step: Step, copies: Copies) -> Action:
        source, pools = self.addresses.of(op.region), self._shared.pools
        if not op.on_device and (step.method.name != "linear" or source.nbytes <= SMALL_COPY_BYTES):
            staged = StagedDownload(op, step.method, source, copies)
            self._takers[op.port] = self._copying(staged.staging)
            return staged.enqueue
        if op.port not in pools:
            pools[op.port] = (DevicePool if op.on_device else PinnedPool)(self._resources, source.nbytes)
        pooled = PooledDownload(source, pools[op.port], copies, self._shared.copier)
        self._takers[op.port] = pooled.take
        return pooled.enqueue

    def warm_up(self) -> set[str]:
        """Returns the nodes that were planned into a graph and cannot be in one."""
        for op, runner, _ in self._runners:
            with binding.blaming(op):
                runner.warm_up()
                if status := self._resources.drain():
                    raise failure(status, "warming up failed")
        return {op.name for op, runner, in_graph in self._runners if in_graph and not runner.capturable}

    def prepare(self) -> None:
        for queue in self._host_loops:
            queue.prepare()
        # Lone items take the first slot. The tools that watch steps know each by its one place in a graph.
        watched = self._shared.instrument or tracing.active()
        self.queue.prepare(() if self._number or watched else lone_segments(self._shared.plan))

    def borrow(self, name: str, value: Any) -> dlpack.DeviceArray:
        stream = self.uploaded[name].stream if name in self.uploaded else self._main
        borrowed = dlpack.borrow(value, int(stream))
        if borrowed.device != self._resources.device.ordinal:
            ordinal = self._resources.device.ordinal
            raise InputError(
                f"input '{name}' is on GPU {borrowed.device}, but the pipeline runs on GPU {ordinal}"
            )
        return borrowed

    def lend(self, name: str, source: dlpack.DeviceArray, place: Array) -> None:
        if not place.size:
            return
        if name in self.uploaded:
            self.uploaded[name].lend(source, place)
            self._lent.add(self.uploaded[name])
        elif source.device is None:
            self._shared.copier.copy(place, source.tensor.numpy())
        else:  # the buffer itself is in host memory, which may be pageable
            middle = pinned_empty(place.shape, place.dtype)
            Copies(self._resources, self._main).by_kernel(source.tensor, Tensor.of(middle))()
            call(cu.cuStreamSynchronize, self._main)
            place[...] = middle

    def submit(self, alone: bool = False) -> None:
        if self._lent or self._disabled:
            self._replace_graph_uploads()
        # Uploads are switched off only in the ordinary graphs.
        for action in self.queue.lone_actions if alone and not self._disabled else self.queue.actions:
            action()

    def _replace_graph_uploads(self) -> None:
        wanted = {upload for upload in self._lent if upload.in_graph}
        for index, step in enumerate(self.queue.schedule.steps if wanted != self._disabled else ()):
            if isinstance(step.op, ops.Upload) and (upload := self.uploaded[step.op.port]).in_graph:
                upload.enable(self.queue.graphs[index], upload not in wanted)
        self._disabled = wanted
        for upload in wanted:
            upload.copy()

    def done(self) -> bool:
        return bool(cu.cuStreamQuery(self._main)[0] != _NOT_READY)

    def wait(self) -> None:
        if status := cu.cuStreamSynchronize(self._main)[0]:
            raise failure(status, "the item failed")
        if self._lent:
            self.end_loans()

    def end_loans(self) -> None:
        for upload in self._lent:
            upload.loans.clear()
        self._lent.clear()

    def take(self, name: str) -> Array | dlpack.DeviceArray:
        return self._takers[name]()
