"""Where a model's files are, and of what kind."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from gpuflow.engines import hub, libraries
from gpuflow.engines.modules.source import Repository, Source
from gpuflow.engines.options import OF_MODULES
from gpuflow.engines.python.functions import check_function, function_file
from gpuflow.errors import SpecError, suggest

Format: TypeAlias = Literal["onnx", "serialized", "pt2", "transformers", "function"]

_FORMATS: dict[str, Format] = {
    ".onnx": "onnx", ".engine": "serialized", ".plan": "serialized", ".trt": "serialized", ".pt2": "pt2",
}  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"


class Located(NamedTuple):
    path: Path
    source: Source | None = None

    @property
    def name(self) -> str:
        return self.source.name if self.source else self.path.name

    @property
    def format(self) -> Format:
        if self.source:
            return "function" if self.source.function else "transformers"
        return format_of(self.path)

    def files(self) -> list[Path]:
        return list(self.source.files) if self.source else model_files(self.path)


def is_repository(name: str, folder: Path) -> bool:
    """Whether it names a whole model, on the hub or in a folder."""
    if name.startswith(hub.PREFIX):
        return not hub.parse(name).file and Path(name).suffix.lower() not in _FORMATS
    return os.path.isdir(folder / os.path.expanduser(name))


def resolve(model: str, folder: Path, options: Mapping[str, Any]) -> Located:
    if is_repository(model, folder):
        libraries.require_transformers(f"the model {model}")
        source = Repository(model, folder).source("class" in options)
    elif ":" in model and "://" not in model and Path(model).suffix.lower() not in _FORMATS:
        check_function(model, folder)
        # Its arguments may name files of weights.
        given = options["args"].values() if isinstance(options.get("args"), Mapping) else ()
        named = ((it / text).absolute() for text in given if isinstance(text, str) for it in (folder, Path()))
        files = filter(os.path.isfile, filter(None, (function_file(model, folder), *named)))
        source = Source(model, folder, tuple(dict.fromkeys(files)), model)
    else:
        return Located(locate(model, folder))
    known = OF_MODULES[Located(folder, source).format]
    return Located(source.folder, replace(source, options={it: options[it] for it in known if it in options}))


def format_of(path: Path) -> Format:
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        remedy = ", a folder from save_pretrained, or hf://OWNER/REPO"
        if suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".bin"):
            remedy += (
                '; for weights, name a function that builds the module, "net.py:build", '
                "or export it with torch.export.save"
            )
        raise SpecError(f"'{path.name}' is not a kind of model that runs: use {', '.join(_FORMATS)}{remedy}")
    return _FORMATS[suffix]


def locate(model: str, folder: Path) -> Path:
    """The file that ``model`` names. Links are kept: a hub file's suffix and neighbours are the link's."""
    path = (folder / os.path.expanduser(model)).absolute()
    if not (path.suffix or "://" in model or os.path.exists(path)):
        on_hub = f"; for one on the hub, write hf://{model}" * (model.count("/") == 1)
        raise SpecError(f"there is no folder {path}{export_hint(path) or on_hub}")
    format_of(path)
    if model.startswith(hub.PREFIX):
        return _download(model)
    if "://" in model:
        raise SpecError(f"cannot fetch '{model}': give a file, a folder, or hf://OWNER/REPO")
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        models = sorted(file.name for file in path.parent.glob("*") if file.suffix in _FORMATS)
        hint = export_hint(path) or suggest(path.name, models)
        raise SpecError(f"the model '{model}' is not in {path.parent}{hint}") from None
    except OSError as error:
        raise SpecError(f"cannot read the model {path}: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise SpecError(f"{path} is a Git LFS pointer, not the model: run `git lfs pull`")
    if not start:
        raise SpecError(f"the model {path} is empty: export or download it again")
    return path


def model_files(path: Path) -> list[Path]:
    """The model, then the files that hold its weights."""
    files = [path, *(path.parent / name for name in _external_files(path))]
    for file in files[1:]:
        if not file.is_file():
            raise SpecError(f"{path.name} keeps weights in {file}, which is missing: copy it with the model")
    return files


def _external_files(path: Path) -> list[str]:
    if format_of(path) != "onnx":
        return []
    libraries.require("onnx", f"reading {path.name}")
    from gpuflow.engines.onnx import reading

    return reading.external_files(path)


def export_hint(missing: Path) -> str:
    """The tail of a message, where a script beside the file may not have been run yet."""
    script = missing.parent / "export.py"
    return f"; if export.py writes it, run that first: python {script}" if os.path.isfile(script) else ""


def _download(model: str) -> Path:
    address, path = hub.parse(model), hub.fetch(model)
    for external in _external_files(path):
        address.fetch(posixpath.normpath(posixpath.join(posixpath.dirname(address.file), external)))
    return path
