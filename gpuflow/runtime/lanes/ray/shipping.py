"""A pipeline with all its files, for a machine that does not have them.

The files keep their absolute paths, below a new root, so that ``..``, links and includes lead where they did.
"""

from __future__ import annotations

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuflow import cache, ops
from gpuflow.data.atomic import PendingFile
from gpuflow.engines.modules.source import CONFIG
from gpuflow.engines.python.imports import python_files
from gpuflow.errors import Location, RunError, SpecError, notice
from gpuflow.runtime import tuned
from gpuflow.runtime.definition import Definition
from gpuflow.spec.cursor import Cursor

_ROOT = Path("/")


@dataclass(frozen=True)
class Shipment:
    document: Cursor
    path: Path | None
    folder: Path
    overrides: dict[str, Any]
    dumps: tuple[str, ...]
    #: The sender's current folder, to which the document's locations are relative.
    current: Path
    #: The sender's, which ``~`` stands for.
    home: str
    # These three hold real paths.
    files: dict[Path, bytes]
    folders: set[Path]
    links: dict[Path, Path]

    def unpack(self) -> Path:
        """The root below which the files now are: ``/`` on a machine that has the same ones already."""
        if self._is_at(_ROOT):
            return _ROOT
        key = cache.digest(*self.files, *self.files.values(), sorted(self.links.items()))
        root = cache.directory().resolve() / "shipped" / key[:32]
        try:
            self._write(root)
        except OSError as error:
            root = Path(tempfile.mkdtemp(prefix="gpuflow-")).resolve()
            notice(f"a worker cannot write its cache ({error.strerror}), and keeps the pipeline in {root}")
            self._write(root)
        return root

    def load(self, root: Path, target: ops.Target) -> Definition:
        """Changes the current folder, so it is for a process that does nothing else."""
        os.chdir(_below(root, self.current))
        document = Cursor(self._rerooted(self.document.value, root), self.document.file)
        path = self.path and _below(root, self.path)
        overrides = self._rerooted(self.overrides, root)
        pipeline = Definition.of_document(
            document, path, _below(root, self.folder), overrides, target, self.dumps
        )
        for used in map(Path.resolve, pipeline.program.files):
            if used in self.files and root != _ROOT and not _holds(used, self.files[used]):
                raise RunError("a worker has another file here; use a relative path", Location(str(used)))
        return pipeline

    def _is_at(self, root: Path) -> bool:
        return (
            all(_below(root, folder).is_dir() for folder in self.folders)
            and all(_below(root, link).resolve() == _below(root, to) for link, to in self.links.items())
            and all(_holds(_below(root, path), data) for path, data in self.files.items())
        )

    def _write(self, root: Path) -> None:
        """Workers on one machine do this together."""
        for folder in self.folders:
            _below(root, folder).mkdir(parents=True, exist_ok=True)
        for link, target in self.links.items():
            with contextlib.suppress(FileExistsError):
                _below(root, link).symlink_to(_below(root, target))
        for path, data in self.files.items():
            if not _holds(_below(root, path), data):
                with contextlib.closing(PendingFile(_below(root, path))) as pending:
                    pending.file.write(data)
                    pending.publish()

    def _is_model(self, folder: Path) -> bool:
        return self.links.get(config := folder / CONFIG, config) in self.files

    def _rerooted(self, value: Any, root: Path) -> Any:
        """With the absolute paths of shipped files moved below ``root``. Containers keep their places."""
        if isinstance(value, dict | list):
            value = copy.copy(value)
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                value[key] = self._rerooted(value[key], root)
        elif isinstance(value, str) and value.startswith(("/", "~/")):
            text = self.home + value[1:] if value[0] == "~" else value
            for path in (text, text.rpartition(":")[0]):
                real = _below(_ROOT, os.path.realpath(_below(root, path)), root)
                if path and (real in self.files or self._is_model(real)):
                    return str(_below(root, text))
        return value


def pack(pipeline: Definition) -> Shipment:
    program = pipeline.program
    named = [*program.files, *_python_files(program), *_engine_files(program)]
    if pipeline.path:
        named += [pipeline.path, *filter(Path.is_file, [tuned.file_for(pipeline.path)])]
    try:
        files = {path.resolve(): path.read_bytes() for path in named}
    except OSError as error:
        raise SpecError(f"cannot read {error.filename} to send it to the workers: {error.strerror}") from None
    places = [Path.cwd(), pipeline.folder, *(path.parent for path in (*named, *files))]
    places += [folder for op in program.find_with_setup(ops.Launch) for folder in op.module.source.include]
    folders = {folder.resolve() for place in places for folder in (place, *place.parents)}
    folders |= {parent for folder in folders for parent in folder.parents}
    links = dict(_links(folders, {*folders, *files}))
    where = pipeline.document, pipeline.path, pipeline.folder
    return Shipment(
        *where, pipeline.overrides, pipeline.dumps, Path.cwd(), os.path.expanduser("~"), files, folders, links
    )


def _below(root: Path, path: Path | str, old_root: Path = _ROOT) -> Path:
    path = Path(path)
    return root / path.relative_to(old_root) if path.is_relative_to(old_root) else path


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.stat().st_size == len(data) and path.read_bytes() == data
    except OSError:
        return False


def _links(folders: Iterable[Path], targets: set[Path]) -> Iterator[tuple[Path, Path]]:
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink() and (target := Path(os.path.realpath(entry))) in targets:
                    yield Path(entry), target


def _engine_files(program: ops.Program) -> Iterator[Path]:
    """Plugins and other files that an engine's options name."""
    for op in program.find_with_setup(ops.Infer):
        folder = op.request.folder or program.folder
        for option in op.request.options.values():
            for value in option if isinstance(option, list | tuple) else [option]:
                if isinstance(value, str) and os.path.isfile(folder / value):
                    yield folder / value


def _python_files(program: ops.Program) -> set[Path]:
    """The user's modules beside the pipeline, and whatever they import from beside themselves."""
    references = program.functions()
    checks = (name for it in program.expect.values() for name in (it.reference, it.compare))
    references += ((name, program.folder) for name in checks if name)
    return python_files(program.files, references)
