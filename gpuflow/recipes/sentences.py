"""Follows the modules of a sentence-transformers repository, and writes each as statements."""

from __future__ import annotations

import functools
import json
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gpuflow.engines import tokenizers
from gpuflow.engines.modules import pretrained
from gpuflow.engines.modules.source import CONFIG, Repository, Source, read_json
from gpuflow.errors import SpecError
from gpuflow.recipes import texts
from gpuflow.recipes.modules import MODEL_SETTINGS, TRANSFORMER_SETTINGS, WEIGHTS, listed_modules

#: In the order in which the older settings join them.
_POOLING = {
    "cls": ("cls_token", "float32(hidden[:, {first}])"),
    "max": ("max_tokens", "where(real, float32(hidden), -inf).max(1)"),
    "mean": ("mean_tokens", "sum(float32(hidden), 1, where=real) / maximum(tokens, 1)"),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        "sum(float32(hidden), 1, where=real) / sqrt(maximum(tokens, 1))",
    ),
    "weightedmean": (
        "weightedmean_tokens",
        "sum(hidden * float32(arange(1, length + 1))[:, None], 1, where=real)"
        " / maximum(sum(real * float32(arange(1, length + 1))[:, None], 1), 1)",
    ),
    "lasttoken": (
        "lasttoken",
        "float32(take_along_axis(hidden, maximum(sum(mask, 1) - 1, 0)[:, None, None], 1)[:, 0])",
    ),
}
_ACTIVATIONS = {
    "Identity": "{}",
    "Tanh": "tanh({})",
    "ReLU": "maximum({}, 0)",
    "Sigmoid": "sigmoid({})",
}
#: Settings with the only value that is matched, besides an empty one.
_USUAL = {
    kind: {
        "transformer_task": task,
        "module_output_name": name,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
    }
    for kind, task, name, output in (
        ("SentenceTransformer", "feature-extraction", "token_embeddings", "last_hidden_state"),
        ("CrossEncoder", "sequence-classification", "scores", "logits"),
    )
}
_UNDERSTOOD = ("max_seq_length", "do_lower_case", "unpad_inputs")


def classifier(repository: Repository, config: Any, model: Any) -> dict[str, Any]:
    """With the settings of a CrossEncoder, if it was saved as one."""
    if not (modules := listed_modules(repository)):
        return texts.described(repository, config, model) | {"prompt": ""}
    if modules != [("Transformer", "")]:
        names = ", ".join(kind for kind, _ in modules)
        raise _refusal(repository, f"it is a classifier, and its modules are {names}, not one Transformer")
    own, whole = _followed(repository, "CrossEncoder")
    return _with_prompt(_tokenising(repository, config, model, own), whole)


