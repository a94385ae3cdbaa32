"""``setup``, ``let``, list params, and shapes from files."""

import wave

import numpy as np
import pytest
from PIL import Image

import gpuflow
from tests import models
from tests.support import buffer, load, load_text, need_engine

COUNTED = """
calls = []

def ramp(out):
    calls.append(0)
    out[...] = range(len(calls), len(calls) + len(out))
"""


def test_setup_runs_once_and_reset_restores_what_it_made(backend, tmp_path):
    (tmp_path / "once.py").write_text(COUNTED)
    pipeline = load_text(
        tmp_path,
        """
        outputs: [total]
        setup:
          - {allocate: ramp, shape: [3], dtype: int32}
          - {call: count, function: "once.py:ramp", args: [ramp], writes: [ramp]}
          - {compute: start, do: total = 10 * ramp}
          - {repeat: 9, while: "total[0] < 30", nodes: [{compute: grow, do: total *= 2}]}
        nodes:
          - {compute: add, do: total += ramp}
        """,
    )
    with pipeline.compile(backend) as executor:
        assert [it["total"].tolist() for it in executor.stream([{}] * 2)] == [[41, 82, 123], [42, 84, 126]]
        executor.reset()
        assert executor.read("total").tolist() == [40, 80, 120] and executor.run()["total"][0] == 41


def test_setup_does_not_count_as_writing_state(backend, tmp_path):
    np.save(tmp_path / "taps.npy", taps := np.float32([[1, 2, 3], [4, 5, 6]]))
    pipeline = load_text(
        tmp_path,
        """
        inputs: [x]
        outputs: [y]
        batch: true
        setup:
          - {allocate: taps, init: {file: taps.npy}}
          - {compute: design, do: "taps /= sum(taps)\\nfirst = taps[0]"}
        nodes:
          - {allocate: x, shape: [4, "taps.shape[1]"], dtype: float32}
          - {compute: apply, do: y = x * first}
        """,
    )
    assert not pipeline.program.written_state
    with pipeline.compile(backend) as executor:
        executor.reset()
        np.testing.assert_allclose(executor.run({"x": np.ones(3, np.float32)})["y"], taps[0] / 21, 1e-6)


def test_setup_fills_a_modules_variables_and_runs_a_model(backend, tmp_path):
    need_engine(backend, "onnxruntime")
    code = """__device__ float kept[4];
    __global__ void keep(const float* x) { kept[threadIdx.x] = x[threadIdx.x]; }
    __global__ void give(float* y) { y[threadIdx.x] = kept[threadIdx.x]++; }"""
    launch = {"code": code, "grid": [1], "block": [4]}
    setup = [
        buffer("x", [1, 16], "float32", init=1),
        {"infer": "m", "model": models.mlp(tmp_path / "m.onnx"), "inputs": ["x"], "outputs": ["h"]},
        {"kernel": "keep", **launch, "args": ["h"]},
    ]
    give = {"kernel": "give", **launch, "args": ["y"]}
    expected = models.mlp_reference(np.ones(16))
    with load(buffer("y", [4], "float32"), give, setup=setup, outputs=["y"]).compile(backend) as executor:
        for _ in range(2):
            np.testing.assert_allclose(
                [executor.run()["y"] for _ in range(2)], [expected, expected + 1], atol=2e-2
            )
            executor.reset()


def test_a_failure_in_setup_is_located_and_leaves_no_executor(backend, tmp_path):
    text = """
        setup:
          - {compute: start, do: n = int32(0)}
          - {repeat: 3, until: n > 5, exhausted: error, nodes: [{compute: up, do: n += 1}]}
        nodes: []
        """
    with pytest.raises(gpuflow.RunError, match=r"pipeline.yaml:5:\d+: .*all of its 3 passes"):
        load_text(tmp_path, text).compile(backend)


def test_let_and_list_params_shape_a_pyramid(tmp_path):
    text = """
        params: {width: 16, gains: [1, 2, 4]}
        outputs: [level0, level2]
        nodes:
          - for: {level: range(len(gains))}
            let: {w: width >> level, gain: "gains[level] * w"}
            nodes:
              - {allocate: "level{level}", shape: [w], dtype: int32, init: gain}
        """
    with load_text(tmp_path, text, gains="[3, 5, 7]").compile("cpu") as executor:
        np.testing.assert_equal(executor.run(), {"level0": np.full(16, 48), "level2": np.full(4, 28)})


def test_images_and_sound_give_a_buffer_its_shape_too(tmp_path):
    Image.new("RGB", (5, 3)).save(tmp_path / "mask.png")
    with wave.open(str(tmp_path / "beep.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.full(70, 2**14, np.int16).tobytes())
    nodes = [
        {"allocate": name, "init": {"file": tmp_path / file}}
        for name, file in (("a", "mask.png"), ("b", "beep.wav"))
    ]
    with load(*nodes, outputs=["a", "b"]).compile("cpu") as executor:
        a, b = executor.run().values()
    assert (a.shape, a.dtype, b.tolist()) == ((3, 5, 3), np.uint8, [0.5] * 70)
