"""A transformers model: with its weights, or as an outline that tells its shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from gpuflow.engines import libraries
from gpuflow.engines.modules.source import Repository, Source, read_json
from gpuflow.errors import GpuflowError, SpecError, suggest


@contextlib.contextmanager
def library(name: str, what: str) -> Iterator[Any]:
    """transformers, without its reports and progress bars, and with its errors in one line."""
    transformers = libraries.require("transformers", f"loading {name}")
    log = transformers.utils.logging
    level, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(log.CRITICAL)
    log.disable_progress_bar()
    try:
        yield transformers
    except (GpuflowError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        raise SpecError(
            f"transformers {transformers.__version__} cannot read {what} of {name}: {reason}"
        ) from error
    finally:
        log.set_verbosity(level)
        if has_bars:
            log.enable_progress_bar()


def read_config(source: Source) -> Any:
    with library(source.name, "the configuration") as transformers:
        kind = transformers.PreTrainedConfig.get_config_dict(source.folder)[0].get("model_type")
        if kind not in transformers.CONFIG_MAPPING:
            raise SpecError(
                f"{source.name} is of the type '{kind}', which transformers {transformers.__version__} "
                "does not know; pip install --upgrade transformers"
            )
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    if hasattr(config, "use_cache"):  # a cache is no tensor
        config.use_cache = False
    return config


def class_of(source: Source, config: Any) -> Any:
    with library(source.name, "the class") as transformers:
        name = source.options.get("class") or next(iter(config.architectures or ()), "AutoModel")
        found = getattr(transformers, name, None)
        if name.startswith("AutoModel") and found:
            if type(config) not in found._model_mapping:
                raise SpecError(f"{name} has no class for {source.name}, whose type is '{config.model_type}'")
            found = transformers.models.auto.auto_factory._get_model_class(config, found._model_mapping)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            hint = suggest(name, dir(transformers)) or "; name one with the option 'class'"
            raise SpecError(f"transformers {transformers.__version__} has no model class '{name}'{hint}")
    return found


def dtype_of(source: Source, config: Any) -> Any:
    """By default the model's own, which old configurations leave to the weights."""
    if name := source.options.get("dtype"):
        return getattr(torch, name)
    if config.dtype:
        return config.dtype
    with library(source.name, "the weights") as transformers:
        first = next(it for it in source.files if it.suffix == ".safetensors")
        stored = transformers.modeling_utils.load_state_dict(str(first), map_location="meta")
        return next(it.dtype for it in stored.values() if it.is_floating_point())


def load(source: Source, config: Any, dtype: Any) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its files lack."""
    kind = class_of(source, config)
    if (source.folder / "adapter_config.json").exists():
        raise SpecError(f"{source.name} has an adapter; merge it, and write the model with save_pretrained")
    with library(source.name, "the weights"):
        model, report = kind.from_pretrained(
            source.folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    for name, stored, wanted in report["mismatched_keys"]:
        raise SpecError(
            f"'{name}' of {source.name} is {list(stored)}, but its config.json makes it {list(wanted)}"
        )
    return model, set(report["missing_keys"])


def outline(source: Source, config: Any, dtype: Any) -> Any:
    kind = class_of(source, config)
    with library(source.name, "the configuration"), torch.device("meta"):
        return kind._from_config(config, dtype=dtype).eval()


def tokenizer(repository: Repository, files: Sequence[Path]) -> Any:
    if any("auto_map" in read_json(it) for it in files if it.name == "tokenizer_config.json"):
        raise SpecError(f"the tokenizer of {repository.shown} is the repository's own code, which never runs")
    with library(repository.name, "the tokenizer") as transformers:
        found = transformers.AutoTokenizer.from_pretrained(repository.folder, trust_remote_code=False)
    if not hasattr(found, "backend_tokenizer"):
        raise SpecError(f"the {type(found).__name__} of {repository.shown} cannot be made a tokenizer.json")
    return found
