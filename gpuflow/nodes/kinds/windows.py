"""The keys of ``allocate`` that say which part of a file an item is, and which part of a buffer a result."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

from gpuflow.errors import SpecError, suggest
from gpuflow.nodes.scope import Scope
from gpuflow.ports import Join, Window
from gpuflow.spec import models
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import Shape

#: Each key, with where its buffer must be listed and the keys that it does not go with.
_KEYS = {
    "window": ("inputs", ("fit", "tokenizer")),
    "position": ("inputs", ()),
    "join": ("outputs", ("count", "size", "tokenizer")),
    "size": ("outputs", ("count", "tokenizer")),
}
#: A ratio of numbers up to this is no accident.
_SIMPLE = 5


def described(node: models.Allocate, name: str, shape: Shape, where: Cursor, scope: Scope) -> dict[str, Any]:
    """The fields of ``Symbol`` that these keys give."""
    for key, (side, rivals) in _KEYS.items():
        if getattr(node, key) and name not in getattr(scope, side):
            remedy = f"list '{name}' in '{side}'"
            if key == "size" and name in scope.inputs:
                remedy = "a picture's own size comes with 'fit: {mode: pad, size: BUF}'"
            raise SpecError(f"'{key}' is for {side}; {remedy}", where[key].key_location)
        for rival in (it for it in rivals if getattr(node, key) and getattr(node, it)):
            remedy = "; a joined result is cut to its file's extent" * (
                key == "join" and rival != "tokenizer"
            )
            raise SpecError(
                f"a buffer has '{key}' or '{rival}', and not both{remedy}", where[key].key_location
            )
    own = shape[scope.batched :]
    if node.size and len(own) < 2:
        raise SpecError(f"'size' needs height x width, not {list(own)}", where["size"].location)
    position, join, corner = (
        getattr(node, key) and scope.text(getattr(node, key), where[key])
        for key in ("position", "join", "size")
    )
    given = models.Window() if node.window is True else node.window
    window = _window(given, own, where["window"], scope) if given else None
    return {"window": window, "position": position, "join": join, "corner": corner}


def _window(given: models.Window, shape: Shape, where: Cursor, scope: Scope) -> Window:
    with where["margin"] if "margin" in given.model_fields_set else where as place:
        margins = scope.sizes(given.margin, place)
        if len(margins) > len(shape):
            raise SpecError(f"the window cuts {len(margins)} axes, and an item is only {list(shape)}")
        for axis, (margin, length) in enumerate(zip(margins, shape, strict=False)):
            if length <= 2 * margin:
                raise SpecError(
                    f"a margin of {margin:,} on both sides leaves nothing of the {length:,} along "
                    f"axis {axis}; make the buffer larger, as it holds the margins too"
                )
    return Window(
        margins, tuple(it - 2 * margin for it, margin in zip(shape, margins, strict=False)), given.edge
    )


def check(scope: Scope) -> None:
    """Once all buffers are known."""
    cut = {name: it.window for name, it in scope.buffers.items() if it.window}
    for name, window in cut.items():
        if len(window.steps) != len(cut[first := next(iter(cut))].steps):
            raise SpecError(
                f"the pieces of '{first}' and '{name}' go together, so their windows must cut as many axes",
                scope.buffers[name].where["window"].location,
            )
    for name, named in scope.buffers.items():
        if named.join:
            with named.where["join"]:
                if named.join not in cut:
                    hint = "; give it one" if named.join in scope.inputs else suggest(named.join, cut)
                    raise SpecError(
                        f"'join' names an input with a 'window', and '{named.join}' is none{hint}"
                    )
                _check_ratios(name, named.region.shape[scope.batched :], named.join, cut[named.join])
                _hint_at_rate(name, named.join, cut[named.join], scope)


def _hint_at_rate(name: str, input: str, window: Window, scope: Scope) -> None:
    named, rate = scope.buffers[name], scope.buffers[input].sample_rate
    due = (rate or 0) * Fraction(named.region.shape[scope.batched], window.steps[0])
    if due and named.sample_rate and abs(named.sample_rate - due) >= 1:
        found = f"'{name}' has {round(due):,} samples for each second of '{input}'"
        message = f"{found}, so it will play at another speed"
        scope.hint(message, named.where["sample_rate"].location)


def join_of(name: str, scope: Scope) -> Join | None:
    input = scope.buffers[name].join
    return Join(input, window.steps) if input and (window := scope.buffers[input].window) else None


def _check_ratios(name: str, shape: Shape, input: str, window: Window) -> None:
    """Any size has some ratio to a piece. These are the ones that a slip is not likely to give."""
    if len(shape) < len(window.steps):
        raise SpecError(
            f"'{input}' is cut along {len(window.steps)} axes, and '{name}' is only {list(shape)}; "
            "for one value a piece, give it axes of length 1"
        )
    for axis, (length, step, margin) in enumerate(zip(shape, window.steps, window.margins, strict=False)):
        ratio = Fraction(length, step)
        if 1 in ratio.as_integer_ratio() and length:
            continue
        found = f"'{name}' has {length:,} along axis {axis}, where pieces of '{input}' advance by {step:,}"
        whole, is_simple = step + 2 * margin, max(ratio.as_integer_ratio()) <= _SIMPLE
        if length == whole or (length and not is_simple and 1 in Fraction(length, whole).as_integer_ratio()):
            raise SpecError(f"{found}; it still has their margins of {margin:,}, so cut those off")
        if not length or ratio.denominator == step or margin % ratio.denominator:
            raise SpecError(
                f"{found} between margins of {margin:,}, and that ratio does not fit. Make one a "
                "multiple of the other; or for a ratio such as 3/2, make the piece and its margin "
                "multiples of the 2"
            )
