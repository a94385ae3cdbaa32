"""What a ``.pt2`` archive says of itself, read from its JSON alone: nothing is unpickled or evaluated."""

from __future__ import annotations

import ast
import functools
import json
import math
import operator
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuflow import syntax
from gpuflow.engines.protocol import ModelInfo, TensorInfo
from gpuflow.errors import SpecError
from gpuflow.tensor import DTYPES, Shape

#: ``ScalarType`` in the schema of ``torch.export``.
_DTYPE_NAMES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 34: "uint32", 35: "uint64",
}  # fmt: skip
#: What a size, which is stored as a SymPy expression, may be made of.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Integer": int, "Add": lambda *terms: sum(terms), "Mul": lambda *factors: math.prod(factors),
    "Max": max, "Min": min, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "CeilDiv": lambda left, right: -(-left // right), "Mod": operator.mod, "PythonMod": operator.mod,
    "Pow": math.pow, "PowByNatural": math.pow, "ToFloat": float, "Rational": operator.truediv,
    "IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv, "TruncToInt": math.trunc,
    "FloorToInt": math.floor, "CeilToInt": math.ceil,
}  # fmt: skip
#: The operators that end all use of a GPU if an index is out of range: the argument that holds the indexes,
#: and whether a negative one counts from the end.
INDEXING = {
    **dict.fromkeys(("gather", "index_select", "index_copy", "index_add", "index_reduce"), ("index", False)),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), ("index", False)),
    **dict.fromkeys(("embedding", "embedding_bag"), ("indices", False)),
    **dict.fromkeys(("index", "index_put", "take_along_dim"), ("indices", True)),
    **dict.fromkeys(("take", "put", "index_fill"), ("index", True)),
    "one_hot": ("self", False),
}
ASSERTING = "_assert_async"


@dataclass(frozen=True)
class Program:
    """Axes in ``info`` that vary hold the expression of their size."""

    info: ModelInfo
    #: Each tensor output's place among everything that the program returns.
    output_positions: Mapping[str, int]
    ranges: Mapping[str, tuple[int | None, int | None]]
    #: It indexes by a tensor, or asserts something of one.
    can_fail: bool


def read(path: Path) -> Program:
    try:
        status = path.stat()
        return _read(path, status.st_ino, status.st_ctime_ns, status.st_size)
    except OSError as error:
        raise SpecError(f"cannot read the model {path}: {error.strerror}") from None


@functools.lru_cache(16)
def _read(path: Path, *_stamp: int) -> Program:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            found = [name for name in names if name.endswith("models/model.json")]
            if not found and any("/aotinductor/" in name for name in names):
                raise SpecError(
                    f"{path.name} is an AOTInductor package: save the program with torch.export.save"
                )
            return _program(json.loads(archive.read(found[0])), path.name)
    except (zipfile.BadZipFile, zlib.error, LookupError, TypeError, ValueError):
        raise SpecError(
            f"{path} is not a whole program from torch.export.save in PyTorch 2.9 or later: export it again"
        ) from None


def describe(path: Path) -> ModelInfo:
    info = read(path).info
    return ModelInfo(tuple(map(_for_users, info.inputs)), tuple(map(_for_users, info.outputs)))


def output_shapes(
    path: Path, info: ModelInfo, input_shapes: Mapping[str, Shape]
) -> dict[str, tuple[int | None, ...] | None]:
    program = read(path)
    sizes: dict[str, int] = {}
    for tensor in program.info.inputs:
        for index, (axis, size) in enumerate(
            zip(tensor.shape or (), input_shapes.get(tensor.name, ()), strict=False)
        ):
            if isinstance(axis, str) and (symbol := _symbol(axis)):
                low, high = program.ranges.get(symbol, (None, None))
                low = low if low and low > 2 else 0  # PyTorch records 2 for an axis that also takes 0 and 1
                if size < low or (high is not None and size > high):
                    limit = f"at least {low}" if size < low else f"at most {high}"
                    raise SpecError(
                        f"axis {index} of input '{tensor.name}' is {size}, but {path.name} takes {limit}"
                    )
                sizes[symbol] = size
    return {
        tensor.name: tuple(_size(axis, sizes) for axis in tensor.shape or ())
        for tensor in program.info.outputs
    }


