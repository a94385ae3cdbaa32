"""The claims that the examples without a model make, and sizes that fill no whole block."""

import itertools

import networkx as nx
import numpy as np
import pytest
from PIL import Image, ImageOps

import gpuflow
from tests.examples.support import check, pipeline_file, run_command


def load(name, **params):
    return gpuflow.load(pipeline_file(name), params)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("vector_add", {"n": 1001}),
        ("image_filters", {"height": 37, "width": 3}),
        ("transpose", {"rows": 67, "columns": 101, "tile": 33}),
        ("gather", {"samples": 1001, "threshold": 1.5}),
        ("gather", {"threshold": 100}),
        ("jacobi", {"size": 13}),
    ],
)
def test_awkward_sizes(backend, name, params):
    pipeline = load(name, **params)
    with pipeline.compile(backend) as executor:
        item = {name: executor.defaults.sample(name)[0] for name in pipeline.inputs}
        check(pipeline, executor.run(item), item)


def test_image_filters_turns_a_photo_of_another_size_into_images(backend, photos, tmp_path):
    outputs = [f"--output={name}={tmp_path / name}.png" for name in ("blurred", "edges")]
    run_command(pipeline_file("image_filters"), backend, {}, f"--input=photo={photos}/coffee.png", *outputs)
    with Image.open(tmp_path / "blurred.png") as blurred, Image.open(tmp_path / "edges.png") as edges:
        assert (blurred.size, blurred.mode, edges.size, edges.mode) == ((640, 480), "RGB", (640, 480), "L")
        with Image.open(photos / "coffee.png") as photo:
            fitted = np.asarray(ImageOps.fit(photo, blurred.size), float)
        assert abs(np.asarray(blurred) - fitted).mean() < 5


def test_the_branches_of_image_filters_do_not_wait_for_each_other():
    graph = load("image_filters").graph
    for first, second in itertools.permutations(["blur", "sobel", "count_levels"], 2):
        assert not nx.has_path(graph, first, second)
    assert nx.has_path(graph, "to_grey", "sobel")


def test_gather_reports_more_pulses_than_it_has_room_for(backend):
    pipeline = load("gather", most_pulses=10)
    with pipeline.compile(backend) as executor, pytest.raises(gpuflow.GpuflowError, match="room for 10"):
        executor.run()


@pytest.mark.parametrize(("frames", "taps"), [(5, 4), (7, 8), (3, 1)])
def test_the_spectrometer_takes_a_recording_of_any_length(backend, frames, taps, tmp_path):
    if backend == "cuda":
        pytest.importorskip("nvmath")
    points, items, channel = 96, 11, 17
    time = np.arange(items * frames * points + 101)
    noise = np.random.default_rng(0).normal(0, 15, time.size)
    signal = (noise + 40 * np.sin(2 * np.pi * channel * time / points)).astype(np.int8)

    pipeline = load("spectrometer", points=points, frames=frames, taps=taps)
    signal.tofile(tmp_path / "in.raw")
    pipeline.process(tmp_path / "in.raw", tmp_path / "power.npy", backend=backend)
    power = np.load(tmp_path / "power.npy")

    length = taps * points
    weights = (
        pytest.importorskip("scipy.signal").firwin(length, 1 / points, window="hann", scale=False) * points
    )
    padded = np.concatenate([np.zeros(length - points), signal, np.zeros(points)])
    windows = [padded[start : start + length] * weights for start in range(0, signal.size, points)]
    spectra = np.fft.rfft(np.reshape(windows, (-1, taps, points)).sum(axis=1))
    np.testing.assert_allclose(power, (abs(spectra) ** 2).sum(axis=0), rtol=1e-4)
    assert power.argmax() == channel


def test_jacobi_stops_by_itself_at_the_exact_solution(backend):
    size = 12
    heat = np.random.default_rng(0).uniform(size=(size, size)).astype(np.float32)
    with load("jacobi", size=size, tolerance=1e-5).compile(backend) as executor:
        heated, cold = executor.stream([{"heat": heat}, {"heat": 0 * heat}])
    line = 2 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1)
    laplacian = np.kron(line, np.eye(size)) + np.kron(np.eye(size), line)
    exact = np.linalg.solve(laplacian, heat.ravel()).reshape(size, size)
    np.testing.assert_allclose(heated["solution"], exact, atol=1e-3)
    assert 100 < heated["passes"] < 300
    assert cold["passes"] == 1


def test_jacobi_gives_up_after_the_most_passes(backend):
    with load("jacobi", tolerance=0, most_passes=7).compile(backend) as executor:
        assert executor.run()["passes"] == 7


def test_conjugate_gradients_take_no_pass_for_no_heat_and_fail_on_nan(backend):
    with load("conjugate_gradient", size=8, most_passes=50).compile(backend) as executor:
        result = executor.run({"heat": np.zeros((8, 8), np.float32)})
        assert result["passes"] == 0 and not result["solution"].any()
        with pytest.raises(gpuflow.RunError, match="all of its 50 passes"):
            executor.run({"heat": np.full((8, 8), np.nan, np.float32)})
