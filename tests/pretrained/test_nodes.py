"""``infer`` with a transformers model, or with a function that builds a module."""

import numpy as np
import pytest

import gpuflow
from gpuflow.errors import OutOfMemoryError, RunError, SpecError
from gpuflow.plan.options import Options
from gpuflow.runtime import tuned
from gpuflow.tools import candidates
from gpuflow.tools.workload import Workload
from tests.support import buffer, load, load_text, need_engine, run

torch = pytest.importorskip("torch")
IDS = np.int64([[3, 4, 5, 6, 7, 8], [9, 10, 11, 0, 0, 0]])
NET = """
import pathlib, torch
from helper import OFFSET
print("run", file=pathlib.Path(__file__).with_name("ran").open("w"))

class Net(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.drop = torch.nn.Parameter(torch.tensor(float(gain))), torch.nn.Dropout()

    def forward(self, X, total=None):
        if total is not None:
            total += X
        return {"scaled": self.drop(X * self.gain + OFFSET), "pair": (X, -X)}

def build(gain=1):
    return Net(gain * float(pathlib.Path(__file__).with_name("gain.txt").read_text()))

def by_length():
    forward = lambda self, X: X.sum() * (2 if X.shape[0] > 2 else 3)
    return type("Net", (torch.nn.Module,), {"forward": forward})()

def scripted():
    return torch.jit.script(torch.nn.ReLU())

def nothing():
    return 5

def branching():
    return type("Net", (torch.nn.Module,), {"forward": lambda self, X: X if X.sum() > 0 else -X})()
"""


def bert(small, **keys):
    node = {"infer": "bert", "model": str(small("BertModel")), "inputs": ["ids"], "outputs": ["y"]} | keys
    return (
        buffer("ids", IDS.shape, "int64"),
        buffer("mask", IDS.shape, "int64", init=(IDS > 0).tolist()),
        node,
    )


def stock(small):
    import transformers

    return transformers.BertModel.from_pretrained(small("BertModel")).requires_grad_(False)


def test_a_text_model_heeds_its_mask(small, backend, engine):
    inputs, outputs = {"attention_mask": "mask", "input_ids": "ids"}, {"pooler_output": "y"}
    nodes = bert(small, inputs=inputs, outputs=outputs, engine=engine, options={"tf32": False})
    found = run(backend, *nodes, inputs=["ids"], outputs=["y"], given={"ids": IDS})["y"]
    expected = stock(small)(torch.tensor(IDS), torch.tensor(IDS > 0)).pooler_output
    np.testing.assert_allclose(found, expected, atol=5e-3 if engine == "tensorrt" else 1e-4)


def test_a_token_outside_the_vocabulary_fails_its_sample_alone(small, backend, engine):
    pipeline = load(*bert(small, engine=engine), inputs=["ids"], outputs=["y"], batch=True)
    with pipeline.compile(backend) as executor:
        good, bad, later = executor.stream(
            ({"ids": it} for it in (IDS[0], IDS[0] + 45, IDS[0])), errors="return"
        )
    assert isinstance(bad, RunError) and "index in BertModel is out of range" in str(bad)
    for it in (good, later):
        np.testing.assert_allclose(it["y"], stock(small)(torch.tensor(IDS[:1]))[0][0], atol=0.02)


def test_a_model_sees_each_text_at_its_own_length(small, backend):
    ids = buffer("ids", (8,), "int64", count="n")
    node = bert(small, inputs=["ids[None, :n]"])[-1]
    with load(buffer("n", (), "int32"), ids, node, inputs=["ids"], outputs=["y"]).compile(
        backend
    ) as executor:
        for length in (6, 1, 3):
            expected = stock(small)(torch.tensor(IDS[:1, :length]))[0][0]
            np.testing.assert_allclose(executor.run({"ids": IDS[0, :length]})["y"], expected, atol=1e-4)


