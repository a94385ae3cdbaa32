"""A model that stands for a pipeline gives transformers' own answers."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import gpuflow
from gpuflow.errors import RunError, SpecError, UsageError
from gpuflow.tools.new import create
from tests.examples.support import from_hub
from tests.pretrained import support
from tests.pretrained.support import assert_agree, by_gpuflow, by_transformers, edit
from tests.support import buffer, command, load

VIT = "ViTForImageClassification"


@pytest.mark.parametrize("name", [it for it, (_, processor, _) in support.MODELS.items() if processor])
def test_each_architecture_agrees_with_transformers(small, photos, tmp_path, backend, engine, name):
    lines = by_gpuflow(small(name), photos, tmp_path / "found.jsonl", backend, engine=engine)
    assert_agree(lines, by_transformers(small(name), photos), 0.03)


@pytest.mark.parametrize(
    "repository", ["google/vit-base-patch16-224", "facebook/dinov2-small", "microsoft/resnet-50"]
)
def test_real_weights_agree_in_float32(photos, tmp_path, backend, repository):
    for file in ("config.json", "preprocessor_config.json", "model.safetensors"):
        folder = from_hub(repository, file).parent
    lines = by_gpuflow(
        f"hf://{repository}", photos, tmp_path / "found.jsonl", backend, dtype="float32", batch=3
    )
    assert_agree(lines, by_transformers(folder, photos), 1e-3 if backend == "cpu" else 0.02)


@pytest.mark.parametrize("name", [VIT, "ResNetForImageClassification"])
def test_a_compiled_model_agrees(small, photos, tmp_path, backend, name):
    if (backend, name) == ("cpu", VIT):
        pytest.skip("compiling for the CPU is slow, and one model shows that it works")
    lines = by_gpuflow(small(name), photos, tmp_path / "found.jsonl", backend, compile=True)
    assert_agree(lines, by_transformers(small(name), photos), 0.03)


@pytest.mark.parametrize(
    "changes",
    [
        {"problem_type": "multi_label_classification"},
        {"id2label": {0: "LABEL_0", 1: "LABEL_1"}},
        {"id2label": {0: "only"}},
    ],
)
def test_scores_and_names_follow_the_configuration(photos, tmp_path, changes):
    folder = support.save(tmp_path / "model", "ResNetForImageClassification", **changes)
    lines, expected = (
        by_gpuflow(folder, photos, tmp_path / "found.jsonl", "cpu"),
        by_transformers(folder, photos),
    )
    assert_agree(lines, expected, 0.01)
    assert set(lines[0]["labels"]) == {it["label"] for it in expected[0]}


def test_new_writes_the_same_pipeline_and_it_moves_with_its_model(small, photos, tmp_path):
    shutil.copytree(small(VIT), tmp_path / "here" / "my model: 1")
    (file,) = create(tmp_path / "here" / "mine", str(tmp_path / "here" / "my model: 1"))
    assert len(file.read_text().splitlines()) < 40
    (tmp_path / "here").rename(tmp_path / "there")
    pipeline = gpuflow.load(moved := tmp_path / "there" / "mine" / file.name)
    assert (pipeline.name, list(pipeline.params)) == ("my model: 1", ["batch", "engine", "compile", "dtype"])
    written, implied = (by_gpuflow(it, photos, tmp_path / "found.jsonl", "cpu") for it in (moved, small(VIT)))
    assert written == implied


def test_a_picture_is_fitted_once_by_every_way_in(small, photos, tmp_path, backend):
    """Even one of the buffer's own size is enlarged and cropped."""
    model, tiny = small("Dinov2Model"), photos / "tiny.png"
    pixels, expected = np.asarray(Image.open(tiny)), by_transformers(model, photos)[-1:]
    np.save(tmp_path / "rows.npy", pixels[None])
    pipeline = gpuflow.load(model, {"batch": 4})
    pipeline.process(str(tmp_path / "rows.npy"), str(tmp_path / "vectors.npy"), backend=backend)
    found = [np.load(tmp_path / "vectors.npy")[0]]
    with pipeline.compile(backend) as executor:
        for value in (pixels, tiny, tiny.read_bytes(), Image.open(tiny)):
            found += [
                executor.run({"image": value})["embedding"],
                executor.submit({"image": value}).result()["embedding"],
            ]
        found += [executor.map({"image": it})["embedding"][0] for it in (pixels[None], [pixels], [tiny])]
    use = {"use": "embed", "pipeline": str(model), "params": {"batch": 4}, "inputs": ["x"], "outputs": ["y"]}
    for fit in ({}, {"fit": {"mode": "crop", "shortest": 37, "filter": "bicubic"}}):
        outer = load(
            buffer("x", (4, 32, 32, 3), "uint8", **fit), use, inputs=["x"], outputs=["y"], batch=True
        )
        with outer.compile(backend) as executor:
            found.append(executor.run({"x": pixels})["y"])
    assert_agree([{"embedding": it} for it in found], expected * len(found), 0.02)


