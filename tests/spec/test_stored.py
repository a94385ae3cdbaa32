"""What users have stored must open whole in every release. The files in version_1/ are never edited."""

from pathlib import Path

import gpuflow
from gpuflow import ops
from gpuflow.pipeline import Pipeline

STORED = Path(__file__).with_name("version_1") / "pipeline.yaml"


def test_a_pipeline_of_version_1_gives_its_results(backend):
    expected = [3, 15, 6, 18, 9, 21, 12, 24]
    with gpuflow.load(STORED).compile(backend) as executor:
        assert executor.run()["y"].tolist() == expected
        assert executor.read("total").tolist() == [100 + 2 * value for value in expected]


def test_tuned_settings_of_version_1_still_apply():
    with Pipeline(STORED, target=ops.Target("sm_90", 132)).compile("cpu") as executor:
        plan = executor.plan
    (launch,) = (op for op in plan.program.find(ops.Launch))
    assert launch.block == (64, 1, 1) and ("UNROLL", "2") in launch.module.source.defines
    assert (plan.options.streams, plan.in_flight, plan.options.graph) == (1, 2, False)
    assert plan.options.disable == {"small-copies"}
