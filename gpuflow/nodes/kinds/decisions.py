"""``if`` and ``repeat``. Their conditions become statements, which leave a number for the op to read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpuflow import ops
from gpuflow.compute.draws import Passes
from gpuflow.compute.dtypes import INT32
from gpuflow.compute.expr import BOOL
from gpuflow.compute.values import Value, apply, as_value, stored, where
from gpuflow.errors import SpecError
from gpuflow.nodes import counts
from gpuflow.nodes.findings import Form
from gpuflow.nodes.pending import Block, Pending
from gpuflow.nodes.scope import OpFields, Scope, Unaddressable, require_visible
from gpuflow.nodes.statements import StatementMaker
from gpuflow.spec import limits, models
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import Access, Buffer, Region, describe

#: Walks the nodes under a key. The flag says that they never run.
Body: TypeAlias = Callable[[str, bool], list[Pending]]


def branch(node: models.If, place: Cursor, scope: Scope, fields: OpFields, body: Body) -> list[Pending]:
    test = StatementMaker.beside(scope, fields, "if", "test")
    choice = test.int32(where(_truth(test, place["if"]), 0, 1))
    op = ops.Branch(**fields, uses=(ops.Use(choice, Access.READ),), choice=choice)
    return [test.statement(), Block(op, [body(key, False) for key in node.bodies])]


def repeat(node: models.Repeat, place: Cursor, scope: Scope, fields: OpFields, body: Body) -> list[Pending]:
    times = scope.integer(node.repeat, place["repeat"])
    if times >= 2**31:
        raise SpecError(f"repeat is limited to {2**31 - 1} times", place["repeat"].location)
    start, each, end = (StatementMaker.beside(scope, fields, "repeat", it) for it in ("start", "next", "end"))
    start.blocks = each.blocks = (*scope.blocks, fields["name"])
    index = while_ = until = None
    if node.index:
        index = start.assign(_index(node.index, place["index"], scope), 0)
    if node.while_ is not None:
        while_ = start.int32(_truth(start, place["while"]))

    outer, scope.indexes = scope.indexes, (*scope.indexes, index)
    draws, passes = scope.computed.draws, Passes(times, start.build.temporary((), INT32))
    with draws.inside(passes):
        nodes = body("nodes", not times)
    scope.indexes = outer
    around, scope.blocks = scope.blocks, each.blocks
    swaps = _swaps(node, place["swap"], scope)
    if swaps and _swap_depth(nodes) >= limits.NESTED_SWAPS:
        raise SpecError(f"loops with 'swap' nest {limits.NESTED_SWAPS} deep at most", place["swap"].location)
    with place["swap"] as listed:
        names = [tuple(scope.text(it, listed).partition("[")[0].strip() for it in pair) for pair in node.swap]
        counts.exchange(
            [(one, other) for one, other in names], [it for pair in swaps for it in pair], each.build, scope
        )
    scope.blocks = around
    # These statements end the pass, but see the names as the exchange leaves them.
    each.exchanged = dict(swaps) | {second: first for first, second in swaps}
    if index:
        each.assign(index, stored(index) + 1)
    with draws.inside(passes):
        if while_:
            each.assign(while_, _truth(each, place["while"]))
        if node.until is not None:
            until = None if swaps or while_ else each.int32_named(node.until, place["until"])
            until = until or each.int32(_truth(each, place["until"]))
    if passes.is_read:
        start.assign(passes.counter, 0)
        each.assign(passes.counter, stored(passes.counter) + 1)
    if until and while_:  # there may be no pass
        start.assign(until, 0)

    uses = [ops.Use(flag, Access.READ) for flag in (while_, until) if flag]
    uses += (ops.Use(buffer.storage(), Access.BOTH) for pair in swaps for buffer in pair if buffer.nbytes)
    op = ops.Repeat(
        **fields, uses=tuple(uses), times=times, while_=while_, until=until, swaps=swaps, settles=node.settles
    )
    _report_exhaustion(op, node.exhausted or ("notice" if while_ else "ok"), end, place)
    return [*start.statements(), Block(op, [[*nodes, *each.statements()]]), *end.statements()]


def _truth(maker: StatementMaker, place: Cursor) -> Value:
    return as_value(maker.scalar(place.value, place), BOOL)


def _index(template: str, place: Cursor, scope: Scope) -> Region:
    with place:
        if not (name := scope.text(template, place)).isidentifier():
            raise SpecError(f"the index '{name}' must be made of letters, digits and _")
        if name in scope.buffers and scope.buffers[name].region in scope.indexes:
            raise SpecError(f"'{name}' is the index of a loop around this one; choose another name")
        if name not in scope.created or not scope.is_from_outside(name):
            scope.create(name, Form((), INT32), place, place.location)
        return scope.int32_scalar(name, place)


def _swaps(node: models.Repeat, place: Cursor, scope: Scope) -> tuple[tuple[Buffer, Buffer], ...]:
    seen: set[Buffer] = set()

    def whole(template: str, place: Cursor) -> Buffer:
        with place:
            region = scope.region(template, place)
            require_visible(region, "'swap'")
            if region != region.buffer.region():
                raise Unaddressable(region, f"'swap' takes whole buffers, and '{region.label}' is not one")
            if region.buffer in seen:
                raise SpecError(f"'{region.label}' is in 'swap' twice")
        seen.add(region.buffer)
        return region.buffer

    pairs = []
    for position, (one, other) in enumerate(node.swap):
        _settle(scope.text(one, place), scope.text(other, place), scope)
        pairs.append(pair := (whole(one, place[position][0]), whole(other, place[position][1])))
        if len({(it.shape, it.storage_shape, it.dtype, it.memory) for it in pair}) > 1:
            forms = (
                f"'{it.name}' is {describe(it.storage_shape, it.dtype)} in {it.memory} memory" for it in pair
            )
            lent = pair[pair[0].name.startswith(scope.prefix)].region()
            message = f"'swap' needs two buffers alike, but {' and '.join(forms)}"
            raise Unaddressable(lent, message, place[position].location)
    return tuple(pairs)


def _settle(one: str, other: str, scope: Scope) -> None:
    """A name whose type is still open takes that of its partner."""
    for name, partner in ((one, other), (other, one)):
        if {name, partner} <= scope.buffers.keys() and (own := scope.buffers[name].provisional):
            own.write()
            old, other_value = (stored(scope.buffers[it].region) for it in (name, partner))
            if form := own.revise(old, other_value, True, scope.blocks):
                scope.reform(name, form)


def _swap_depth(items: Sequence[Pending]) -> int:
    depths = (
        _swap_depth(body) + bool(isinstance(item.op, ops.Repeat) and item.op.swaps)
        for item in items
        if isinstance(item, Block)
        for body in item.bodies
    )
    return max(depths, default=0)


def _report_exhaustion(op: ops.Repeat, how: str, end: StatementMaker, place: Cursor) -> None:
    if not (op.while_ or op.until) and "exhausted" in place:
        raise SpecError("'exhausted' needs 'while' or 'until'", place["exhausted"].key_location)
    if not (op.while_ or op.until) or (how == "ok" and op.until and op.until.buffer.memory == "host"):
        return
    goes_on = as_value(True)
    if op.while_:
        goes_on &= as_value(stored(op.while_), BOOL)
    if op.until and op.times:
        require_visible(op.until, "'exhausted'")
        goes_on &= as_value(apply("equal", stored(op.until), 0))
    message = f"it has run all of its {op.times:,} passes, and its condition has not ended it"
    remedy = "; allow more" + ", or set 'exhausted' to ok or error" * (how == "notice")
    end.build.fail_if(goes_on, as_value(1), (message + remedy) * (how != "ok"), "", fatal=how == "error")
