"""PyTorch programs from ``torch.export.save``. Runners share the weights, but no temporaries."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

from gpuflow.engines import libraries
from gpuflow.engines.arrays import TorchArrays
from gpuflow.engines.binding import Binding, check_request
from gpuflow.engines.capture import can_replay
from gpuflow.engines.protocol import Request
from gpuflow.engines.torch import reading
from gpuflow.errors import OutOfMemoryError, RunError, SpecError
from gpuflow.tensor import Tensor


def load(request: Request, device: int | None) -> TorchModel:
    return TorchModel(request, device)


class TorchModel:
    def __init__(self, request: Request, device: int | None) -> None:
        path = request.model
        self.torch = torch = libraries.require_torch(f"running {path.name}", device)
        self.engine = f"torch {torch.__version__}"
        self.info = reading.describe(path)
        reading.output_shapes(path, self.info, check_request(request, self.info))
        outline = reading.read(path)
        self._positions = outline.output_positions
        self._pytree = importlib.import_module("torch.utils._pytree")
        passes = importlib.import_module("torch.export.passes")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of PyTorch's own loader, and nothing that a user can mend
                program = torch.export.load(path)
                program = passes.move_to_device_pass(program, "cpu" if device is None else f"cuda:{device}")
                self._module = program.module()
        except Exception as error:
            raise SpecError(f"{self.engine} cannot load {path.name}: {error}") from error
        if device is not None:
            torch.cuda.current_stream(device).synchronize()
        signature = program.graph_signature
        self._layout = program.call_spec.in_spec
        self._arguments = [spec.arg for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
        self._changed_inputs = _changed_placeholders(program.graph) | set(
            signature.user_inputs_to_mutate.values()
        )
        state = self._changed_inputs - {argument.name for argument in self._arguments}
        if changed := sorted(state | set(signature.buffers_to_mutate.values())):
            raise SpecError(
                f"{path.name} changes its own '{changed[0]}' as it runs: call .eval() before exporting it, "
                "and pass any state in and out as tensors"
            )
        self.repeatable = not outline.depends_on_data and not _draws_random_numbers(program)

    def open(self, binding: Binding) -> _Runner:
        return _Runner(self, binding)

    def close(self) -> None:
        self._module = None

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        given = {
            name: array.clone() if name in self._changed_inputs else array for name, array in inputs.items()
        }
        flat = [item.value if hasattr(item, "value") else given[item.name] for item in self._arguments]
        positional, keywords = self._pytree.tree_unflatten(flat, self._layout)
        results = self._pytree.tree_leaves(self._module(*positional, **keywords))
        return {name: results[position] for name, position in self._positions.items()}


def _changed_placeholders(graph: Any) -> set[str]:
    """The inputs and weights that an in-place operator writes, directly or through a view."""
    roots: dict[Any, str] = {node: node.name for node in graph.nodes if node.op == "placeholder"}
    changed = set()
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is None:
            if getattr(node.target, "__name__", "") == "getitem" and node.args[0] in roots:
                roots[node] = roots[node.args[0]]
            continue
        for index, parameter in enumerate(schema.arguments):
            value = node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name)
            if parameter.alias_info and hasattr(value, "op") and value in roots:
                roots[node] = roots[value]
                if parameter.alias_info.is_write:
                    changed.add(roots[value])
    return changed


def _draws_random_numbers(program: Any) -> bool:
    """Only the plain generators: dropout and attention carry the same tag even when they draw nothing."""
    names = (str(node.target) for node in program.graph.nodes if node.op == "call_function")
    return any(
        name.startswith(("aten.rand", "aten.normal", "aten.bernoulli", "aten.multinomial")) for name in names
    )


class _Runner:
    def __init__(self, model: TorchModel, binding: Binding) -> None:
        self.capturable = False
        self._model = model
        self._binding = binding
        memory = binding.memory
        self._may_record = memory.device is not None and model.repeatable and not binding.counts
        self._arrays = TorchArrays(
            f"running {binding.model}", memory.device, memory.stream, private=self._may_record
        )
        self.take(binding.inputs)
        self._outputs = {name: self._arrays.wrap(tensor, True) for name, tensor in binding.outputs.items()}

    def take(self, inputs: Mapping[str, Tensor]) -> None:
        self._inputs = {name: self._arrays.wrap(tensor, False) for name, tensor in inputs.items()}

    def warm_up(self) -> None:
        if self._may_record:
            self.capturable = can_replay(self.enqueue, self._binding.memory.stream, self._binding.tensors)

    def enqueue(self) -> None:
        try:
            with self._arrays.active():
                results = self._model.run(self._inputs)
                for name, output in self._outputs.items():
                    shape = tuple(results[name].shape)
                    self._binding.check_output(name, shape)
                    output.view(-1)[: results[name].numel()].view(shape).copy_(results[name])
                    self._binding.set_count(name, shape)
        except RunError:
            raise
        except Exception as error:
            kind = OutOfMemoryError if isinstance(error, self._model.torch.OutOfMemoryError) else RunError
            raise kind(f"{self._model.engine} failed on {self._binding.model}: {error}") from error

    def close(self) -> None:
        self._inputs.clear()
        self._outputs.clear()
        self._arrays.close()
