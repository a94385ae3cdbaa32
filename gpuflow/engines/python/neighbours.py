"""Imports of the Python files beside a user's own. Each folder sees its own, as they are now."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from gpuflow import cache
from gpuflow.engines.python.imports import is_installed

_LOCK = threading.RLock()
#: A folder with no Python among so many of its files is one of data.
_LOOKED_AT = 256


class Folder:
    """The modules that have been run from one folder. While it is entered, it is their finder."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._modules: dict[str, ModuleType] = {}
        #: Each imported file, as it was when it ran.
        self._sources: dict[str, bytes] = {}
        self._found: set[str] = set()
        #: The names of its modules and packages.
        self._beside: set[str] = set()
        self._entered = False
        #: While it is entered: the names that stand for another module in the program.
        self._contested: set[str] = set()
        #: With these, an ``import`` inside a function still finds this folder's module, and no other's.
        self._builtins = {**vars(builtins), "__import__": self._import}

    def run_file(self, path: Path, text: bytes) -> ModuleType:
        """Under a name that no other file has. It is run again only after a change."""
        name = f"gpuflow_user_{cache.digest(str(path), text)[:16]}"
        if name in sys.modules:
            return sys.modules[name]
        module = ModuleType(name)
        module.__spec__ = importlib.util.spec_from_file_location(name, path)
        module.__file__ = str(path)
        module.__dict__["__builtins__"] = self._builtins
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
        spec = PathFinder.find_spec(name, [self._path] if name in self._contested else path, target)
        if spec is None:
            return None
        packages = name.split(".")[:-1]
        places = list(spec.submodule_search_locations or [spec.origin or ""])
        if {os.path.dirname(place) for place in places} == {os.path.join(self._path, *packages)}:
            self._found.add(name)
            if spec.submodule_search_locations:  # a bare folder's would follow sys.path to a namesake
                spec.submodule_search_locations = places
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _FromSource(name, spec.loader.path, self._sources, self._builtins)
        return spec

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Its modules come before the program's own, but none hides an installed package."""
        with _LOCK, contextlib.ExitStack() as cleanup:
            hidden = {name: it for other in _folders().values() for name, it in other._hide().items()}
            contested = self._contested_names()
            displaced = _pop_packages(contested)
            cleanup.callback(sys.modules.update, displaced)
            cleanup.callback(_pop_packages, contested)
            cleanup.callback(setattr, self, "_contested", self._contested)
            self._contested = contested
            _show(self._modules)
            cleanup.callback(_show, {name: it for name, it in hidden.items() if name not in self._modules})
            if self._path not in sys.path:
                sys.path.append(self._path)
                cleanup.callback(sys.path.remove, self._path)
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            cleanup.callback(sys.meta_path.remove, self)
            cleanup.callback(setattr, self, "_entered", self._entered)
            self._entered = True
            try:
                yield
            finally:
                self._modules.update({name: sys.modules[name] for name in self._found if name in sys.modules})
                self._found.clear()

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        package = name.partition(".")[0]
        theirs = any(package in it._modules for it in [*_folders().values()])
        installed = package in sys.modules and not theirs and package not in self._beside
        with contextlib.nullcontext() if self._entered or (installed and not level) else self.entered():
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _contested_names(self) -> set[str]:
        """The neighbours whose names the program has imported, or would, from a folder of its own."""
        elsewhere = [it for it in sys.path if os.path.realpath(it) != self._path]
        found = set()
        for name in self._beside:
            module = sys.modules.get(name)
            spec = getattr(module, "__spec__", None) if module else PathFinder.find_spec(name, elsewhere)
            places = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
            if module and not spec:  # the program has made it
                places = [getattr(module, "__file__", None) or name]
            if any(not is_installed(it) and not _lies_in(it, self._path, name) for it in places or ()):
                found.add(name)
        return found

    def look_around(self) -> None:
        with contextlib.suppress(OSError), os.scandir(self._path) as entries:
            names = (
                it.name.removesuffix(".py") for it in entries if it.name.endswith(".py") or _has_python(it)
            )
            self._beside = set(filter(str.isidentifier, names)) - {
                "__main__",
                "gpuflow",
                *sys.stdlib_module_names,
            }

    def _hide(self) -> dict[str, ModuleType]:
        if self._path in sys.path:  # the program itself imports from here, and may hold these
            return {}
        return {
            name: sys.modules.pop(name) for name, it in self._modules.items() if sys.modules.get(name) is it
        }

    def forget_if_edited(self) -> None:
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

    def __init__(self, name: str, path: str, sources: dict[str, bytes], built_in: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._sources, self._builtins = sources, built_in

    def get_code(self, fullname: str) -> CodeType:
        text = self._sources[self.path] = self.get_data(self.path)
        return compile(text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        module.__dict__["__builtins__"] = self._builtins
        super().exec_module(module)


@functools.cache
def _folders() -> dict[str, Folder]:
    return {}


@contextlib.contextmanager
def importing_from(path: Path) -> Iterator[Folder]:
    """Lets a file import its neighbours."""
    entry = str(path.resolve())
    with _LOCK:
        folder = _folders().setdefault(entry, Folder(entry))
        folder.forget_if_edited()
        folder.look_around()
        importlib.invalidate_caches()
        with folder.entered():
            yield folder


def _has_python(entry: os.DirEntry[str]) -> bool:
    with contextlib.suppress(OSError), os.scandir(entry) as inner:
        return any(it.name.endswith(".py") for it in itertools.islice(inner, _LOOKED_AT))
    return False


def _lies_in(place: str, folder: str, name: str) -> bool:
    found = Path(place).resolve()
    return found == Path(folder, f"{name}.py").resolve() or found.is_relative_to(Path(folder, name).resolve())


def _pop_packages(names: set[str]) -> dict[str, ModuleType]:
    return (
        {it: sys.modules.pop(it) for it in list(sys.modules) if it.partition(".")[0] in names}
        if names
        else {}
    )


def _show(modules: dict[str, ModuleType]) -> None:
    """Each package comes whole, and only if its name is free."""
    sys.modules.update(
        {name: it for name, it in modules.items() if name.partition(".")[0] not in sys.modules}
    )
