"""The shapes that a port accepts."""

from __future__ import annotations

from gpuflow.data.ports import Port
from gpuflow.errors import InputError
from gpuflow.tensor import DType, Shape, describe


def is_fitted(port: Port) -> bool:
    return port.fit is not None and len(port.shape) in (2, 3)


def shape_fits(shape: Shape, port: Port) -> bool:
    if len(shape) != len(port.shape):
        return False
    if is_fitted(port):
        if port.fit == "pad" and (shape[0] > port.shape[0] or shape[1] > port.shape[1]):
            return False
        return shape[2:] == port.shape[2:] and (0 not in shape or shape == port.shape)
    if port.counted and shape:
        return shape[0] <= port.shape[0] and shape[1:] == port.shape[1:]
    return shape == port.shape


def describe_port(port: Port) -> str:
    """What the port accepts, for messages."""
    axes: list[object] = list(port.shape)
    if is_fitted(port):
        padded = port.fit == "pad"
        axes[:2] = (f"at most {side}" for side in axes[:2]) if padded else ("any height", "any width")
    elif port.counted and axes:
        axes[0] = f"at most {axes[0]}"
    return describe(axes, port.dtype)


def check_shape(shape: Shape, dtype: DType, port: Port, what: str) -> None:
    if shape_fits(shape, port):
        return
    remedy = ""
    if len(shape) == len(port.shape) == 3 and shape[2] == port.shape[2] <= 4 and not port.fit:
        remedy = "; if it is an image, `fit: stretch`, `crop` or `letterbox` on the buffer resizes it"
    raise InputError(f"{what} is {describe(shape, dtype)}; expected {describe_port(port)}{remedy}")
