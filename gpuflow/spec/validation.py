"""Validates a document against the models, and turns pydantic's complaints into one located error."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
from pydantic import ValidationError

from gpuflow import garbage
from gpuflow.errors import SpecError, suggest
from gpuflow.spec import limits
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.document import AS_BLOCK
from gpuflow.spec.models import (
    Allocate,
    Call,
    Compute,
    Copy,
    For,
    If,
    Infer,
    Kernel,
    Model,
    Repeat,
    Spec,
    Use,
)

_BY_TAG: dict[str, type[Model]] = {
    f"<{model.__name__.lower()}>": model
    for model in (Allocate, Copy, Compute, Kernel, Infer, Call, Use, For, Repeat, If)
}
_WANTED = {
    "dict_type": "a mapping", "model_type": "a mapping", "list_type": "a list", "string_type": "text",
    "bool_type": "true or false", "bool_parsing": "true or false",
}  # fmt: skip


@garbage.collection_paused()
def validate(document: Cursor) -> Spec:
    own = {key: value for key, value in document.value.items() if not str(key).startswith("x-")}
    try:
        return Spec.model_validate(own)
    except ValidationError as error:
        problems = error.errors(include_url=False)
    # A misspelt key is also a missing one: report the spelling.
    first = problems[0]
    siblings = (problem for problem in problems if problem["loc"][:-1] == first["loc"][:-1])
    if first["loc"] != ("version",) or first["type"] == "missing":
        first = next((problem for problem in siblings if problem["type"] == "extra_forbidden"), first)
    raise _explain(first, document)


def from_python(value: Any, depth: int = 0) -> Any:
    """A private copy of a pipeline given as Python values, in the types that YAML has."""
    if depth > limits.NESTING:
        raise SpecError(f"nesting is limited to {limits.NESTING} levels")
    if isinstance(value, Mapping):
        return {key: from_python(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [from_python(item, depth + 1) for item in value]
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Spec.model_json_schema()}
    return json.dumps(schema, indent=1) + "\n"


def _explain(problem: Any, document: Cursor) -> SpecError:
    path, kind, got = problem["loc"], problem["type"], problem["input"]
    cursor = document
    for step in path:
        cursor = cursor[step]
    if kind in ("extra_forbidden", "invalid_key"):
        if path[-2:-1] == ("<compute>",) and (got is None or not str(path[-1]).isidentifier()):
            return SpecError(f"YAML has cut the statement here; {AS_BLOCK}", cursor.key_location)
        if path[-1] == "elif":
            return SpecError("there is no 'elif'; put an 'if' among the nodes of 'else'", cursor.key_location)
        return SpecError(
            f"unknown key '{path[-1]}'{suggest(path[-1], _keys_at(path[:-1]))}", cursor.key_location
        )
    if kind == "missing":
        example = "version: 1" if path == ("version",) else path[-1]
        return SpecError(f"'{example}' is missing", cursor.location)

    key = next((step for step in reversed(path) if isinstance(step, str) and step[:1] not in "<["), "")
    if kind == "literal_error":
        choices = [
            choice.strip("' ") for choice in problem["ctx"]["expected"].replace(" or ", ",").split(",")
        ]
        message = f"unknown {key} '{got}'{suggest(got, choices)}"
    elif kind in _WANTED:
        message = f"'{key}' needs {_WANTED[kind]}, not {_brief(got)}"
    else:
        message = problem["msg"].removeprefix("Value error, ")
        if key not in ("nodes", "else", "setup"):
            message = f"'{key}' is {_brief(got)}, but {message}" + f"; {AS_BLOCK}" * (key == "do")
    return SpecError(message, cursor.key_location if path[-1] == "[key]" else cursor.location)


def _brief(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "empty" if value is None else repr(value)[:60]


def _keys_at(path: tuple[Any, ...]) -> list[str]:
    """The keys that the mapping at ``path`` may have."""
    models: list[type[Model]] = [Spec]
    for step in path:
        if step in _BY_TAG:
            models = [_BY_TAG[step]]
        elif fields := [model.model_fields[step] for model in models if step in model.model_fields]:
            models = _models_in(fields[0].annotation) or models
    return [field.alias or name for model in models for name, field in model.model_fields.items()]


def _models_in(annotation: Any) -> list[type[Model]]:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models_in(argument)]