def described(repository: Repository, config: Any) -> dict[str, Any]:
    refusal, modules = functools.partial(_refusal, repository), listed_modules(repository)
    own, whole = _followed(repository, "SentenceTransformer")
    names = [kind for kind, _ in modules]
    for name in (it for it in names if it not in ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")):
        raise refusal(f"it has the module {name}")
    if modules[:1] != [("Transformer", "")] or names[1:2] != ["Pooling"] or {*names[2:]} & {*names[:2]}:
        raise refusal(f"its modules are {', '.join(names)}, and not one Transformer and one Pooling first")
    name = next(iter(config.architectures or ()), "")
    if config.is_encoder_decoder and not name.endswith("EncoderModel"):
        raise refusal(f"its {name} has a decoder")
    name = name if name.endswith("EncoderModel") else "AutoModel"
    model = pretrained.class_of(
        Source(repository.name, repository.folder, (), options={"class": name}), config
    )

    values = _tokenising(repository, config, model, own)
    pooling = _settings(repository, posixpath.join(modules[1][1], CONFIG))
    prompt, first = _default_prompt(whole), 0
    if pooling.get("include_prompt", True):
        values = _with_prompt(values, whole)
    else:  # the statements depend on its length, so it is no param
        if "{" in prompt:
            raise refusal("its prompt has braces")
        values["prompt"], first = "", _prompt_length(repository, prompt)
        values["tokenizer"] += f", prefix: {json.dumps(prompt, ensure_ascii=False)}" * bool(prompt)
    weights: dict[str, str] = {}
    try:
        steps = list(_pooled(pooling, first))
        for kind, folder in modules[2:]:
            settings = _settings(repository, posixpath.join(folder, CONFIG))
            if any(
                settings.get(f"module_{it}_name") not in (None, "sentence_embedding")
                for it in ("input", "output")
            ):
                raise ValueError(f"its {kind} works on something other than the pooled vector")
            if kind == "Dense":
                steps.append(_dense(repository, folder, settings, weights))
            elif kind == "Normalize":
                steps.append("vector = vector / maximum(sqrt(sum(vector ** 2, 1, keepdims=True)), 1e-12)")
    except ValueError as problem:
        raise refusal(str(problem)) from None
    steps.append(
        f"embedding = vector[:, :{int(most)}]"
        if (most := whole.get("truncate_dim"))
        else "embedding = vector"
    )
    return values | {"class": name, "steps": "\n".join(f"      {it}" for it in steps), "weights": weights}


def _refusal(repository: Repository, why: str) -> SpecError:
    return SpecError(
        f"{repository.shown} cannot be matched, as {why}; run its model from an `infer` node in a "
        "pipeline of your own"
    )


def _followed(repository: Repository, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of its Transformer, and of the whole."""
    own, whole = (_settings(repository, *it) for it in (TRANSFORMER_SETTINGS, [MODEL_SETTINGS]))
    if (found := whole.get("model_type", kind)) != kind:
        raise _refusal(repository, f"it is a {found}")
    for key, value in own.items():
        if value and key not in _UNDERSTOOD and value != _USUAL[kind].get(key):
            raise _refusal(repository, f"its Transformer has the setting '{key}'")
    return own, whole


def _tokenising(repository: Repository, config: Any, model: Any, own: Mapping[str, Any]) -> dict[str, Any]:
    values = texts.described(repository, config, model, own.get("max_seq_length"))
    values["tokenizer"] += ", lowercase: true" * bool(own.get("do_lower_case"))
    return values


def _default_prompt(whole: Mapping[str, Any]) -> str:
    return (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""


def _with_prompt(values: Mapping[str, Any], whole: Mapping[str, Any]) -> dict[str, Any]:
    prompt, known = _default_prompt(whole), (whole.get("prompts") or {}).values()
    others = " or ".join(dict.fromkeys(json.dumps(it) for it in known if it and it != prompt))
    remark = f"goes before each text{f'; the model also knows {others}' * bool(others)}"
    return {
        **values,
        "prompt": f"  prompt: {json.dumps(prompt, ensure_ascii=False)} # {remark}\n",
        "tokenizer": values["tokenizer"] + ', prefix: "{prompt}"',
    }


def _settings(repository: Repository, *names: str) -> dict[str, Any]:
    """From the first of these files that is there."""
    found: Path | None = next(filter(None, map(repository.find, names)), None)
    return read_json(found) if found else {}


def _prompt_length(repository: Repository, prompt: str) -> int:
    if not prompt:
        return 0
    tokenizer = pretrained.tokenizer(repository, tokenizers.files_of(repository))
    ids = tokenizer(prompt)["input_ids"]
    return len(ids) - (ids[-1] in tokenizer.all_special_ids)


def _pooled(settings: Mapping[str, Any], first: int) -> Iterator[str]:
    """``first`` is the first token that counts."""
    modes = settings.get("pooling_mode") or [
        mode for mode, (flag, _) in _POOLING.items() if settings.get(f"pooling_mode_{flag}")
    ]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    for mode in (it for it in modes if it not in _POOLING):
        raise ValueError(f"it pools by '{mode}'")
    parts = [_POOLING[it][1].format(first=first) for it in modes]
    if any("real" in it for it in parts):
        yield f"real = (mask != 0)[..., None]{f' & (arange(length) >= {first})[:, None]' * bool(first)}"
    if any("tokens" in it for it in parts):
        yield "tokens = float32(sum(real, 1))"
    yield f"vector = {parts[0]}" if len(parts) == 1 else f"vector = concatenate([{', '.join(parts)}], 1)"


def _dense(repository: Repository, folder: str, settings: Mapping[str, Any], weights: dict[str, str]) -> str:
    """Adds the arrays that it needs to ``weights``, each as ``FILE:KEY``."""
    if not repository.find(file := posixpath.join(folder, WEIGHTS)):
        raise ValueError(f"its Dense has no {file}, and gpuflow never unpickles weights")
    activation = settings.get("activation_function", "torch.nn.Tanh")
    if not (activation.startswith("torch.nn.") and (form := _ACTIVATIONS.get(activation.rpartition(".")[2]))):
        raise ValueError(f"its Dense has the activation {activation}")

    number = 1 + sum(it.startswith("weight") for it in weights)

    def array(key: str) -> str:
        weights[name := f"{key.removeprefix('linear.').partition('.')[0]}_{number}"] = f"{file}:{key}"
        return name

    # As a sum, it needs no cuBLAS.
    result = f"sum(vector[:, None] * {array('linear.weight')}, -1)"
    result = form.format(f"{result} + {array('linear.bias')}" if settings.get("bias", True) else result)
    if settings.get("use_residual"):
        is_square = settings.get("in_features") == settings.get("out_features")
        result += " + vector" if is_square else f" + sum(vector[:, None] * {array('residual.weight')}, -1)"
    return f"vector = {result}"
