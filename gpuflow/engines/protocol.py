"""What a back end asks of an inference engine or of a user's function."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from gpuflow.engines.modules.source import Source
from gpuflow.tensor import DType, Shape, Tensor, describe

#: An output that gpuflow adds to a PyTorch model: an int32 scalar, which is 1 if an index was out of range.
FAILED = "[failed]"


@dataclass(frozen=True)
class TensorInfo:
    """A model's tensor. An axis is a size, the name of a dynamic axis, or None; so is an unknown rank."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    #: Four-bit values, two to a byte: ``dtype`` is uint8 and the last axis counts bytes.
    packed: bool = False
    #: An input that may be left out.
    optional: bool = False
    #: What it is, such as "text", if no buffer can hold it. It still has its position.
    unbindable: str | None = None

    @property
    def spelled(self) -> str:
        if self.unbindable:
            return self.unbindable
        axes = ["..."] if self.shape is None else ["?" if axis is None else axis for axis in self.shape]
        return describe(axes, self.dtype)

    def accepts(self, shape: Shape, dtype: DType, counted: bool = False) -> bool:
        """Whether a buffer can be bound to it. The first axis of a counted one is only an upper limit."""
        wanted = shape if self.shape is None else self.shape
        while counted and len(wanted) > len(shape) and (wanted[0] == 1 or not isinstance(wanted[0], int)):
            wanted = wanted[1:]
        pairs = list(zip(wanted, shape, strict=False))[1 if counted else 0 :]
        fixed_axes_agree = all(axis == size for axis, size in pairs if isinstance(axis, int))
        return dtype == self.dtype and len(wanted) == len(shape) and fixed_axes_agree and not self.unbindable


#: None is an axis, or a rank, that only a run can tell.
OpenShape: TypeAlias = tuple[int | None, ...] | None


class OutputShape(NamedTuple):
    """What a model's file tells of an output. Only the runtime knows for sure."""

    likely: OpenShape
    #: The part of it that nothing casts doubt on.
    sure: OpenShape
    #: The inputs' shapes do not fix its first axis.
    length_varies: bool

    @classmethod
    def exactly(cls, shape: Any) -> OutputShape:
        """Of an exported program, whose shapes follow from its inputs'."""
        return cls(shape, shape, shape is None or shape[:1] == (None,))


@dataclass(frozen=True)
class ModelInfo:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    #: An output may declare the shape of the example that it was traced with, and axes may share a name.
    loose_shapes: bool = False


@dataclass(frozen=True)
class Request:
    """A model, and the shapes and types that one node binds to it."""

    model: Path
    #: ``auto``, ``tensorrt``, ``onnxruntime`` or ``torch``.
    engine: str
    #: Keyed by tensor name, or by position where the model could not be described.
    inputs: Mapping[str | int, tuple[Shape, DType]]
    outputs: Mapping[str | int, tuple[Shape, DType]]
    #: Outputs bound to a buffer with a ``count``: their shape above is only the largest allowed.
    counted: frozenset[str | int] = frozenset()
    options: Mapping[str, Any] = field(default_factory=dict)
    #: What paths in ``options`` are relative to: the pipeline's folder. None is the model's.
    folder: Path | None = None
    #: The inputs whose shape above is only their largest, and the axis along which each varies.
    varying: Mapping[str | int, int] = field(default_factory=dict)
    #: The lengths that they are bound at, each by a runner of its own. With none, one runner takes any.
    buckets: tuple[int, ...] = ()
    #: For a model that is still to be exported. ``model`` is then its folder.
    source: Source | None = None
    #: The inputs that the model may change in place.
    writes: tuple[str | int, ...] = ()
    #: For a model that all the buckets of a param share: the inputs' shapes in each.
    each_shape: tuple[Mapping[str | int, Shape], ...] = ()

    @property
    def name(self) -> str:
        return self.source.name if self.source else self.model.name

    def open_shape(self, key: str | int) -> tuple[int | None, ...]:
        """An input's, with None for an axis that is bound at several lengths."""
        if self.each_shape:
            axes = zip(*(it[key] for it in self.each_shape), strict=True)
            return tuple(None if len(set(sizes)) > 1 else sizes[0] for sizes in axes)
        shape, axis = self.inputs[key][0], self.varying.get(key)
        is_open = axis is not None and len(self.buckets) != 1 and shape[axis] > 1
        return tuple(None if is_open and at == axis else size for at, size in enumerate(shape))


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class Runner(Protocol):
    """Work bound to fixed addresses and one stream. It is never run concurrently with itself."""

    #: Whether ``enqueue`` may be recorded into a CUDA graph. Final once ``warm_up`` has returned.
    capturable: bool

    def warm_up(self) -> None:
        """Do all that cannot happen during capture. May run the work; the caller waits and restores state."""

    def enqueue(self) -> None:
        """Queue the work on the stream (on the CPU: do it). What a recording needs lives until ``close``."""

    def close(self) -> None: ...


class Model(Protocol):
    """A loaded model, shared by every item in flight."""

    #: The engine that runs it and its version, for the user: ``onnxruntime 1.22``.
    engine: str
    #: Whether each runner's first run is slow, and may be made on any thread, beside those of the others.
    starts_side_by_side: bool

    def bind(
        self,
        inputs: Mapping[str | int, Tensor],
        outputs: Mapping[str | int, Tensor],
        counts: Mapping[str | int, Tensor],
        stream: int,
        lengths: Mapping[str | int, Tensor] | None = None,
    ) -> Runner:
        """``stream`` is 0 on the CPU.

        ``counts`` has the int32 scalar for each counted output's length, and ``lengths`` that which tells,
        for each run, how much of a varying input the model sees.
        """

    def takes(self, request: Request) -> bool:
        """Whether what its export has assumed holds for the shapes of that bucket."""

    def close(self) -> None: ...
