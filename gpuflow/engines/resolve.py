"""Where a model's files are, and of what kind."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path
from typing import Literal, TypeAlias

from gpuflow.engines import libraries
from gpuflow.errors import SpecError, suggest

Format: TypeAlias = Literal["onnx", "serialized", "pt2"]

_FORMATS: dict[str, Format] = {
    ".onnx": "onnx", ".engine": "serialized", ".plan": "serialized", ".trt": "serialized", ".pt2": "pt2",
}  # fmt: skip
_HUB = "hf://"
_LFS_POINTER = b"version https://git-lfs"


def format_of(path: Path) -> Format:
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        weights_only = suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
        remedy = "; export it with torch.export.save or torch.onnx.export" if weights_only else ""
        raise SpecError(f"'{path.name}' is not a kind of model that runs: use {', '.join(_FORMATS)}{remedy}")
    return _FORMATS[suffix]


def locate(model: str, folder: Path) -> Path:
    """The file that ``model`` names. Links are kept: a hub file's suffix and neighbours are the link's."""
    format_of(Path(model))
    if model.startswith(_HUB):
        return _download(model)
    if "://" in model:
        raise SpecError(f"cannot fetch '{model}': give a file, or hf://OWNER/REPO/FILE")
    path = (folder / os.path.expanduser(model)).absolute()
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
    parts = model.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise SpecError(f"'{model}' does not name a file: write hf://OWNER/REPO/FILE")
    owner, repository, name = parts
    repository, _, revision = repository.partition("@")
    hub = libraries.require("huggingface_hub", f"fetching {model}")

    def fetch(file: str) -> Path:
        try:
            return Path(hub.hf_hub_download(f"{owner}/{repository}", file, revision=revision or None))
        except Exception as error:  # the hub's errors share no base with those of its HTTP client
            reason = " ".join(str(error).split())
            raise SpecError(
                f"cannot fetch '{file}' from {owner}/{repository}: check the name and the network, and "
                f"for a private model `hf auth login` ({reason})"
            ) from error

    path = fetch(name)
    for external in _external_files(path):
        fetch(posixpath.normpath(posixpath.join(posixpath.dirname(name), external)))
    return path
