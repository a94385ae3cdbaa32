import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from gpuflow.engines import registry, resolve
from gpuflow.engines.protocol import ModelInfo, Request, TensorInfo
from gpuflow.errors import SpecError, UsageError
from gpuflow.tensor import DTYPES
from tests import models

FLOAT = DTYPES["float32"]


def request_for(path, engine="auto", **options):
    return Request(path, engine, {"x": ((2, 16), FLOAT)}, {"y": ((2, 4), FLOAT)}, options=options)


def test_describes_an_onnx_model_with_its_external_weights(tmp_path):
    models.mlp(tmp_path / "m.onnx", external=True)
    path = resolve.locate("m.onnx", tmp_path)
    inputs, outputs = TensorInfo("x", FLOAT, ("batch", 16)), TensorInfo("y", FLOAT, ("batch", 4))
    assert registry.describe(path, "auto") == ModelInfo((inputs,), (outputs,), loose_shapes=True)
    assert resolve.model_files(path) == [path, tmp_path / "m.onnx.data"]
    (tmp_path / "m.onnx.data").write_bytes(b"short")
    with pytest.raises(SpecError, match=r"m\.onnx\.data is too short"):
        registry.describe(path, "auto")
    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(SpecError, match=r"m\.onnx\.data, which is missing"):
        registry.describe(path, "auto")


def test_weights_outside_the_models_folder_are_refused(tmp_path):
    path = models.mlp(tmp_path / "m.onnx", external=True)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.onnx.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(SpecError, match="outside its folder"):
        resolve.model_files(path)


@pytest.mark.parametrize(
    ("graph", "shape", "expected"),
    [
        ("(float[n, 4] x) => (float[m, 4] y) { y = Concat<axis = 0>(x, x) }", (3, 4), (6, 4)),
        ("(float[?, ?] x) => (float[] y) { y = Transpose(x) }", (3, 4), (4, 3)),
        ("(float[n, 4] x) => (float[1, 4] y) { y = Neg(x) }", (3, 4), (3, 4)),
        ("(float[n, 4] x) => (int64[2, k] y) { y = NonZero(x) }", (3, 4), (2, None)),
        ("(float[n, 4] x) => (float[n, k] y) { y = Unknown(x) }", (3, 4), (3, None)),
        ("(float[n, 4] x) => (float[] y) { y = Unknown(x) }", (3, 4), None),
        ("(int4[n, 8] x) => (int4[8, n] y) { y = Transpose(x) }", (6, 4), (8, 3)),
    ],
)
def test_output_shapes(tmp_path, graph, shape, expected):
    path = models.onnx_model(tmp_path / "m.onnx", graph)
    assert registry.output_shapes(path, registry.describe(path, "auto"), {"x": shape})["y"].likely == expected


@pytest.mark.parametrize("external", [False, True])
def test_a_long_table_of_integers_does_not_stop_inference(tmp_path, external):
    graph = """(float[n] x) => (int64[n] y) <int64[1] start = {0}>
        { end = Shape(x) y = Slice(positions, start, end) }"""
    path = models.onnx_model(tmp_path / "m.onnx", graph, {"positions": np.arange(4096)}, external=external)
    assert registry.output_shapes(path, registry.describe(path, "auto"), {"x": (7,)})["y"].likely == (7,)


def test_weights_are_optional_inputs_and_text_is_no_tensor(tmp_path):
    graph = "(float[2] w, float[2] x) => (string[2] s, float[2] y) { y = Add(x, w) s = Cast<to = 8>(y) }"
    info = registry.describe(models.onnx_model(tmp_path / "a.onnx", graph, {"w": np.ones(2, FLOAT)}), "auto")
    assert [(tensor.name, tensor.optional) for tensor in info.inputs] == [("x", False), ("w", True)]
    assert [tensor.unbindable for tensor in info.outputs] == ["text", None]
    path = models.onnx_model(tmp_path / "b.onnx", "(string[2] x) => (string[2] y) { y = Identity(x) }")
    with pytest.raises(SpecError, match=r"input 'x' of b\.onnx is text"):
        registry.describe(path, "auto")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("m.onnx", b"<html>not found</html>", "not an ONNX model"),
        ("m.pt2", b"<html>not found</html>", "torch.export.save"),
        ("m.pth", b"weights", "export it with"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SpecError, match=message):
        registry.describe(resolve.locate(name, tmp_path), "auto")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("modle.onnx", "did you mean 'model.onnx'"),
        ("hf://owner/m.onnx", "OWNER/REPO/FILE"),
        ("s3://m.onnx", "give a file"),
    ],
)
def test_a_name_that_is_no_file(tmp_path, name, message):
    (tmp_path / "model.onnx").touch()
    with pytest.raises(SpecError, match=message):
        resolve.locate(name, tmp_path)


