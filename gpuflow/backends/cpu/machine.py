"""Carries a plan out on the host."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, assert_never

import numpy as np

from gpuflow import ops, tracing
from gpuflow.backends import binding
from gpuflow.backends.cpu.host import HostModule
from gpuflow.backends.cpu.memory import fenced
from gpuflow.backends.cpu.order import QueuedStep, Shuffler
from gpuflow.backends.protocol import Group, Instrument, Loan, Site, Slot
from gpuflow.dlpack import Borrowed, DeviceArray
from gpuflow.errors import GpuflowError, InputError, SpecError
from gpuflow.kernels.model import Module
from gpuflow.plan.model import Arena, Plan, Schedule, Step
from gpuflow.tensor import Array, Region, Tensor

Action = Callable[[], None]
#: As floats NaN, and as integers -1.
POISON = 0xFF


class CpuMachine:
    """With a ``shuffle`` seed, steps run in a hostile order and scratch is poisoned for each item."""

    backend = "cpu"
    ordinal: int | None = None

    def __init__(self, plan: Plan, shuffle: int | None = None, instrument: Instrument | None = None) -> None:
        self.plan = plan
        self._initial_state = binding.InitialState(plan)
        self.instrument = instrument
        self.description = f"cpu ({len(os.sched_getaffinity(0))} cores)"
        self.context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self.shuffler = None if shuffle is None else Shuffler(shuffle)
        self.last_item: Sequence[QueuedStep] = ()
        self.cleanup = contextlib.ExitStack()
        with self.cleanup:
            self.modules = self._build_modules()
            self.models = binding.load_models(plan, None, self.cleanup)
            self.engines = {name: model.engine for name, model in self.models.items()}
            self.state = self.arenas(state=True)
            variables = plan.program.variables.items()
            self.variables = {
                b: self.modules[m].variable(v.name) for b, (m, v) in variables if m in self.modules
            }
            self._slots = [CpuSlot(self, number) for number in range(plan.in_flight)]
            self.slots: Sequence[Slot] = self._slots
            self._initial_variables = {buffer: self.read(buffer.region()) for buffer in self.variables}
            self.reset()
            self.cleanup = self.cleanup.pop_all()

    def _build_modules(self) -> dict[Module, HostModule]:
        launches = self.plan.program.find(ops.Launch)
        for op in launches:
            features = {
                "textures": any(isinstance(argument, ops.Sampled) for argument in op.arguments),
                "clusters": op.cluster or op.kernel.cluster,
                "cooperative launches": op.cooperative,
            }
            for feature in filter(features.get, features):
                raise SpecError(f"the CPU back end has no {feature}; '{op.name}' needs a GPU", op.location)

        def build(op: ops.Launch) -> HostModule:
            with binding.blaming(op):
                return self.cleanup.enter_context(contextlib.closing(HostModule(op.module)))

        first_users = {op.module: op for op in reversed(launches)}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return dict(zip(first_users, pool.map(build, first_users.values()), strict=True))

    def arenas(self, state: bool) -> dict[Arena, Array]:
        return {arena: fenced(size) for arena, size in self.plan.layout.sizes.items() if arena.state == state}

    def borrow(self, name: str, value: Any) -> Borrowed:
        raise InputError(f"input '{name}' is on a GPU, but the back end is cpu; copy it to the host")

    def read(self, region: Region) -> Array:
        return self._slots[0].view(region).copy()

    def reset(self) -> None:
        for buffer, data in self._initial_state:
            self._slots[0].view(buffer.storage())[...] = data
        for buffer, data in self._initial_variables.items():
            if not np.array_equal(current := self._slots[0].view(buffer.region()), data):
                current[...] = data

    def close(self) -> None:
        self.cleanup.close()
        self.state.clear()
        for slot in self._slots:
            slot.release()


class CpuSlot:
    group: Group | None = None

    def __init__(self, machine: CpuMachine, number: int) -> None:
        self._machine = machine
        self._number = number
        plan, endpoints = machine.plan, machine.plan.program.endpoints
        self._arenas = machine.arenas(state=False)
        bases = {arena: memory.ctypes.data for arena, memory in (self._arenas | machine.state).items()}
        self.addresses = binding.Addresses(plan.layout, bases, machine.variables)
        self.staging = {name: self.view(endpoints[name].storage) for name in plan.program.fed}
        self._results = {name: self.view(endpoints[name].storage) for name in plan.program.fetched}
        self.uploaded: set[str] = set()
        self._tasks: Sequence[QueuedStep] = ()
        self._actions = self._bind_all(plan.schedule)

    def view(self, region: Region) -> Array:
        return self.addresses.of(region).numpy()

    def release(self) -> None:
        for held in (self._arenas, self.staging, self._results, self._actions):
            held.clear()

    def _bind_all(self, schedule: Schedule) -> list[Action]:
        actions = []
        for step in schedule.steps:
            with binding.blaming(step.op):
                action = self._bind(step)
            if self._machine.instrument:
                action = self._machine.instrument(Site(step, self._number, self.addresses), action)
            action = functools.partial(_blamed, action, step.op)
            actions.append(tracing.traced(action, step.op.name, step.op.kind))
        return actions

    def _bind(self, step: Step) -> Action:
        match op := step.op:
            case ops.Copy():
                return self._copies(op.pairs)
            case ops.Fill():
                value = np.frombuffer(op.value, op.destination.dtype).reshape(())
                return functools.partial(np.copyto, self.view(op.destination), value)
            case ops.Launch():
                arguments = [self.addresses.fill_in(it) for it in op.arguments if isinstance(it, ops.Packed)]
                module = self._machine.modules[op.module]
                launch = module.prepare(op.kernel.function, op.grid, op.block, op.shared, arguments)
                return (
                    functools.partial(_in_order, [self._copies(op.symbols), launch]) if op.symbols else launch
                )
            case ops.Infer() | ops.Call() | ops.Library():
                runner = binding.bind_runner(op, self.addresses, self._machine.models, None, 0)
                self._machine.cleanup.callback(runner.close)
                return runner.enqueue
            case ops.Upload():
                self.uploaded.add(op.port)
                self.staging[op.port] = np.zeros(op.region.shape, op.region.dtype)
                return functools.partial(np.copyto, self.view(op.region), self.staging[op.port])
            case ops.Download():
                self._results[op.port] = np.zeros(op.region.shape, op.region.dtype)
                return functools.partial(np.copyto, self._results[op.port], self.view(op.region))
            case ops.Repeat():
                (body,) = step.bodies
                return functools.partial(self._repeat, op, body, self._bind_all(body))
        assert_never(op)

    def _copies(self, pairs: Sequence[ops.Pair]) -> Action:
        views = ((self.view(pair.destination), self.view(pair.source)) for pair in pairs)
        return functools.partial(_in_order, [functools.partial(np.copyto, *both) for both in views])

    def _repeat(self, op: ops.Repeat, body: Schedule, actions: list[Action]) -> None:
        stop = self.view(op.until) if op.until else None
        shuffler = self._machine.shuffler and self._machine.shuffler.nested()
        for _ in range(op.times):
            if shuffler:
                shuffler.finish(shuffler.queue(body, actions, ()))
            else:
                _in_order(actions)
            if stop is not None and stop.any():
                break

    def submit(self, loans: Sequence[Loan], alone: bool) -> None:
        for loan in loans:
            loan.place[...] = loan.source.tensor.numpy()
        machine = self._machine
        if machine.shuffler is None:
            _in_order(self._actions)
            return
        endpoints = machine.plan.program.endpoints
        in_place = {name: data.copy() for name, data in self.staging.items() if name not in self.uploaded}
        for memory in self._arenas.values():
            memory.fill(POISON)
        for name, data in in_place.items():
            self.view(endpoints[name].storage)[...] = data
        self._tasks = machine.shuffler.queue(machine.plan.schedule, self._actions, machine.last_item)
        machine.last_item = self._tasks

    def done(self) -> bool:
        return all(task.done for task in self._tasks)

    def wait(self) -> None:
        if self._machine.shuffler:
            self._machine.shuffler.finish(self._tasks)

    def take(self, name: str) -> Array | DeviceArray:
        result = self._results[name].copy()
        program, options = self._machine.plan.program, self._machine.plan.options
        if options.outputs_on == "device" and name not in program.for_host:
            return DeviceArray(Tensor.of(result), None, result)
        return result

    def recover(self, error: BaseException) -> GpuflowError | None:
        with contextlib.suppress(GpuflowError):
            self.wait()
        return None


def _in_order(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


def _blamed(action: Action, op: ops.Op) -> None:
    try:
        action()
    except GpuflowError as error:
        binding.blame(error, op)
        raise
