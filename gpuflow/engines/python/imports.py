"""The user's Python files that a pipeline may come to run, found without running any."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path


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


def _module_files(name: str, folder: Path) -> list[Path]:
    """A package is taken whole, which covers its relative imports."""
    top = folder / name.partition(".")[0]
    return list(filter(Path.is_file, [top.with_suffix(".py"), *top.glob("**/*.py")]))


def _imported(file: Path) -> Iterator[str]:
    # A file that cannot be parsed is reported if it is ever imported.
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module
