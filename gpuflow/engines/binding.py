"""What all engines share between a back end's tensors and a model's: names, checks and counts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from gpuflow.driver.access import MemoryAccess
from gpuflow.driver.device import context
from gpuflow.engines.protocol import ModelInfo, Request, TensorInfo
from gpuflow.errors import OutOfMemoryError, RunError, SpecError, format_bytes, suggest
from gpuflow.tensor import DTYPES, DType, Shape, Tensor, describe

Value = TypeVar("Value")


def packed_info(name: str, shape: tuple[int | str | None, ...] | None) -> TensorInfo:
    """A four-bit tensor as it is bound."""
    if shape is not None:
        last = shape[-1] if shape else 1
        if isinstance(last, int) and last % 2:
            raise SpecError(f"the four-bit tensor '{name}' has rows of {last}: pad them to an even length")
        shape = (*shape[:-1], last // 2 if isinstance(last, int) else None)
    return TensorInfo(name, DTYPES["uint8"], shape, packed=True)


def unpacked_shape(info: TensorInfo, shape: Shape) -> Shape:
    """The model's own shape for a bound one."""
    return (*shape[:-1], shape[-1] * 2) if info.packed else shape


def bound_shape(info: TensorInfo, shape: Shape) -> Shape:
    """The buffer's shape for one of the model's own."""
    return (*shape[:-1], shape[-1] // 2) if info.packed else shape


def by_name(
    bound: Mapping[str | int, Value], offered: Sequence[TensorInfo], kind: str, model: str
) -> dict[str, Value]:
    names = [tensor.name for tensor in offered]
    for key in bound:
        if isinstance(key, int) and not 0 <= key < len(names):
            raise SpecError(f"{key + 1} {kind}s are bound, but {model} has {len(names)}: {_listed(offered)}")
        if isinstance(key, str) and key not in names:
            raise SpecError(f"{model} has no {kind} '{key}'{suggest(key, names)}")
    return {names[key] if isinstance(key, int) else key: value for key, value in bound.items()}


def check_request(request: Request, info: ModelInfo) -> dict[str, Shape]:
    """Refuses what does not fit the model, and returns the shapes of the inputs by name."""
    model = request.name
    inputs = by_name(request.inputs, info.inputs, "input", model)
    if missing := [tensor for tensor in info.inputs if tensor.name not in inputs and not tensor.optional]:
        raise SpecError(f"{model} also needs the input {_listed(missing)}: add it to 'inputs'")
    for tensor in info.inputs:
        if tensor.name in inputs:
            _check_tensor(tensor, *inputs[tensor.name], f"input '{tensor.name}' of {model}", counted=False)
    outputs = by_name(request.outputs, info.outputs, "output", model)
    counted = by_name(dict.fromkeys(request.counted), info.outputs, "output", model)
    for tensor in info.outputs:
        if tensor.name in outputs:
            what = f"output '{tensor.name}' of {model}"
            stated = replace(tensor, shape=None) if info.loose_shapes else tensor
            _check_tensor(stated, *outputs[tensor.name], what, counted=tensor.name in counted)
    return {name: shape for name, (shape, _) in inputs.items()}


def require_room(model: str, nbytes: int, device: int | None, spare: int = 0) -> None:
    """``spare`` is what the engine holds already, and does not use."""
    if device is not None and nbytes > (free := context(device).free_bytes() + spare):
        raise OutOfMemoryError(
            f"{model} is too large for the GPU: its weights need {format_bytes(nbytes)}, and "
            f"{format_bytes(free)} are free; take a narrower dtype or a smaller model, or use --backend cpu"
        )


def _check_tensor(tensor: TensorInfo, shape: Shape, dtype: DType, what: str, *, counted: bool) -> None:
    if not tensor.accepts(shape, dtype, counted):
        raise SpecError(f"{what} is {_typed(tensor)}, but it is bound to {describe(shape, dtype)}")


def _typed(tensor: TensorInfo) -> str:
    return tensor.spelled + (" (two four-bit values a byte)" if tensor.packed else "")


def _listed(tensors: Iterable[TensorInfo]) -> str:
    return ", ".join(f"'{tensor.name}' {_typed(tensor)}" for tensor in tensors)


@dataclass(frozen=True)
class Binding:
    """One runner's tensors by name: dense, aligned on a GPU, and no output overlapping an input."""

    model: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    counts: Mapping[str, Tensor]
    memory: MemoryAccess

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs.values(), *self.outputs.values()]

    def check_output(self, name: str, shape: Shape) -> None:
        """Raises unless a result of this shape fits the output's buffer."""
        bound, shape = self.outputs[name], self._as_bound(name, shape)
        if shape == bound.shape:
            return
        found = (
            f"output '{name}' of {self.model} came out as {describe(shape, bound.dtype)}, "
            f"but its buffer is {describe(bound.shape, bound.dtype)}"
        )
        if len(shape) != len(bound.shape) or shape[1:] != bound.shape[1:]:
            raise RunError(f"{found}: give it that shape (only the first axis may vary, with 'count')")
        if name not in self.counts:
            raise RunError(f"{found}: give it that shape, or a 'count' if its length depends on the data")
        if shape[0] > bound.shape[0]:
            raise RunError(f"{found}: the result overflows it; make its first axis at least {shape[0]}")

    def deliver(self, name: str, address: int, shape: Shape) -> None:
        """Copies a dense result from the engine's own memory to its buffer."""
        self.check_output(name, shape)
        bound = self.outputs[name]
        self.memory.copy(bound.address, address, Tensor.dense(address, shape, bound.dtype).nbytes)
        self.set_count(name, shape)

    def set_count(self, name: str, shape: Shape) -> None:
        """For a counted output: records the result's length, and zeroes the rest of the buffer."""
        if name in self.counts:
            bound = self.outputs[name]
            used = Tensor.dense(bound.address, shape, bound.dtype).nbytes
            self.memory.zero(bound.address + used, bound.nbytes - used)
            self.memory.set_int32(self.counts[name].address, self._as_bound(name, shape)[0])

    def _as_bound(self, name: str, shape: Shape) -> Shape:
        """Without the leading axes of length 1 that a counted buffer lacks."""
        while name in self.counts and len(shape) > len(self.outputs[name].shape) and shape[0] == 1:
            shape = shape[1:]
        return shape
