"""Runs the examples in the manual. Each test unpacks all the blocks of its page, so none can be missed."""

import ast
import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import wave
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import gpuflow
from benchmarks.camera import relay, sending
from benchmarks.servers import free_port
from gpuflow.kernels.toolkit import wheel_roots
from gpuflow.tools.profile.nsight import find_nsys
from tests import models
from tests.data.conftest import in_empty_folder  # noqa: F401
from tests.examples.conftest import photos, resnet, resnet_weights  # noqa: F401
from tests.examples.support import from_hub, save, spoken
from tests.media.support import by_pyav, clip, counting, film, folder_of, lines, photo
from tests.support import ROOT, buffer, command, visible, write
from tests.tables import support as tables

PAGES = {path.stem: path for path in (*(ROOT / "docs").glob("*.md"), ROOT / "README.md")}
PAGES["examples"] = ROOT / "pipelines/README.md"


def blocks(page):
    return re.findall(r"^```\w+\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def shell(*scripts):
    """pip installs gpuflow itself, and finds all else in this environment."""
    Path("bin").mkdir(exist_ok=True)
    for name, words in {"python": "", "python3": "", "gpuflow": "-m gpuflow"}.items():
        Path("bin", name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {words} "$@"\n')
        Path("bin", name).chmod(0o755)
    places = [Path("bin").absolute(), Path(find_nsys() or "nsys").parent, os.environ["PATH"]]
    pip = {"PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    paths = {"PATH": ":".join(map(str, places)), "PYTHONPATH": sysconfig.get_path("purelib")}
    paths["LD_LIBRARY_PATH"] = ":".join(str(it) for root in wheel_roots() for it in root.glob("*/lib"))
    line = ["bash", "-ec", "\n".join(scripts)]
    done = subprocess.run(
        line, env=os.environ | pip | paths | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_out():
    for folder in ("gpuflow", "pipelines"):
        shutil.copytree(
            ROOT / folder,
            folder,
            ignore=shutil.ignore_patterns("*.onnx", "*.pt2", "detr", "resnet18", "__pycache__"),
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, file)


def floats(name, shape, init=None, **keys):
    return buffer(name, shape, "float32", **keys, **({} if init is None else {"init": init}))


def results(block, before, outputs, backend="cpu", **top):
    """Of a block of nodes, after the given ones."""
    spec = {"version": 1, "nodes": [*before, *yaml.safe_load(block)], "outputs": outputs.split(), **top}
    with gpuflow.load(spec).compile(backend) as executor:
        return list(executor.run().values())


def doubling(name="pipeline.yaml"):
    nodes = [floats("x", ["n"]), {"compute": "double", "do": "y = 2 * x"}]
    return write(
        Path.cwd(),
        {"version": 1, "params": {"n": 4}, "inputs": ["x"], "outputs": ["y"], "nodes": nodes},
        name,
    )


def execute(block, **names):
    code = compile(block, "<manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if waiting := eval(code, names):
        asyncio.run(waiting)
    return names


def test_each_page_with_an_example_has_a_test():
    assert [
        page for page in PAGES if blocks(page) and f"test_{page.replace('-', '_').lower()}" not in globals()
    ] == []


def test_readme(photos):  # noqa: F811
    first, pipeline, tests = blocks("README")
    for repository in ("google/vit-base-patch16-224", "microsoft/resnet-50"):
        from_hub(repository, "model.safetensors")
    check_out()
    shutil.copytree(ROOT / "docs/images", "docs/images")
    assert json.loads(shell(first).splitlines()[-1])["labels"][0].startswith("web site")
    assert Path(".venv/bin/gpuflow").exists()
    assert tests.split(" && ")[1] in (ROOT / ".ci/run").read_text()

    write(Path.cwd(), pipeline, "classify.yaml")
    folder_of({"cup.png": (photos / "coffee.png").read_bytes()}, "photos")
    shell(re.search(r"`(gpuflow run classify.*?)`", PAGES["README"].read_text())[1])
    assert lines("found.jsonl")[0]["classes"][0] == "espresso"


def test_models(photos):  # noqa: F811
    run, new, stock, function, node = blocks("models")
    for repository in ("facebook/dinov2-small", "microsoft/resnet-50"):
        from_hub(repository, "model.safetensors")
    folder_of({"cup.png": (photos / "coffee.png").read_bytes()}, "photos")
    for commands in (run, new):
        shell("rm -f found.jsonl", commands)
        assert lines("found.jsonl")[0]["labels"][0] == "espresso"
    spec = {"version": 1, "batch": True, "inputs": ["image"], "outputs": ["tokens"]}
    with gpuflow.load(spec | {"nodes": yaml.safe_load(stock)}).compile("cpu") as executor:
        tokens = executor.run({"image": Path("photos/cup.png")})["tokens"]
    np.testing.assert_allclose(tokens[0], np.load("vectors.npy")[0], atol=0.01)
    Path("net.py").write_text(function)
    np.testing.assert_allclose(results(node, [floats("rows", [8, 16], 1)], "odds")[0].sum(1), 1, atol=1e-6)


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


def test_text():
    commands, program, pipeline = blocks("text")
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
    assert (got["vectors"] @ got["one"]).argmax() == 0
    with gpuflow.load(yaml.safe_load(pipeline)).compile("cpu") as executor:
        assert executor.map({"text": ["a cat", "a " * 999]})["tokens"].tolist() == [4, 256]


def test_tables():
    (commands,) = blocks("tables")
    doubling()
    Path("samples.csv").write_text("id,a,b,c,d\n007,1,2,3,4\n")
    np.save("a.npy", np.ones(4, np.float32))
    tables.shard(Path(folder_of({}, "shards"), "0.tar"), {"a.npy": Path("a.npy").read_bytes()})
    shell(commands)
    assert tables.rows_of("results.parquet") == [{"item": 0, "id": "007", "y": [2, 4, 6, 8]}]
    assert Path("results.csv").read_text().splitlines()[1] == '0,shards/0.tar,0,a,"[2.0, 2.0, 2.0, 2.0]"'


def test_examples():
    (run,) = blocks("examples")
    check_out()
    assert "as expected" in shell(run)


def test_getting_started(photos):  # noqa: F811
    install, detect, pipeline, first, kernel, second = blocks("getting-started")
    from_hub("facebook/detr-resnet-50", "model.safetensors")
    check_out()
    folder_of({"cat.png": (photos / "chelsea.png").read_bytes(), "sky.jpg": photo(300, 200)}, "photos")
    Image.fromarray(np.uint8(255 * np.eye(512, k=500))).save("photos/stars.png")
    write(Path.cwd(), pipeline, "sharp.yaml")
    shell(install, detect, first)
    assert lines("found.jsonl")[0]["labels"] == ["cat"]
    assert lines("measures.jsonl")[0]["brightness"] == pytest.approx(112, abs=8)
    write(Path.cwd(), pipeline.replace("sharpness]", "sharpness, specks]") + kernel, "sharp.yaml")
    shell(second)
    assert lines("measures.jsonl")[2]["specks"] == 12


def test_compute(backend):
    (pipeline,) = blocks("compute")
    flags = "-o", "pixels=pixels.npy", "--dump", "scaled=scaled.npy", "-p", "mean=[0, 0, 1]"
    finished = command("run", write(Path.cwd(), pipeline), "--backend", backend, *flags)
    assert finished.returncode == 0, finished.stderr
    pixels, scaled = (np.load(f"{name}.npy") for name in ("pixels", "scaled"))
    np.testing.assert_array_equal(pixels, scaled.astype(np.float16).transpose(0, 3, 1, 2), strict=True)
    assert scaled[..., 2].max() < 0 < scaled[..., 0].min()


def test_control():
    unrolled, branch, loop, setup, use = blocks("control")
    pipeline = gpuflow.load({"version": 1, "params": {"width": 64}, "nodes": yaml.safe_load(unrolled)})
    assert pipeline.program.endpoints["level_3"].region.shape == (8, 8)

    for level, expected in ((9, [9, 0]), (1, [0, 1])):
        state = floats("grey", [], level), floats("before", [], 0), floats("still", [], 0)
        assert results(branch, state, "before still") == expected

    start = floats("x", [2], [4, 9]), floats("u", [2], 1), floats("v", [2], 0)
    roots, passes = results(loop, start, "u step", params={"tolerance": 1e-5})
    assert roots == pytest.approx([2, 3]) and 3 < passes < 10

    np.save("chirp.npy", chirp := np.exp(1j * np.arange(64) ** 2 / 64).astype(np.complex64))
    with gpuflow.load(
        yaml.safe_load(setup) | {"version": 1, "inputs": ["signal"], "outputs": ["echoes"]}
    ).compile("cpu") as executor:
        assert executor.run({"signal": np.pad(chirp, (100, 860))})["echoes"].argmax() == 100

    nodes = [floats("photo", [8]), {"compute": "find", "do": "boxes = photo[0] + zeros((most, 4))"}]
    signature = {"params": {"most": 1}, "inputs": ["photo"], "outputs": ["boxes"]}
    write(Path.cwd(), {"version": 1, **signature, "nodes": nodes}, "detect.yaml")
    np.testing.assert_array_equal(results(use, [floats("frame", [8], 7)], "faces")[0], np.full((16, 4), 7))


def test_files():
    commands, line = blocks("files")
    doubling()
    np.save("samples.npy", samples := np.arange(12, dtype=np.float32).reshape(3, 4))
    samples.tofile("samples.raw")
    np.save(Path(folder_of({}, "samples"), "a.npy"), samples[1])
    shell(commands, "gpuflow run pipeline.yaml -i samples/ -o classes.jsonl")
    assert np.load("results.npy").tobytes() == Path("results.raw").read_bytes() == (2 * samples).tobytes()
    np.testing.assert_array_equal(np.load("results/a.npy"), 2 * samples[1])
    assert list(json.loads(line))[:2] == list(lines("classes.jsonl")[0])[:2]


def test_format():
    copies, expect = blocks("format")
    before = floats("img", [80, 80], 5), floats("tile", [64, 64]), floats("hist", [4], 1)
    pair = floats("a", [6], list(range(1, 7))), floats("b", [4], 0)
    tile, hist, b = results(copies, before + pair, "tile hist b")
    assert (tile == 5).all() and hist.tolist() == [0, 1, 0, 1] and b.tolist() == [6, 0, 0, 1]

    functions = "def scale(x): return 2 * x\ndef same_set(got, expected): return set(got) == set(expected)"
    Path("reference.py").write_text(functions)
    np.save("boxes.npy", np.float32([2, 1]))
    nodes = [floats("x", [2], [1, 2]), {"compute": "work", "do": "y = 2 * x\nboxes = x + 0"}]
    spec = {"version": 1, "inputs": ["x"], "outputs": ["y", "boxes"], "nodes": nodes} | yaml.safe_load(expect)
    assert command("run", write(Path.cwd(), spec)).stdout.count("as expected") == 2


def test_inference():
    infer, cache, lengths, varying, call, function, batch = blocks("inference")
    model = models.onnx_model
    model(Path("resnet18.onnx"), "(float[n,2] pixels) => (float[n,2] logits) { logits = Neg(pixels) }")
    assert results(infer, [floats("batch", [1, 2], 3)], "scores")[0].tolist() == [[-3, -3]]

    model(
        Path("step.onnx"), "(float[3] cache, int32 at) => (float row) { row = ReduceSum<keepdims=0>(cache) }"
    )
    state = floats("cache", [3], 1), buffer("position", [], "int32", init=1)
    assert results(cache, state, "cache")[0].tolist() == [1, 3, 1]

    model(
        Path("nms.onnx"),
        "(float[4,2] boxes, float[2,2,1] scores) => (int64[k,3] kept) "
        "{ at = NonZero(scores) kept = Transpose(at) }",
    )
    given = floats("boxes", [4, 2], 0), floats("scores", [2, 2, 1], [[[0], [1]], [[0], [0]]])
    assert results(varying, given, "kept")[0].tolist() == [[0, 1, 0]]

    Path("ops.py").write_text(function)
    assert results(call, [floats("samples", [4], 1), floats("bins", [3])], "bins")[0].tolist() == [2, 0, 0]

    nodes = [
        buffer("photos", [8, 256, 256, 3], "uint8"),
        {"compute": "pick", "do": "classes = photos[:, 0, :5, 0]"},
    ]
    with gpuflow.load({"version": 1, "nodes": nodes} | yaml.safe_load(batch)).compile("cpu") as executor:
        assert executor.run({"photos": np.ones((256, 256, 3), np.uint8)})["classes"].tolist() == [1] * 5

    torch = pytest.importorskip("torch")
    program = torch.export.export(
        torch.nn.ReLU(), (torch.ones(1, 4),), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}]
    )
    torch.export.save(program, "wav2vec2.pt2")
    counts = buffer("samples", [], "int32", init=3), buffer("found", [], "int32", init=2)
    letters, logits = results(
        lengths, [floats("audio", [8], 1), floats("crops", [16, 2], 1), *counts], "letters logits"
    )
    assert letters.tolist() == [1] * 3 and logits.tolist() == [[-1, -1]] * 2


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


def test_serving(photos):  # noqa: F811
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


def test_media():
    commands, audio = blocks("media")
    pytest.importorskip("av")
    check_out()
    folder_of({"a.jpg": photo(90, 120), "cut.jpg": photo(90, 120)[:900]}, "photos")
    shell(commands)
    assert visible("edges") == ["a.png"]

    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    spec = {"version": 1, "inputs": ["sound"], "outputs": ["sound"], "nodes": yaml.safe_load(audio)}
    with gpuflow.load(spec).compile("cpu") as executor:
        assert executor.run({"sound": Path("a.wav")})["sound"].shape == (1600,)


def test_profiling(resnet):  # noqa: F811
    profile, nsys, why, tune = blocks("profiling")
    check_out()
    shutil.copy(resnet("onnx"), "pipelines/classify")
    folder_of({f"{number}.jpg": photo(90, 120, number) for number in range(4)}, "photos")
    line, _, shown = profile.removeprefix("$ ").partition("\n")
    labels = re.compile(r"^(\w+(?: \w+)?)  ", re.MULTILINE)
    assert set(labels.findall(shell(line))) == set(labels.findall(shown))
    line, _, shown = why.removeprefix("$ ").partition("\n")
    assert shell("gpuflow new demo > /dev/null", line) == shown

    spec = yaml.safe_load(Path("demo/pipeline.yaml").read_text())
    spec["nodes"][-2:-1] = yaml.safe_load(tune)
    tuning = command("tune", write(Path("demo"), spec, "tuned.yaml"), "-pn=4096", "--seconds", 0.02)
    assert tuning.returncode == 0 and "UNROLL=4" in tuning.stderr
    if not find_nsys():
        pytest.skip("needs nsys, on the PATH or in GPUFLOW_NSYS")
    shell(nsys)
    assert Path("report1.nsys-rep").exists()


def test_python(backend):
    first, jobs, files, futures, on_device = blocks("python")
    doubling("scale.yaml")
    x = np.arange(4096, dtype=np.float32)
    names = execute(first, x=x, frames=[x + 1])
    np.testing.assert_array_equal([names["y"], names["result"]["y"]], [2 * x, 2 * x + 2])
    with names["pipeline"].compile(backend) as executor:
        got = execute(futures, executor=executor, frame=x, camera=lambda: [{"x": x + 1}])
        np.testing.assert_array_equal([got["future"].result()["y"], got["result"]["y"]], [2 * x, 2 * x + 2])

    np.save(Path(folder_of({"b.npy": b"broken"}, "samples"), "a.npy"), x)
    got = execute(jobs, pipeline=names["pipeline"], rows=np.stack([x, x + 1]))
    np.testing.assert_array_equal(got["y"], [2 * x, 2 * x + 2])
    assert [it["y"] for it in lines("found.jsonl")] == [(2 * x).tolist()] and len(
        got["summary"]["skipped"]
    ) == 1

    folder_of({"a.jpg": photo(20, 30)}, "photos")
    spec = {
        "version": 1,
        "inputs": ["photo"],
        "outputs": ["photo"],
        "nodes": [buffer("photo", [20, 30, 3], "uint8")],
    }
    with gpuflow.load(spec).compile(backend) as executor:
        execute(files, executor=executor, body=photo(20, 30), Path=Path)
        assert sum(executor.decoded.values()) == 2
    if backend == "cuda":
        torch = pytest.importorskip("torch")
        got = execute(on_device, pipeline=names["pipeline"], torch=torch, mine=torch.cuda.Stream())
        assert torch.equal(got["y"], 2 * got["x"])


def test_scale():
    commands, program = blocks("scale")
    pytest.importorskip("ray")
    pipeline, x = gpuflow.load(doubling()), np.ones(4, np.float32)
    np.save(Path(folder_of({}, "samples"), "a.npy"), x)
    for line in commands.splitlines():
        shell(line.replace("gpuflow run", "gpuflow run --backend cpu"))
        np.testing.assert_array_equal(np.load("results/a.npy"), 2 * x)
        shutil.rmtree("results")
    on_cpu = program.replace("compile(", "compile('cpu', ")
    np.testing.assert_array_equal(
        execute(on_cpu, pipeline=pipeline, items=[{"x": x}] * 3)["result"]["y"], 2 * x
    )
