import collections
import zipfile

import numpy as np
import pytest

from gpuflow.engines import registry
from gpuflow.errors import SpecError
from tests import models

torch = pytest.importorskip("torch")
EXAMPLE = np.ones((4, 3), np.float32)
Extremes = collections.namedtuple("Extremes", "low high")
# torch.export.save refuses a named tuple that has not been registered.
torch.utils._pytree._register_namedtuple(Extremes, serialized_type_name="tests.Extremes")


def sure_shapes(*arguments):
    return {name: shape.sure for name, shape in registry.output_shapes(*arguments).items()}


def test_shapes_come_from_the_json_alone(tmp_path):
    def forward(self, x):
        return {"twice": torch.cat([x, x]), "more": (x.nonzero(), x[::2])}

    whole = models.pt2_model(tmp_path / "whole.pt2", forward, [EXAMPLE])
    path = tmp_path / "no-pickles.pt2"
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        target.writestr("a/models/model.json", source.read("whole/models/model.json"))
    shapes = sure_shapes(path, registry.describe(path, "auto"), {"x": (7, 3)})
    assert shapes == {"twice": (14, 3), "more.0": (None, 2), "more.1": (4, 3)}


def test_a_named_tuple_names_the_outputs(tmp_path):
    path = models.pt2_model(tmp_path / "m.pt2", lambda self, x: Extremes(x.amin(), x.amax()), [EXAMPLE])
    assert [output.name for output in registry.describe(path, "auto").outputs] == ["low", "high"]


def test_a_size_expression_is_never_executed(tmp_path):
    whole = models.pt2_model(tmp_path / "whole.pt2", lambda self, x: torch.cat([x, x]), [EXAMPLE])
    marker, path = tmp_path / "ran", tmp_path / "edited.pt2"
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        text = source.read("whole/models/model.json").decode()
        target.writestr("a/models/model.json", text.replace("Integer(2)", f"open('{marker}', 'w')"))
    assert sure_shapes(path, registry.describe(path, "auto"), {"x": (7, 3)}) == {"output_0": (None, 3)}
    assert not marker.exists()


def test_an_axis_outside_the_exported_range_is_refused(tmp_path):
    path = models.pt2_model(
        tmp_path / "m.pt2", lambda self, x: -x, [EXAMPLE], dynamic=torch.export.Dim("n", max=8)
    )
    info = registry.describe(path, "torch")
    assert sure_shapes(path, info, {"x": (1, 3)}) == {"output_0": (1, 3)}
    with pytest.raises(SpecError, match=r"axis 0 of input 'x' is 9, but m\.pt2 takes at most 8"):
        sure_shapes(path, info, {"x": (9, 3)})


def test_constants_are_supplied_and_inputs_are_left_alone(bench, tmp_path):
    def forward(self, gain, x):
        x[:, 0].mul_(gain)
        return None, x + torch.arange(3, device=x.device)

    path = models.pt2_model(tmp_path / "m.pt2", forward, [5, EXAMPLE])
    x, y = bench.tensor((2, 3)), bench.tensor((2, 3))
    launch = bench.infer(path, "auto", {"x": x}, {"output_1": y})
    bench.write(x, 1)
    launch()
    assert bench.read(y).tolist() == [[5, 2, 3]] * 2
    assert (bench.read(x) == 1).all()


def test_a_program_with_state_of_its_own_is_refused(bench, tmp_path):
    path = models.pt2_model(
        tmp_path / "m.pt2", lambda self, x: x + self.seen.add_(1), [EXAMPLE], {"seen": 0.0}
    )
    with pytest.raises(SpecError, match="changes its own 'seen'"):
        bench.load(path, "auto", {0: bench.tensor((2, 3))}, {0: bench.tensor((2, 3))})


Case = collections.namedtuple("Case", "forward reference")
WAITING = {
    "reads a scalar": Case(lambda self, x: x * x.max().item(), lambda x: x * x.max()),
    "checks on the host": Case(
        lambda self, x: torch.linalg.cholesky(x + torch.eye(3)), lambda x: np.sqrt(x + np.eye(3))
    ),
    "refuses zeros": Case(lambda self, x: torch.linalg.inv(x), np.linalg.inv),
}


@pytest.mark.parametrize("case", WAITING)
def test_a_program_that_waits_for_the_gpu_runs_outside_the_graph(bench, tmp_path, case):
    path = models.pt2_model(tmp_path / "m.pt2", WAITING[case].forward, [EXAMPLE[:3]], dynamic=False)
    x, y = bench.tensor((3, 3)), bench.tensor((3, 3))
    launch = bench.infer(path, "torch", {0: x}, {0: y})
    assert not launch.runner.capturable
    for scale in (2, 8):
        bench.write(x, np.eye(3) * scale)
        launch()
        np.testing.assert_allclose(bench.read(y), WAITING[case].reference(np.eye(3) * scale), rtol=1e-5)


def test_random_numbers_are_new_for_each_item(bench, tmp_path):
    path = models.pt2_model(tmp_path / "m.pt2", lambda self, x: torch.dropout(x, 0.5, True), [EXAMPLE])
    x, y = bench.tensor((64, 3)), bench.tensor((64, 3))
    launch = bench.infer(path, "torch", {0: x}, {0: y})
    bench.write(x, 1)
    launch()
    first = bench.read(y)
    launch()
    assert (bench.read(y) != first).any()
