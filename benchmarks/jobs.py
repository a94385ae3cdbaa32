"""The examples ``detect`` and ``generate`` against the scripts that they replace."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import runpy
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import gpuflow
from benchmarks import files
from benchmarks.measure import Comparison, best, compare, in_turns, seconds
from gpuflow.engines import registry

PHOTOS, LOADER_BATCHES = 2048, (16, 32)
SCENES = ("astronaut", "chelsea", "coffee", "motorcycle_left")


def scene(size: tuple[int, int], seed: int) -> Image.Image:
    """Two of scikit-image's photos side by side, with grain, so that there are objects and bytes enough."""
    import skimage.data

    random, half = np.random.default_rng(seed), (size[0] // 2, size[1])
    paths = (Path(skimage.data.__file__).with_name(f"{name}.png") for name in random.choice(SCENES, 2))
    pixels = np.hstack([ImageOps.fit(Image.open(it), half, centering=random.random(2)) for it in paths])
    return Image.fromarray((pixels + random.normal(0, 4, (*size[::-1], 1))).clip(0, 255).astype(np.uint8))


def detect() -> Iterator[Comparison]:
    """On each engine that is installed."""
    engines = dict.fromkeys(name.partition("_")[0] for name in registry.versions())
    pipelines = [gpuflow.load(files.PIPELINES / "detect/pipeline.yaml", {"engine": it}) for it in engines]
    with files.scratch() as root, contextlib.ExitStack() as stack:
        paths = files.photos(root / "photos", files.LARGE, ".jpg", PHOTOS, scene)
        loaders = [files.data_loader(batch) for batch in LOADER_BATCHES]
        script = Script(paths, pipelines[0].params, root / "theirs.jsonl")
        ours, folders = {}, {}
        for run, executor in (stack.enter_context(files.running(it)) for it in pipelines):
            # Results are named after their folder, so each engine has its own.
            engine, folder = executor.engines["detr"], root / f"photos-{len(ours)}"
            shutil.copytree(root / "photos", folder, copy_function=os.link)
            ours[engine], folders[engine] = functools.partial(run, folder, PHOTOS, "gpu"), folder
        on_cpu = best(*(functools.partial(script, load, by_torchvision) for load in loaders))
        *own, decoding, reading = in_turns(
            *ours.values(), on_cpu, functools.partial(script, loaders[-1], _raw)
        )
        found = {engine: _labels(it.with_suffix(".jsonl")) for engine, it in folders.items()}
        expected, kib = _labels(script.results), os.path.getsize(paths[0]) / 1024
    for (engine, labels), times in zip(found.items(), own, strict=True):
        same = np.mean([one == other for one, other in zip(labels, expected, strict=True)])
        assert same > 0.9, f"on {engine}, only {same:.0%} of the photos have the baseline's labels"
        objects = np.mean(list(map(len, labels)))
        name = f"`detect` on {engine}: {kib:.0f} KiB, {objects:.1f} objects, {same:.0%} alike"
        yield Comparison(name, "PyTorch, decoding in the `DataLoader`", 3, times, decoding)
        yield Comparison(name, "PyTorch, decoding on the GPU", None, times, reading)


def _labels(path: Path) -> list[list[str]]:
    return [sorted(json.loads(line)["labels"]) for line in path.read_text().splitlines()]


def by_torchvision(path: str) -> Any:
    from torchvision import io

    return io.decode_image(path, "RGB")


def _raw(path: str) -> bytes:
    return Path(path).read_bytes()


class Script:
    """``detect`` in float16, with batch norms folded away. It gains from all photos being of one size."""

    def __init__(self, paths: list[str], params: Any, results: Path) -> None:
        import torch

        self.paths, self.params, self.results = paths, params, results
        example = files.PIPELINES / "detect"
        self.names = [(example / name).read_text().splitlines() for name in ("objects.txt", "labels.txt")]
        self.detr, self.resnet = (
            _folded(it).to("cuda", torch.float16, memory_format=torch.channels_last)
            for it in runpy.run_path(str(example / "reference.py"))["models"]()
        )
        self.mean, self.deviation = (
            torch.tensor([params["mean"], params["deviation"]]).cuda().half()[..., None, None]
        )

    def __call__(self, load: Any, read: Callable[[str], Any]) -> float:
        import torch

        def all_files() -> None:
            with self.results.open("w") as results, torch.inference_mode():
                sources = iter(self.paths)
                for batch in load(self.paths, read):
                    lines = ({"source": next(sources)} | it for it in self.objects(batch))
                    results.writelines(json.dumps(line) + "\n" for line in lines)

        return seconds(all_files) / len(self.paths)

    def objects(self, batch: Any) -> Iterator[dict[str, Any]]:
        import torch
        from torchvision import io, ops

        if not torch.is_tensor(batch):
            encoded = [torch.frombuffer(bytearray(it), dtype=torch.uint8) for it in batch]
            batch = torch.stack(io.decode_jpeg(encoded, device="cuda"))
        photos, side = batch.cuda(non_blocking=True).half(), self.params["side"]
        small = torch.nn.functional.interpolate(photos, (side, side), mode="bilinear", antialias=True)
        seen = self.detr(self._normalised(small))
        scores, labels = seen.logits.float().softmax(-1)[..., :-1].max(-1)
        photo, _ = at = torch.nonzero(scores > self.params["least"], as_tuple=True)
        boxes = ops.box_convert(seen.pred_boxes[at].float(), "cxcywh", "xyxy").clamp(0, 1)
        boxes *= torch.tensor(photos.shape[:1:-1] * 2).cuda(non_blocking=True)
        crops = ops.roi_align(photos, torch.cat([photo[:, None], boxes], 1).half(), 224, aligned=True)
        kinds = self.resnet(self._normalised(crops)).logits.argmax(1)
        found: list[dict[str, Any]] = [{"labels": [], "scores": [], "boxes": [], "kinds": []} for _ in photos]
        columns = (it.tolist() for it in (photo, labels[at], scores[at], boxes, kinds))
        for number, label, score, box, kind in zip(*columns, strict=True):
            values = self.names[0][label], score, box, self.names[1][kind]
            for listed, value in zip(found[number].values(), values, strict=True):
                listed.append(value)
        return iter(found)

    def _normalised(self, pixels: Any) -> Any:
        import torch

        return ((pixels - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)


def _folded(model: Any) -> Any:
    import torch

    for layer in [it for it in model.modules() if hasattr(it, "normalization")]:
        norm, convolution = layer.normalization, layer.convolution
        convolution.weight, convolution.bias = torch.nn.utils.fuse_conv_bn_weights(
            convolution.weight, None, norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
        )
        layer.normalization = torch.nn.Identity()
    return model


def generate() -> Iterator[Comparison]:
    import torch
    from transformers import GPT2LMHeadModel

    pipeline = gpuflow.load(files.PIPELINES / "generate/pipeline.yaml")
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", dtype=torch.float32).cuda()
    with pipeline.compile("cuda") as executor:
        prompt = executor.defaults.sample("prompt").array
        settings = {"max_new_tokens": pipeline.params["new"], "pad_token_id": pipeline.params["end"]}

        def theirs(cache: str) -> list[int]:
            ids = torch.tensor(prompt).long()[None].cuda()
            text = model.generate(
                ids, attention_mask=torch.ones_like(ids), cache_implementation=cache, **settings
            )
            return list(text[0, len(prompt) :].tolist())

        ours = functools.partial(executor.run, {"prompt": prompt})
        (result,) = executor.pieces(iter([{"prompt": prompt}]))  # with its ids, not its text
        tokens = result["continuation"].tolist()
        for cache, baseline in (
            ("dynamic", "`generate`"),
            ("static", "`generate`, compiled, with a static cache"),
        ):
            assert theirs(cache) == tokens
            yield compare(
                "`generate`, a token", baseline, 3, ours, functools.partial(theirs, cache), len(tokens)
            )
