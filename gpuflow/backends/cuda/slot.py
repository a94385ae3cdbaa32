"""One item in flight on a GPU: its memory, and each step bound to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import assert_never

import numpy as np

from gpuflow import dlpack, ops, tracing
from gpuflow.backends import binding, control
from gpuflow.backends.copier import Copier
from gpuflow.backends.cuda import conditions, kernels, launching
from gpuflow.backends.cuda.copies import Copies
from gpuflow.backends.cuda.groups import capture_group
from gpuflow.backends.cuda.launching import Action
from gpuflow.backends.cuda.loans import Loans
from gpuflow.backends.cuda.pools import DevicePool, PinnedPool
from gpuflow.backends.cuda.queue import Carried, Placement, Queue
from gpuflow.backends.cuda.resources import Resources
from gpuflow.backends.cuda.transfers import PooledDownload, StagedDownload, Upload
from gpuflow.backends.protocol import Group, Instrument, Loan, Site
from gpuflow.driver import compat
from gpuflow.driver.api import CudaError, cu, failure
from gpuflow.driver.arrays import GpuArray
from gpuflow.driver.memory import beside_captures
from gpuflow.engines.protocol import Model, Runner
from gpuflow.errors import GpuflowError, RunError
from gpuflow.plan.methods import SMALL_COPY_BYTES
from gpuflow.plan.model import Plan, Schedule, Step
from gpuflow.plan.rewrites import group_size, lone_segments
from gpuflow.tensor import Array

_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY


@dataclass
class MachineParts:
    """What all the slots of a machine use."""

    plan: Plan
    resources: Resources
    models: Mapping[str, Model]
    copier: Copier
    instrument: Instrument | None
    pools: dict[str, PinnedPool | DevicePool] = field(default_factory=dict)
    #: The slot that was submitted last.
    latest: CudaSlot | None = None


class CudaSlot:
    """All slots are bound before any has its ``warm_up``, and warmed up before any has its ``prepare``."""

    def __init__(
        self, shared: MachineParts, number: int, addresses: binding.Addresses, carried: Carried
    ) -> None:
        self._shared = shared
        self._resources = shared.resources
        self._number = number
        self._name = f"slot {number}"
        self.addresses = addresses
        self.uploaded: dict[str, Upload] = {}
        self._takers: dict[str, Callable[[], Array | dlpack.DeviceArray]] = {}
        self._runners: list[tuple[ops.Op, Runner, bool]] = []
        #: The bodies of the loops and branches that the host drives.
        self._driven: list[Queue] = []
        self.group: Group | None = None
        #: Whether its work may still be running; and whether that records the events for the next slot.
        self._running = self._tied = False

        plan, program = shared.plan, shared.plan.program
        #: Some of its steps wait for the item before.
        self._is_ordered = any(step.carried for step in plan.schedule.steps)
        bind = functools.partial(self._bind, addresses)
        self.queue = Queue(
            plan.schedule, self._resources, self._name, bind, None, carried, plan.options.serial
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
            return functools.partial(GpuArray, tensor, self._resources.device.ordinal)
        return self._copying(tensor.numpy())

    def _copying(self, array: Array) -> Callable[[], Array]:
        small = array.nbytes <= SMALL_COPY_BYTES
        return array.copy if small else functools.partial(self._shared.copier.duplicate, array)

    def _bind(self, addresses: binding.Addresses, step: Step, place: Placement) -> Action:
        action, instrument = self._action(addresses, step, place), self._shared.instrument
        if instrument is None:
            return action
        return instrument(Site(step, self._number, addresses, place.stream, place.in_graph), action)

    def _action(self, addresses: binding.Addresses, step: Step, place: Placement) -> Action:
        resources, locate = self._resources, addresses.of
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
                return kernels.bind(op, addresses, copies, place.in_graph)
            case ops.Infer() | ops.Call() | ops.Library():
                ordinal = resources.device.ordinal
                runner = binding.bind_runner(op, addresses, self._shared.models, ordinal, int(place.stream))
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
                turns = addresses.for_passes(op, step.method.alternates)
                bodies = [self._body(op, step.bodies[0], turn, place) for turn in turns]
                if place.in_graph:
                    return conditions.loop(op, bodies, addresses, resources, place.stream)
                exchange = conditions.exchange(op, addresses, resources, place.stream)
                return control.repeat(op, [body.run for body in bodies], addresses, copies.reader, exchange)
            case ops.Branch():
                bodies = [self._body(op, body, addresses, place) for body in step.bodies]
                if place.in_graph:
                    return conditions.branch(op, bodies, addresses, resources, place.stream)
                return control.branch(op, [body.run for body in bodies], addresses, copies.reader)
        assert_never(op)

    def _body(
        self, op: ops.Control, schedule: Schedule, addresses: binding.Addresses, place: Placement
    ) -> Queue:
        bind, serial = functools.partial(self._bind, addresses), self._shared.plan.options.serial
        body = Queue(schedule, self._resources, f"{self._name} {op.name}", bind, place.stream, serial=serial)
        if not place.in_graph:
            self._driven.append(body)
        return body

    def _download(self, op: ops.Download, step: Step, copies: Copies) -> Action:
        source, pools = self.addresses.of(op.region), self._shared.pools
        if not op.on_device and (step.method.name != "linear" or source.nbytes <= SMALL_COPY_BYTES):
            staged = StagedDownload(op, step.method, source, copies)
            self._takers[op.port] = self._copying(staged.staging)
            return staged.enqueue
        if op.port not in pools:
            pools[op.port] = (DevicePool if op.on_device else PinnedPool)(self._resources, source.nbytes)
        sizes = self.addresses.of(op.corner) if op.corner else None
        pooled = PooledDownload(source, pools[op.port], copies, self._shared.copier, sizes)
        self._takers[op.port] = pooled.take
        return pooled.enqueue

    def first_runs(self) -> list[Action]:
        """Those that gain from being made before `warm_up`, all at once."""
        models = self._shared.models
        recorded = ((op, runner) for op, runner, in_graph in self._runners if in_graph and op.name in models)
        return [runner.enqueue for op, runner in recorded if models[op.name].starts_side_by_side]

    def warm_up(self) -> set[str]:
        """Returns the nodes that were planned into a graph and cannot be in one."""
        for op, runner, _ in self._runners:
            with binding.blaming(op):
                runner.warm_up()
                if status := self._resources.drain():
                    raise failure(status, "warming up failed")
        return {op.name for op, runner, in_graph in self._runners if in_graph and not runner.capturable}

    def prepare(self, previous: CudaSlot) -> None:
        plan, queue, context = self._shared.plan, self.queue, self._resources.context
        self._previous = previous
        for body in self._driven:
            body.prepare()
        # The tools that watch steps know each by its one place in a graph.
        watched = self._shared.instrument or tracing.active()
        if not watched and (items := group_size(plan)):
            group = capture_group(queue, self._resources, self.addresses, items)
            self.group = group._replace(submit=compat.for_stream(context, group.submit))
        # Lone items take the first slot.
        lone = () if self._number or watched else lone_segments(plan)
        queue.prepare(lone)
        bare = plan.is_replayed and not watched
        within = functools.partial(compat.for_stream if bare else compat.in_context, context)
        self._queue_all = within(launching.in_order(queue.actions))
        self._queue_alone = within(launching.in_order(queue.lone_actions)) if lone else None
        self._query = compat.for_stream(context, functools.partial(cu.cuStreamQuery, self._main))
        self._synchronize = compat.for_stream(context, functools.partial(cu.cuStreamSynchronize, self._main))
        graphs = {
            step.op.port: queue.graphs[index]
            for index, step in enumerate(plan.schedule.steps)
            if isinstance(step.op, ops.Upload) and index in queue.graphs
        }
        self._loans = Loans(self.uploaded, graphs, Copies(self._resources, self._main))

    def submit(self, loans: Sequence[Loan], alone: bool) -> None:
        latest = self._shared.latest
        if (
            self._is_ordered
            and latest
            and latest._running
            and not (latest._tied and latest is self._previous)
        ):
            # After a lone or a failed item, no event would hold this one back.
            with self._resources.context:
                self._resources.drain()
        self._shared.latest, self._running, self._tied = self, True, False
        if loans or self._loans.any:
            with self._resources.context:
                self._loans.apply(loans)
        # Uploads are switched off only in the ordinary graphs.
        if alone and self._queue_alone and not loans:
            self._queue_alone()
            return
        if loans:  # a strided one is copied by a kernel
            with self._resources.context:
                self._queue_all()
        else:
            self._queue_all()
        self._tied = True

    def done(self) -> bool:
        return bool(self._query()[0] != _NOT_READY)

    def wait(self) -> None:
        if status := self._synchronize()[0]:
            error = failure(status, "the item failed")
            if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
                error.message += "; the program's own capture needs capture_error_mode='thread_local'"
            raise error
        self._running = False

    def take(self, name: str) -> Array | dlpack.DeviceArray:
        return self._takers[name]()

    def recover(self, error: BaseException) -> GpuflowError | None:
        with beside_captures(self._resources.context):
            status = self._resources.drain()
        self._running = False
        if not status:
            return None
        if isinstance(error, CudaError) and error.location:
            return error
        suspects = [op for op in ops.flatten(self._shared.plan.program.ops) if op.runs_user_code]
        if len(suspects) != 1:
            found = failure(status, "a kernel failed on the GPU").message
            return RunError(f"{found}; run with --serial to learn which node it is in")
        fault = failure(status, "it failed on the GPU")
        binding.blame(fault, suspects[0])
        return fault
