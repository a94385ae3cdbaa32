"""What a user would write without gpuflow: ``scripts.py NAME FOLDER [MODEL]`` writes FOLDER.jsonl."""

import json
import os
import sys
from pathlib import Path

import torch

WORKERS = max(len(os.sched_getaffinity(0)) - 2, 1)


def pipeline(paths, name):
    import transformers

    embeds = "dino" in name
    task = "image-feature-extraction" if embeds else "image-classification"
    run = transformers.pipeline(task, name, device=0, dtype=torch.float16)
    # A data set, since a list would be decoded by one worker.
    photos = torch.utils.data.Subset(paths, range(len(paths)))
    return run(photos, batch_size=64, num_workers=WORKERS, **{"pool": True} if embeds else {})


def torchvision(paths):
    from torchvision import io, models
    from torchvision.transforms.v2 import functional

    network = models.resnet18().eval().to("cuda", torch.float16)
    images = io.decode_jpeg([io.read_file(it) for it in paths], device="cuda")
    crops = [functional.center_crop(functional.resize(it, [224]), [224, 224]) for it in images]
    pixels = functional.normalize(
        torch.stack(crops).half() / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    )
    scores, classes = network(pixels).float().softmax(1).topk(5)
    return zip(classes.tolist(), scores.tolist(), strict=True)


def detect(paths):
    import yaml

    sys.path.insert(0, str(Path(__file__).parents[1]))
    from benchmarks import files, jobs

    load, params = (
        files.data_loader(16),
        yaml.safe_load((files.PIPELINES / "detect/pipeline.yaml").read_text()),
    )
    script = jobs.Script(paths, params["params"], Path(os.devnull))
    return (line for batch in load(paths, jobs.by_torchvision) for line in script.objects(batch))


if __name__ == "__main__":
    name, folder, *arguments = sys.argv[1:]
    paths = sorted(map(str, Path(folder).iterdir()))
    with open(f"{folder}.jsonl", "w") as results, torch.inference_mode():
        for path, found in zip(paths, globals()[name](paths, *arguments), strict=True):
            print(json.dumps({"source": path, "found": found}), file=results)
