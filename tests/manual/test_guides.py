"""Runs the guides' examples. Each test unpacks all the blocks of its page, so none can be missed."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import gpuflow
from benchmarks.camera import relay, sending
from benchmarks.servers import free_port
from gpuflow.tools.profile.nsight import find_nsys
from tests.examples.support import from_hub, save, spoken
from tests.manual.support import blocks, check_out, execute, shell
from tests.media.support import by_pyav, clip, counting, film, folder_of, lines, photo
from tests.support import ROOT, command, write
from tests.tables import support as tables


def test_readme():
    first, tests = blocks("README")
    from_hub("google/vit-base-patch16-224", "model.safetensors")
    check_out()
    shutil.copytree(ROOT / "docs/images", "docs/images")
    assert json.loads(shell(first).splitlines()[-1])["labels"][0].startswith("web site")
    assert Path(".venv/bin/gpuflow").exists()
    assert tests.split(" && ")[1] in (ROOT / ".ci/run").read_text()


def test_install():
    (install,) = blocks("install")
    check_out()
    shell(install)
    assert Path(".venv/bin/gpuflow").exists()


def test_photos(photos):
    classify, embed, new = blocks("photos")
    for repository in ("facebook/dinov2-small", "microsoft/resnet-50"):
        from_hub(repository, "model.safetensors")
    folder_of({"cup.png": (photos / "coffee.png").read_bytes()}, "photos")
    for commands in (classify, new):
        shell("rm -f found.jsonl", commands)
        assert lines("found.jsonl")[0]["labels"][0] == "espresso"
    shell(embed)
    assert np.load("vectors.npy").shape == (1, 384)


def test_text():
    embed, others, program, pipeline = blocks("text")
    commands = embed + others
    for repository in re.findall(r"hf://(\S+)", commands):
        from_hub(repository, "model.safetensors")
    columns = {"id": [7, 8], "title": ["Is it good?"] * 2, "body": ["It is very good.", "Awful pasta."]}
    tables.parquet("reviews.parquet", columns)
    shell(commands)
    assert [(it["id"], len(it["embedding"])) for it in tables.rows_of("vectors.parquet")] == [
        (7, 384),
        (8, 384),
    ]
    assert Path("found.csv").read_text().splitlines()[2].startswith('1,"[""NEGATIVE')
    first, second = lines("scores.jsonl")
    assert first["score"] > second["score"] and first["body"] == columns["body"][0]
    got = execute(program.replace("compile()", "compile('cpu')"))
    np.testing.assert_allclose(got["vectors"] @ got["vectors"].T, np.eye(2), atol=0.3)
    with gpuflow.load(yaml.safe_load(pipeline)).compile("cpu") as executor:
        assert executor.map({"text": ["a cat", "a " * 999]})["tokens"].tolist() == [4, 256]


def test_serving(photos):
    start, requests, program = blocks("serving")
    pytest.importorskip("tritonclient.http")
    from tests.server.support import serving

    for repository in re.findall(r"hf://(\S+)", start):
        from_hub(repository, "model.safetensors")
    Image.open(photos / "chelsea.png").save("cat.jpg")
    with serving(Path.cwd(), [], *start.replace("8001", "0").split()[2:]) as server:
        cat, sentence = map(
            json.loads, shell(requests.replace("localhost:8000", server.address)).splitlines()
        )
        vectors = execute(program.replace("localhost:8000", server.address))["vectors"]
        two = server.ask("/all-MiniLM-L6-v2", {"text": ["a", "b"]})
    assert "cat" in cat["labels"][0] and (vectors @ sentence["embedding"]).argmax() == 0
    assert two[0] == 400


def test_long():
    whisper, pipeline, commands, position, size = blocks("long")
    from_hub("openai/whisper-base", "model.safetensors")
    os.mkdir("talks"), os.mkdir("scans")
    save("talks/a.wav", spoken("ɡˈʊd mˈɔːɹnɪŋ."))  # noqa: RUF001
    scan = np.random.default_rng(0).integers(0, 1 << 16, (700, 530), np.uint16)
    for path in ("scan.tif", "scans/a.png"):
        Image.fromarray(scan).save(path)
    write(Path.cwd(), pipeline, "smooth.yaml")
    shell(whisper, commands)
    assert "morning" in lines("said.jsonl")[0]["text"].lower()
    padded = np.pad(scan, 1, "reflect").astype(float)
    expected = (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]) / 4
    assert np.array_equal(Image.open("smooth.tif"), expected) and np.array_equal(
        np.load("smooth/a.npy"), expected
    )

    folder_of({f"{number}.png": photo(30, 50, number, codec="PNG") for number in range(2)}, "photos")
    for block, name, output in ((position, "frame", "before"), (size, "photo", "mask")):
        spec = {"version": 1, "inputs": [name], "outputs": [output], "nodes": yaml.safe_load(block)}
        gpuflow.load(spec).process("photos", f"{output}/*.png", backend="cpu")
    assert Path("before/0.png").read_bytes() != Path("before/1.png").read_bytes()
    assert Image.open("mask/1.png").size == (50, 30)


def test_arrays():
    starter, pipeline, first, kernel, second, program = blocks("arrays")
    write(Path.cwd(), pipeline, "level.yaml")
    assert "as expected" in shell(starter, first)
    signals = np.load("signals.npy")
    levels = np.float32([it["level"] for it in lines("levels.jsonl")])
    np.testing.assert_allclose(levels, signals.std(1), rtol=1e-4)

    write(Path.cwd(), pipeline.replace("[level]", "[level, peaks]") + kernel, "level.yaml")
    shell(second)
    peaks = execute(program.replace("compile()", "compile('cpu')"))["peaks"]
    assert peaks.tolist() == [it["peaks"] for it in lines("peaks.jsonl")]
    expected = (signals - signals.mean(1, keepdims=True) > 3 * levels[:, None]).sum(1)
    # The signals are random, so one value may lie within a rounding of the threshold.
    assert abs(peaks - expected).sum() <= 1


def test_video():
    commands, camera = blocks("video")
    pytest.importorskip("av")
    check_out()
    clip("clip.mp4", frames=3)
    shell(commands)
    assert len(by_pyav("out.mp4")[0]) == 3
    if not shutil.which("mediamtx"):
        pytest.skip("needs mediamtx")
    write(Path.cwd(), counting() | {"outputs": ["n"]})
    with relay(Path.cwd(), free_port()) as url, sending(film(), url, 50):
        shell(re.sub(r"rtsp://\S+", f"{url} --items 3", camera))
    assert len(lines("seen.jsonl")) == 3


def test_profiling(resnet):
    first, profile, why, nsys, tune = blocks("profiling")
    check_out()
    shell(first)
    shutil.copy(resnet("onnx"), "pipelines/classify")
    folder_of({f"{number}.jpg": photo(90, 120, number) for number in range(4)}, "photos")
    line, _, shown = profile.removeprefix("$ ").partition("\n")
    labels = re.compile(r"^(\w+(?: \w+)?)  ", re.MULTILINE)
    assert set(labels.findall(shell(line))) == set(labels.findall(shown))
    line, _, shown = why.removeprefix("$ ").partition("\n")
    assert shell(line) == shown

    spec = yaml.safe_load(Path("demo/pipeline.yaml").read_text())
    spec["nodes"][-2:-1] = yaml.safe_load(tune)
    tuning = command("tune", write(Path("demo"), spec, "tuned.yaml"), "-pn=4096", "--seconds", 0.02)
    assert tuning.returncode == 0 and "UNROLL=4" in tuning.stderr
    if not find_nsys():
        pytest.skip("needs nsys, on the PATH or in GPUFLOW_NSYS")
    shell(nsys)
    assert Path("report1.nsys-rep").exists()


def test_examples():
    (run,) = blocks("examples")
    check_out()
    assert "as expected" in shell(run)