def test_a_hub_model_comes_with_its_weights(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--owner--repo", "0" * 40
    folder = repository / "snapshots" / commit / "onnx"
    for directory in (folder, repository / "refs", repository / "blobs"):
        directory.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for index, file in enumerate(resolve.model_files(models.mlp(folder / "m.onnx", external=True))):
        file.rename(repository / "blobs" / str(index))
        file.symlink_to(f"../../../blobs/{index}")
    path = resolve.locate("hf://owner/repo/onnx/m.onnx", tmp_path)
    assert path == folder / "m.onnx"
    assert registry.load_model(request_for(path), None).engine.startswith("onnxruntime")
    (folder / "m.onnx.data").unlink()
    with pytest.raises(SpecError, match=r"cannot fetch 'onnx/m\.onnx\.data' from hf://owner/repo"):
        resolve.locate(f"hf://owner/repo@{commit}/onnx/m.onnx", tmp_path)


@pytest.mark.parametrize(
    ("name", "engine", "options", "message"),
    [
        ("m.onnx", "torch", {}, "use engine tensorrt or onnxruntime"),
        ("m.onnx", "tensorrrt", {}, "did you mean 'tensorrt'"),
        ("m.onnx", "auto", {"thread": 1}, "did you mean 'threads'"),
        ("m.onnx", "auto", {"threads": True}, "must be a number of threads"),
        ("m.onnx", "onnxruntime", {"workspace": 1}, "it is an option of tensorrt"),
        ("m.onnx", "auto", {"provider": {"enable_cuda_graph": 1}}, "sets the provider's 'enable_cuda_graph'"),
        ("m.onnx", "auto", {"profile": 1}, "is for a serialized engine"),
        ("m.onnx", "auto", {"trust_host_code": True}, "is for a serialized engine"),
        ("m.engine", "auto", {"trust_host_code": "yes"}, "must be true or false"),
        ("m.plan", "auto", {"tf32": False}, "built already"),
        ("m.pt2", "auto", {"fast": True}, "choose from compile, tf32"),
    ],
)
def test_engines_and_options_that_do_not_fit(tmp_path, name, engine, options, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        registry.check_options(resolve.Located(tmp_path / name), engine, options)


def test_tensorrt_on_the_cpu(tmp_path, caplog):
    model = registry.load_model(request_for(models.mlp(tmp_path / "m.onnx"), "tensorrt", workspace=1), None)
    assert model.engine.startswith("onnxruntime")
    assert "tensorrt needs a GPU" in caplog.text
    assert "no use for the option workspace" in caplog.text
    assert registry.describe(tmp_path / "m.engine", "auto") is None
    with pytest.raises(UsageError, match="only on a GPU"):
        registry.load_model(request_for(tmp_path / "m.engine"), None)


def test_a_missing_engine_gives_the_pip_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "onnxruntime" not in registry.versions()
    with pytest.raises(UsageError, match=r"pip install onnxruntime$"):
        registry.load_model(request_for(models.mlp(tmp_path / "m.onnx")), None)


def test_listing_versions_imports_no_engine():
    script = (
        "import sys; from gpuflow.engines import registry; import gpuflow.engines.python.calls;"
        "print('onnxruntime' in registry.versions(),"
        "{'onnx', 'onnxruntime', 'torch', 'cupy', 'tensorrt'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"
