"""Five scientific jobs that need no CUDA and no Python: two of them examples, and two benchmarks."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import ndimage, sparse, stats
from scipy.sparse.linalg import spsolve

import gpuflow
from tests.examples.support import pipeline_file, run_command

JOBS = Path(__file__).parents[2] / "benchmarks/pipelines"


def test_k_means_finds_the_clusters_that_the_points_came_from(backend, tmp_path):
    random = np.random.default_rng(0)
    centres, owners = random.normal(0, 30, (6, 3)), random.integers(0, 6, 1500)
    np.save(tmp_path / "points.npy", points := np.float32(centres[owners] + random.normal(size=(1500, 3))))
    flags = "-i", tmp_path / "points.npy", "-o", f"labels={tmp_path}/l.npy", "-o", f"centres={tmp_path}/c.npy"
    run_command(pipeline_file("k_means"), backend, {"dims": 3, "k": 6}, *flags)
    means = np.array([points[owners == it].mean(0, np.float64) for it in range(6)])
    np.testing.assert_allclose(np.load(tmp_path / "c.npy")[np.load(tmp_path / "l.npy")], means[owners], 1e-6)


def test_the_receiver_gives_back_the_tone_with_no_seam(backend, tmp_path):
    times = np.arange(100_000) / 240_000
    radio = np.exp(1j * 37.5 * np.sin(2 * np.pi * 1000 * times)).astype(np.complex64)  # half the deviation
    radio.tofile(tmp_path / "station.cf32")
    flags = "-i", tmp_path / "station.cf32", "-o", tmp_path / "sound.npy"
    run_command(pipeline_file("fm_receiver"), backend, {}, *flags)
    sound = np.load(tmp_path / "sound.npy")
    reference = runpy.run_path(str(pipeline_file("fm_receiver").with_name("reference.py")))["sound"]
    np.testing.assert_allclose(
        sound[64:-64], reference(np.pad(radio, 640), 240_000, 75e-6, 5)[64:-64], atol=1e-4
    )
    spectrum = abs(np.fft.rfft(sound[4800:14400])) / 4800
    assert spectrum.argmax() == 200
    assert spectrum.max() == pytest.approx(0.5 / abs(1 + 2j * np.pi * 1000 * 75e-6), 0.01)


def test_conjugate_gradient_solves_a_sparse_system(backend):
    links = sparse.random_array((700, 700), density=0.01, rng=0)
    matrix = sparse.csr_array(sparse.csgraph.laplacian(links + links.T) + 0.1 * sparse.eye_array(700))
    b = np.random.default_rng(0).normal(size=700)
    params = {"rows": 700, "entries": matrix.nnz, "tolerance": 1e-6}
    with gpuflow.load(JOBS / "sparse_solver.yaml", params).compile(backend) as executor:
        result = executor.run(
            {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "b": b}
        )
    np.testing.assert_allclose(result["x"], spsolve(matrix, b), atol=1e-5)
    assert 10 < result["passes"] < 100


def test_monte_carlo_gives_the_price_that_a_formula_has(backend):
    """That of a call on the geometric mean."""
    with gpuflow.load(JOBS / "asian_option.yaml", {"paths": 2**16, "steps": 16}).compile(backend) as executor:
        one, other = executor.run(), executor.run()
    centre, variance = np.log(100) + (0.05 - 0.02) * 17 / 32, 0.04 * 17 * 33 / (6 * 256)
    low = (centre - np.log(100)) / variance**0.5
    gain = np.exp(centre + variance / 2) * stats.norm.cdf(low + variance**0.5) - 100 * stats.norm.cdf(low)
    for result in (one, other):
        assert abs(result["price"] - np.exp(-0.05) * gain) < 4 * result["error"] < 0.15
    assert one["price"] != other["price"]


def test_a_microscope_stack_is_cleaned_and_measured_page_by_page(backend, tmp_path):
    threshold_otsu = pytest.importorskip("skimage.filters").threshold_otsu
    random = np.random.default_rng(0)
    cells = ndimage.gaussian_filter((random.random((5, 96, 128)) < 0.002) * 1e5, (0, 2, 2))
    stack = random.poisson(cells + np.linspace(200, 600, 128)).astype(np.uint16)
    stack[random.random(stack.shape) < 0.002] = 65535
    tifffile.imwrite(tmp_path / "stack.tif", stack, photometric="minisblack")
    names = "brightness", "level", "projection"
    flags = [it for name in names for it in ("-o", f"{name}={tmp_path / name}.npy")]
    run_command(
        Path(__file__).with_name("microscope.yaml"), backend, {}, "-i", tmp_path / "stack.tif", *flags
    )

    clean = np.float32(ndimage.median_filter(stack, 3, axes=(1, 2)))
    flat = clean - ndimage.gaussian_filter(clean, 10, axes=(1, 2))
    levels = [threshold_otsu(it) for it in flat]
    brightness = [np.percentile(it[it > level], [50, 95]) for it, level in zip(flat, levels, strict=True)]
    for name, expected in zip(names, (brightness, levels, flat.max(0)), strict=True):
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, 1e-4, 1e-3)
