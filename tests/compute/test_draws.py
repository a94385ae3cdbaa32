import asyncio
import hashlib
import json

import numpy as np
import pytest
from scipy import special, stats

import gpuflow
from gpuflow.errors import RunError, SpecError
from gpuflow.tools.verify.checks import verify
from tests.compute.harness import compute, normal, step
from tests.support import ROOT, buffer, first_draws, load, noisy, run, write
from tests.tools.support import workload

N = 200_000
#: Random123's known answers for Philox 4x32-10: the counter, the key, and the result.
PUBLISHED = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def drawn(backend, texts, arrays=None):
    names = [f"y{at}" for at in range(len(texts))]
    lines = [f"{name} = {text}" for name, text in zip(names, texts, strict=True)]
    return dict(zip(texts, compute(backend, arrays or {}, lines, names).values(), strict=True))


def test_the_generator_gives_the_published_vectors(backend):
    words = np.array([[int(it, 16) for it in line.split()] for line in PUBLISHED], np.uint32)
    folder = ROOT / "gpuflow/compute"
    code = f"""{(folder / "prelude.cuh").read_text()}
        namespace gf {{ {(folder / "functions/random.cu").read_text()} }}
        __global__ void known(const unsigned long long* given, uint4* got) {{
            given += 3 * threadIdx.x;
            got[threadIdx.x] = gf::random::philox(given[0], given[1], given[2]);
        }}"""
    kernel = {"kernel": "known", "code": code, "grid": 1, "block": 3, "args": ["given", "got"]}
    nodes = buffer("given", (3, 3), "uint64"), buffer("got", (3, 4), "uint32"), kernel
    given = {"given": words[:, :6].copy().view(np.uint64)}
    assert (
        run(backend, *nodes, given=given, inputs=["given"], outputs=["got"])["got"].tolist()
        == words[:, 6:].tolist()
    )


def test_floats_have_their_distributions(backend):
    cases = {
        f"random.random({N})": stats.uniform(), f"random.random({N}, dtype=float64)": stats.uniform(),
        f"random.uniform(-2, 3, {N})": stats.uniform(-2, 5), f"random.standard_normal({N})": stats.norm(),
        f"np.random.normal(5, 0.1, ({N // 2}, 2), dtype=float64).ravel()": stats.norm(5, 0.1),
        f"random.normal(zeros({N}), 2)": stats.norm(0, 2),
        f"sum(random.standard_normal(({N}, 4)) ** 2, 1)": stats.chi2(4),
    }  # fmt: skip
    results = drawn(backend, cases)
    for text, law in cases.items():
        assert results[text].dtype == (np.float64 if "float64" in text else np.float32), text
        assert stats.kstest(results[text], law.cdf).pvalue > 1e-3, text
    series = [*results.values(), *(np.roll(results[f"random.standard_normal({N})"], it) for it in (1, 2, 4))]
    assert abs(np.corrcoef(series) - np.eye(len(series))).max() < 4.5 / N**0.5


def test_a_narrow_float_stays_below_one(backend):
    for result in drawn(backend, [f"random.random({N}, {it})" for it in ("float16", "bfloat16")]).values():
        assert result.min() == 0 and 0.99 < result.max() < 1


def test_indexes_have_their_distributions(backend):
    logits, p = np.float32([1000, 1001, -np.inf, 999, 1002]), np.array([0.1, 0, 0.6, 0.25, 0.05])
    rows = f"logits + zeros(({N}, 1))"
    cases = {
        f"random.randint(5, size={N})": [0.2] * 5, f"random.randint(-3, 1, {N}, int8) + 3": [0.25] * 4 + [0],
        f"random.randint(0, 5 * 2**60, {N}) >> 60": [0.2] * 5, f"random.choice(5, {N}, p=p)": p,
        f"random.choice([4, 4, 1], {N})": [0, 1 / 3, 0, 0, 2 / 3], f"sample({rows})": special.softmax(logits),
        f"sample({rows}, 2.5)": special.softmax(logits / 2.5), f"sample({rows}, 0)": [0, 0, 0, 0, 1],
        f"sample({rows}, top_k=2)": special.softmax(np.where(logits > 1000, logits, -np.inf)),
    }  # fmt: skip
    for text, result in drawn(backend, cases, {"logits": logits, "p": p}).items():
        seen, shares = np.bincount(result, minlength=5), np.array(cases[text], float)
        assert not seen[shares == 0].any(), text
        errors = (seen / N - shares) ** 2
        assert (errors <= 16 * shares * (1 - shares) / N).all(), text


