"""A graph as Python source and tensors. It runs without ``torch.export``, which takes seconds to load."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from gpuflow.engines.torch import norms
from gpuflow.errors import SpecError


@dataclass(frozen=True)
class Script:
    #: It defines ``run(constants, device, *inputs)``.
    source: str
    constants: list[Any]
    #: What the export assumed of the shapes of ``inputs``, as expressions.
    guards: list[str]
    #: One recording of it can stand for every run.
    repeatable: bool
    #: Its last output says whether an index or an assertion has failed.
    flags_failures: bool

    def save(self, path: Path) -> None:
        torch.save(vars(self), path)

    @classmethod
    def load(cls, path: Path) -> Script:
        return cls(**torch.load(path, mmap=True, weights_only=True))

    @property
    def nbytes(self) -> int:
        return sum(
            {it.data_ptr(): it.nbytes() for it in map(torch.Tensor.untyped_storage, self.constants)}.values()
        )

    def to(self, device: Any) -> Script:
        """Tensors that share memory, as tied weights do, go on sharing it."""
        storages = {it.data_ptr(): it for it in map(torch.Tensor.untyped_storage, self.constants)}
        moved = {address: it.to(device=device) for address, it in storages.items()}
        constants = [
            it.new_empty(0, device=device).set_(
                moved[it.untyped_storage().data_ptr()], it.storage_offset(), it.shape, it.stride()
            )
            for it in self.constants
        ]
        return replace(self, constants=constants)

    def function(self) -> Callable[..., Sequence[Any]]:
        names: dict[str, Any] = {"torch": torch, "math": math, "_operator": operator, "norms": norms}
        names |= {"inf": math.inf, "nan": math.nan}
        exec(self.source, names)
        run: Callable[..., Sequence[Any]] = names["run"]
        return run


def write(graph: Any, inputs: Sequence[Node]) -> tuple[str, list[Any]]:
    """The source, and the constants."""
    writer = _Writer()
    return "\n".join(writer.function("run", graph, inputs, "constants, device, ", "")), writer.constants


class _Writer:
    def __init__(self) -> None:
        self.constants: list[Any] = []
        self._names: dict[Any, str] = {}

    def function(
        self, name: str, graph: Any, inputs: Sequence[Node], first: str, indent: str
    ) -> Iterator[str]:
        yield f"{indent}def {name}({first}{', '.join(map(self._new_name, inputs))}):"
        indent += "    "
        last_user = {used: node for node in graph.nodes for used in node.all_input_nodes}
        for node in graph.nodes:
            if "constant" in node.meta:
                self._names[node] = f"constants[{len(self.constants)}]"
                self.constants.append(node.meta["constant"].resolve_conj().resolve_neg())
            elif node.op == "get_attr":
                yield from self._body(node, operator.attrgetter(node.target)(graph.owning_module), indent)
            elif node.op == "output":
                yield f"{indent}return {self._spell(node.args[0])}"
            elif node.op == "call_function":
                for body in node.args:
                    if isinstance(body, torch.fx.GraphModule):
                        yield from self._body(body, body, indent)
                given = [
                    *map(self._spell, node.args),
                    *(f"{k}={self._spell(v)}" for k, v in node.kwargs.items()),
                ]
                yield f"{indent}{self._new_name(node)} = {self._spell(node.target)}({', '.join(given)})"
                # So that a temporary's memory is used again.
                ended = [it for it in node.all_input_nodes if last_user[it] is node and it.op == node.op]
                if ended:
                    yield f"{indent}del {', '.join(map(self._spell, ended))}"

    def _body(self, key: Any, body: Any, indent: str) -> Iterator[str]:
        return self.function(
            self._new_name(key), body.graph, body.graph.find_nodes(op="placeholder"), "", indent
        )

    def _new_name(self, key: Any) -> str:
        return self._names.setdefault(key, f"v{len(self._names)}")

    def _spell(self, value: Any) -> str:
        match value:
            case Node() | torch.fx.GraphModule():
                return self._names[value]
            case list() | tuple():
                items = "".join(f"{self._spell(it)}, " for it in value)
                return f"[{items}]" if isinstance(value, list) else f"({items})"
            case torch.device():
                return "device"
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(value)
            case torch._ops.OpOverload():
                return f"torch.ops.{value}"
            case torch._ops.HigherOrderOperator():
                return f"torch.ops.higher_order.{value.name()}"
            case complex():
                return f"complex({value.real!r}, {value.imag!r})"
            case None | int() | float() | str():
                return repr(value)
        if value is norms.layer_norm:
            return "norms.layer_norm"
        if callable(value) and value.__module__ in ("_operator", "math", "torch", "builtins"):
            return f"{value.__module__}.{value.__name__}".removeprefix("builtins.")
        raise SpecError(f"its graph holds {value!r}, which cannot be stored; convert it to ONNX")
