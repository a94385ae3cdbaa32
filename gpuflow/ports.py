"""Inputs and outputs as callers and files see them, and the shapes that they accept."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from gpuflow.errors import InputError, SpecError
from gpuflow.tensor import Array, DType, Shape, describe, is_float

FitMode: TypeAlias = Literal["stretch", "crop", "letterbox", "pad"]
Filter: TypeAlias = Literal["bilinear", "bicubic", "nearest"]
Edge: TypeAlias = Literal["zeros", "edge", "reflect"]
_MOST_ZOOM = 8
#: The input with each item's number, from which its random draws follow. No pipeline can use this name.
ITEM = "[item]"


@dataclass(frozen=True)
class Tokenizing:
    """How an input's text becomes ids, or an output's ids become text."""

    #: A ``tokenizer.json``, which another machine may keep elsewhere.
    file: Path = field(compare=False)
    digest: str = field(compare=False)
    prefix: str = ""
    lowercase: bool = False
    truncate: bool = False
    #: Whether it takes only pairs, or only single texts. None takes both.
    pair: bool | None = None
    has_types: bool = False
    #: None if it has no token to pad with. Zeros then stand in.
    pad: int | None = None


@dataclass(frozen=True)
class Window:
    """How an input's files are cut into pieces. Each tuple has a number for every axis that is cut."""

    margins: Shape
    #: How far pieces advance: their size without the margins.
    steps: Shape
    edge: Edge = "zeros"


@dataclass(frozen=True)
class Join:
    """How the results of a file's pieces become one."""

    input: str
    #: Those of that input's window.
    steps: Shape


@dataclass(frozen=True)
class Port:
    """An input or output as files and callers see it: under ``batch``, one sample."""

    name: str
    shape: Shape
    dtype: DType
    #: The leading axis may be shorter than ``shape`` says.
    counted: bool = False
    fit: FitMode | None = None
    #: The value of a letterbox's border.
    fill: float = 0
    #: Audio is resampled to this many samples a second, or written with them.
    sample_rate: int | None = None
    #: What JSON lines show in place of 0, 1, 2 and so on. None where a number has no name.
    names: tuple[str | None, ...] = field(default=(), repr=False)
    filter: Filter = "bilinear"
    #: A crop first scales the shorter side to this.
    shortest: int | None = None
    tokenizer: Tokenizing | None = None
    #: Those that it has in smaller buckets.
    other_shapes: tuple[Shape, ...] = ()
    window: Window | None = None
    join: Join | None = None
    #: The buffer that gets an item's place in its file.
    position: Port | None = None
    #: Only a corner of a result is given, whose height and width vary.
    cornered: bool = False

    @property
    def cut_axes(self) -> int:
        """How many leading axes of a result are cut to a count or a size."""
        return 2 if self.cornered else int(self.counted)

    @property
    def varies(self) -> bool:
        """Whether one result's shape may differ from the next one's."""
        return self.counted or self.cornered or bool(self.other_shapes)

    @property
    def takes_shorter(self) -> bool:
        return self.counted or bool(self.tokenizer)

    @property
    def zooms(self) -> bool:
        """Whether even a picture of the port's own shape is resized."""
        return self.shortest is not None and self.shortest != min(self.shape[:2])

    @property
    def nbytes(self) -> int:
        """At least 1, so that it can divide a budget."""
        return max(math.prod(self.shape) * self.dtype.itemsize, 1)


def subject(port: Port) -> str:
    """What messages call a port's data, after the name of its file."""
    return f"the data for '{port.name}'"


def is_image_shape(shape: Shape) -> bool:
    return len(shape) >= 2 and shape[2:] in ((), (1,), (3,), (4,))


def check_shortest(shortest: int, fit: object, shape: Shape) -> int:
    if fit != "crop":
        raise SpecError(f"'shortest' is for crop, not for {fit}")
    if not (side := max(shape[:2])) <= shortest <= _MOST_ZOOM * side:
        raise SpecError(f"'shortest' is {shortest}, but this crop needs {side} to {_MOST_ZOOM * side}")
    return shortest


