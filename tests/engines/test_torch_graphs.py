"""What is done to an exported graph leaves its results as PyTorch gives them."""

import contextlib
import gc
import json
import os
import struct
import zipfile

import numpy as np
import pytest

from gpuflow.errors import RunError, SpecError
from tests import models
from tests.support import buffer, command, load, write

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


def module(forward, **parts):
    made = type("Model", (nn.Module,), {"forward": forward})()
    torch.manual_seed(0)
    for name, make in parts.items():
        setattr(made, name, make())
    for tensor in (*made.parameters(), *made.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data / 4 + 0.1 * torch.rand_like(tensor)
    return made.eval().requires_grad_(False)


def pipeline_of(path, example, **top):
    node = {"infer": "m", "model": str(path), "inputs": ["x"], "outputs": ["y"], "options": {"tf32": False}}
    x = buffer("x", example.shape, str(example.dtype).removeprefix("torch."))
    return load(x, node, inputs=["x"], outputs=["y", "x"], **top)


def saved(path, made, example, decompose=False):
    program = torch.export.export(made, (example.clone(),))
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


def residual(self, x):
    y = self.norm(self.first(x)).relu_()
    z = self.second(y)
    z += self.shortcut(x)
    return (self.third(z.relu()) + y[:1]).relu().view(len(x), -1)


def write_through_a_view(self, x):
    y = self.first(x)
    y.view(len(x), -1)[:, 3] = 7
    return y


def input_written_between(self, x):
    y = x * 1
    z = self.first(y)
    y.mul_(2)
    return z.relu() + y[:, :1]


def constant_that_is_written(self, x):
    mask, total = torch.zeros(8), torch.zeros(8)
    mask[2:4] = 1
    early = x + mask
    mask += 1
    total[:4].add_(x[0, 0, 0, :4])
    return early * mask + total


def attention(self, x):
    q, k, v = (it(x).view(2, 3, 8, 2, 4).flatten(0, 1).transpose(1, 2) for it in (self.q, self.k, self.v))
    masks = torch.arange(8) >= 0, torch.arange(8) < 5, torch.zeros(8), torch.arange(8.0)
    return sum(functional.scaled_dot_product_attention(q, k, v, it.expand(6, 1, 8, 8)) for it in masks)


def scaled(self, x):
    y = self.q(x) * self.q.bias + 2
    return (
        y
        + self.k(x) * self.k.bias[:, None]
        + (self.first(x) * self.q.bias)[:, :3]
        + self.v(x).add(self.v.bias, alpha=2)
    )


def pooled(self, x):
    tokens = x[:, 0]
    y = functional.layer_norm(tokens + self.q(tokens).relu() * tokens[:1], [8]) + tokens
    z = functional.layer_norm(tokens, [8, 8]) * self.q.bias
    return self.k(y)[:, -1] + self.v(z + tokens.sum(2, keepdim=True))[:, 2] + y[:, -1]


def normed(self, x):
    first = x + self.q(x)
    second = self.layer(self.layer(first) + first) + self.layer(x[:1] + x)
    return self.layer(second.transpose(2, 3)) + self.layer(x.flatten()[1:9]) + self.layer(first).relu_()


def unseen_write(self, x):
    with torch.no_grad():
        y = x.type_as(x).mul_(2) * 1
    with torch.autocast("cpu", torch.bfloat16):
        y = y + x[0].add_(1)
    return x + y


def copies_of_weights(self, x):
    y = torch.einsum("bchw,vw->bchv", x, self.q.weight).add_(1)
    z = self.k.weight.T.contiguous().add_(x[0, 0]) + self.v.weight.double().mul_(x[0, 1]).float()
    return y + z + (x * 2).type_as(self.q.bias).add_(1)


def branch(self, x):
    return torch.cond(x.sum() > 0, lambda it: self.q(it), lambda it: it.cos(), [x]).clamp(-torch.inf, 9)


PARTS = {
    **{name: lambda: nn.Conv2d(3, 8, 3, padding=1) for name in ("first", "shortcut")},
    **{name: lambda: nn.Conv2d(8, 8, 1, bias=False) for name in ("second", "third")},
    **{name: lambda name=name: nn.Linear(8, 8, bias=name != "plain") for name in ("q", "k", "v")},
    "norm": lambda: nn.BatchNorm2d(8),
    "layer": lambda: nn.LayerNorm(8),
    "patches": lambda: nn.Conv2d(3, 8, (3, 2), (3, 2)),
}
FORWARDS = [residual, write_through_a_view, input_written_between, constant_that_is_written, attention]
FORWARDS += [
    copies_of_weights,
    normed,
    pooled,
    scaled,
    unseen_write,
    branch,
    lambda self, x: self.patches(x).view(2, -1),
]


@pytest.mark.parametrize(
    ("forward", "decompose"), [*((it, False) for it in FORWARDS), (residual, True), (unseen_write, True)]
)
def test_rewrites_keep_the_results_and_the_input(tmp_path, backend, forward, decompose):
    made, example = module(forward, **PARTS), torch.randn(2, 3, 8, 8)
    if decompose:
        made.requires_grad_(True)
    with pipeline_of(saved(tmp_path / "m.pt2", made, example, decompose), example).compile(
        backend
    ) as executor:
        for sign in (1, -1, 1, -1, 1):
            x = torch.randn_like(example) + sign
            found = executor.run({"x": x.numpy()})
            np.testing.assert_allclose(found["y"], made(x.clone()).detach(), atol=2e-5)
            np.testing.assert_array_equal(found["x"], x)


@pytest.mark.parametrize("decompose", [False, True])
def test_a_residual_network_is_left_with_fused_convolutions(decompose):
    from gpuflow.engines.torch.preparing import Usage, prepare

    program = torch.export.export(module(residual, **PARTS), (torch.ones(2, 3, 8, 8),))
    script = prepare(
        program.run_decompositions() if decompose else program, Usage("m", [(2, 3, 8, 8)], [0]), "cuda"
    )
    counts = [
        script.source.count(it) for it in ("batch_norm", "convolution_relu", "convolution_add_relu", "conv2d")
    ]
    assert counts == [0, 1, 1, 2]
    assert all(it.is_contiguous(memory_format=torch.channels_last) for it in script.constants if it.ndim == 4)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 4), ("float16", 388), ("bfloat16", 2048)])
