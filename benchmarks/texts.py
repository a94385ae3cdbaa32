"""Texts from Parquet to Parquet, and small JPEGs from shards and from a column."""

from __future__ import annotations

import functools
import io
import pydoc_data.topics
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import gpuflow
from benchmarks import commands, files, measure
from benchmarks.measure import Comparison, Timed, compare_times, in_turns, repeated, seconds
from gpuflow.engines import tokenizers

MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS, FEW, PHOTOS = 1_000_000, 1000, 16_384
#: The baselines' rates are taken from the first so many.
SAMPLE = 32_768


def passages(count: int, median: int, seed: int) -> list[str]:
    """Stretches of Python's manual, whose numbers of words are log-normal."""
    words, random = " ".join(pydoc_data.topics.topics.values()).split(), np.random.default_rng(seed)
    words = [it for it in words if it.rstrip(".,").isalpha()]
    text, starts = " ".join(words), np.cumsum([0, *(len(it) + 1 for it in words)])
    lengths = random.lognormal(np.log(median), 0.7, count).clip(1, 2000).astype(int)
    firsts = random.integers(0, len(words) - lengths)
    return [
        text[a : b - 1]
        for a, b in zip(starts[firsts].tolist(), starts[firsts + lengths].tolist(), strict=True)
    ]


def minilm() -> Iterator[Comparison]:
    import sentence_transformers
    import torch

    texts = passages(TEXTS, 28, 0)
    torch.backends.cuda.enable_cudnn_sdp(False)
    library = sentence_transformers.SentenceTransformer(MINILM, device="cuda").half()
    expected = library.encode(texts[:256])

    def theirs(batch: int) -> float:
        return seconds(lambda: library.encode(texts[:SAMPLE], batch_size=batch)) / SAMPLE

    slowly = min(map(theirs, (128, 512, 2048)))
    torch.backends.cuda.enable_cudnn_sdp(True)
    pipeline = gpuflow.load(f"hf://{MINILM}")
    ours, found = job(pipeline, {"body": texts})
    np.testing.assert_allclose(np.stack(found["embedding"].to_numpy(False)), expected, atol=0.01)
    name, tokenising = _name(pipeline, texts), _tokenizer_alone(pipeline, texts)
    yield Comparison(name, "sentence-transformers", 8, ours, [slowly] * len(ours))
    yield Comparison(name, "`encode_batch_fast` alone", 0.6, ours, [tokenising] * len(ours))


def mpnet() -> Iterator[Comparison]:
    return _against_the_bound(MPNET, {"body": passages(TEXTS, 28, 0)})


def reranker() -> Iterator[Comparison]:
    return _against_the_bound(
        RERANKER, {"question": passages(TEXTS, 7, 1), "paragraph": passages(TEXTS, 55, 2)}
    )


def _against_the_bound(name: str, columns: dict[str, list[str]]) -> Iterator[Comparison]:
    pipeline = gpuflow.load(f"hf://{name}")
    samples = (it[:SAMPLE] for it in columns.values())
    texts: list[Any] = list(zip(*samples, strict=True)) if len(columns) > 1 else next(samples)
    ours, found = job(pipeline, columns)
    (model, check), tokenising = _model_alone(name, pipeline, texts), _tokenizer_alone(pipeline, texts)
    check(found)
    is_by_model = 0.85 / model < 0.6 / tokenising
    for baseline, theirs, target in (
        ("the model alone", model, 0.85 if is_by_model else None),
        ("`encode_batch_fast` alone", tokenising, None if is_by_model else 0.6),
    ):
        yield Comparison(_name(pipeline, texts), baseline, target, ours, [theirs] * len(ours))


def job(pipeline: gpuflow.Pipeline, columns: dict[str, list[str]]) -> tuple[list[float], Any]:
    """The time for a text in each round, and the first results."""
    with files.scratch() as root, pipeline.compile("cuda") as executor:
        count = len(next(iter(columns.values())))
        table = pa.table({"id": np.arange(count), **columns})
        times = []
        for rows in (SAMPLE, *[count] * measure.ROUNDS):
            parquet.write_table(table[:rows], source := root / "texts.parquet")
            results, key = root / "results.parquet", ",".join(columns)
            times.append(files.timed_job(pipeline, executor, f"{source}:{key}", results, keep=["id"]) / rows)
        np.testing.assert_array_equal(parquet.read_table(results, columns=["id"])["id"], table["id"])
        return times[1:], next(parquet.ParquetFile(results).iter_batches(256))


def _tokenizer(pipeline: gpuflow.Pipeline) -> Any:
    return tokenizers.load(pipeline.program.input_ports["text"].tokenizer)


def _name(pipeline: gpuflow.Pipeline, texts: list[Any]) -> str:
    return (
        f"{pipeline.name}, {np.mean(list(map(len, _tokenizer(pipeline).encode(texts[:SAMPLE])))):.0f} tokens"
    )


