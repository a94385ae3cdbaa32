"""The files in which a sentence-transformers repository describes its modules."""

from __future__ import annotations

import json
import posixpath
from pathlib import Path

from gpuflow.engines.modules.source import CONFIG, Repository
from gpuflow.errors import SpecError

LIST, MODEL_SETTINGS, WEIGHTS = "modules.json", "config_sentence_transformers.json", "model.safetensors"
TRANSFORMER_SETTINGS = [
    f"sentence_{it}_config.json"
    for it in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]


def listed_modules(repository: Repository) -> list[tuple[str, str]]:
    """The kind and the folder of each. One that is not the library's own keeps its full name."""
    if not (path := repository.find(LIST)):
        return []
    try:
        modules = [(str(it["type"]), str(it["path"])) for it in json.loads(path.read_bytes())]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SpecError(f"cannot read {path} as a list of modules: {error!r}") from None
    for _, folder in modules:
        if posixpath.isabs(folder) or ".." in folder.split("/") or any(it in folder for it in "{:"):
            raise SpecError(f"{path} names the folder '{folder}', which is none of the model's own")
    return [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)
        for kind, folder in modules
    ]


def files_of(repository: Repository) -> list[Path]:
    if not (modules := listed_modules(repository)):
        return []
    own = next(filter(None, map(repository.find, TRANSFORMER_SETTINGS)), None)
    names = [LIST, MODEL_SETTINGS, *(posixpath.join(folder, CONFIG) for _, folder in modules if folder)]
    names += (posixpath.join(folder, WEIGHTS) for kind, folder in modules if kind == "Dense")
    return list(filter(None, [own, *map(repository.find, names)]))
