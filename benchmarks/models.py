"""Models from the hub, from small JPEGs to JSON lines, against the models alone."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

import gpuflow
from benchmarks import files
from benchmarks.measure import Comparison, Timed, best, in_turns, repeated, seconds

MODELS = ("google/vit-base-patch16-224", "facebook/dinov2-small", "microsoft/resnet-50")
PHOTOS, BATCHES = 12_800, (64, 256)


def uncompiled() -> Iterator[Comparison]:
    return _against_the_model(False, "the model alone")


def compiled() -> Iterator[Comparison]:
    return _against_the_model(True, "the model alone, under a frozen `torch.compile`")


def _against_the_model(compiles: bool, baseline: str) -> Iterator[Comparison]:
    with files.scratch() as root:
        paths = files.photos(folder := root / "photos", files.SMALL, ".jpg", PHOTOS)
        for name in MODELS:
            model = _stock(name)
            theirs = best(*(alone(model, batch, compiles) for batch in BATCHES))
            with files.running(gpuflow.load(f"hf://{name}", {"compile": compiles})) as (run, _):
                times = in_turns(functools.partial(run, folder, PHOTOS, "gpu"), theirs)
            _check(name, model, paths[0], folder.with_suffix(".jsonl"))
            yield Comparison(f"{name}{', `compile`' * compiles}", baseline, 0.9, *times)


def _stock(name: str) -> Any:
    """Channels-last, and with an attention for which transformers makes no mask."""
    import torch
    import transformers

    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = kind.from_pretrained(name, dtype=torch.float16).requires_grad_(False)
    model.config._attn_implementation = "unmasked"
    return model.to("cuda", memory_format=torch.channels_last)


def alone(model: Any, batch: int, compiles: bool) -> Timed:
    """As one CUDA graph, on pixels that are on the GPU already."""
    import torch

    pixels = torch.randn(batch, 3, 224, 224).to("cuda", torch.float16, memory_format=torch.channels_last)
    graph = torch.cuda.CUDAGraph()
    forward = torch.compile(model, dynamic=False) if compiles else model
    freezing = torch._inductor.config.patch(freezing=True) if compiles else contextlib.nullcontext()
    with torch.no_grad(), torch.backends.cudnn.flags(True, benchmark=True), freezing:
        repeated(forward, 3, pixels)()
        with torch.cuda.graph(graph):
            forward(pixels)

    def replay(kept: Any = (forward, pixels)) -> None:
        repeated(graph.replay, PHOTOS // batch)()
        torch.cuda.synchronize()

    return lambda: seconds(replay) / PHOTOS


def _check(name: str, model: Any, photo: str, results: Any) -> None:
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    found = model(processor(photo, return_tensors="pt")["pixel_values"].cuda().half())
    line = json.loads(results.read_text().partition("\n")[0])
    if "scores" in line:
        got, expected = (
            np.log(line["scores"]),
            found.logits[0].float().log_softmax(0).topk(5)[0].cpu().numpy(),
        )
    else:
        got, expected = line["embedding"], found.pooler_output[0].float().cpu().numpy()
    assert np.linalg.norm(got - expected) < 0.05 * np.linalg.norm(expected), (name, got, expected)
