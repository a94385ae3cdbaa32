"""Photos and clips for the benchmarks, and the time that ``gpuflow run`` takes over them."""

from __future__ import annotations

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import gpuflow
from benchmarks.measure import seconds
from gpuflow.cli.run import as_text, watching
from gpuflow.driver import device
from gpuflow.jobs.job import Job, run_job

PIPELINES = Path(__file__).parents[1] / "pipelines"
CLASSIFY = PIPELINES / "classify/pipeline.yaml"
CORES = len(os.sched_getaffinity(0))
BATCH = 64
SMALL, LARGE, HUGE = (500, 375), (1920, 1080), (6000, 4000)
DISTINCT = 64
RATE, KEYFRAMES = 30, 60


def picture(size: tuple[int, int], seed: int) -> Image.Image:
    """With detail at every scale, so that it compresses about as a photo does."""
    random, total = np.random.default_rng(seed), np.full((size[1], size[0], 3), 128, np.float32)
    for step, strength, channels in ((128, 40, 3), (32, 16, 3), (8, 9, 1), (2, 8, 1)):
        for channel in range(channels):
            noise = random.standard_normal((size[1] // step + 2, size[0] // step + 2), np.float32)
            layer = strength * np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR))
            total[..., slice(channel, channel + 1) if channels == 3 else slice(None)] += layer[..., None]
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def photos(
    folder: Path,
    size: tuple[int, int],
    suffix: str,
    count: int,
    make: Any = picture,
    distinct: int = DISTINCT,
) -> list[str]:
    """Links to a few distinct files, in the order in which gpuflow reads them."""
    folder.mkdir()
    paths = [str(folder / f"{number:06d}{suffix}") for number in range(count)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: make(size, n).save(paths[n], quality=90), range(distinct)))
        list(pool.map(lambda n: os.link(paths[n % distinct], paths[n]), range(distinct, count)))
    return paths


def clip(path: Path, seconds: int, **options: str) -> int:
    """1080p H.264 with B-frames: a pan of two seconds, over and over. Gives the number of frames."""
    import av

    wide = np.asarray(picture((LARGE[0] + 4 * KEYFRAMES, LARGE[1]), 0))
    with av.open(str(path), "w") as container:
        settings = {"g": str(KEYFRAMES), "preset": "veryfast", "b": "8M", **options}
        stream = container.add_stream("libx264", RATE, settings, width=LARGE[0], height=LARGE[1])
        views = (wide[:, 4 * number :][:, : LARGE[0]].copy() for number in range(KEYFRAMES))
        frames = [*(av.VideoFrame.from_ndarray(view, "rgb24") for view in views), None]
        packets = [packet for frame in frames for packet in stream.encode(frame)]
        for start in range(0, seconds * RATE, KEYFRAMES):
            for packet in packets:
                again = av.Packet(bytes(packet))
                again.pts, again.dts, again.duration = start + packet.pts, start + packet.dts, 1
                again.stream, again.time_base, again.is_keyframe = (
                    stream,
                    Fraction(1, RATE),
                    packet.is_keyframe,
                )
                container.mux(again)
    return seconds * RATE


class _Photos:
    def __getitem__(self, key: tuple[Callable[[str], Any], str]) -> Any:
        return key[0](key[1])


def data_loader(batch: int) -> Callable[[list[str], Callable[[str], Any]], Iterator[Any]]:
    """Gives a function from paths, and a way to read one, to batches. Its workers stay between rounds."""
    from torch.utils.data import DataLoader

    keys: list[Any] = []
    loader = DataLoader(
        _Photos(), batch, sampler=keys, num_workers=CORES, pin_memory=True, persistent_workers=True
    )
    iter(loader)  # the workers fork now, while that is quick

    def batches(paths: list[str], read: Callable[[str], Any]) -> Iterator[Any]:
        keys[:] = [(read, path) for path in paths]
        return iter(loader)

    return batches


def classifier(decode: str) -> Any:
    return running(gpuflow.load(CLASSIFY, {"batch": BATCH}), decode)


@contextlib.contextmanager
def running(
    pipeline: gpuflow.Pipeline, decode: str = "auto"
) -> Iterator[tuple[Callable[..., float], gpuflow.Executor]]:
    """Gives a function that times all of ``gpuflow run`` but for loading and compiling, for one item."""
    with pipeline.compile("cuda", decode=decode) as executor:

        def run(source: Path, count: int, processor: str, every: int = 1) -> float:
            before = executor.decoded[processor]
            spent = timed_job(
                pipeline, executor, source, results := source.with_suffix(".jsonl"), every=every
            )
            assert results.read_bytes().count(b"\n") == executor.decoded[processor] - before == count
            return spent / count

        yield run, executor


def timed_job(
    pipeline: gpuflow.Pipeline,
    executor: gpuflow.Executor,
    source: Path | str,
    results: Path,
    skipping: bool = False,
    keep: Sequence[str] = (),
    every: int = 1,
) -> float:
    """All of ``gpuflow run``, on an executor that is there already."""
    results.unlink(missing_ok=True)
    places = dict.fromkeys(pipeline.outputs, str(results))
    job = Job(pipeline, {pipeline.inputs[0]: str(source)}, places, skipping=skipping, keep=keep, every=every)
    return seconds(
        lambda: as_text(run_job(job, lambda *_: contextlib.nullcontext(executor), watching).as_json())
    )


def peaks(*arguments: object) -> str:
    """The time and the peaks of memory of a whole ``gpuflow run``, from its start to its exit."""
    line, gpu = [sys.executable, "-m", "gpuflow", "run", *map(str, arguments)], device.context(0)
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
