"""An exported program as one flat graph, in which its weights are constants."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
#: They state what held for the example, on its device.
_DROPPED = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")


def name_of(node: Any) -> str:
    """That of its ATen operator, without the overload; empty for anything else."""
    target: Any = getattr(node, "target", None)
    return str(target._opname) if is_operator(target) and target.namespace == "aten" else ""


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def arguments(node: Node) -> dict[str, Any]:
    """By name, with the defaults."""
    listed = node.target._schema.arguments
    given = {it.name: value for it, value in zip(listed, node.args, strict=False)} | dict(node.kwargs)
    return {it.name: given.get(it.name, it.default_value) for it in listed}


def set_argument(node: Node, name: str, value: Any) -> None:
    given = arguments(node) | {name: value}
    node.args = tuple(given[it.name] for it in node.target._schema.arguments if not it.kwarg_only)
    node.kwargs = {it.name: given[it.name] for it in node.target._schema.arguments if it.kwarg_only}


def constant_of(value: Any) -> Any:
    """The tensor, if the node is a constant."""
    return value.meta.get("constant") if isinstance(value, Node) else None


def example(node: Any) -> Any:
    """A tensor with the node's shape and dtype. Sizes in it may be symbols."""
    return node.meta.get("val") if isinstance(node, Node) else None


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def draws(node: Node) -> bool:
    """Attention and recurrent layers carry the tag even when they drop nothing."""
    if not is_operator(node.target) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    given = arguments(node)
    switches = ("train", "training", "dropout", "dropout_p")
    return not any(given.get(name) is not None and not given[name] for name in switches)


def is_opaque(node: Node) -> bool:
    """A custom operator, or one with a body."""
    is_custom = is_operator(node.target) and not name_of(node)
    return is_custom or isinstance(node.target, torch._ops.HigherOrderOperator)


def is_higher_order(node: Node, name: str) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() == name


class Graph:
    """``shapes`` has those of the program's tensor inputs, with None for an axis that varies."""

    def __init__(self, program: Any, shapes: Sequence[Sequence[int | None]], outputs: Sequence[int]) -> None:
        self.fx = torch.fx.Graph()
        self.inputs: list[Node] = []
        #: For each weight and buffer, its name in the module.
        self.weights: dict[Node, str] = {}
        self._sizes: dict[Any, int] = {}
        signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
        placeholders = program.graph.find_nodes(op="placeholder")
        given: list[Any] = []
        for spec, node in zip(signature.input_specs, placeholders, strict=True):
            if spec.target is not None:
                given.append(self.constant(stored[spec.target].detach().cpu(), node.name))
                self.weights[given[-1]] = spec.target
            elif hasattr(spec.arg, "value") or spec.kind.name == "TOKEN":
                given.append(spec.arg.value if spec.kind.name != "TOKEN" else self.constant(torch.empty(0)))
            else:
                given.append(self._input(node, shapes[len(self.inputs)]))
        results = list(zip(signature.output_specs, self._inline(program.graph_module, given), strict=True))
        # A functional graph returns what it would have written.
        by_name = {it.target or it.arg.name: at for it, at in zip(signature.input_specs, given, strict=True)}
        for spec, result in results:
            if spec.kind.name.endswith("_MUTATION"):
                self.fx.call_function(torch.ops.aten.copy_.default, (by_name[spec.target], result))
        returned = [result for spec, result in results if spec.kind.name == "USER_OUTPUT"]
        self.output = self.fx.output([returned[position] for position in outputs])

    def constant(self, tensor: Any, name: str = "constant") -> Node:
        with self.fx.inserting_before(None):
            node = self.fx.create_node("placeholder", name)
        node.meta.update(constant=tensor, val=tensor)
        return node

    def calls(self, *names: str) -> Iterator[Node]:
        """In order, and of these operators if any is named. One that is erased meanwhile is left out."""
        for node in list(self.fx.nodes):
            if node.op == "call_function" and not node._erased and (not names or name_of(node) in names):
                yield node

    def add(self, before: Node, target: Any, *given: Any, like: Node | None = None) -> Node:
        with self.fx.inserting_before(before):
            node = self.fx.call_function(target, given)
        node.meta["val"] = example(like)
        return node

    def replace(self, old: Node, new: Any) -> None:
        for user in list(old.users):
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda it: new if it is old else it)
        self.fx.erase_node(old)

    def drop_unused(self) -> None:
        for node in reversed(list(self.fx.nodes)):
            if not node.users and (constant_of(node) is not None or _is_pure(node)):
                self.fx.erase_node(node)

    def _input(self, old: Node, shape: Sequence[int | None]) -> Node:
        self.inputs.append(node := self.fx.placeholder(old.name))
        node.meta["val"] = example(old)
        for axis, size in zip(example(old).shape, shape, strict=True):
            if isinstance(axis, torch.SymInt) and size is not None:
                self._sizes[axis.node.expr] = size
        return node

    def _inline(self, module: Any, given: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))
        for node in module.graph.nodes:
            positional, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return positional[0]
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._call(node, positional, keywords)

    def _call(self, node: Node, given: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        name, value = name_of(node), example(node)
        if is_higher_order(node, "wrap_with_set_grad_enabled"):
            return self._inline(given[1], given[2:])
        if is_higher_order(node, "wrap_with_autocast") and not given[2]:
            return self._inline(given[4], given[5:])
        if node.target is operator.getitem and not isinstance(given[0], Node):
            return given[0][given[1]]
        if name in ("detach", "detach_", "alias") or (name.rstrip("_") in _DROPOUTS and not draws(node)):
            return given[0]
        if name in _DROPPED:
            return None
        if isinstance(value, _SYMBOLIC) and not (known := value.node.expr.subs(self._sizes)).free_symbols:
            return value.node.pytype(known)
        copy = self.fx.create_node("call_function", node.target, given, dict(keywords), node.name)
        copy.meta["val"] = value
        return copy


def _is_pure(node: Node) -> bool:
    if node.op != "call_function" or is_opaque(node):
        return False
    return not is_operator(node.target) or bool(
        node.target._schema.returns and not node.target._schema.is_mutable
    )
