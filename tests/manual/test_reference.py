"""Runs the reference's examples. Each test unpacks all the blocks of its page, so none can be missed."""

import json
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
import yaml

import gpuflow
from tests import models
from tests.examples.support import from_hub
from tests.manual.support import blocks, doubling, execute, floats, results, shell
from tests.media.support import folder_of, lines, photo
from tests.support import buffer, command, write
from tests.tables import support as tables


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


def test_compute(backend):
    pipeline, masks, darts = blocks("compute")
    x = [floats("x", [7], [4, -1, float("nan"), 9, 2, 6, 1])]
    assert [it.tolist() for it in results(masks, x, "large x", backend)] == [
        [4, 9, 6],
        [-2, -1, 0, 3, 2, 0, 1],
    ]
    assert results(darts, [], "estimate", backend) == [pytest.approx(np.pi, abs=0.01)]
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


def test_models(photos):
    stock, function, node = blocks("models")
    from_hub("facebook/dinov2-small", "model.safetensors")
    item = {"image": photos / "coffee.png"}
    spec = {"version": 1, "batch": True, "inputs": ["image"], "outputs": ["tokens"]}
    with gpuflow.load(spec | {"nodes": yaml.safe_load(stock)}).compile("cpu") as executor:
        tokens = executor.run(item)["tokens"]
    with gpuflow.load("hf://facebook/dinov2-small", params={"dtype": "float32"}).compile("cpu") as executor:
        np.testing.assert_allclose(tokens[0], executor.run(item)["embedding"], atol=0.01)
    Path("net.py").write_text(function)
    np.testing.assert_allclose(results(node, [floats("rows", [8, 16], 1)], "odds")[0].sum(1), 1, atol=1e-6)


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


def test_tables():
    (commands,) = blocks("tables")
    doubling()
    Path("samples.csv").write_text("id,a,b,c,d\n007,1,2,3,4\n")
    np.save("a.npy", np.ones(4, np.float32))
    tables.shard(Path(folder_of({}, "shards"), "0.tar"), {"a.npy": Path("a.npy").read_bytes()})
    shell(commands)
    assert tables.rows_of("results.parquet") == [{"item": 0, "id": "007", "y": [2, 4, 6, 8]}]
    assert Path("results.csv").read_text().splitlines()[1] == '0,shards/0.tar,0,a,"[2.0, 2.0, 2.0, 2.0]"'


def test_media():
    (audio,) = blocks("media")
    pytest.importorskip("av")
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    spec = {"version": 1, "inputs": ["sound"], "outputs": ["sound"], "nodes": yaml.safe_load(audio)}
    with gpuflow.load(spec).compile("cpu") as executor:
        assert executor.run({"sound": Path("a.wav")})["sound"].shape == (1600,)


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
    got = execute(jobs, pipeline=names["pipeline"])
    assert [it["y"] for it in lines("found.jsonl")] == [(2 * x).tolist()]
    assert len(got["summary"]["skipped"]) == 1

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
    (commands,) = blocks("scale")
    pytest.importorskip("ray")
    doubling()
    x = np.ones(4, np.float32)
    np.save(Path(folder_of({}, "samples"), "a.npy"), x)
    for line in commands.splitlines():
        shell(line.replace("gpuflow run", "gpuflow run --backend cpu"))
        np.testing.assert_array_equal(np.load("results/a.npy"), 2 * x)
        shutil.rmtree("results")
