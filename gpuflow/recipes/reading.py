"""Which template a model takes, and the values for it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuflow.engines.modules import exporting, pretrained
from gpuflow.engines.modules.source import Repository, Source
from gpuflow.errors import SpecError
from gpuflow.recipes import modules, processors, sentences, speech
from gpuflow.tensor import DTYPES

_BEST = 5


def read(repository: Repository, processor_files: Sequence[Path]) -> tuple[str, dict[str, Any]]:
    source = Source(repository.name, repository.folder, (), options={"dtype": "float32"})
    config = pretrained.read_config(source)
    named = next(iter(config.architectures or ()), "")
    if modules.listed_modules(repository) and not named.endswith("ForSequenceClassification"):
        return "sentence_embedding", sentences.described(repository, config)
    kind = pretrained.class_of(source, config)
    if kind.__name__ == "WhisperForConditionalGeneration":
        return "whisper", speech.described(repository, config)
    if named.endswith("ForSequenceClassification") and kind.main_input_name == "input_ids":
        values = sentences.classifier(repository, config, kind)
        is_marked = repository.find(modules.LIST) or any(
            "sbert" in it or "sentence_t" in it for it in repository.config
        )
        if config.num_labels == 1 and (is_marked or config.problem_type != "regression"):
            return "reranking", values
        return "text_classification", values | _classes(repository, config)

    def refusal(why: str) -> SpecError:
        return SpecError(
            f"{repository.shown} is a {kind.__name__}, {why}; there are recipes for classifying and "
            "embedding images and texts, for reranking, and for Whisper. Any other model runs from "
            "an `infer` node in a pipeline of your own"
        )

    with pretrained.library(source.name, "the class") as transformers:
        auto = transformers.models.auto.modeling_auto
        classifies, is_bare = (
            kind.__name__ in _listed(names.get(config.model_type))
            for names in (auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, auto.MODEL_MAPPING_NAMES)
        )
    projects = kind.__name__.endswith("WithProjection")
    if not (classifies or ((is_bare or projects) and kind.main_input_name == "pixel_values")):
        lack = f" without sentence-transformers' {modules.LIST}" * (kind.main_input_name == "input_ids")
        raise refusal(f"which has no recipe{lack}")
    if getattr(config, "num_channels", 3) != 3:
        raise refusal("which takes no RGB pictures")
    values, (height, width) = processors.match(repository, processor_files)
    if classifies:
        return "image_classification", values | _classes(repository, config)
    try:
        outputs = exporting.trace(source, {"pixel_values": ((2, 3, height, width), DTYPES["float32"])})
    except SpecError:
        raise refusal("which takes more than a picture") from None
    values["pooled"] = "image_embeds" if projects else "pooler_output"
    if all(name != values["pooled"] for name, _, _ in outputs):
        raise refusal("which has no pooled output")
    return "image_embedding", values


def _listed(names: Any) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def _classes(repository: Repository, config: Any) -> dict[str, Any]:
    """The scores are those of transformers' ``pipeline``."""
    if config.problem_type == "regression":
        scores = "float32(logits)"
    elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
        scores = "sigmoid(float32(logits))"
    else:
        scores = "softmax(float32(logits))"
    values = {"scores": scores, "best": min(_BEST, config.num_labels)}
    if len(repository.config.get("id2label") or ()) != config.num_labels:
        return values | {"names": [config.id2label[number] for number in range(config.num_labels)]}
    return values
