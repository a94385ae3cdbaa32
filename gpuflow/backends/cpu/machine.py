"""Carries a plan out on the host."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, assert_never

import numpy as np

from gpuflow import ops, tracing
from gpuflow.backends import binding, control
from gpuflow.backends.control import Action
from gpuflow.backends.cpu.host import HostModule
from gpuflow.backends.cpu.memory import fenced
from gpuflow.backends.cpu.order import QueuedStep, Shuffler
from gpuflow.backends.protocol import Group, Instrument, Loan, Site, Slot
from gpuflow.backends.state import InitialState
from gpuflow.dlpack import Borrowed, DeviceArray
from gpuflow.errors import GpuflowError, InputError, SpecError
from gpuflow.kernels.model import Module
from gpuflow.plan.model import Arena, Plan, Schedule, Step
from gpuflow.tensor import Array, Buffer, Region, Tensor
from gpuflow.threads import cores

#: As floats NaN, and as integers -1.
POISON = 0xFF


class CpuMachine:
    """With a ``shuffle`` seed, steps run in a hostile order and scratch is poisoned for each item."""

    backend = "cpu"
    ordinal: int | None = None

    def __init__(
        self,
        plan: Plan,
        shuffle: int | None = None,
        instrument: Instrument | None = None,
        shared: binding.Shared | None = None,
    ) -> None:
        self.plan = plan
        self._initial_state = InitialState(plan)
        self.instrument = instrument
        self.description = f"cpu ({cores()} cores)"
        self.context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self.shuffler = None if shuffle is None else Shuffler(shuffle)
        self.last_item: Sequence[QueuedStep] = ()
        self.cleanup = contextlib.ExitStack()
        with self.cleanup, (shared or binding.Shared()).adding() as own:
            self.modules = self._build_modules()
            self.models = binding.load_models(plan, None, self.cleanup, own)
            self.engines = binding.engines_of(plan, self.models)
            self.state = self.arenas(state=True)
            variables = plan.program.variables.items()
            self.variables = {
                b: self.modules[m].variable(v.name) for b, (m, v) in variables if m in self.modules
            }
            self._slots = [CpuSlot(self, number) for number in range(plan.in_flight)]
            self.slots: Sequence[Slot] = self._slots
            self._initial_variables: dict[Buffer, Array] = {}
            self.reset()
            if plan.setup:
                self._set_up(plan.setup)
            self._initial_variables = {buffer: self.read(buffer.region()) for buffer in self.variables}
            self.cleanup = self.cleanup.pop_all()

    def _set_up(self, plan: Plan) -> None:
        once = copy.copy(self)
        once.plan, once.instrument, once.cleanup = plan, None, contextlib.ExitStack()
        with tracing.span("setup"), once.cleanup:
            once.models = binding.load_models(plan, None, once.cleanup, binding.Shared())
            self.engines.update(binding.engines_of(plan, once.models))
            self._initial_state.set_up(plan.program, CpuSlot(once, 0), self.read)

    def _build_modules(self) -> dict[Module, HostModule]:
        launches = self.plan.program.find_with_setup(ops.Launch)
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
        with ThreadPoolExecutor(cores()) as pool:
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
        self._actions = self._bind_all(plan.schedule, self.addresses)

    def view(self, region: Region) -> Array:
        return self.addresses.of(region).numpy()

    def release(self) -> None:
        for held in (self._arenas, self.staging, self._results, self._actions):
            held.clear()

    def _bind_all(self, schedule: Schedule, addresses: binding.Addresses) -> list[Action]:
        actions = []
        for step in schedule.steps:
            with binding.blaming(step.op):
                action = self._bind(step, addresses)
            if self._machine.instrument:
                action = self._machine.instrument(Site(step, self._number, addresses), action)
            action = functools.partial(_blamed, action, step.op)
            actions.append(tracing.traced(action, step.op.name, step.op.kind))
        return actions

    def _bind(self, step: Step, addresses: binding.Addresses) -> Action:
        def view(region: Region) -> Array:
            return addresses.of(region).numpy()

        def copies(pairs: Sequence[ops.Pair]) -> list[Action]:
            return [functools.partial(np.copyto, view(it.destination), view(it.source)) for it in pairs]

        match op := step.op:
            case ops.Copy():
                return functools.partial(_in_order, copies(op.pairs))
            case ops.Fill():
                value = np.frombuffer(op.value, op.destination.dtype).reshape(())
                return functools.partial(np.copyto, view(op.destination), value)
            case ops.Launch():
                launch = self._launch(op, addresses)
                return functools.partial(_in_order, [*copies(op.symbols), launch]) if op.symbols else launch
            case ops.Infer() | ops.Call() | ops.Library():
                runner = binding.bind_runner(op, addresses, self._machine.models, None, 0)
                self._machine.cleanup.callback(runner.close)
                return runner.enqueue
            case ops.Upload():
                self.uploaded.add(op.port)
                self.staging[op.port] = np.zeros(op.region.shape, op.region.dtype)
                return functools.partial(np.copyto, view(op.region), self.staging[op.port])
            case ops.Download():
                self._results[op.port] = np.zeros(op.region.shape, op.region.dtype)
                return functools.partial(np.copyto, self._results[op.port], view(op.region))
            case ops.Repeat():
                turns = addresses.for_passes(op, step.method.alternates)
                passes = [self._body(step.bodies[0], turn) for turn in turns]
                pairs = [(view(one.storage()), view(other.storage())) for one, other in op.swaps]
                return control.repeat(op, passes, addresses, _reader, functools.partial(_exchange, pairs))
            case ops.Branch():
                bodies = [self._body(body, addresses) for body in step.bodies]
                return control.branch(op, bodies, addresses, _reader)
        assert_never(op)

    def _launch(self, op: ops.Launch, addresses: binding.Addresses) -> Action:
        def prepare() -> Action:
            arguments = [
                addresses.fill_in(it, Tensor.numpy) for it in op.arguments if isinstance(it, ops.Packed)
            ]
            module = self._machine.modules[op.module]
            return module.prepare(op.kernel.function, op.grid, op.block, op.shared, arguments)

        launch = prepare()
        return (lambda: prepare()()) if op.scalars else launch

    def _body(self, body: Schedule, addresses: binding.Addresses) -> Action:
        actions, outer = self._bind_all(body, addresses), self._machine.shuffler

        def run() -> None:
            if shuffler := outer and outer.nested():
                shuffler.finish(shuffler.queue(body, actions, ()))
            else:
                _in_order(actions)

        return run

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


def _reader(scalar: Tensor) -> Callable[[], Array]:
    return scalar.numpy().view


def _exchange(pairs: Sequence[tuple[Array, Array]]) -> None:
    for one, other in pairs:
        one[...], other[...] = other, one.copy()


def _blamed(action: Action, op: ops.Op) -> None:
    try:
        action()
    except GpuflowError as error:
        binding.blame(error, op)
        raise