def test_a_part_runs_alone_in_another_class_and_dtype(small, backend):
    nodes = bert(small, options={"class": "AutoModel", "part": "embeddings", "dtype": "bfloat16"})
    found = run(backend, *nodes, inputs=["ids"], outputs=["y"], given={"ids": IDS})["y"]
    assert found.dtype.name == "bfloat16"
    np.testing.assert_allclose(found.astype(float), stock(small).embeddings(torch.tensor(IDS)), atol=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"inputs": {"input_id": "ids"}}, "no input 'input_id'; did you mean 'input_ids'"),
        ({"outputs": {"pooled": "y"}}, r"no output 'pooled'.*pooler_output: float32\[2, 32\]"),
        ({"outputs": ["mask"]}, r"'mask' is int64\[2, 6\].*float32\[2, 6, 32\]"),
        ({"inputs": ["ids[0, 0]"]}, "does not take these inputs"),
        ({"options": {"part": "encodr"}}, "no part 'encodr'; did you mean 'encoder'"),
        ({"options": {"class": "BertModle"}}, "no model class 'BertModle'; did you mean 'BertModel'"),
        ({"options": {"dtype": "half"}}, "must be one of float16"),
        ({"options": {"args": {}}}, "an option of a function"),
        ({"options": {"compile": True}, "engine": "onnxruntime"}, "an option of torch"),
        ({"writes": ["mask"]}, "none of this node's inputs"),
        ({"writes": ["ids"], "engine": "onnxruntime"}, "only a model on PyTorch"),
    ],
)
def test_check_knows_a_transformers_model(small, keys, message):
    with pytest.raises(SpecError, match=message):
        load(*bert(small, **keys), inputs=["ids"], outputs=["y"])


def function_pipeline(folder, node, gain="1", **params):
    for name, text in {"net.py": NET, "helper.py": "OFFSET = 0.5", "gain.txt": gain}.items():
        (folder / name).write_text(text)
    text = f"""
        params: {{gain: 3, engine: auto}}
        inputs: [x]
        outputs: [y, total]
        nodes:
          - {{allocate: x, shape: [4], dtype: float32}}
          - {{allocate: y, like: x}}
          - {{allocate: total, like: x, init: 0}}
          - {{infer: net, engine: "{{engine}}", {node}}}
    """
    return load_text(folder, text, **params)


def test_a_function_is_run_only_to_load_and_anew_each_time(tmp_path, backend, engine):
    node = 'model: "net.py:build", inputs: {X: x}, outputs: {scaled: y}, options: {args: {gain: gain}}'
    for stored in (1, 2):
        pipeline = function_pipeline(tmp_path, node, str(stored), engine=engine)
        assert stored > 1 or not (tmp_path / "ran").exists()
        with pipeline.compile(backend) as executor:
            assert executor.run({"x": np.ones(4, np.float32)})["y"].tolist() == [3 * stored + 0.5] * 4


@pytest.mark.parametrize(("keys", "totals"), [("", [0, 0, 0]), (", writes: [total]", [1, 2, 3])])
def test_an_input_changes_only_if_the_node_writes_it(tmp_path, backend, keys, totals):
    node = f'model: "net.py:build", inputs: [x, total], outputs: {{pair.1: y}}{keys}'
    with function_pipeline(tmp_path, node).compile(backend) as executor:
        results = list(executor.stream([{"x": np.ones(4, np.float32)}] * 3))
    assert [(it["y"][0], it["total"][0]) for it in results] == [(-1, it) for it in totals]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('model: "net.py:built", outputs: [y]', "did you mean 'build'"),
        ('model: "net.py:build", outputs: [z]', "allocate 'z' first"),
        ('model: "net.py:build", outputs: {scale: y}', "no output 'scale'; it has scaled, pair.0"),
        ('model: "net.py:build", outputs: [y], options: {args: {loss: 1}}', "raised TypeError"),
        ('model: "net.py:scripted", outputs: [y]', "returned TorchScript"),
        ('model: "net.py:nothing", outputs: [y]', "returned int, not a torch.nn.Module"),
        ('model: "net.py:branching", outputs: [y]', "cannot be exported.*branch by a tensor's values"),
    ],
)
def test_a_function_that_gives_no_usable_module(tmp_path, node, message):
    with pytest.raises(SpecError, match=message):
        function_pipeline(tmp_path, f"inputs: [x], {node}").compile("cpu")


