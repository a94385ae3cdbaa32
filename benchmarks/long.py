"""Inputs that are cut into windows, from files in the page cache to results on the disk."""

from __future__ import annotations

import functools
import json
import os
import statistics
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gpuflow
from benchmarks import files
from benchmarks.measure import Comparison, in_turns, seconds

WHISPER, TOKENS = "openai/whisper-base", 96
RATE, WINDOW, FILES, FILE_SECONDS = 16_000, 30, 20, 1800
#: None is the recipe's own. The last of `generate` holds all the windows.
BATCHES, GENERATE_BATCHES = (None, 240), (400, 1200)
STENCIL, SIDE, TILE = Path(__file__).with_name("stencil.yaml"), 40_000, 1024


def whisper() -> Iterator[Comparison]:
    """The times are those of one window."""
    windows = FILES * FILE_SECONDS // WINDOW
    with files.scratch() as root:
        (folder := root / "talks").mkdir()
        with wave.open(str(folder / "0.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(
                np.random.default_rng(0).integers(-3000, 3000, FILE_SECONDS * RATE, np.int16).tobytes()
            )
        for number in range(1, FILES):
            os.link(folder / "0.wav", folder / f"{number}.wav")
        paths, said, theirs = sorted(folder.iterdir()), root / "said.jsonl", root / "theirs.jsonl"
        ours, texts, generate = {}, {}, _generate()
        for batch in BATCHES:
            pipeline = gpuflow.load(
                f"hf://{WHISPER}", {"tokens": TOKENS} | ({"batch": batch} if batch else {})
            )
            with pipeline.compile("cuda") as executor:
                (times,) = in_turns(functools.partial(files.timed_job, pipeline, executor, folder, said))
            ours[pipeline.program.rows] = [it / windows for it in times]
            texts[pipeline.program.rows] = _texts(said)
        small, *large = in_turns(
            functools.partial(generate, paths[:1], 32, 32, theirs),
            *(functools.partial(generate, paths, windows, it, theirs) for it in GENERATE_BATCHES),
        )
        expected = _texts(theirs)
    best, quickest = min(zip(GENERATE_BATCHES, large, strict=True), key=lambda it: statistics.median(it[1]))
    for batch, times in ours.items():
        # In float16 a near tie can fall either way, and the rest of that window's text then differs.
        same = np.mean([one == other for one, other in zip(texts[batch], expected, strict=True)])
        assert same > 0.9, f"at batch {batch}, only {same:.0%} of the texts are those of `generate`"
        name = f"whisper-base at batch {batch}, ten hours ({same:.0%} of texts the same)"
        yield Comparison(name, f"`generate` at its best batch, {best}", 6, times, quickest)
        yield Comparison(name, "`generate` at batch 32", None, times, small)


def _texts(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def _generate() -> Any:
    """Its spectrogram is made on the GPU, which is many times quicker than the model's own processor."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float16).cuda()
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    sound = processor.feature_extractor
    filters, hann = torch.tensor(sound.mel_filters.T).float().cuda(), torch.hann_window(sound.n_fft).cuda()
    backends = torch.nn.attention.SDPBackend

    def read(path: Path) -> Any:
        return torch.from_numpy(np.fromfile(path, np.int16, offset=44)).cuda().view(-1, WINDOW * RATE)

    def whole(paths: list[Path], count: int, batch: int, results: Path) -> None:
        texts = []
        for windows in torch.cat(list(map(read, paths)))[:count].split(batch):
            spectra = torch.stft(
                windows / 32768, sound.n_fft, sound.hop_length, window=hann, return_complex=True
            )
            levels = (filters @ spectra[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
            features = (torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8) / 4 + 1).half()
            # cuDNN's attention plans anew for each length.
            with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
                ids = model.generate(features, max_new_tokens=TOKENS, force_unique_generate_call=True)
            texts += processor.batch_decode(ids.tolist(), skip_special_tokens=True)
        results.write_text("".join(json.dumps({"text": it}) + "\n" for it in texts))

    return lambda paths, count, *rest: seconds(lambda: whole(paths, count, *rest)) / count


def stencil() -> Iterator[Comparison | str]:
    """Both sides end with their result synced to the disk."""
    with files.scratch() as root:
        _scan(source := root / "scan.npy", SIDE)
        pipeline, smooth, theirs = (
            gpuflow.load(STENCIL, {"tile": TILE}),
            root / "smooth.npy",
            root / "theirs.npy",
        )
        with pipeline.compile("cuda") as executor:
            times = in_turns(
                functools.partial(files.timed_job, pipeline, executor, source, smooth),
                functools.partial(_cupy_loop, source, theirs),
            )
        found, expected = (np.load(it, mmap_mode="r") for it in (smooth, theirs))
        assert all(np.array_equal(found[at], expected[at]) for at in (*range(0, SIDE, 97), -1))
        name = f"five-point stencil, {SIDE:,} x {SIDE:,}"
        yield Comparison(name, "a CuPy loop over the same tiles", 2, *times)
        _scan(tenth := root / "tenth.npy", round(SIDE / 10**0.5))
        for path in (tenth, source):
            yield f"\n{path.stat().st_size >> 20:,} MiB: {files.peaks(STENCIL, '-i', path, '-o', smooth)}"


def _scan(path: Path, side: int) -> None:
    rows = np.random.default_rng(0).integers(0, 1 << 16, (1009, side), np.uint16)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<u2", "fortran_order": False, "shape": (side, side)}
        )
        file.writelines(rows[: side - start].data for start in range(0, side, len(rows)))
        os.fsync(file.fileno())


def _cupy_loop(source: Path, target: Path) -> float:
    """It writes a row of tiles at a time, which takes two thirds of the time of a memory map."""
    import cupy
    import cupyx

    mean = cupy.ElementwiseKernel("T a, T b, T c, T d, T e", "T y", "y = (a + b + c + d + e) / 5")
    tile, result = (cupyx.empty_pinned((it, it), np.uint16) for it in (TILE + 2, TILE))
    x, band = cupy.empty(tile.shape, np.uint16), np.zeros((TILE, SIDE), np.uint16)

    def whole() -> None:
        scan = np.load(source, mmap_mode="r")
        with target.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(scan))
            for top in range(0, SIDE, TILE):
                rows = band[: SIDE - top]
                for left in range(0, SIDE, TILE):
                    part = scan[max(top - 1, 0) : top + TILE + 1, max(left - 1, 0) : left + TILE + 1]
                    if part.shape != tile.shape:
                        tile[...] = 0
                    tile[not top :, not left :][: len(part), : part.shape[1]] = part
                    x.set(tile)
                    mean(x[1:-1, 1:-1], x[:-2, 1:-1], x[2:, 1:-1], x[1:-1, :-2], x[1:-1, 2:]).get(out=result)
                    rows[:, left : left + TILE] = result[: len(rows), : SIDE - left]
                file.write(rows.data)
            file.flush()
            os.fsync(file.fileno())

    target.unlink(missing_ok=True)
    return seconds(whole)
