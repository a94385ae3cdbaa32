"""``GPUFLOW_TEST_SEEDS=500`` runs more of these."""

import os

import pytest
import yaml

from tests.compute.harness import assert_same, plain
from tests.compute.programs import Program
from tests.support import load

SEEDS = range(int(os.environ.get("GPUFLOW_TEST_SEEDS", 4)))


def results_of(program, backend, *settings):
    pipeline = load(*program.nodes, inputs=list(program.inputs), outputs=program.outputs)
    hostile = {"shuffle": 1} if backend == "cpu" else {}
    for own in settings:
        with pipeline.compile(backend, **hostile, **own) as executor:
            yield list(executor.stream([program.inputs] * 3))[-1]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_statements_give_numpys_values(backend, seed):
    program = Program(seed, statements=24)
    (results,) = results_of(program, backend, {})
    for name in program.outputs:
        assert_same(results[name], program.values[name], f"{name} of\n{yaml.dump(program.nodes, width=999)}")


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_fusion_changes_no_bit(backend, seed):
    program = Program(1_000_000 + seed, statements=16, exact=False)
    fused, apart = results_of(program, backend, {}, {"disable": "fuse"})
    for name in program.outputs:
        numbers = plain(fused[name]) == plain(fused[name])
        assert_same(fused[name], apart[name], name)
        assert fused[name][numbers].tobytes() == apart[name][numbers].tobytes()  # the signs of zeros too