def test_a_length_that_would_take_another_branch_fails_on_every_engine(tmp_path, backend, engine):
    function_pipeline(tmp_path, 'model: "net.py:build", inputs: [x], outputs: [y]')
    node = {"infer": "net", "model": f"{tmp_path}/net.py:by_length", "inputs": ["x[:n]"], "outputs": ["y"]}
    buffers = buffer("n", (), "int32"), buffer("x", (8,), "float32", count="n"), buffer("y", (), "float32")
    with load(*buffers, node | {"engine": engine}, inputs=["x"], outputs=["y"]).compile(backend) as executor:
        with pytest.raises(RunError, match=r"is given \[2\], but takes another path"):
            executor.run({"x": np.ones(2, np.float32)})
        assert executor.run({"x": np.ones(3, np.float32)})["y"] == 6


def test_export_onnx_refuses_what_holds_for_one_batch_only(tmp_path):
    pytest.importorskip("onnxscript")
    made = type("Net", (torch.nn.Module,), {"forward": lambda self, x: x * 2 if x.shape[0] > 4 else -x})()
    with pytest.raises(SpecError, match="another path for a batch of 5"):
        gpuflow.export_onnx(made, {"x": torch.ones(2, 3)}, tmp_path / "m.onnx")
    assert made.training
    with pytest.raises(gpuflow.UsageError, match="a batch of two or more"):
        gpuflow.export_onnx(made, (torch.ones(2, 3),), tmp_path / "m.onnx")


def test_check_leaves_nothing_in_the_caches_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 48}
    model = transformers.BeitModel(transformers.BeitConfig(**sizes, use_relative_position_bias=True))
    model.save_pretrained(tmp_path)
    node = {"infer": "m", "model": str(tmp_path), "inputs": ["x"], "outputs": ["y"]}
    load(buffer("x", (1, 3, 48, 48), "float32"), node, inputs=["x"], outputs=["y"]).compile("cpu").close()
    assert np.isfinite(model(torch.ones(1, 3, 48, 48))[0].detach().numpy()).all()


def test_tune_tries_the_other_engines_and_its_choice_is_used(tmp_path, backend):
    need_engine(backend, "onnxruntime")
    pipeline = function_pipeline(tmp_path, 'model: "net.py:build", inputs: [x], outputs: [y]')
    workload = Workload(pipeline, None if backend == "cpu" else 0, Options())
    tried = dict(candidates.for_models(workload, tuned.Settings))
    assert "net: torch, compiled" in tried
    device, digest = tuned.device_name(workload.ordinal), tuned.digest(pipeline.path, workload.program)
    record = tuned.TunedFile(device=device, digest=digest, settings=tried["net: onnxruntime"])
    tuned.file_for(pipeline.path).write_text(record.model_dump_json())
    with pipeline.compile(backend) as executor:
        assert executor.engines["net"].startswith("onnxruntime")


@pytest.mark.gpu
@pytest.mark.alone
def test_a_model_that_is_too_large_for_the_gpu(tmp_path):
    (tmp_path / "wide.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 1 << 26)")
    node = {"infer": "wide", "model": f"{tmp_path}/wide.py:build", "inputs": ["x"], "outputs": ["y"]}
    pipeline = load(
        buffer("x", (4,), "float32", init=1), buffer("y", (1 << 26,), "float32"), node, outputs=["y"]
    )
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda")
    try:
        with pytest.raises(OutOfMemoryError, match=r"too large for the GPU: its weights need 1\.2 GiB"):
            pipeline.compile("cuda")
    finally:
        del ballast
        torch.cuda.empty_cache()
