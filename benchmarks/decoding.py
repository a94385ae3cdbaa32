"""Whole jobs through ``classify``, from photos and video in the page cache to JSON lines."""

from __future__ import annotations

import functools
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image, ImageOps

from benchmarks import files
from benchmarks.files import CORES, HUGE, LARGE, SMALL
from benchmarks.measure import Comparison, Timed, best, compare_times, in_turns, repeated, seconds
from gpuflow.backends.cuda.decoding import nvjpeg
from gpuflow.driver import device

MEAN, DEVIATION = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
DALI_BATCH, DALI_AHEAD = 256, 2


def jpeg() -> Iterator[Comparison]:
    with files.scratch() as root, files.classifier("auto") as (run, _):
        for size, count, target in ((SMALL, 16_384, 1.0), (LARGE, 4096, 0.85)):
            paths = files.photos(folder := root / str(count), size, ".jpg", count)
            theirs = best(*(_dali(paths, share) for share in (0.65, 0.9)))
            ours = functools.partial(run, folder, count, "gpu")
            yield compare_times(_name("JPEG", size, paths), "DALI, with no model", target, ours, theirs)


def default() -> Iterator[Comparison]:
    """With the JPEG engines, and as on a GPU that has none."""
    with files.scratch() as root, files.classifier("cpu") as (by_cpu, _):
        jobs = []
        for size, count, distinct in ((SMALL, 8192, 64), (LARGE, 2048, 64), (HUGE, 128, 8)):
            paths = files.photos(folder := root / str(count), size, ".jpg", count, distinct=distinct)
            jobs.append((_name("JPEG", size, paths), folder, count))
        for means, backends in {"engines": (nvjpeg.HARDWARE,), "kernels": (nvjpeg.KERNELS,)}.items():
            if means == "engines" and not nvjpeg.has_engines(0):
                continue
            with (
                mock.patch.object(nvjpeg, "BACKENDS", backends),
                files.classifier("auto") as (by_default, _),
                files.classifier("gpu") as (by_gpu, _),
            ):
                for name, *job in jobs:
                    runs = (by_default, "gpu"), (by_gpu, "gpu"), (by_cpu, "cpu")
                    ours, *theirs = in_turns(*(functools.partial(run, *job, side) for run, side in runs))
                    for side, times in zip(("gpu", "cpu"), theirs, strict=True):
                        yield Comparison(f"{name}, on {means}", f"`--decode {side}`", 0.9, ours, times)


def on_cpu() -> Iterator[Comparison]:
    loader = _data_loader()
    with files.scratch() as root, files.classifier("cpu") as (run, _):
        for size, kind, count in ((SMALL, "JPEG", 4096), (LARGE, "JPEG", 1024), (SMALL, "PNG", 2048)):
            paths = files.photos(folder := root / str(count), size, f".{kind.lower()}", count)
            theirs = best(*(functools.partial(loader, paths, read) for read in (_by_pillow, _by_torchvision)))
            ours = functools.partial(run, folder, count, "cpu")
            name = f"{_name(kind, size, paths)}, `--decode cpu`"
            yield compare_times(name, "`DataLoader` and ResNet-18", 1.2, ours, theirs)


def video() -> Iterator[Comparison]:
    import PyNvVideoCodec as codec

    def one_session(path: Path, count: int) -> float:
        start = time.perf_counter()
        packets = codec.CreateDemuxer(filename=str(path))
        decoder = codec.CreateDecoder(gpuid=0, codec=packets.GetNvCodecId(), usedevicememory=True)
        assert sum(len(decoder.Decode(packet)) for packet in packets) == count
        return (time.perf_counter() - start) / count

    with files.scratch() as root, files.classifier("auto") as (run, _):
        for minutes in (1, 3):
            count = files.clip(path := root / f"{minutes}.mp4", minutes)
            ours, theirs = (
                functools.partial(run, path, count, "gpu"),
                functools.partial(one_session, path, count),
            )
            yield compare_times(
                f"1080p H.264, {minutes} min", "one NVDEC session, decoding alone", 3, ours, theirs
            )