def is_fitted(port: Port) -> bool:
    return port.fit is not None and len(port.shape) in (2, 3)


def as_picture(shape: Shape, port: Port) -> Shape:
    """An array's shape once it has the port's channels. Under ``fit``, colour is turned to grey."""
    is_grey = is_fitted(port) and port.shape[2:] in ((), (1,))
    return (*shape[:2], *port.shape[2:]) if is_grey and shape[2:] == (3,) else shape


def holds_items(shape: Shape, port: Port) -> bool:
    """Whether an array has one more leading axis than an item."""
    is_one = len(as_picture(shape, port)) == len(port.shape)
    return bool(shape) and not is_one and len(as_picture(shape[1:], port)) == len(port.shape)


def can_hold_sound(port: Port) -> bool:
    """A complex number holds two channels."""
    is_pair = port.dtype.kind == "c" and len(port.shape) == 1
    is_sample = is_pair or is_float(port.dtype) or port.dtype.name in ("int16", "int32")
    return is_sample and len(port.shape) in (1, 2) and not (port.fit or port.tokenizer)


def is_for_sound(port: Port) -> bool:
    """Such a port takes the sound of a clip, and any other its frames."""
    if port.tokenizer:
        return False
    return bool(port.sample_rate) or len(port.shape) == 1 or (port.counted and can_hold_sound(port))


def shape_fits(shape: Shape, port: Port) -> bool:
    if len(shape) != len(port.shape):
        return False
    if any(shape_fits(shape, replace(port, shape=it, other_shapes=())) for it in port.other_shapes):
        return True
    if is_fitted(port):
        if port.fit == "pad" and (shape[0] > port.shape[0] or shape[1] > port.shape[1]):
            return False
        return shape[2:] == port.shape[2:] and (0 not in shape or shape == port.shape)
    if port.takes_shorter and shape:
        return shape[0] <= port.shape[0] and shape[1:] == port.shape[1:]
    return shape == port.shape


def result_fits(shape: Shape, port: Port) -> bool:
    """Whether one item's result may have this shape."""
    if port.cornered and len(shape) == len(port.shape):
        return shape[0] <= port.shape[0] and shape[1] <= port.shape[1] and shape[2:] == port.shape[2:]
    return shape_fits(shape, port)


def describe_port(port: Port) -> str:
    """What the port accepts, for messages."""
    axes: list[object] = list(port.shape)
    if is_fitted(port):
        padded = port.fit == "pad"
        axes[:2] = (f"at most {side}" for side in axes[:2]) if padded else ("any height", "any width")
    elif port.takes_shorter and axes:
        axes[0] = f"at most {axes[0]}"
    elif port.other_shapes:
        return " or ".join(describe(it, port.dtype) for it in sorted((*port.other_shapes, port.shape)))
    return describe(axes, port.dtype)


def check_shape(shape: Shape, dtype: DType, port: Port, what: str) -> None:
    if shape_fits(shape, port):
        return
    remedy = ""
    if len(shape) == len(port.shape) == 3 and shape[2] == port.shape[2] <= 4 and not port.fit:
        remedy = "; if it is an image, `fit: stretch`, `crop` or `letterbox` on the buffer resizes it"
    if port.window and len(shape) == len(port.shape):
        remedy = "; this is one piece, and only `gpuflow run` and `process` cut files into pieces"
    elif len(shape) == len(port.shape) and not remedy and math.prod(shape) > math.prod(port.shape):
        remedy = (
            "" if port.fit or port.tokenizer else "; `window` on the buffer cuts a large file into pieces"
        )
    raise InputError(f"{what} is {describe(shape, dtype)}; expected {describe_port(port)}{remedy}")


class ArrayFiles(Protocol):
    """Reads the files that a pipeline names, as ``PATH`` or ``PATH:KEY``. The compiler knows no format."""

    def form_of(self, spec: str, name: str, dtype: DType | None) -> tuple[Shape, DType]: ...

    def check_array(self, spec: str, port: Port) -> Shape: ...

    def load_array(self, spec: str, port: Port) -> Array: ...
