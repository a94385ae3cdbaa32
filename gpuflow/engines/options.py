"""The ``options`` that each engine takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow.engines.protocol import Request
from gpuflow.errors import SpecError, suggest


class _Option(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]


def _whole(low: int, high: int = 2**63 - 1) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and low <= value <= high


def _is_paths(value: Any) -> bool:
    paths = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(path, str) for path in paths)


def _is_settings(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(item, str | int | float) for item in value.values())


_SWITCH = _Option("true or false", lambda value: isinstance(value, bool))
_PATHS = _Option("a shared library, or a list of them", _is_paths)
_SETTINGS = _Option("a mapping of names to values", _is_settings)
_LEVELS = ("none", "basic", "extended", "all")

OPTIONS: dict[str, dict[str, _Option]] = {
    "tensorrt": {
        "profile": _Option("the number of an optimisation profile, from 0", _whole(0)),
        "plugins": _PATHS,
        "trust_host_code": _SWITCH,
        "workspace": _Option("a number of bytes", _whole(0)),
        "optimization_level": _Option("a whole number from 0 to 5", _whole(0, 5)),
        "tf32": _SWITCH,
        "min_length": _Option("a length, from 1", _whole(1)),
    },
    "onnxruntime": {
        "threads": _Option("a number of threads, from 1", _whole(1, 4096)),
        "graph_optimization": _Option(f"one of {', '.join(_LEVELS)}", lambda value: value in _LEVELS),
        "custom_ops": _PATHS,
        "provider": _SETTINGS,
        "session": _SETTINGS,
        "tf32": _SWITCH,
    },
    "torch": {"compile": _SWITCH, "tf32": _SWITCH},
}
_NAME = _Option("a name", lambda value: isinstance(value, str))
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPE = _Option(f"one of {', '.join(_FLOATS)}", lambda value: value in _FLOATS)
#: By kind of model, those that say what is exported, whichever engine runs it.
OF_MODULES = {
    "transformers": {"class": _NAME, "part": _NAME, "dtype": _DTYPE},
    "function": {
        "args": _Option("a mapping of keywords to values", lambda value: isinstance(value, Mapping)),
        "part": _NAME,
        "dtype": _DTYPE,
    },
}
_OWNERS = {
    **OPTIONS,
    "a transformers model": OF_MODULES["transformers"],
    "a function": OF_MODULES["function"],
}
BUILD_OPTIONS = ("workspace", "optimization_level", "tf32", "min_length")
#: Settings of the CUDA provider that would take it off the node's stream.
_RESERVED = ("device_id", "user_compute_stream", "has_user_compute_stream", "enable_cuda_graph")


def check(options: Mapping[str, Any], engines: Sequence[str], kind: str) -> None:
    """Each option must suit one of ``engines``, or that kind of model."""
    known = {name: option for engine in engines for name, option in OPTIONS[engine].items()}
    known, serialized = known | OF_MODULES.get(kind, {}), kind == "serialized"
    for name, value in options.items():
        if name not in known:
            owner = next((it for it in _OWNERS if name in _OWNERS[it]), None)
            tail = f"; it is an option of {owner}" if owner else suggest(name, known)
            raise SpecError(f"{' or '.join(engines)} has no option '{name}'{tail}")
        if not known[name].accepts(value):
            raise SpecError(f"option '{name}' is {value!r}, but must be {known[name].expected}")
        if serialized and name in BUILD_OPTIONS:
            raise SpecError(
                f"option '{name}' applies to building from ONNX, and this engine is built already"
            )
    if not serialized and options.get("profile"):
        raise SpecError(
            "option 'profile' is for a serialized engine: one built from ONNX has a single profile"
        )
    if not serialized and options.get("trust_host_code"):
        raise SpecError("option 'trust_host_code' is for a serialized engine: one built from ONNX holds none")
    for name in _RESERVED:
        if name in options.get("provider", {}):
            raise SpecError(f"gpuflow sets the provider's '{name}' itself: remove it")


def shared_libraries(request: Request, name: str) -> list[Path]:
    """The files that a path-valued option names."""
    value = request.options.get(name, ())
    folder = request.folder or request.model.parent
    paths = [(folder / item).absolute() for item in ([value] if isinstance(value, str) else value)]
    for path in paths:
        if not path.is_file():
            raise SpecError(f"option '{name}' names {path}, which does not exist")
    return paths