def test_the_kernel_for_layer_norms(backend, dtype, width):
    from gpuflow.backends.cpu.host import HostModule
    from gpuflow.engines.torch import norms

    x, residual, gain, shift = (
        (torch.randn(*it, width) + 3).to(backend, getattr(torch, dtype)) for it in ([7], [7], [], [])
    )
    if backend == "cuda":
        total, found = norms.layer_norm(x, residual, gain, shift, 1e-3, True)
    else:
        total, found, (compiled, name) = x * 0, x * 0, norms.module_for(x.dtype, width, "sm_90")
        values = [struct.pack("Q", it.data_ptr()) for it in (x, residual, gain, shift, total, found)]
        values += map(struct.pack, "qif", (7, width // 4, 1e-3))
        with contextlib.closing(HostModule(compiled)) as host:
            host.prepare(name, (2, 1, 1), (128, 1, 1), 0, values)()
    assert torch.equal(total, x + residual)
    expected = functional.layer_norm(total.double(), [width], gain.double(), shift.double(), 1e-3)
    torch.testing.assert_close(found, expected.to(x.dtype))


def test_a_stock_export_runs_without_its_class_or_its_idle_mask(tmp_path, backend):
    from gpuflow.engines.torch.preparing import Usage, prepare

    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 8,
    }
    model, x = transformers.ViTModel(transformers.ViTConfig(**sizes)).eval(), torch.rand(3, 3, 16, 16)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    (line,) = (
        it
        for it in prepare(program, Usage("m", [x.shape], [1]), "cuda").source.splitlines()
        if "attention" in it
    )
    assert "constants" not in line and line.count("v") <= 4
    torch.export.save(program, tmp_path / "m.pt2")
    np.save(tmp_path / "x.npy", x)
    node = {
        "infer": "m",
        "model": "m.pt2",
        "inputs": {"pixel_values": "x"},
        "outputs": {"pooler_output": "y"},
    }
    spec = {"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": [buffer("x", x.shape, "float32"), node]}
    finished = command(
        "run", write(tmp_path, spec), "-i", "x.npy", "-o", "y.npy", "--backend", backend, cwd=tmp_path
    )
    assert finished.returncode == 0, finished.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x).pooler_output.detach(), atol=1e-4)


