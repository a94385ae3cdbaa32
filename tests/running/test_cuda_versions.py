import re

import pytest

from gpuflow.driver import compat
from gpuflow.driver.api import cu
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