def test_a_result_that_overflows_fails_its_item_with_the_remedy(small, photos, tmp_path, backend):
    from safetensors.numpy import load_file, save_file

    folder = shutil.copytree(small(VIT), tmp_path / "loud")
    weights = load_file(folder / "model.safetensors")
    weights["classifier.weight"] *= 6e4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(RunError, match="overflows float16; run with -p dtype=float32"):
        by_gpuflow(folder, photos, tmp_path / "found.jsonl", backend)
    assert len(by_gpuflow(folder, photos, tmp_path / "found.jsonl", backend, dtype="float32")) == 6


def test_new_weights_are_not_taken_from_the_cache_nor_resumed(photos, tmp_path):
    folder, results = tmp_path / "model", tmp_path / "found.jsonl"
    for spread in (0.2, 0.3):
        support.save(folder, VIT, initializer_range=spread)
        edit(folder / "config.json", initializer_range=0.2)
        if results.exists():
            with pytest.raises(UsageError, match=r"model\.safetensors"):
                gpuflow.load(folder).process(str(photos), str(results), backend="cpu", resume=True)
        assert_agree(by_gpuflow(folder, photos, results, "cpu"), by_transformers(folder, photos), 0.01)


def test_two_processes_fill_one_cache_and_a_third_imports_little(
    small, photos, tmp_path, backend, monkeypatch
):
    monkeypatch.setenv("GPUFLOW_CACHE_DIR", str(tmp_path / "cache"))

    def start(name):
        line = ["-X", "importtime", "-m", "gpuflow", "run", small(VIT), "-i", photos, "-o", tmp_path / name]
        return subprocess.Popen(
            [sys.executable, *line, "--backend", backend], stderr=subprocess.PIPE, text=True
        )

    cold = [it.communicate()[1] for it in [start("a.jsonl"), start("b.jsonl")]]
    assert sum("gpuflow: preparing" in it for it in cold) == 1
    imported = {line.rpartition("|")[2].strip() for line in start("c.jsonl").communicate()[1].splitlines()}
    assert "torch._C" in imported
    assert not [it for it in imported if it.startswith(("transformers.", "torch._dynamo", "sympy"))]
    assert len({(tmp_path / f"{name}.jsonl").read_text() for name in "abc"}) == 1

    (script,) = tmp_path.glob("cache/models/*/script.pt")
    script.write_bytes(script.read_bytes()[:-9000] + bytes(9000))
    assert by_gpuflow(
        small(VIT), photos, tmp_path / "d.jsonl", backend, **gpuflow.load(small(VIT)).params
    ) == [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]


def test_verify_takes_a_model(small, photos, backend):
    finished = command("verify", small("Dinov2Model"), "-i", photos, "-p", "batch=4", "--backend", backend)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def configured(name, **changes):
    return lambda folder: edit(folder / name, **changes)


REFUSALS = {
    "code from a repository.*net.py:build": configured("config.json", auto_map={"AutoModel": "own.Net"}),
    "code from a repository": configured("config.json", _attn_implementation_internal="someone/kernels"),
    "never unpickles.*save_pretrained": lambda it: (it / "model.safetensors").rename(
        it / "pytorch_model.bin"
    ),
    "cannot read the weights": lambda it: (it / "model.safetensors").write_bytes(b"version https://git-lfs"),
    "ViTForMaskedImageModeling, which has no recipe": configured(
        "config.json", architectures=["ViTForMaskedImageModeling"]
    ),
    "no weights for 'pooler.dense.weight'": configured("config.json", architectures=["ViTModel"]),
    "type 'novel'.*upgrade": configured("config.json", model_type="novel"),
    r"is \[\d+.*config.json makes it": configured("config.json", intermediate_size=40),
    "cannot read .*config.json": lambda it: (it / "config.json").write_text("{"),
    "no preprocessor_config.json": lambda it: (it / "preprocessor_config.json").unlink(),
    "ViTImageProcessor .* cannot be matched.*does more": configured("preprocessor_config.json", resample=1),
    "keeps each picture's own proportions": configured(
        "preprocessor_config.json", size={"shortest_edge": 32}
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_run_rightly_is_refused_in_a_line(small, tmp_path, message):
    REFUSALS[message](folder := shutil.copytree(small(VIT), tmp_path / "model"))
    with pytest.raises(SpecError, match=message) as caught:
        gpuflow.load(folder).compile("cpu")
    assert "\n" not in caught.value.message


def test_a_missing_extra_is_named(small, monkeypatch):
    folder = small(VIT)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=r"pip install 'gpuflow\[transformers\]'"):
        gpuflow.load(folder)
