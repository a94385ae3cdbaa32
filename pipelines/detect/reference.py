"""The same job in plain PyTorch, in float32 and one photo at a time. Needs torch and transformers."""

import functools
import runpy
from collections import namedtuple
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch.nn import functional
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

MEAN, DEVIATION = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
#: The models run in float16, so a score may differ by this, and a box by this share of the photo.
SCORE_ERROR, BOX_ERROR = 0.03, 0.01
#: One that is not `sure` is so near a limit that the pipeline may leave it out.
Object = namedtuple("Object", "label score box kinds sure")


@functools.cache
def models():
    """DETR's backbone is stored under timm's names, as ResNet-18 is."""
    classify = runpy.run_path(str(Path(__file__).parents[1] / "classify" / "export.py"))
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    stored = classify["weights"](hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    detr = DetrForObjectDetection.from_pretrained(None, config=config, state_dict=stored, dtype=torch.float32)
    return detr.eval(), classify["resnet18"]()


def cut(photo, box):
    """RoIAlign: each pixel of the crop is the mean of a grid of samples."""
    steps, whole = (box[2:] - box[:2]).div(224).ceil().clamp(min=1).int().tolist(), photo.shape[:1:-1]
    x, y = (
        torch.lerp(box[axis], box[axis + 2], (torch.arange(224 * count) + 0.5) / (224 * count)) / whole[axis]
        for axis, count in enumerate(steps)
    )
    grid = 2 * torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)[None] - 1
    samples = functional.grid_sample(photo, grid, padding_mode="border", align_corners=False)
    return functional.avg_pool2d(samples, steps[::-1])


@torch.no_grad()
def objects(photos, size, side, least, most):
    (detr, resnet), (height, width) = models(), size.tolist()
    photo = torch.tensor(photos[:height, :width]).permute(2, 0, 1)[None].float()
    seen = detr(
        (functional.interpolate(photo, (side, side), mode="bilinear", antialias=True) - MEAN) / DEVIATION
    )
    scores, labels = seen.logits[0].softmax(-1)[:, :-1].max(-1)
    centres, extents = seen.pred_boxes[0].split(2, -1)
    boxes = torch.cat([centres - extents / 2, centres + extents / 2], -1).clamp(0, 1)
    boxes *= torch.tensor([width, height] * 2)
    limit = max([least, *scores.sort(descending=True).values[most:][:1].tolist()])
    found = []
    for index in np.flatnonzero(scores > limit - SCORE_ERROR):
        odds = resnet((cut(photo, boxes[index]) - MEAN) / DEVIATION).logits[0].softmax(-1)
        kinds, score = np.flatnonzero(odds > odds.max() / 2), scores[index].item()
        box = boxes[index].numpy(), BOX_ERROR * max(height, width)
        found.append(Object(labels[index].item(), score, box, kinds, score > limit + SCORE_ERROR))
    return found


def matches(is_like, values, objects):
    """In any order: each value is like an object, and each sure object like a value."""
    like = np.array([[is_like(value, it) for it in objects] for value in values], bool)
    like, sure = like.reshape(len(values), len(objects)), [it.sure for it in objects]
    return sum(sure) <= len(values) <= len(objects) and like.any(1).all() and like.any(0)[sure].all()


same_labels = functools.partial(matches, lambda label, it: label == it.label)
same_scores = functools.partial(matches, lambda score, it: abs(score - it.score) <= SCORE_ERROR)
same_boxes = functools.partial(matches, lambda box, it: abs(box - it.box[0]).max() <= it.box[1])
same_kinds = functools.partial(matches, lambda kind, it: kind in it.kinds)
