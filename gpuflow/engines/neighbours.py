"""Imports of the Python files beside a user's own. Each folder sees its own, as they are now."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from gpuflow import cache

_LOCK = threading.RLock()


class Folder:
    """The modules that have been run from one folder. While it is entered, it is their finder."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._modules: dict[str, ModuleType] = {}
        #: Each imported file, as it was when it ran.
        self._sources: dict[str, bytes] = {}
        self._found: set[str] = set()

    def run_file(self, path: Path, text: bytes) -> ModuleType:
        """Under a name that no other file has. It is run again only after a change."""
        name = f"gpuflow_user_{cache.digest(str(path), text)[:16]}"
        if name in sys.modules:
            return sys.modules[name]
        module = ModuleType(name)
        module.__spec__ = importlib.util.spec_from_file_location(name, path)
        module.__file__ = str(path)
        # Dataclasses, pickle and Triton look a module up by name, also while it is being run.
        sys.modules[name] = module
        self._found.add(name)
        try:
            exec(compile(text, str(path), "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
        return module

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        packages = name.split(".")[:-1]
        places = list(spec.submodule_search_locations or [spec.origin or ""])
        if {os.path.dirname(place) for place in places} == {os.path.join(self._path, *packages)}:
            self._found.add(name)
            if spec.submodule_search_locations:  # a bare folder's would follow sys.path to a namesake
                spec.submodule_search_locations = places
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _FromSource(name, spec.loader.path, self._sources)
        return spec

    def _hide(self) -> dict[str, ModuleType]:
        if self._path in sys.path:  # the program itself imports from here, and may hold these
            return {}
        return {
            name: sys.modules.pop(name) for name, it in self._modules.items() if sys.modules.get(name) is it
        }

    def _forget_if_edited(self) -> None:
        """All at once, as each may hold on to the others."""
        with contextlib.suppress(OSError):
            if all(Path(file).read_bytes() == text for file, text in self._sources.items()):
                return
        for name, module in self._modules.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
        self._modules.clear()
        self._sources.clear()


class _FromSource(SourceFileLoader):
    """Cached bytecode would miss an edit that keeps the size, within one second."""

    def __init__(self, name: str, path: str, sources: dict[str, bytes]) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_code(self, fullname: str) -> CodeType:
        text = self._sources[self.path] = self.get_data(self.path)
        return compile(text, self.path, "exec", dont_inherit=True)


@functools.cache
def _folders() -> dict[str, Folder]:
    return {}


@contextlib.contextmanager
def importing_from(path: Path) -> Iterator[Folder]:
    """Lets a file import its neighbours. They come last, so that none hides an installed package."""
    entry = str(path.resolve())
    with _LOCK, contextlib.ExitStack() as cleanup:
        folder = _folders().setdefault(entry, Folder(entry))
        folder._forget_if_edited()
        hidden = {name: it for other in _folders().values() for name, it in other._hide().items()}
        _show(folder._modules)
        cleanup.callback(_show, {name: it for name, it in hidden.items() if name not in folder._modules})
        if entry not in sys.path:
            sys.path.append(entry)
            cleanup.callback(sys.path.remove, entry)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), folder)
        cleanup.callback(sys.meta_path.remove, folder)
        importlib.invalidate_caches()
        try:
            yield folder
        finally:
            folder._modules.update({name: sys.modules[name] for name in folder._found if name in sys.modules})
            folder._found.clear()


def _show(modules: dict[str, ModuleType]) -> None:
    """Each package comes whole, and only if its name is free."""
    sys.modules.update(
        {name: it for name, it in modules.items() if name.partition(".")[0] not in sys.modules}
    )
