"""Finds the ``fit`` and the statement that do what a model's image processor does, by trying it on pictures.

Processors read their settings in many ways, and trying them needs no rule for any architecture.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from PIL import Image

from gpuflow.engines.modules import pretrained
from gpuflow.engines.modules.source import Repository, read_json
from gpuflow.errors import SpecError
from gpuflow.ports import Filter
from gpuflow.tensor import Array

#: Height and width. Some are enlarged and some shrunk, and odd margins show how the centre is rounded.
_PROBES = ((97, 131), (203, 150), (375, 501), (811, 600), (120, 700))
#: Processors that run on torchvision differ from Pillow by so much.
_LEVELS = 2.1


class _Geometry(NamedTuple):
    """The centre is cut from a picture whose shorter side is scaled, or that is stretched."""

    filter: str
    shortest: int | None
    stretched: tuple[int, int]

    def corner(self, size: Sequence[int], sides: Sequence[int]) -> list[int]:
        return [(whole - part) // 2 for whole, part in zip(size, sides, strict=True)]

    def apply(self, picture: Image.Image, sides: tuple[int, int]) -> Array:
        own = picture.size[::-1]
        size = [self.shortest * it // min(own) for it in own] if self.shortest else self.stretched
        top, left = self.corner(size, sides)
        resized = picture.resize((size[1], size[0]), Image.Resampling[self.filter.upper()])
        return np.asarray(resized)[top : top + sides[0], left : left + sides[1]]


def match(repository: Repository, files: Sequence[Path]) -> tuple[dict[str, Any], tuple[int, int]]:
    """The template's values, and the height and width that the model sees."""
    advice = "write its steps with `fit` and `compute` in a pipeline of your own, before an `infer` node"
    if not files:
        raise SpecError(
            f"{repository.shown} has no preprocessor_config.json; save its processor there, or {advice}"
        )
    if any("auto_map" in read_json(it) for it in files):
        raise SpecError(f"the processor of {repository.shown} is the repository's own code; {advice}")
    with pretrained.library(repository.name, "the processor") as transformers:
        loader = transformers.models.auto.image_processing_auto.AutoImageProcessor
        processor = loader.from_pretrained(repository.folder, trust_remote_code=False, backend="pil")

        def refusal(why: str) -> SpecError:
            name = type(processor).__name__.removesuffix("Pil")
            return SpecError(f"the {name} of {repository.shown} cannot be matched, as it {why}; {advice}")

        def process(picture: Image.Image) -> Array:
            found = processor(picture, return_tensors="pt")
            if list(found) != ["pixel_values"] or found["pixel_values"].shape[:-2] != (1, 3):
                raise refusal("gives more than the three planes of one picture")
            return np.asarray(found["pixel_values"][0].permute(1, 2, 0).double())

        return _match(process, refusal)


def _match(
    process: Callable[[Image.Image], Array], refusal: Callable[[str], SpecError]
) -> tuple[dict[str, Any], tuple[int, int]]:
    random = np.random.default_rng(0)
    pictures = [Image.fromarray(random.integers(0, 256, (*it, 3), np.uint8)) for it in _PROBES]
    results = list(map(process, pictures))
    if len({it.shape for it in results}) > 1:
        raise refusal("keeps each picture's own proportions")
    sides = results[0].shape[0], results[0].shape[1]

    black, white, red = (
        process(Image.new("RGB", (300, 300), it))[sides[0] // 2, sides[1] // 2]
        for it in ("black", "white", "red")
    )
    is_reversed = red[0] == black[0]
    if not (white > black).all():
        raise refusal("does not scale each colour by itself")
    levels = [((it - black) / (white - black) * 255)[..., :: -1 if is_reversed else 1] for it in results]
    for geometry in _geometries(sides):
        pairs = zip(pictures, levels, strict=True)
        if all(abs(geometry.apply(picture, sides) - wanted).max() <= _LEVELS for picture, wanted in pairs):
            break
    else:
        raise refusal(
            "does more than to resize with a bilinear, bicubic or nearest filter, crop and normalise"
        )

    size, index = sides if geometry.shortest else geometry.stretched, ""
    if size != sides:
        spans = zip(geometry.corner(size, sides), sides, strict=True)
        index = ":, " + ", ".join(f"{start}:{start + length}" for start, length in spans)
    if is_reversed:
        index = f"{index or '...'}, ::-1"
    mode = f"crop, shortest: {geometry.shortest}" if geometry.shortest else "stretch"
    values = {
        "height": size[0],
        "width": size[1],
        "fit": f"{{mode: {mode}, filter: {geometry.filter}}}",
        "picture": f"image[{index}]" if index else "image",
        "mean": _rounded(-black / (white - black)),
        "deviation": _rounded(1 / (white - black)),
    }
    return values, sides


def _geometries(sides: tuple[int, int]) -> Iterator[_Geometry]:
    for margin, method in itertools.product(range(max(sides) // 2 + 1), get_args(Filter)):
        yield _Geometry(method, None, (sides[0] + margin, sides[1] + margin))
        yield _Geometry(method, max(sides) + margin, sides)


def _rounded(values: Array) -> list[float]:
    """To the digits that float32 has kept."""
    return [float(f"{it:.6g}") + 0 for it in values]
