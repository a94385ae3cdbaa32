"""Fills a template in. What transformers says of a model is cached, so a second time imports nothing."""

from __future__ import annotations

import json
import os
from pathlib import Path
from string import Template

from gpuflow import cache
from gpuflow.driver.device import why_no_gpu
from gpuflow.engines import hub, libraries
from gpuflow.engines.modules.source import CONFIG, GENERATION, Repository
from gpuflow.errors import SpecError, working
from gpuflow.recipes import modules

_HERE = Path(__file__).parent
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def is_model(name: str, folder: Path) -> bool:
    """Whether what stands for a pipeline is a repository, or a folder from ``save_pretrained``."""
    if name.startswith(hub.PREFIX):
        return True
    return os.path.isfile(folder / os.path.expanduser(name) / CONFIG)


def text_of(model: str, folder: Path, home: Path | None = None) -> str:
    """The model's pipeline. Kept in ``home``, it names a folder by a relative path."""
    if model.startswith(hub.PREFIX) and hub.parse(model).file:
        raise SpecError(f"{model} is a file; name the repository, as in {hub.parse(model)}")
    libraries.require_transformers(f"the model {model}")
    repository = Repository(model, folder)
    repository.refuse_custom_code()
    processor = list(filter(None, map(repository.find, _PROCESSOR_FILES)))
    is_whisper = repository.config.get("model_type") == "whisper"
    wanted = [GENERATION] if is_whisper else [] if processor else ["tokenizer_config.json"]
    others = filter(None, map(repository.find, (CONFIG, *wanted)))
    settings = [*processor, *others, *(() if processor else modules.files_of(repository))]

    def read() -> bytes:
        with working(f"reading {repository.name}"):
            from gpuflow.recipes import reading

            return json.dumps(reading.read(repository, processor)).encode()

    sources = map(cache.remembered_digest, (*settings, *sorted(_HERE.glob("*.py"))))
    key = cache.digest(libraries.version("transformers"), libraries.version("torch"), *sources)
    kind, values = json.loads(cache.cached("recipes", key, read))
    place = repository.shown
    if home and not place.startswith(hub.PREFIX):
        place = os.path.relpath(repository.folder.resolve(), home.resolve())
    if "{" in place:
        raise SpecError(f"a pipeline would take the braces in {place} for an expression; rename the folder")
    quoted = {"name": repository.name, "model": place, "names": values.pop("names", f"{place}/{CONFIG}")}
    values |= {name: json.dumps(it, ensure_ascii=False) for name, it in quoted.items()}
    # The CPU computes a batch's padding too.
    on_gpu, on_cpu = (
        ("max(16384 // length, 1)", "max(512 // length, 1)")
        if "lengths" in values
        else values.get("batches", (64, 4))
    )
    form = '{{expr: "{}"}}' if "lengths" in values else "{}"
    values["batch"] = (
        f"{form.format(on_cpu)} # on a GPU, take {on_gpu}" if why_no_gpu() else form.format(on_gpu)
    )
    # In half precision, the CPU would widen all of a decoder's cache at each step.
    values["dtype"] = "float32 # on a GPU, take float16" if why_no_gpu() else "float16 # or bfloat16, float32"
    files = {name: f"{place}/{it}" for name, it in values.get("weights", {}).items()}
    values["weights"] = "".join(
        f"  - {{allocate: {name}, dtype: float32, init: {{file: {json.dumps(it, ensure_ascii=False)}}}}}\n"
        for name, it in files.items()
    )
    return Template((_HERE / f"{kind}.yaml").read_text()).substitute(values)


def file_of(model: str, folder: Path) -> Path:
    """In the cache, where it is a pipeline's file like any other: ``tune`` keeps its settings beside it."""
    text = text_of(model, folder).encode()

    def write(home: Path) -> None:
        (home / "pipeline.yaml").write_bytes(text)

    return cache.folder("recipes", cache.digest(text), write) / "pipeline.yaml"
