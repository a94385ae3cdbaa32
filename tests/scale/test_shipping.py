"""A pipeline is packed, its folder is taken away, and it is loaded from what was packed."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow.data.decoding import Decoder
from gpuflow.plan.options import Options
from gpuflow.runtime.lanes.ray import shipping
from tests.scale import project


@pytest.fixture(autouse=True)
def own_cache_for_shipments(monkeypatch, tmp_path):
    """Compiled code stays in the usual cache: only ``unpack`` sees this one."""
    unpack = shipping.Shipment.unpack

    def unpack_here(shipment):
        with monkeypatch.context() as patch:
            patch.setenv("GPUFLOW_CACHE_DIR", str(tmp_path / "cache"))
            return unpack(shipment)

    monkeypatch.setattr(shipping.Shipment, "unpack", unpack_here)


def packed(pipeline):
    return pickle.loads(pickle.dumps(shipping.pack(pipeline)))


def unpacked(shipment, pipeline):
    loaded = shipment.load(shipment.unpack(), pipeline.program.target)
    return gpuflow.Executor(loaded.lanes("cpu", Options(), Decoder()))


def test_only_what_the_pipeline_uses_is_packed():
    shipment = packed(gpuflow.load(project.make()))
    assert {os.path.relpath(path, "project") for path in shipment.files} == set(project.USED)
    assert shipment.unpack() == Path("/")


def test_links_absolute_paths_and_a_model_with_its_weights():
    pytest.importorskip("onnxruntime")
    from tests import models

    Path("home/store").mkdir(parents=True)
    Path("home/real").mkdir()
    models.mlp(Path("home/store/mlp.onnx"), external=True)
    np.save("home/store/v1.npy", x := np.ones((2, 16), np.float32))
    os.symlink("../store/v1.npy", "home/real/x.npy")
    os.symlink("real", "home/linked")
    Path("home/real/pipeline.yaml").write_text("""
        version: 1
        params: {model: none}
        outputs: [y]
        nodes:
          - {allocate: x, shape: [2, 16], dtype: float32, init: {file: x.npy}}
          - {infer: net, model: "{model}", inputs: [x], outputs: [y]}
        """)
    pipeline = gpuflow.load("home/linked/pipeline.yaml", {"model": os.path.abspath("home/store/mlp.onnx")})
    shipment = packed(pipeline)
    shutil.rmtree("home")
    with unpacked(shipment, pipeline) as executor:
        np.testing.assert_allclose(executor.run()["y"], models.mlp_reference(x), rtol=1e-4, atol=1e-5)


def test_a_workers_other_version_of_a_file_is_never_used():
    np.save("start.npy", np.zeros(2))
    allocate = {"allocate": "x", "shape": [2], "dtype": "float64", "init": {"file": "{folder}/start.npy"}}
    pipeline = gpuflow.load({"version": 1, "params": {"folder": "."}, "nodes": [allocate], "final": ["x"]})
    relative = packed(pipeline)
    absolute = packed(gpuflow.load(pipeline.document.value, {"folder": os.getcwd()}))
    np.save("start.npy", np.ones(2))
    root = absolute.unpack()
    with pytest.raises(gpuflow.RunError, match=r"start\.npy: a worker has another file"):
        absolute.load(root, pipeline.program.target)

    Path("start.npy").write_bytes(b"the unpacked copy, damaged")
    with unpacked(relative, pipeline) as executor:
        assert executor.read("x").tolist() == [0, 0]
