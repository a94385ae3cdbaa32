"""Writes what pipeline.yaml runs: detr.onnx and resnet18.onnx in float16, their names, and sample.jpg.

detr.onnx takes `pixels`, normalised [batch, 3, side, side]. For each of its 100 queries it gives `logits`,
whose last class is "nothing", and `places`: a box's centre and size, as shares of the picture.
Needs the extras `transformers` and `export`, and the example `classify` beside this one.
"""

import argparse
import json
import runpy
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from transformers import AttentionInterface

import gpuflow

HERE = Path(__file__).parent


class Detections(torch.nn.Sequential):
    """No picture is padded, so one mask serves a batch, and attention needs none."""

    def forward(self, pixels):
        found = self[0](pixels, pixel_mask=torch.ones(1, *pixels.shape[2:]))
        return {"logits": found.logits, "places": found.pred_boxes}


def sample():
    """A stop sign and a clock."""
    picture = Image.new("RGB", (640, 480), "skyblue")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((170, 280, 190, 480), "grey")
    pen.regular_polygon((180, 200, 120), 8, fill="firebrick", outline="white", width=6)
    pen.text((180, 200), "STOP", "white", anchor="mm", stroke_width=1, font_size=72)
    pen.circle((470, 260), 110, "white", "black", width=8)
    for hour in range(1, 13):
        place = 470 + 85 * np.sin(hour * np.pi / 6), 260 - 85 * np.cos(hour * np.pi / 6)
        pen.text(place, str(hour), "black", anchor="mm", font_size=24)
    pen.line([(430, 230), (470, 260), (525, 215)], "black", width=6)
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--side", type=int, default=640, help="of what DETR sees; give the param `side` the same"
    )
    side = parser.parse_args().side
    runpy.run_path(str(HERE.parent / "classify" / "export.py"))["main"](["--out", str(HERE)])

    names = json.loads(Path(hf_hub_download("facebook/detr-resnet-50", "config.json")).read_bytes())[
        "id2label"
    ]
    (HERE / "objects.txt").write_text("".join(f"{names[str(n)]}\n" for n in range(len(names))), "utf-8")
    sample().save(HERE / "sample.jpg", quality=95)
    detr, _ = runpy.run_path(str(HERE / "reference.py"))["models"]()
    # transformers makes no masks for a kind of attention that it does not know.
    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    detr.config._attn_implementation = {"": "unmasked"}
    pixels = torch.zeros(2, 3, side, side, dtype=torch.float16)
    gpuflow.export_onnx(Detections(detr).half(), {"pixels": pixels}, HERE / "detr.onnx")
    print(f"wrote detr.onnx, objects.txt and sample.jpg in {HERE}")


if __name__ == "__main__":
    main()
