"""Whole jobs through ``classify``, from photos and video in the page cache to JSON lines."""

from __future__ import annotations

import functools
import os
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

MEAN, DEVIATION = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
DALI_BATCH, DALI_AHEAD = 256, 2
CLIPS = 48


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
    """A cold job starts with no decoders, as a command does. A warm one has those of the job before."""
    import PyNvVideoCodec as codec

    def one_session(paths: list[Path], count: int) -> float:
        start, decoder, frames = time.perf_counter(), None, 0
        for packets in (codec.CreateDemuxer(filename=str(it)) for it in paths):
            decoder = decoder or codec.CreateDecoder(
                gpuid=0, codec=packets.GetNvCodecId(), usedevicememory=True
            )
            frames += sum(len(decoder.Decode(packet)) for packet in packets)
        assert frames == count
        return (time.perf_counter() - start) / count

    with files.scratch() as root, files.classifier("auto") as (run, executor):

        def cold(*job: Any) -> float:
            executor.lanes.decoder.close_codecs()
            return run(*job)

        (folder := root / "clips").mkdir()
        frames = CLIPS * files.clip(folder / "0.mp4", 10)
        for number in range(1, CLIPS):
            os.link(folder / "0.mp4", folder / f"{number}.mp4")
        short = f"{CLIPS} clips of 10 s"
        jobs = {short: (folder, frames), "a clip of 1 min": (root / "1.mp4", files.clip(root / "1.mp4", 60))}
        for name, (source, count) in jobs.items():
            # One session takes each of these clips in the same time.
            paths = [folder / f"{it}.mp4" for it in range(4)] if source is folder else [source]
            theirs = functools.partial(
                one_session, paths, count * len(paths) // (CLIPS if source is folder else 1)
            )
            *ours, alone = in_turns(
                *(functools.partial(it, source, count, "gpu") for it in (cold, run)), theirs
            )
            for kind, target, times in zip(("cold", "warm"), (3, None), ours, strict=True):
                yield Comparison(f"{name}, {kind}", "one NVDEC session, decoding alone", target, times, alone)
            for every, target in ((30, None), (300, 4)) if source is folder else ():
                (thinned,) = in_turns(lambda every=every: cold(folder, frames // every, "gpu", every) / every)
                yield Comparison(f"{name}, `--every {every}`, cold", "every frame", target, thinned, ours[0])


def memory() -> Iterator[str]:
    with files.scratch() as root:
        for minutes in (1, 10):
            files.clip(path := root / f"{minutes}.mp4", 60 * minutes)
            yield f"a clip of {minutes} min: {_command(path)}"
        for count in (10_000, 100_000):
            files.photos(folder := root / str(count), SMALL, ".jpg", count)
            yield f"{count:,} photos: {_command(folder)}"


def _command(source: Path) -> str:
    return files.peaks(
        files.CLASSIFY, f"-pbatch={files.BATCH}", f"-iphotos={source}", f"-oclasses={source}.jsonl"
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
