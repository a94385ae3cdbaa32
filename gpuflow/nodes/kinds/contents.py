"""The keys of ``allocate`` that say what a buffer's numbers are: an image, a sound, or classes."""

from __future__ import annotations

from typing import Any

from gpuflow.errors import SpecError
from gpuflow.nodes.kinds.initial import element
from gpuflow.nodes.kinds.labels import read_names
from gpuflow.nodes.scope import Scope
from gpuflow.ports import check_shortest, is_image_shape
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Allocate, Fit
from gpuflow.tensor import Buffer, DType, Shape

_MOST_SAMPLE_RATE = 1 << 24


def described(node: Allocate, buffer: Buffer, where: Cursor, scope: Scope) -> dict[str, Any]:
    """The fields of ``Symbol`` that these keys give."""
    if node.fit and buffer.role != "input":
        raise SpecError(f"'fit' is for inputs; list '{buffer.name}' in 'inputs'", where["fit"].location)
    found: dict[str, Any] = {"names": names(node, buffer.dtype, where, scope)}
    if node.fit:
        fit = node.fit if isinstance(node.fit, Fit) else Fit(mode=node.fit)
        found |= _fit(fit, buffer, where["fit"], scope)
    return found


def sample_rate(node: Allocate, name: str, shape: Shape, where: Cursor, scope: Scope) -> dict[str, Any]:
    if node.sample_rate is None:
        return {}
    with where["sample_rate"] as place:
        if name not in (*scope.inputs, *scope.outputs):
            raise SpecError(f"'sample_rate' is for inputs and outputs; list '{name}' in one of them")
        if len(shape := shape[scope.batched :]) not in (1, 2):
            raise SpecError(f"'sample_rate' needs samples, or samples x channels, not {list(shape)}")
        if (rate := scope.integer(node.sample_rate, place, least=1)) > _MOST_SAMPLE_RATE:
            raise SpecError(f"'sample_rate' is limited to {_MOST_SAMPLE_RATE:,}")
    return {"sample_rate": rate}


def names(node: Allocate, dtype: DType, where: Cursor, scope: Scope) -> tuple[str | None, ...]:
    """A param that is empty text stands for no file."""
    is_listed = isinstance(node.names, list)
    if node.names is None or not (is_listed or scope.text(node.names, where["names"])):
        return ()
    with where["names"] as place:
        if dtype.kind not in "iu":
            raise SpecError(f"'names' is for a buffer of integers, not of {dtype.name}")
        return tuple(node.names) if is_listed else read_names(scope.path(node.names, place))


def _fit(fit: Fit, buffer: Buffer, where: Cursor, scope: Scope) -> dict[str, Any]:
    image = buffer.shape[scope.batched :]
    if not is_image_shape(image):
        message = f"'fit' needs height x width, or height x width x 1, 3 or 4 channels, not {list(image)}"
        raise SpecError(message, where.location)
    found: dict[str, Any] = {
        "fit": fit.mode,
        "filter": fit.filter,
        "size": fit.size and scope.text(fit.size, where),
    }
    if fit.fill is not None:
        if fit.mode != "letterbox":
            raise SpecError(f"'fill' is for letterbox, not for {fit.mode}", where["fill"].key_location)
        found["fill"] = element(fit.fill, buffer.dtype, where["fill"], scope).item()
    if "filter" in fit.model_fields_set and fit.mode == "pad":
        raise SpecError("'pad' does not resize, so it takes no 'filter'", where["filter"].key_location)
    if fit.shortest is not None:
        with where["shortest"] as place:
            found["shortest"] = check_shortest(scope.integer(fit.shortest, place), fit.mode, image)
    return found
