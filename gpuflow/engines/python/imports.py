"""The user's Python files that a pipeline may come to run, found without running any."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from gpuflow import syntax


def python_files(files: Iterable[Path], references: Iterable[tuple[str, Path]]) -> set[Path]:
    """Those among ``files``, the modules that references name, and all that these import from beside them."""
    pending = [(path, path.parent) for path in files if path.suffix == ".py"]
    for reference, folder in references:
        if not (source := reference.rpartition(":")[0]).endswith(".py"):
            pending += [(path, folder) for path in _module_files(source, folder)]
    seen = set()
    while pending:
        if (entry := pending.pop()) not in seen:
            seen.add(entry)
            file, folder = entry
            pending += [(path, folder) for name in _imported(file) for path in _module_files(name, folder)]
    return {file for file, _ in seen}


def programs_modules(references: Iterable[tuple[str, Path]]) -> Iterator[Path]:
    """The files of the modules that references name, where those are the program's own and no neighbours."""
    for reference, folder in references:
        if not (name := reference.rpartition(":")[0]).endswith(".py") and not _module_files(name, folder):
            top, *rest = name.split(".")
            with contextlib.suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(top)  # that of a submodule would run its package
                for part in rest:
                    spec = spec and PathFinder.find_spec(part, spec.submodule_search_locations or [])
                origin = (spec and spec.origin) or ""
                if origin.endswith(".py") and top not in sys.stdlib_module_names and not is_installed(origin):
                    yield Path(origin)


def is_installed(place: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts)


def _module_files(name: str, folder: Path) -> list[Path]:
    """A package is taken whole, which covers its relative imports."""
    top = folder / name.partition(".")[0]
    return list(filter(Path.is_file, [top.with_suffix(".py"), *top.glob("**/*.py")]))


def _imported(file: Path) -> Iterator[str]:
    # A file that cannot be parsed is reported if it is ever imported.
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(syntax.module(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module
