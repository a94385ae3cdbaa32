"""Finds the user's Python functions: ``ops.py:name`` or ``package.module:name``."""

from __future__ import annotations

import ast
import importlib
import importlib.machinery
import importlib.util
import os
import symtable
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuflow import syntax
from gpuflow.engines.python.neighbours import importing_from
from gpuflow.errors import SpecError, suggest


def function_file(reference: str, folder: Path) -> Path | None:
    """The file that a reference names; None for a module."""
    source, _ = _split(reference)
    return Path(os.path.realpath(folder / os.path.expanduser(source))) if source.endswith(".py") else None


def check_function(reference: str, folder: Path) -> None:
    """Refuses a reference that is sure to fail. Runs none of the user's code."""
    source, name = _split(reference)
    path = function_file(reference, folder) or _find_module(source, folder)
    if path is None:
        return
    text = _read(path)
    try:
        tree = syntax.module(text, str(path))
        table = symtable.symtable(importlib.util.decode_source(text), str(path), "exec")
    except (SyntaxError, ValueError) as error:
        raise SpecError(f"{path} is not valid Python: {error}") from None
    names = [symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()]
    first = name.partition(".")[0]
    if first not in names and "__getattr__" not in names and not _may_define_any_name(tree):
        raise SpecError(f"{source} defines no '{first}'{suggest(first, names)}")


def load_function(reference: str, folder: Path) -> Callable[..., Any]:
    """Imports the function. A file is run once, and again only after it or a neighbour has changed."""
    source, name = _split(reference)
    path = function_file(reference, folder)
    text = _read(path) if path else b""
    try:
        with importing_from(path.parent if path else folder) as home:
            found: Any = home.run_file(path, text) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise SpecError(f"importing {source} raised {summary(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [item for item in dir(found) if not item.startswith("_")]
            raise SpecError(f"{source} defines no '{name}'{suggest(part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise SpecError(f"'{name}' in {source} is of type {type(found).__name__}, not a function")
    function: Callable[..., Any] = found
    return function


def summary(error: BaseException) -> str:
    """The exception, and the line of the user's own file at which it arose."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(Path(__file__).parents[1])
        and "importlib" not in frame.filename
    ]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def _split(reference: str) -> tuple[str, str]:
    source, _, name = reference.rpartition(":")
    is_source = source.endswith(".py") or all(part.isidentifier() for part in source.split("."))
    if not is_source or not all(part.isidentifier() for part in name.split(".")):
        raise SpecError(
            f'\'{reference}\' does not name a function: write "ops.py:name" or "package.module:name"'
        )
    return source, name


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        near = suggest(path.name, sorted(file.name for file in path.parent.glob("*.py")))
        raise SpecError(f"there is no file '{path.name}' in {path.parent}{near}") from None
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None


def _find_module(name: str, folder: Path) -> Path | None:
    """A module's source, found without importing its packages. None where only importing would tell."""
    first, *rest = name.split(".")
    with importing_from(folder):
        if first in sys.modules:
            return None
        spec = importlib.util.find_spec(first)
    if spec is None:
        raise SpecError(f"there is no module '{first}': install it, or for a file write \"{first}.py:...\"")
    for part in rest:
        # A package may make submodules as it is imported, so one that is not found may yet exist.
        spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        if spec is None:
            return None
    return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None


def _may_define_any_name(tree: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Global)
        or (isinstance(node, ast.alias) and node.name == "*")
        or (isinstance(node, ast.Name) and node.id in ("globals", "vars", "exec", "setattr"))
        for node in ast.walk(tree)
    )