def test_choice_without_replacement(backend):
    text = "all = random.choice(300, 300, replace=False); two = random.choice(3, 2, False, [0.7, 0.2, 0.1])"
    with load(step("draw", text), outputs=["all", "two"]).compile(backend) as executor:
        results = list(executor.stream([{}] * 1500))
    assert all(sorted(it["all"]) == list(range(300)) for it in results[:9])
    pairs = np.bincount([3 * it["two"][0] + it["two"][1] for it in results], minlength=9)
    p = np.array([0.7, 0.2, 0.1])
    expected = (np.outer(p / (1 - p), p) * (1 - np.eye(3))).ravel()
    assert stats.chisquare(pairs[expected > 0], 1500 * expected[expected > 0]).pvalue > 1e-3


def test_every_back_end_and_release_draws_the_same_bits(backend):
    texts = [
        f"random.{it}(999, {dtype})"
        for it in ("random", "standard_normal")
        for dtype in ("float32", "float64")
    ]
    texts += ["random.normal(1, 3, 999)", "random.randint(10**15, size=999)", "sample(zeros((999, 50)))"]
    digest = hashlib.sha256(b"".join(it.tobytes() for it in drawn(backend, texts).values()))
    assert digest.hexdigest()[:16] == "a6f87bd6a94f8818"


@pytest.mark.parametrize("batch", [None, 4])
def test_an_item_has_the_same_numbers_however_it_is_given(backend, batch):
    expected, item = first_draws(300), {"x": np.zeros(3, np.float32)}
    assert len(np.unique(expected)) > 890 and not np.isin(first_draws(9, seed=1), expected).any()
    with gpuflow.load(noisy(batch)).compile(backend, device="0,0") as executor:
        got = [
            executor.run(item),
            executor.run(),
            executor.submit(item).result(),
            asyncio.run(executor.arun(item)),
        ]
        got += executor.stream([item] * 200)
        got = [it["y"] for it in got] + list(executor.map({"x": np.zeros((96, 3), np.float32)})["y"])
        np.testing.assert_array_equal(got, expected)
        executor.reset()
        np.testing.assert_array_equal(executor.run(item)["y"], expected[0])


