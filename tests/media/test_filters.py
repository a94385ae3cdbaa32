"""``filter`` and ``shortest``, against Pillow as transformers' processors use it."""

import io

import numpy as np
import pytest
from PIL import Image

from gpuflow.data.arrays import load_image
from gpuflow.errors import SpecError
from tests.compute.harness import compute
from tests.data.support import assert_same, port
from tests.media.support import photo
from tests.media.test_fit_kernel import decoded, fit  # noqa: F401
from tests.support import buffer, load

FILTERS = ("bilinear", "bicubic", "nearest")
SIZES = [(24, 24), (30, 30), (20, 20), (45, 60), (97, 41), (13, 90), (200, 301)]


def noise(size):
    return np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)


def by_pillow(pixels, name, shortest):
    size = [shortest * it // min(pixels.shape[:2]) for it in pixels.shape[:2]] if shortest else [24, 24]
    resized = np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling[name.upper()]))
    return resized[(size[0] - 24) // 2 :, (size[1] - 24) // 2 :][:24, :24]


@pytest.mark.parametrize("shortest", [None, 24, 29])
@pytest.mark.parametrize("name", FILTERS)
def test_files_and_arrays_get_pillows_own_pixels(backend, tmp_path, name, shortest):
    settings = {"filter": name} | (
        {"mode": "crop", "shortest": shortest} if shortest else {"mode": "stretch"}
    )
    with load(buffer("x", (24, 24, 3), "uint8", fit=settings), inputs=["x"], outputs=["x"]).compile(
        backend
    ) as executor:
        for pixels in map(noise, SIZES):
            Image.fromarray(pixels).save(tmp_path / "x.png")
            for given in (pixels, tmp_path / "x.png"):
                assert_same(executor.run({"x": given})["x"], by_pillow(pixels, name, shortest))


@pytest.mark.parametrize(
    ("mode", "shortest"), [("stretch", None), ("crop", None), ("letterbox", None), ("crop", 47)]
)
@pytest.mark.parametrize("name", FILTERS)
def test_the_gpus_kernel_gives_the_bits_of_the_cpu(fit, name, mode, shortest):  # noqa: F811
    into = port((40, 33, 3), "uint8", fit=mode, filter=name, shortest=shortest)
    sizes = [(1, 1), (2, 900), (40, 33), *np.random.default_rng(0).integers(1, 300, (20, 2)).tolist()]
    files = [photo(*size, seed, orientation=seed % 8 + 1) for seed, size in enumerate(sizes)]
    rasters, _kept = zip(*(decoded(data, into) for data in files), strict=True)
    for got, data in zip(fit(rasters, into), files, strict=True):
        assert_same(got, load_image(io.BytesIO(data), into).array)


@pytest.mark.parametrize(("fit_mode", "shortest"), [("stretch", None), ("crop", 29)])
@pytest.mark.parametrize("name", FILTERS)
def test_resize_is_pillows_on_floats(backend, name, fit_mode, shortest):
    padded = np.stack([np.pad(noise(it), [(0, 200 - it[0]), (0, 301 - it[1]), (0, 0)]) for it in SIZES])
    statement = f"y = resize(x, (24, 24), '{fit_mode}', size=size, filter='{name}', shortest={shortest})"
    for got, size in zip(
        compute(backend, {"x": padded, "size": np.int32(SIZES)}, [statement], ["y"])["y"], SIZES, strict=True
    ):
        planes = [by_pillow(it, name, shortest) for it in np.float32(noise(size)).transpose(2, 0, 1)]
        np.testing.assert_allclose(got, np.stack(planes, 2), atol=0.02)


def test_unfit_undoes_shortest():
    given = {"boxes": np.float32([[0, 0, 24, 24]]), "size": np.int32([60, 120])}
    found = compute("cpu", given, ["y = unfit(boxes, size, (24, 24), 'crop', shortest=30)"], ["y"])["y"]
    assert found.tolist() == [[36, 6, 84, 54]]


def test_the_bicubic_overshoot_of_wide_integers_does_not_wrap():
    edge = np.repeat(np.uint16([[0, 65535]]), 4, 1).repeat(8, 0)
    node = buffer("x", (24, 24), "uint16", fit={"mode": "stretch", "filter": "bicubic"})
    with load(node, inputs=["x"], outputs=["x"]).compile("cpu") as executor:
        assert (np.diff(executor.run({"x": edge})["x"].astype(int)) >= 0).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "stretch", "shortest": 30}, "'shortest' is for crop"),
        ({"mode": "crop", "shortest": 20}, "needs 24 to"),
        ({"mode": "pad", "filter": "nearest"}, "does not resize"),
        ({"mode": "crop", "filter": "cubic"}, "bicubic"),
    ],
)
def test_settings_that_do_not_fit(settings, message):
    with pytest.raises(SpecError, match=message):
        load(buffer("x", (24, 24, 3), "uint8", fit=settings), inputs=["x"], outputs=["x"])
