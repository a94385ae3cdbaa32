"""Writes what pipeline.yaml runs: the stock models detr/ and resnet18/, their names, and sample.jpg.

Needs the extra `transformers`, and the example `classify` beside this one.
"""

import argparse
import json
import runpy
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

import gpuflow

HERE = Path(__file__).parent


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
    parser.add_argument("--side", type=int, default=640, help="of what DETR sees, to check the pipeline with")
    side = parser.parse_args().side
    for name, model in zip(
        ("detr", "resnet18"), runpy.run_path(str(HERE / "reference.py"))["models"](), strict=True
    ):
        model.half().save_pretrained(HERE / name)
    runpy.run_path(str(HERE.parent / "classify" / "export.py"))["write_labels"](HERE)
    names = json.loads(Path(hf_hub_download("facebook/detr-resnet-50", "config.json")).read_bytes())[
        "id2label"
    ]
    (HERE / "objects.txt").write_text("".join(f"{names[str(n)]}\n" for n in range(len(names))), "utf-8")
    sample().save(HERE / "sample.jpg", quality=95)
    gpuflow.load(HERE / "pipeline.yaml", {"side": side})
    print(f"wrote both models, their names and sample.jpg in {HERE}")


if __name__ == "__main__":
    main()
