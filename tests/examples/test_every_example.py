"""What holds for every folder in pipelines/."""

import numpy as np
import pytest

import gpuflow
from gpuflow.data.record import singly
from gpuflow.data.values import Sample
from gpuflow.runtime.expect import item_values
from tests.examples.support import (
    PIPELINES,
    SMALL_SIDE,
    check,
    pipeline_file,
    require_onnx_engine,
    run_command,
)

NAMES = sorted(path.parent.name for path in PIPELINES.glob("*/pipeline.yaml"))
each_example = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def example(name, backend, request):
    """The file to run, and the params that point it at its model."""
    if name in ("classify", "two_models", "embeddings"):
        require_onnx_engine(backend)
    if name == "spectrometer" and backend == "cuda":
        pytest.importorskip("nvmath")
    if name == "classify":
        return pipeline_file(name), {"model": str(request.getfixturevalue("resnet")("onnx"))}
    if name == "speech":
        return pipeline_file(name), request.getfixturevalue("small_wav2vec2")
    if name in ("detect", "watch"):
        pytest.importorskip("torch")
        sizes = {"batch": 2, "largest": 640} if name == "detect" else {"height": 240, "width": 320}
        return request.getfixturevalue("detect").parents[1] / name / "pipeline.yaml", sizes | {
            "side": SMALL_SIDE
        }
    if name == "generate":
        return request.getfixturevalue("generate"), {"new": 4}
    if name == "two_models":
        return request.getfixturevalue(name), {"largest": 256}
    if name == "embeddings":
        return request.getfixturevalue("minilm"), {}
    return pipeline_file(name), {}


@each_example
def test_it_names_the_schema_and_is_in_the_table(name):
    first = pipeline_file(name).read_text().splitlines()[0]
    assert (PIPELINES / name / first.removeprefix("# yaml-language-server: $schema=")).is_file()
    assert f"({name}/pipeline.yaml)" in (PIPELINES / "README.md").read_text()


@each_example
def test_a_bare_run_checks_every_result(example, backend):
    path, params = example
    summary = run_command(path, backend, params)
    pipeline = gpuflow.load(path, params)
    assert summary["backend"] == backend
    assert sorted(summary["expect_passed"]) == sorted([*pipeline.outputs, *pipeline.program.final])


@each_example
def test_overlapping_items_each_get_their_own_result(example, backend):
    path, params = example
    pipeline = gpuflow.load(path, params)
    if pipeline.program.batch:
        pipeline = gpuflow.load(path, params | {"batch": 2})
    program = pipeline.program
    generator = np.random.default_rng(0)
    hostile = {"shuffle": 1} if backend == "cpu" else {}
    with pipeline.compile(backend, in_flight=3, **hostile) as executor:
        # Shuffled default data differs from item to item, and stays within the values that are valid.
        defaults = {name: executor.defaults.sample(name)[0] for name in pipeline.inputs}
        count = 4 if backend == "cpu" and path.parent.name in ("detect", "watch") else 9
        items = [{name: generator.permuted(data) for name, data in defaults.items()} for _ in range(count)]
        results = list(singly(executor.pieces(iter(items))))
        overlapped = {name: executor.read(name) for name in program.final}

        executor.reset()
        for item, result in zip(items, results, strict=True):
            before = {buffer.name: executor.read(buffer.name) for buffer in program.written_state}
            if before:
                executor.run(item)
            given = item_values(program, {name: Sample(data) for name, data in item.items()}) | before
            check(pipeline, result | {name: executor.read(name) for name in program.final}, given)
        for name, value in overlapped.items():
            np.testing.assert_array_equal(value, executor.read(name))
