import re
import subprocess
import sys

import pytest

from gpuflow.driver import compat
from gpuflow.driver.api import cu
from gpuflow.kernels import toolkit
from tests.support import ROOT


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


def test_every_driver_name_in_the_source_exists_in_the_installed_bindings():
    texts = (path.read_text() for path in (ROOT / "gpuflow").rglob("*.py"))
    names = {name for text in texts for name in re.findall(r"(?<![\w.])cu\.((?:cu|CU)\w+)", text)}
    assert len(names) > 50 and [name for name in names if not hasattr(cu, name)] == []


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
    if not toolkit.nvrtc_12():
        pytest.skip("needs the extra cu12")
    (version, arch, package), said = on_a_machine_with(capability, driver)
    assert (version[:3], arch, said) == ("12.", "sm_{}{}".format(*capability), "")
    assert "cu12" in package


@pytest.mark.parametrize(("capability", "remedy"), [((6, 1), "needs sm_70 or later"), ((7, 0), "[cu12]")])
def test_the_cpu_back_end_works_beside_a_card_that_is_too_old(capability, remedy):
    if capability == (7, 0) and toolkit.nvrtc_12():
        pytest.skip("needs NVRTC 13 alone")
    (_, arch, _), said = on_a_machine_with(capability, (13, 0))
    assert arch == "sm_90" and "cannot be compiled for the card" in said
    assert "UsageError" in said and remedy in said
