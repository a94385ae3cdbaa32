"""The ``Model`` that a back end sees, over any engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from gpuflow.driver.access import MemoryAccess, memory_access
from gpuflow.engines.binding import Binding, by_name
from gpuflow.engines.guards import broken_guard
from gpuflow.engines.protocol import FAILED, ModelInfo, Request, Runner, with_length
from gpuflow.errors import RunError, SpecError
from gpuflow.tensor import Tensor


class EngineRunner(Runner, Protocol):
    def take(self, inputs: Mapping[str, Tensor]) -> None:
        """Replaces its inputs with the same memory at other lengths."""


class EngineModel(Protocol):
    """What the ``load(request, device)`` of an engine's file returns."""

    engine: str
    info: ModelInfo

    def open(self, binding: Binding) -> EngineRunner: ...

    def close(self) -> None: ...


class NamedModel:
    """Its tensors go by name or by position."""

    def __init__(
        self,
        loaded: EngineModel,
        request: Request,
        device: int | None,
        side_by_side: bool,
        guards: Sequence[str],
    ) -> None:
        self.engine, self.starts_side_by_side = loaded.engine, side_by_side
        self._loaded = loaded
        self._name, self._varying = request.name, request.varying
        self._device, self._guards = device, guards

    def bind(
        self,
        inputs: Mapping[str | int, Tensor],
        outputs: Mapping[str | int, Tensor],
        counts: Mapping[str | int, Tensor],
        stream: int,
        lengths: Mapping[str | int, Tensor] | None = None,
    ) -> Runner:
        info = self._loaded.info
        idle_flag = None
        if FAILED in outputs and all(it.name != FAILED for it in info.outputs):
            idle_flag, outputs = outputs[FAILED], {key: it for key, it in outputs.items() if key != FAILED}
        reads = by_name(inputs, info.inputs, "input", self._name)
        writes = by_name(outputs, info.outputs, "output", self._name)
        counters = by_name(counts, info.outputs, "output", self._name)
        for name, tensor in (*reads.items(), *writes.items()):
            if not tensor.contiguous:
                raise SpecError(
                    f"'{name}' of {self._name} is bound to a region with gaps: copy it to a buffer"
                )
        if not lengths:
            self._check_shapes(reads)
        memory = memory_access(self._device, int(stream))
        try:
            for tensors in reads, writes:
                for name, tensor in tensors.items():
                    if not tensor.nbytes:  # TensorRT wants even these to have an address of their own
                        tensors[name] = tensor._replace(address=memory.allocate(0))
            runner = self._loaded.open(binding := Binding(self._name, reads, writes, counters, memory))
        except BaseException:
            memory.close()
            raise
        cuts = {key: (self._varying[key], scalar) for key, scalar in (lengths or {}).items()}
        named = by_name(cuts, info.inputs, "input", self._name)
        return _OwningRunner(
            _AtLength(runner, binding, named, self._check_shapes) if named else runner, memory, idle_flag
        )

    def takes(self, request: Request) -> bool:
        offered = self._loaded.info.inputs
        inputs = by_name(request.inputs, offered, "input", self._name)
        return not broken_guard(self._guards, [inputs[it.name][0] for it in offered if it.name in inputs])

    def close(self) -> None:
        self._loaded.close()

    def _check_shapes(self, inputs: Mapping[str, Tensor]) -> None:
        shapes = [inputs[it.name].shape for it in self._loaded.info.inputs if it.name in inputs]
        if guard := broken_guard(self._guards, shapes):
            raise RunError(
                f"{self._name} is given {', '.join(str(list(it)) for it in shapes)}, but takes another path "
                f"there than in its export, which needs {guard}; pad the input to a length that suits it"
            )


class _OwningRunner:
    """A runner that owns the memory that it has allocated. It clears a flag that its model cannot set."""

    def __init__(self, runner: Runner, memory: MemoryAccess, idle_flag: Tensor | None) -> None:
        self._idle_flag = idle_flag
        self.capturable = runner.capturable
        self._runner = runner
        self._memory = memory

    def warm_up(self) -> None:
        self._runner.warm_up()
        self.capturable = self._runner.capturable

    def enqueue(self) -> None:
        if self._idle_flag:
            self._memory.zero(self._idle_flag.address, self._idle_flag.nbytes)
        self._runner.enqueue()

    def close(self) -> None:
        self._runner.close()
        self._memory.close()


class _AtLength:
    """Shows the model each input at its real length, which the host reads before each run."""

    capturable = False

    def __init__(
        self,
        runner: EngineRunner,
        binding: Binding,
        cuts: Mapping[str, tuple[int, Tensor]],
        check: Callable[[Mapping[str, Tensor]], None],
    ) -> None:
        self._check = check
        self._runner, self._binding, self._cuts = runner, binding, cuts
        self._taken: Mapping[str, Tensor] | None = None

    def warm_up(self) -> None:
        """No length is known yet."""

    def enqueue(self) -> None:
        binding, memory, inputs = self._binding, self._binding.memory, dict(self._binding.inputs)
        for name, (axis, scalar) in self._cuts.items():
            length, whole = memory.read(scalar.address, scalar.nbytes).view(scalar.dtype).item(), inputs[name]
            if not 0 <= length <= whole.shape[axis]:
                raise RunError(
                    f"the length of '{name}' is {length}, but must lie between 0 and {whole.shape[axis]}"
                )
            inputs[name] = Tensor.dense(whole.address, with_length(whole.shape, axis, length), whole.dtype)
        if not all(inputs[name].shape[axis] for name, (axis, _) in self._cuts.items()):
            for tensor in (*binding.outputs.values(), *binding.counts.values()):
                memory.zero(tensor.address, tensor.nbytes)
            return
        if inputs != self._taken:
            self._taken = None
            self._check(inputs)
            self._runner.take(inputs)
            self._taken = inputs
        self._runner.enqueue()

    def close(self) -> None:
        self._runner.close()