@pytest.mark.parametrize("batch", [None, 4])
def test_a_resumed_job_draws_what_a_whole_one_does(backend, batch, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(10):
        np.save(tmp_path / f"in/{number}.npy", np.zeros(3, np.float32))
    pipeline = gpuflow.load(write(tmp_path, noisy(batch)))
    pipeline.process(tmp_path / "in", tmp_path / "out/*.npy", backend=backend, items=3)
    (tmp_path / "out/1.npy").unlink()
    assert (
        pipeline.process(tmp_path / "in", tmp_path / "out/*.npy", backend=backend, resume=True)["resumed"]
        == 2
    )
    np.testing.assert_array_equal([np.load(tmp_path / f"out/{it}.npy") for it in range(10)], first_draws(10))
    pipeline.process({}, tmp_path / "bare.npy", backend=backend, items=7)
    np.testing.assert_array_equal(np.load(tmp_path / "bare.npy"), first_draws(7))


@pytest.mark.parametrize("results", ["out/*.npy", "out.jsonl"])
def test_a_file_that_is_added_does_not_get_the_draws_of_its_neighbour(results, tmp_path):
    (tmp_path / "in").mkdir()
    pipeline = gpuflow.load(write(tmp_path, noisy()))
    for names in ("abd", "c"):
        for name in names:
            np.save(tmp_path / f"in/{name}.npy", np.zeros(3, np.float32))
        summary = pipeline.process(tmp_path / "in", tmp_path / results, backend="cpu", resume=True)
    if results.endswith("npy"):
        found = [np.load(tmp_path / f"out/{it}.npy") for it in "abcd"]
    else:
        found = [json.loads(it)["y"] for it in (tmp_path / results).read_text().splitlines()]
    np.testing.assert_array_equal(np.float32(found), first_draws(4))
    assert summary["resumed"] == 2


def test_one_number_is_drawn_for_each_item(backend):
    drawn = "random.random(), random.normal(), random.randint(2**20), random.choice(2**20)"
    with gpuflow.load(
        {"version": 1, "outputs": ["y"], "nodes": [step("f", f"y = array([{drawn}])")]}
    ).compile(backend) as executor:
        found = np.array([executor.run()["y"] for _ in range(5)])
    assert len(np.unique(found)) == 20 and (found[:, 0] < 1).all()


def test_the_pieces_of_a_file_draw_the_same_without_the_files_before(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        np.save(tmp_path / f"in/{name}.npy", np.zeros(10, np.float32))
    spec = noisy()
    spec["nodes"][:1] = buffer("x", [3], "float32", window=True), buffer("y", [3], "float32", join="x")
    pipeline, results = gpuflow.load(write(tmp_path, spec)), []
    for resume in (False, True):
        pipeline.process(tmp_path / "in", tmp_path / "out/*.npy", backend="cpu", resume=resume)
        results.append(np.concatenate([np.load(tmp_path / f"out/{it}.npy") for it in "ab"]))
        (tmp_path / "out/b.npy").unlink()
    assert results[0].tolist() == results[1].tolist() and len(set(results[0])) == 20


def test_each_statement_pass_and_use_has_its_own(backend, tmp_path):
    used = write(tmp_path, {"version": 1, "outputs": ["r"], "nodes": [step("draw", "r = random.random(2)")]})

    def filled(name):
        inner = {
            "repeat": 3,
            "index": f"{name}j",
            "nodes": [step(f"{name}s", f"{name}[{name}i, {name}j] = random.random(2)")],
        }
        return [
            step(f"{name}z", f"{name} = zeros((2, 3, 2))"),
            {"repeat": 2, "index": f"{name}i", "nodes": [inner]},
        ]

    uses = [{"use": f"use_{it}", "pipeline": str(used), "outputs": {"r": it}} for it in "cd"]
    last = step("last", "e = stack([random.random(2), random.random(2)]); f = a + 0")
    pipeline = load(*filled("b"), *uses, last, setup=filled("a"), outputs=list("bcdef"))
    with pipeline.compile(backend) as executor:
        one, other = executor.run(), executor.run()
    assert one["f"].tolist() == other.pop("f").tolist()
    numbers = np.concatenate([it.ravel() for result in (one, other) for it in result.values()])
    assert len(set(numbers)) == len(numbers) == 52


def test_a_draw_is_fused_with_what_uses_it():
    plan = load(
        step("pi", "x = random.random(2**24); y = mean(x * x + random.random(2**24) ** 2 < 1)"), outputs=["y"]
    ).plan()
    assert sum(it.nbytes for it in plan.layout.places) < 2**20


@pytest.mark.parametrize("text", ["random.random()", "random.random(3)", "random.random((2, 4, 3))[0]"])
def test_under_batch_a_draw_leads_with_the_batch_axis(text):
    with pytest.raises(SpecError, match="each sample draws its own numbers"):
        load(
            buffer("x", (4, 3), "float32"),
            step("draw", f"y = x + {text}"),
            inputs=["x"],
            outputs=["y"],
            batch=True,
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample(x * nan)", "logits with no NaN"), ("random.choice(4, p=x)", "must add up to 1"),
        ("random.normal(0, -abs(x))", "cannot be negative"), ("random.randint(int32(x * 0))", "low < high"),
    ],
)  # fmt: skip
def test_bad_settings_from_the_data_fail_the_item(backend, text, message):
    with pytest.raises(RunError, match=message):
        drawn(backend, [text], {"x": normal(4)})


@pytest.mark.parametrize("batch", [None, 4])
def test_verify_finds_draws_repeatable(backend, batch):
    report = verify(workload(backend, noisy(batch)))
    assert report.items and not report.findings and not report.inexact
