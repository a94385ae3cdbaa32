import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpuflow.driver import compat, device
from gpuflow.driver.api import cu
from gpuflow.kernels import nvrtc, toolkit
from tests.support import ROOT, buffer, fold, load


@pytest.mark.parametrize(
    ("name", "suffix", "parameter"),
    [
        ("cuMemPrefetchAsync", "_v2", "location"),
        ("cuStreamGetCaptureInfo", "_v3", "edgeData"),
        ("cuGraphAddNode", "_v2", "dependencyData"),
        ("cuStreamUpdateCaptureDependencies", "_v2", "dependencyData"),
    ],
)
def test_the_installed_bindings_give_the_form_of_each_call_that_cuda_13_has(name, suffix, parameter):
    assert parameter in compat.latest(name, suffix).__doc__


def driver_names():
    texts = (path.read_text() for path in (ROOT / "gpuflow").rglob("*.py"))
    return {name for text in texts for name in re.findall(r"(?<![\w.])cu\.((?:cu|CU)\w+)", text)}


def test_every_driver_name_in_the_source_exists_in_the_installed_bindings():
    names = driver_names()
    assert len(names) > 50 and [name for name in names if not hasattr(cu, name)] == []


#: The calls that a CUDA 12.0 driver lacks, with the minor version that brought each.
LATER_CALLS = {
    "cuStreamBeginCaptureToGraph": 3,
    "cuGraphConditionalHandleCreate": 3,
    "cuFuncGetParamInfo": 4,
    "cuMemcpyBatchAsync": 8,
}
LATER_FORMS = {
    "cuMemPrefetchAsync": 2, "cuStreamGetCaptureInfo": 3, "cuGraphAddNode": 3,
    "cuStreamUpdateCaptureDependencies": 3,
}  # fmt: skip


def test_no_other_call_is_newer_than_cuda_12_0():
    folders = toolkit.include_folders(cu.CUDA_VERSION // 1000)
    header = next(path for folder in folders if (path := Path(folder, "cudaTypedefs.h")).exists()).read_text()
    versions = {name: re.findall(rf"PFN_{name}_v(\d+)", header) for name in driver_names()}
    assert {name for name, found in versions.items() if found and min(map(int, found)) > 12000} == set(
        LATER_CALLS
    )


@pytest.mark.gpu
@pytest.mark.parametrize("minor", [0, 2, 3, 8])
def test_an_older_driver_is_asked_for_nothing_that_it_lacks(minor, monkeypatch, caplog):
    n = 1 << 18
    halves = [{"from": f"x[{i}]", "to": f"y[{1 - i}]"} for i in range(2)]
    pipeline = load(
        buffer("x", [2, n], memory="managed"),
        buffer("y", [2, n]),
        {"copy": "swap", "items": halves},
        buffer("length", [], "int32", init=n),
        {"repeat": 2, "nodes": [fold("grow", "x[0]", "y[0]", n) | {"args": ["x[0]", "y[0]", "length", 0]}]},
        inputs=["x"],
        outputs=["y"],
    )
    for module in compat, device:
        monkeypatch.setattr(module, "driver_version", lambda: (12, minor))
    for name, since in (LATER_CALLS | LATER_FORMS).items():
        if since > minor:
            monkeypatch.delattr(cu, name)
    with pipeline.compile("cuda", outputs_on="device") as executor:
        for value in range(100):
            y = np.from_dlpack(executor.run({"x": np.uint32([[value], [1]]).repeat(n, 1)})["y"], device="cpu")
            assert y[:, -1].tolist() == [31 * (31 + value) + value, value]
    assert ("without CUDA graphs" in caplog.text) == (minor < 3)


#: Stands in for a GPU and a driver that no test machine has. The compilers are the real ones.
OTHER_MACHINE = """
from gpuflow.driver import device
device.why_no_gpu = lambda: None
device.devices = lambda: (device.Device(0, "the card", {capability}, 80, 1 << 34),)
device.driver_version = lambda: {driver}
import gpuflow
from gpuflow.engines import libraries
from gpuflow.kernels import nvrtc
pipeline = gpuflow.load("pipelines/vector_add/pipeline.yaml")
with pipeline.compile("cpu") as executor:
    executor.run()
print(nvrtc.version(), pipeline.program.target.arch, libraries.package("onnxruntime", on_gpu=True))
if pipeline.program.target.arch != device.device(0).arch:
    pipeline.compile("cuda")
"""


def on_a_machine_with(capability, driver):
    program = OTHER_MACHINE.format(capability=capability, driver=driver)
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    return done.stdout.split(), done.stderr


@pytest.mark.parametrize(("capability", "driver"), [((8, 0), (12, 4)), ((7, 0), (13, 0))])
def test_a_machine_that_needs_cuda_12_gets_its_compiler_and_engines(capability, driver):
    if not toolkit.library_12(nvrtc.CUDA_12_LIBRARY):
        pytest.skip("needs the extra cu12")
    (version, arch, package), said = on_a_machine_with(capability, driver)
    assert (version[:3], arch, said) == ("12.", "sm_{}{}".format(*capability), "")
    assert "cu12" in package


@pytest.mark.parametrize(("capability", "remedy"), [((6, 1), "needs sm_70 or later"), ((7, 0), "[cu12]")])
def test_the_cpu_back_end_works_beside_a_card_that_is_too_old(capability, remedy):
    if capability == (7, 0) and toolkit.library_12(nvrtc.CUDA_12_LIBRARY):
        pytest.skip("needs NVRTC 13 alone")
    (_, arch, _), said = on_a_machine_with(capability, (13, 0))
    assert arch == "sm_90" and "cannot be compiled for the card" in said
    assert "UsageError" in said and remedy in said