def memory() -> Iterator[str]:
    with files.scratch() as root:
        for minutes in (1, 10):
            files.clip(path := root / f"{minutes}.mp4", minutes)
            yield f"a clip of {minutes} min: {_command(path)}"
        for count in (10_000, 100_000):
            files.photos(folder := root / str(count), SMALL, ".jpg", count)
            yield f"{count:,} photos: {_command(folder)}"


def _command(source: Path) -> str:
    """The time and the peaks of memory of a whole ``gpuflow run``, from its start to its exit."""
    flags = f"-pbatch={files.BATCH}", f"-iphotos={source}", f"-oclasses={source}.jsonl"
    line, gpu = [sys.executable, "-m", "gpuflow", "run", files.CLASSIFY, *flags], device.context(0)
    free, start = [gpu.free_bytes()], time.perf_counter()
    resident = 0
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            free.append(gpu.free_bytes())
            resident = max(resident, int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]))
            time.sleep(0.02)
    assert process.returncode == 0
    host, on_gpu = resident * resource.getpagesize() >> 20, free[0] - min(free) >> 20
    return (
        f"{time.perf_counter() - start:.1f} s, and at most {host:,} MiB on the host and {on_gpu:,} on the GPU"
    )


def _name(kind: str, size: tuple[int, int], paths: list[str]) -> str:
    return f"{kind}, {size[0]} x {size[1]}, {os.path.getsize(paths[0]) / 1024:.0f} KiB"


def _dali(paths: list[str], hardware_share: float) -> Timed:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=DALI_BATCH, num_threads=CORES, device_id=0, prefetch_queue_depth=DALI_AHEAD)
    def prepare() -> Any:
        images = fn.decoders.image(
            fn.readers.file(files=paths)[0], device="mixed", hw_decoder_load=hardware_share
        )
        images = fn.resize(images, resize_shorter=224)
        return fn.crop_mirror_normalize(
            images, crop=(224, 224), dtype=types.FLOAT16, mean=MEAN.tolist(), std=DEVIATION.tolist()
        )

    (pipeline := prepare()).build()

    def timed() -> float:
        """Its steady rate: what it prepares ahead falls neither into this time nor into the next."""
        repeated(pipeline.run, DALI_AHEAD)()
        spent = seconds(repeated(pipeline.run, len(paths) // DALI_BATCH))
        time.sleep(2 * DALI_AHEAD * DALI_BATCH * spent / len(paths))
        return spent / len(paths)

    return timed


def _by_pillow(path: str) -> Any:
    image = ImageOps.fit(Image.open(path).convert("RGB"), (224, 224), Image.Resampling.BILINEAR)
    return np.array(image).transpose(2, 0, 1)


def _by_torchvision(path: str) -> Any:
    from torchvision import io
    from torchvision.transforms.v2 import functional

    image = io.decode_image(path, "RGB")
    return functional.resize(functional.center_crop(image, [min(image.shape[1:])] * 2), [224, 224])


def _data_loader() -> Callable[[list[str], Callable[[str], Any]], float]:
    """It normalises on the GPU."""
    import torch
    import torchvision

    load = files.data_loader(files.BATCH)
    network = (
        torchvision.models.resnet18().eval().to("cuda", torch.float16, memory_format=torch.channels_last)
    )
    mean, deviation = (
        torch.tensor(it[:, None, None], dtype=torch.float16).cuda() for it in (MEAN, DEVIATION)
    )

    @torch.inference_mode()
    def all_files(paths: list[str], read: Callable[[str], Any]) -> None:
        batches = ((batch.cuda(non_blocking=True) - mean) / deviation for batch in load(paths, read))
        torch.cat([network(batch).topk(5).indices for batch in batches]).cpu()

    return lambda paths, read: seconds(lambda: all_files(paths, read)) / len(paths)