def _program(document: Any, name: str) -> Program:
    module = document["graph_module"]
    values, signature = module["graph"]["tensor_values"], module["signature"]

    def tensor_info(label: str, argument: Any) -> TensorInfo:
        value = values[argument["as_tensor"]["name"]]
        if value["dtype"] not in _DTYPE_NAMES:
            raise SpecError(f"'{label}' of {name} has a dtype that no buffer can hold: cast it in the model")
        axes = (
            axis["as_int"] if "as_int" in axis else axis["as_expr"]["expr_str"] for axis in value["sizes"]
        )
        return TensorInfo(label, DTYPES[_DTYPE_NAMES[value["dtype"]]], tuple(axes))

    inputs, call = [], module["module_call_graph"][0]["signature"]
    namedtuples = module.get("treespec_namedtuple_fields", {})
    given = [spec for spec in signature["input_specs"] if spec.keys() & {"user_input", "constant_input"}]
    for (side, first, *inner), spec in zip(
        _leaf_paths(json.loads(call["in_spec"])[1], namedtuples, ()), given, strict=True
    ):
        if "constant_input" in spec:
            continue
        if "as_tensor" not in (argument := spec["user_input"]["arg"]):
            raise SpecError(
                f"{name} takes an argument that is no tensor: export it as a tensor or a constant"
            )
        # The graph's own name is in lower case, and may have a number added.
        own, names = argument["as_tensor"]["name"], call.get("forward_arg_names") or []
        label = "_".join(map(str, [first if side or first >= len(names) else names[first], *inner]))
        inputs.append(tensor_info(label if own.startswith(label.lower()) else own, argument))
    returned = [spec["user_output"]["arg"] for spec in signature["output_specs"] if "user_output" in spec]
    paths = _leaf_paths(json.loads(call["out_spec"])[1], namedtuples, ())
    outputs, positions = [], {}
    for position, (keys, argument) in enumerate(zip(paths, returned, strict=True)):
        if "as_tensor" in argument:
            label = output_name(keys, position)
            outputs.append(tensor_info(label, argument))
            positions[label] = position
    ranges = {key: (span["min_val"], span["max_val"]) for key, span in document["range_constraints"].items()}
    can_fail = not {*INDEXING, ASSERTING}.isdisjoint(_operators(module["graph"]))
    return Program(ModelInfo(tuple(inputs), tuple(outputs)), positions, ranges, can_fail)


def output_name(keys: tuple[Any, ...], position: int) -> str:
    """``keys`` lead to it within what the model returns."""
    return ".".join(map(str, keys)) if keys and isinstance(keys[0], str) else f"output_{position}"


def _operators(graph: Any) -> Iterator[str]:
    for node in graph["nodes"]:
        yield node["target"].removeprefix("torch.ops.aten.").partition(".")[0].rstrip("_")
        for argument in node["inputs"]:
            if body := argument["arg"].get("as_graph"):
                yield from _operators(body["graph"])


def _leaf_paths(layout: Any, namedtuples: Any, keys: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The keys that lead to each value in a nest of tuples, dictionaries and dataclasses."""
    if layout["type"] is None:
        yield keys
        return
    children = layout["children_spec"]
    if layout["type"] == "collections.namedtuple":
        labels = namedtuples.get(layout["context"], {}).get("field_names")
    else:
        labels = json.loads(layout["context"]) if isinstance(layout["context"], str) else None
        if isinstance(labels, list) and labels and isinstance(labels[0], list):
            labels = labels[0]  # a dataclass lists its fields, then those that were None
    if not isinstance(labels, list) or len(labels) != len(children):
        labels = range(len(children))
    for label, child in zip(labels, children, strict=True):
        yield from _leaf_paths(child, namedtuples, (*keys, label))


def _for_users(tensor: TensorInfo) -> TensorInfo:
    axes = (_symbol(axis) if isinstance(axis, str) else axis for axis in tensor.shape or ())
    return TensorInfo(tensor.name, tensor.dtype, tuple(axes))


def _symbol(expression: str) -> str | None:
    return expression.split("'")[1] if expression.startswith("Symbol('") else None


def _size(axis: int | str | None, sizes: Mapping[str, int]) -> int | None:
    if not isinstance(axis, str):
        return axis
    try:
        return int(_evaluate(syntax.expression(axis), sizes))
    except (ArithmeticError, KeyError, SyntaxError, TypeError, ValueError):
        return None


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(symbol))]):
            return sizes[symbol]
        case ast.Call(func=ast.Name(id="Float"), args=[ast.Constant(value=str(digits))]):
            return float(digits)
        case ast.Call(func=ast.Name(id=function), args=arguments):
            return _FUNCTIONS[function](*(_evaluate(argument, sizes) for argument in arguments))
    return operator.index(ast.literal_eval(node))  # noqa: TID251 (it is parsed already)
