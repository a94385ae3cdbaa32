"""``GPUFLOW_TEST_SEEDS=500`` runs more of these."""

import os
import random

import numpy as np
import pytest
import yaml

from tests.compute.harness import assert_same, compute, integers, plain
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


def reading_its_target(chooser, name):
    """A statement on an array of [5, 3000], whose indexes and values come from that array."""

    def index(length):
        line = f"{name}[:, {chooser.randrange(3000)}]" if length == 5 else f"{name}[{chooser.randrange(5)}]"
        cell = f"{name}[{chooser.randrange(5)}, {chooser.choice([0, 1500, -1])}]"
        return chooser.choice([f"argmax({line})", f"argmin({line})", f"{cell} % {length}"])

    place, value = chooser.choice([
        (f"[{index(5)}]", f"{name}[{index(5)}, ::-1] - 7"), (f"[{index(5)}]", "-99"),
        (f"[{index(5)}, ::2]", f"{name}[{index(5)}, 1::2] + 1"),
        (f"[:, {index(3000)}]", f"{name}[::-1, 0] * 2"),
        (f"[{index(5)}][1:]", f"{name}[{index(5)}, :-1] ^ 5"),
        ("[...]", f"{name}[{index(5)}] - {name}[::-1]"),
    ])  # fmt: skip
    return f"{name}{place} {chooser.choice(['', '', '+', '^'])}= {value}"


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_statement_reads_its_target_before_it_writes(backend, seed):
    chooser, arrays = (
        random.Random(seed),
        {name: integers(5, 3000, seed=seed + at) for at, name in enumerate("abc")},
    )
    lines = [reading_its_target(chooser, chooser.choice("abc")) for _ in range(18)]
    results = compute(backend, arrays, lines, arrays, {"shuffle": 1} if backend == "cpu" else {})
    exec("\n".join(lines), {"argmax": np.argmax, "argmin": np.argmin}, arrays)
    for name, expected in arrays.items():
        assert_same(results[name], expected, "\n".join(lines))
