"""Writes the pretrained ResNet-18 that pipeline.yaml runs: resnet18.onnx, and with --pt2 resnet18.pt2.

Both take `pixels`, normalised float16 [batch, 3, 224, 224], and give `logits`, float16 [batch, 1000].
Where it fetches the weights, it also writes labels.txt, with the name of each of ImageNet's classes.
Needs the extras `transformers` and `export`.
"""

import argparse
import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import ResNetConfig, ResNetForImageClassification

import gpuflow

REPOSITORY = "timm/resnet18.a1_in1k"
#: From timm's names for a ResNet's weights to those of transformers, which then needs no timm.
RENAMED = {
    r"layer(\d)\.(\d)": lambda stage, block: f"encoder.stages.{stage - 1}.layers.{block}",
    r"(?<=\d\.)conv(\d)": lambda number: f"layer.{number - 1}.convolution",
    r"(?<=\d\.)bn(\d)": lambda number: f"layer.{number - 1}.normalization",
    r"downsample\.(\d)": lambda number: f"shortcut.{('convolution', 'normalization')[number]}",
    r"conv1": lambda: "embedder.embedder.convolution",
    r"bn1": lambda: "embedder.embedder.normalization",
}


def weights(file):
    def renamed(key):
        for old, new in RENAMED.items():
            key = re.sub(old, lambda match, new=new: new(*map(int, match.groups())), key)
        return key

    return {renamed(key): it for key, it in load_file(file).items() if "num_batches" not in key}


def resnet18(file=None):
    stored = weights(file or hf_hub_download(REPOSITORY, "model.safetensors"))
    widths = [
        len(stored[f"encoder.stages.{stage}.layers.0.layer.0.convolution.weight"]) for stage in range(4)
    ]
    sizes = {"depths": [2] * 4, "embedding_size": widths[0], "hidden_sizes": widths, "num_labels": 1000}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    model.load_state_dict(
        {f"resnet.{key}".replace("resnet.fc", "classifier.1"): stored[key] for key in stored}
    )
    return model.eval()


def write_labels(folder):
    names = ResNetConfig.from_pretrained("microsoft/resnet-50").id2label
    (folder / "labels.txt").write_text(
        "".join(f"{names[n].partition(',')[0]}\n" for n in range(1000)), "utf-8"
    )


class Logits(torch.nn.Sequential):
    def forward(self, pixels):
        return {"logits": self[0](pixels).logits}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pt2", action="store_true", help="also write resnet18.pt2")
    parser.add_argument("--weights", type=Path, metavar="FILE", help=f"safetensors, instead of {REPOSITORY}")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", default=Path(__file__).parent, help="where to write"
    )
    arguments = parser.parse_args()
    try:
        model = Logits(resnet18(arguments.weights)).half().eval()
    except (OSError, KeyError, RuntimeError, SafetensorError) as error:
        parser.error(f"cannot read a ResNet-18 from {arguments.weights or REPOSITORY}: {error!r}")

    (out := arguments.out).mkdir(parents=True, exist_ok=True)
    if not arguments.weights:
        write_labels(out)
    pixels = torch.zeros(2, 3, 224, 224, dtype=torch.float16)
    gpuflow.export_onnx(model, {"pixels": pixels}, out / "resnet18.onnx")
    if arguments.pt2:
        program = torch.export.export(model, (pixels,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        torch.export.save(program, out / "resnet18.pt2")
    print(f"wrote ResNet-18 in {out}")


if __name__ == "__main__":
    main()
