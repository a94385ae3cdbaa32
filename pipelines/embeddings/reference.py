"""One sentence at a time, on the host, with no padding."""

import functools
from pathlib import Path

import numpy as np
import onnxruntime


@functools.cache
def session(model):
    if model.startswith("hf://"):
        from huggingface_hub import hf_hub_download

        owner, repository, file = model.removeprefix("hf://").split("/", 2)
        repository, _, revision = repository.partition("@")
        model = hf_hub_download(f"{owner}/{repository}", file, revision=revision or None)
    path = Path(__file__).parent / Path(model).expanduser()
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def embedding(text, mask, types, model):
    real = {"input_ids": text[None], "attention_mask": mask[None], "token_type_ids": types[None]}
    (hidden,) = session(model).run(["last_hidden_state"], real)
    mean = hidden[0].mean(axis=0, dtype=np.float64)
    return mean / np.linalg.norm(mean)