def _tokenizer_alone(pipeline: gpuflow.Pipeline, texts: list[Any]) -> float:
    """It reads no ids."""
    encode = _tokenizer(pipeline).encode

    def timed(size: int) -> float:
        kept: list[Any] = []
        return (
            seconds(lambda: kept.extend(encode(texts[at : at + size]) for at in range(0, SAMPLE, size)))
            / SAMPLE
        )

    return min(map(timed, (2048, 8192, SAMPLE) * 2))


def _model_alone(name: str, pipeline: gpuflow.Pipeline, texts: list[Any]) -> tuple[float, Any]:
    """Full batches of each bucket as CUDA graphs, on tokens and a ready mask that are on the GPU already."""
    import torch
    import transformers

    kind = transformers.AutoModelForSequenceClassification if name == RERANKER else transformers.AutoModel
    model = kind.from_pretrained(name, dtype=torch.float16).requires_grad_(False).cuda()
    programs = pipeline.program.each_bucket
    rooms = [it.params["length"] for it in programs]
    lengths = np.minimum(list(map(len, _tokenizer(pipeline).encode(texts))), rooms[-1])
    total = 0.0
    for program, share in zip(
        programs, np.bincount(np.searchsorted(rooms, lengths)) / len(texts), strict=False
    ):
        ids = torch.randint(1000, 9000, (program.rows, program.params["length"]), device="cuda")
        hidden = torch.zeros(len(ids), 1, 1, ids.shape[1], dtype=torch.float16, device="cuda")
        hidden[..., -1] = -1e4
        if name == MPNET:  # it would work its table of positions out on the host, which no graph can hold
            bias = type(model.encoder).compute_position_bias(model.encoder, hidden.view(ids.shape))
            model.encoder.compute_position_bias = lambda *_, bias=bias: bias
        repeated(model, 3, ids, hidden)()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(ids, hidden)
        replay = lambda graph=graph: (repeated(graph.replay, 10)(), torch.cuda.synchronize())  # noqa: E731
        total += share * min(seconds(replay) for _ in range(2)) / 10 / len(ids)

    vars(model.base_model.encoder).pop("compute_position_bias", None)

    def check(found: Any) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        for row, text in enumerate(texts[:16]):
            output = model(
                **tokenizer([text], truncation=True, max_length=rooms[-1], return_tensors="pt").to("cuda")
            )
            expected = (
                output[0][0] if name == RERANKER else torch.nn.functional.normalize(output[0].mean(1))[0]
            )
            np.testing.assert_allclose(found[-1][row].as_py(), expected.cpu().numpy().squeeze(), atol=0.01)

    return total, check


def command() -> Iterator[Comparison]:
    with files.scratch() as root:
        parquet.write_table(pa.table({"body": passages(FEW, 28, 0)}), source := root / "texts.parquet")
        ours = commands.python(
            "-m", "gpuflow", "run", f"hf://{MINILM}", "-i", source, "-o", root / "ours.parquet"
        )
        theirs = commands.python(
            Path(__file__).with_name("embed.py"), MINILM, source, root / "theirs.parquet"
        )
        comparison = compare_times(
            f"MiniLM, {FEW:,} texts", "a sentence-transformers script", 1, ours, theirs
        )
        found = (
            parquet.read_table(root / f"{it}.parquet")["embedding"].to_pylist() for it in ("ours", "theirs")
        )
        np.testing.assert_allclose(*found, atol=0.01)
        yield comparison


def shards() -> Iterator[Comparison]:
    """As WebDataset and the hub's data sets store them: with a class beside each photo."""
    with files.scratch() as root, files.classifier("auto") as (run, _):
        paths = files.photos(folder := root / "photos", files.SMALL, ".jpg", PHOTOS)
        photos = [Path(it).read_bytes() for it in paths[: files.DISTINCT]] * (PHOTOS // files.DISTINCT)
        with tarfile.open(root / "shard.tar", "w") as archive:
            for number, photo in enumerate(photos):
                for suffix, data in (("jpg", photo), ("cls", b"1")):
                    member = tarfile.TarInfo(f"{number:06d}.{suffix}")
                    member.size, member.mtime = len(data), 0.5
                    archive.addfile(member, io.BytesIO(data))
        table = pa.table({"image": [{"bytes": it, "path": "a.jpg"} for it in photos], "label": range(PHOTOS)})
        parquet.write_table(table, root / "column.parquet", row_group_size=100, use_dictionary=False)
        sources = folder, root / "shard.tar", root / "column.parquet"
        timed: list[Timed] = [functools.partial(run, it, PHOTOS, "gpu") for it in sources]
        theirs, *ours = in_turns(*timed)
    for name, times in zip(("a tar shard", "a Parquet column"), ours, strict=True):
        yield Comparison(f"`classify`, small JPEGs from {name}", "the same from a folder", 0.9, times, theirs)