def test_a_scale_that_would_ruin_half_precision_weights_stays_apart(tmp_path, backend):
    made = module(lambda self, x: self.q(x) * self.tiny.bias * 1e4, q=PARTS["q"], tiny=PARTS["q"]).half()
    made.tiny.bias.fill_(2**-22), made.q.bias.zero_()
    x = torch.full((2, 8), 3e4).half()
    with pipeline_of(saved(tmp_path / "m.pt2", made, x), x).compile(backend) as executor:
        np.testing.assert_allclose(executor.run({"x": x.numpy()})["y"], made(x), rtol=0.01)


@pytest.mark.parametrize("hide", [torch.no_grad, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_state_of_its_own_is_found_wherever_it_is_written(tmp_path, hide):
    def forward(self, x):
        with hide():
            x = x + self.norm.running_mean[:1].add_(x[0, :1])
        return x + self.norm.running_mean

    path = saved(tmp_path / "m.pt2", module(forward, norm=PARTS["norm"]), x := torch.ones(2, 8))
    with pytest.raises(SpecError, match=r"changes its own 'norm\.running_mean'"):
        pipeline_of(path, x).compile("cpu")


def test_a_batch_norm_in_training_is_refused(tmp_path):
    made = module(
        lambda self, x: functional.batch_norm(
            x, self.norm.running_mean, self.norm.running_var, training=True
        ),
        norm=PARTS["norm"],
    )
    with pytest.raises(SpecError, match=r"call \.eval\(\)"):
        pipeline_of(saved(tmp_path / "m.pt2", made, x := torch.rand(2, 8)), x).compile("cpu")


def asserted(x, at):
    torch._assert_async((at < 4).all() & (at >= 0).all())
    return x


#: Each takes a row of four values and one index for it; and whether -1 is the last.
INDEXING = {
    "gather": (lambda x, at: x.gather(1, at), False),
    "index": (lambda x, at: x[torch.arange(2)[:, None], at], True),
    "index_put": (lambda x, at: x.index_put((torch.arange(2)[:, None], at), torch.tensor(9.0)), True),
    "scatter": (lambda x, at: x.clone().scatter_(1, at, 9), False),
    "embedding": (lambda x, at: functional.embedding(at, torch.eye(4)), False),
    "index_select": (lambda x, at: torch.eye(4).index_select(0, at[:, 0]), False),
    "take": (lambda x, at: torch.arange(4).take(at), True),
    "one_hot": (lambda x, at: functional.one_hot(at, 4), False),
    "assertion": (asserted, False),
}


@pytest.mark.parametrize("case", INDEXING)
def test_an_index_out_of_range_fails_its_sample_and_padding_never_does(tmp_path, backend, case):
    """The padding, and the data that warms up, ask for -1."""
    function, wraps = INDEXING[case]
    made = module(lambda self, x: function(x.float(), x[:, :1] - 1))
    rows = np.int64([[first, 6, 7, 8] for first in (4, 5, 1, 0, -4, 2, 3)])
    path = saved(tmp_path / "m.pt2", made, example := torch.ones(2, 4).long())
    with pipeline_of(path, example, batch=True).compile(backend) as executor:
        results = list(executor.stream(({"x": it} for it in rows), errors="return"))
    assert [isinstance(it, RunError) for it in results] == [0, 1, 0, not wraps, 1, 0, 0]
    for row, result in zip(rows, results, strict=True):
        if not isinstance(result, RunError):
            np.testing.assert_array_equal(result["y"], made(torch.tensor(np.stack([row, row])))[0])


def test_arguments_keep_their_names(tmp_path):
    from gpuflow.engines import registry

    def forward(self, X, x, input, Pair, *, Last):
        return X + x + input + Pair["A"] + Last

    a, b, c, d, e = torch.ones(5, 2).clone()
    torch.export.save(
        torch.export.export(module(forward), (a + 0, b + 0, c + 0, {"A": d + 0}), {"Last": e + 0}),
        tmp_path / "m.pt2",
    )
    names = [it.name for it in registry.describe(tmp_path / "m.pt2", "auto").inputs]
    assert names == ["X", "x", "input", "Pair_A", "Last"]


def test_a_length_that_the_export_ruled_out_fails(tmp_path, backend):
    path = models.pt2_model(
        tmp_path / "m.pt2", lambda self, x: -x if x.shape[0] % 2 else x + 0, [np.ones(4, np.float32)]
    )
    node = {"infer": "m", "model": str(path), "inputs": ["x[:n]"], "outputs": ["y"]}
    pipeline = load(
        buffer("n", (), "int32"), buffer("x", (8,), "float32", count="n"), node, inputs=["x"], outputs=["y"]
    )
    with pipeline.compile(backend) as executor:
        assert executor.run({"x": np.ones(6, np.float32)})["y"].tolist() == [1] * 6
        with pytest.raises(RunError, match=r"is given \[5\], but takes another path.*% 2"):
            executor.run({"x": np.ones(5, np.float32)})


def test_a_file_that_names_a_gpu_runs_without_one(tmp_path, backend):
    made = module(lambda self, x: self.q(x) + torch.arange(8, device=x.device), q=PARTS["q"])
    x = torch.ones(2, 8)
    expected, path = made(x), saved(tmp_path / "m.pt2", made.to(backend), x.to(backend))
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, data.replace(b'"cpu"', b'"cuda"') if name.endswith(".json") else data)
    node = {"infer": "m", "model": "gpu.pt2", "inputs": ["x"], "outputs": ["y"]}
    spec = write(
        tmp_path, {"version": 1, "outputs": ["y"], "nodes": [buffer("x", x.shape, "float32", init=1), node]}
    )
    finished = command(
        "run", spec, "-o", "y.jsonl", cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert finished.returncode == 0, finished.stderr
    np.testing.assert_allclose(json.loads((tmp_path / "y.jsonl").read_text())["y"], expected, atol=1e-5)


@pytest.mark.gpu
def test_tf32_is_an_option_of_one_node(tmp_path):
    made, x = (
        module(lambda self, x: self.wide(x), wide=lambda: nn.Conv2d(64, 64, 3)),
        torch.randn(8, 64, 16, 16),
    )
    path, before, errors = saved(tmp_path / "m.pt2", made, x), torch.backends.cudnn.allow_tf32, []
    for tf32 in (False, True):
        node = {
            "infer": "m",
            "model": str(path),
            "inputs": ["x"],
            "outputs": ["y"],
            "options": {"tf32": tf32},
        }
        with load(buffer("x", x.shape, "float32"), node, inputs=["x"], outputs=["y"]).compile(
            "cuda"
        ) as executor:
            errors.append(abs(executor.run({"x": x.numpy()})["y"] - made(x).numpy()).max())
    assert errors[0] < 1e-4 < errors[1]
    assert torch.backends.cudnn.allow_tf32 == before


@pytest.mark.gpu
@pytest.mark.alone
def test_a_closed_executor_gives_its_memory_back_and_harms_no_other(tmp_path):
    made, x = module(lambda self, x: self.wide(x), wide=lambda: nn.Linear(4096, 64)), torch.randn(64, 4096)
    pipeline, held = pipeline_of(saved(tmp_path / "m.pt2", made, x), x), []
    with pipeline.compile("cuda") as lasting:
        for _ in range(4):
            with pipeline.compile("cuda") as executor:
                list(executor.stream([{"x": x.numpy()}] * 6))
            gc.collect(), torch.cuda.empty_cache(), held.append(torch.cuda.memory_reserved())
            np.testing.assert_allclose(lasting.run({"x": x.numpy()})["y"], made(x), atol=1e-3)
    assert held[-1] - held[0] < 16 << 20
