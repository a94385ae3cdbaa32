"""Narrow transformers models with seeded weights, and what transformers itself makes of photos."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuflow

_ATTENTION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_PATCHES = _ATTENTION | {"image_size": 32, "patch_size": 8}
_SQUARE, _CROP = {"size": {"height": 32, "width": 32}}, {"crop_size": {"height": 32, "width": 32}}
_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]}
_SHORTEST = {"size": {"shortest_edge": 37}}
#: By class: its configuration, and its processor with that one's settings.
MODELS = {
    "ViTForImageClassification": (_PATCHES, "ViT", _SQUARE),
    "Dinov2Model": (_PATCHES | {"image_size": 64, "layerscale_value": 0.5}, "Bit", _SHORTEST | _CROP),
    "ResNetForImageClassification": (_RESNET, "ConvNext", {"size": {"shortest_edge": 32}}),
    "ResNetModel": (_RESNET, "ViT", _SQUARE | {"resample": 0}),
    "SwinForImageClassification": (
        {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 4,
        },
        "DeiT",
        {"size": {"height": 37, "width": 37}} | _CROP,
    ),
    "ConvNextForImageClassification": (
        {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_scale_init_value": 0.5},
        "MobileViT",  # it gives blue first
        _SHORTEST | _CROP,
    ),
    "BertModel": (_ATTENTION | {"vocab_size": 50, "max_position_embeddings": 16}, None, {}),
}


def save(folder, name, **changes):
    import torch
    import transformers

    sizes, processor, settings = MODELS[name]
    kind = getattr(transformers, name)
    labels = {"id2label": {number: f"kind {number}" for number in range(12)}, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes | labels | changes))
    for key, tensor in model.state_dict().items():
        if key.endswith(("bias", "running_mean", "running_var")):
            tensor += 0.2 * torch.rand_like(tensor)
    model.save_pretrained(folder)
    if processor:
        getattr(transformers, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)
    return folder


def write_photos(folder):
    """As PNG, so that every decoder gives the same pixels."""
    stock = Path(pytest.importorskip("skimage.data").__file__).parent
    for name in ("astronaut", "chelsea", "coffee", "camera"):
        Image.open(stock / f"{name}.png").save(folder / f"{name}.png")
    Image.open(stock / "chelsea.png").crop((100, 0, 301, 300)).save(folder / "tall.png")
    Image.open(stock / "coffee.png").resize((32, 32)).save(folder / "tiny.png")
    return folder


def by_transformers(model, photos):
    """For each photo in order: its five best labels with their scores, or its embedding."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    processor = transformers.models.auto.image_processing_auto.AutoImageProcessor.from_pretrained(
        model, backend="pil"
    )
    classifies = "Classification" in config.architectures[0]
    task = "image-classification" if classifies else "image-feature-extraction"
    run = transformers.pipeline(task, str(model), image_processor=processor, device="cpu")
    paths = sorted(map(str, photos.iterdir()))
    return run(paths) if classifies else [np.ravel(run(it, pool=True)) for it in paths]


def by_gpuflow(model, photos, results, backend, **params):
    gpuflow.load(model, {"batch": 4} | params).process(str(photos), str(results), backend=backend)
    return [json.loads(line) for line in results.read_text().splitlines()]


def assert_agree(lines, expected, error):
    for line, wanted in zip(lines, expected, strict=True):
        if "embedding" in line:
            assert np.linalg.norm(line["embedding"] - wanted) <= error * np.linalg.norm(wanted)
            continue
        scores = {it["label"]: it["score"] for it in wanted}
        np.testing.assert_allclose(line["scores"], list(scores.values()), rtol=error, atol=error / 10)
        # Only classes whose scores are within the error may change places.
        places = [scores.get(label, wanted[-1]["score"]) for label in line["labels"]]
        np.testing.assert_allclose(places, list(scores.values()), rtol=2 * error, atol=error / 10)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
