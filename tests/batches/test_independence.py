"""A sample's result is the same alone, in any batch, and beside failing neighbours."""

import random

import numpy as np
import pytest

import gpuflow
from tests.batches.support import batched, together
from tests.support import buffer

WIDTH, ENTRIES, UNLUCKY = 6, 50, 49
#: Each takes ``h``, of [rows, WIDTH] integers below ENTRIES, to another such; with what it is for one sample.
STEPS = {
    "h = (h * 7 + 3) % 40": lambda h: (h * 7 + 3) % 40,
    "h = (h + sum(h, axis=1, keepdims=True)) % 40": lambda h: (h + h.sum()) % 40,
    "h = cumsum(h, axis=1) % 40": lambda h: h.cumsum() % 40,
    "h = topk(h, 6)[0]": lambda h: np.sort(h)[::-1],
    "h = max(h, axis=1, keepdims=True) - h": lambda h: h.max() - h,
    "h = h.T[::-1].T % 40": lambda h: h[::-1] % 40,
    "h = h.reshape(-1, 3)[:, ::-1].reshape(-1, 6)": lambda h: h.reshape(2, 3)[:, ::-1].ravel(),
    "h = table[h]": lambda h: TABLE[h],
}
TABLE = np.random.default_rng(0).integers(0, 40, ENTRIES, np.int32)


def picky(x):
    if (x == UNLUCKY).any():
        raise ValueError(f"cannot take {x.tolist()}")


def random_case(chooser):
    """The nodes, and what they give for one sample: None if it fails."""
    steps, calls = chooser.choices(list(STEPS), k=chooser.randint(1, 4)), chooser.random() < 0.5
    nodes = [buffer("table", [ENTRIES], "int32", init=TABLE.tolist()), "h = table[x]"]
    nodes += [{"call": "picky", "function": f"{__name__}:picky", "args": ["x"]}] * calls

    def expected(x):
        if x.max() >= ENTRIES or (calls and UNLUCKY in x):
            return None
        h = TABLE[x]
        for step in steps:
            h = STEPS[step](h)
        return h.tolist()

    return [
        *nodes,
        *(it.replace("h = ", "h[...] = (") + ").astype(int32)" for it in steps),
        "y = h",
    ], expected


def random_sample(chooser, number):
    x = np.array(chooser.choices(range(UNLUCKY), k=WIDTH), np.int32)
    if chooser.random() < 0.25:
        x[chooser.randrange(WIDTH)] = chooser.choice([UNLUCKY, 1_000_000 + number])
    return x


@pytest.mark.parametrize("seed", range(8))
def test_a_result_does_not_depend_on_the_company(backend, seed):
    chooser = random.Random(seed)
    nodes, expected = random_case(chooser)
    samples = [random_sample(chooser, number) for number in range(60)]

    def check(numbers, outcomes):
        for number, outcome in zip(numbers, outcomes, strict=True):
            if not isinstance(outcome, gpuflow.RunError):
                assert outcome["y"].tolist() == expected(samples[number])
                continue
            assert expected(samples[number]) is None
            for other in (it for it in samples if it is not samples[number]):
                assert str(other.tolist()) not in str(outcome)
                assert other.max() < ENTRIES or str(other.max()) not in str(outcome)

    pipeline = batched(*nodes, rows=chooser.choice([2, 5, 16, 100]), shape=[WIDTH], dtype="int32")
    with pipeline.compile(backend) as executor:
        for number, sample in enumerate(samples):
            check([number], together(executor, [sample], "int32"))
        for _ in range(3):
            numbers = chooser.sample(range(len(samples)), chooser.randint(2, len(samples)))
            check(numbers, together(executor, [samples[it] for it in numbers], "int32"))
        futures = [executor.submit({"x": it}) for it in samples]
        check(range(len(samples)), [it.exception() or it.result() for it in futures])
        good = [at for at, it in enumerate(samples) if expected(it) is not None]
        check(good, [{"y": it} for it in executor.map({"x": np.array(samples)[good]})["y"]])
