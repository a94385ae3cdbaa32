"""The GPU's fit, run by the CPU back end's compiler, against Pillow and PyAV."""

import contextlib
import io

import numpy as np
import pytest
from PIL import Image

from gpuflow.backends.cpu.host import HostModule
from gpuflow.backends.cuda.decoding import jobs
from gpuflow.backends.cuda.resources import own_module
from gpuflow.data.arrays import load_image
from gpuflow.data.images.plain import look
from tests.data.support import assert_same, port
from tests.media.support import filtered_png, gap, photo, scene


@pytest.fixture(scope="module")
def fit():
    with contextlib.closing(HostModule(own_module("decoding/fit.cu", "sm_90"))) as module:

        def run(rasters, into):
            fitting = jobs.Fitting(into)
            images = np.ones((len(rasters), *fitting.shape(rasters)), into.dtype)
            table, nbytes, _ = fitting.jobs(rasters)
            memory = np.full(nbytes + 64, 0xEE, np.uint8)
            memory[: len(table)] = np.frombuffer(table, np.uint8)
            for name, grid, block, arguments in fitting.launches(
                rasters, memory.ctypes.data, images.ctypes.data
            ):
                module.prepare(name, grid, block, 0, arguments)()
            assert (memory[-64:] == 0xEE).all()
            return np.pad(images, [(0, 0), *((0, gap) for gap in np.subtract(into.shape, images.shape[1:]))])

        yield run


def decoded(data, into):
    """A raster, and its memory."""
    plain = look(memoryview(data), into)
    pitch = plain.filtered + plain.width * plain.pixel_bytes
    pixels = np.empty(plain.height * pitch, np.uint8)
    assert plain.decode_into(memoryview(data), pixels)
    size = plain.height, plain.width
    return jobs.Raster(
        pixels.ctypes.data, pitch, plain.pixel_bytes, *size, plain.orientation, plain.filtered
    ), pixels


def test_every_png_filter_is_undone(fit):
    into = port((600, 40, 3), "uint8", fit="pad")
    files = [filtered_png(*size, bands) for size in [(1, 1), (1, 40), (600, 1), (513, 9)] for bands in (1, 3)]
    rasters, _kept = zip(*(decoded(data, into) for data in files), strict=True)
    for got, data in zip(fit(rasters, into), files, strict=True):
        expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        assert_same(got[: len(expected), : expected.shape[1]], expected)


@pytest.mark.parametrize("damage", [{"filters": 6}, {"missing": 1}])
def test_a_png_with_an_unknown_filter_or_too_few_bytes_is_damaged(damage):
    data = memoryview(filtered_png(50, 8, 3, **damage))
    assert not look(data, port((8, 8, 3), "uint8", fit="crop")).decode_into(data, np.empty(2000, np.uint8))


@pytest.mark.parametrize("mode", ["stretch", "crop", "letterbox", "pad"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((40, 56, 3), "uint8"), ((33, 21), "float32"), ((64, 64, 4), "float16")]
)
def test_every_fit_and_orientation_gives_the_bits_of_the_cpu(fit, mode, shape, dtype):
    into, random = port(shape, dtype, fit=mode, fill=114 * (mode == "letterbox")), np.random.default_rng(0)
    sizes = [(1, 1), (2, 19), (21, 21), *random.integers(1, 22 if mode == "pad" else 300, (29, 2)).tolist()]
    files = [
        photo(
            *size,
            seed,
            "L" if seed % 5 == 0 else "RGB",
            **({"orientation": seed % 8 + 1} if seed % 9 else {"codec": "PNG"}),
        )
        for seed, size in enumerate(sizes)
    ]
    rasters, _kept = zip(*(decoded(data, into) for data in files), strict=True)
    for got, raster, data in zip(fit(rasters, into), rasters, files, strict=True):
        expected, size = load_image(io.BytesIO(data), into)
        assert jobs.Fitting(into).jobs([raster])[2] == [size]
        assert_same(got, np.pad(expected, [(0, it) for it in np.subtract(shape, expected.shape)]))


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("space", list(jobs.LUMA_SHARES))
def test_video_colours_are_within_three_levels_of_pyav(fit, space, full):
    av = pytest.importorskip("av")
    planes = np.random.default_rng(0).integers(*((0, 256) if full else (16, 236)), (384, 256), np.uint8)
    frame = av.VideoFrame.from_ndarray(planes, "nv12").reformat(format="yuv420p")
    frame.colorspace, frame.color_range = space, 1 + full
    raster = jobs.Raster(
        planes.ctypes.data, 256, jobs.NV12, 256, 256, 1, False, planes[256:].ctypes.data, (space, full)
    )
    assert gap(fit([raster], port([256, 256, 3], "uint8"))[0], frame.to_ndarray(format="rgb24")) <= 3


def test_only_files_that_nvjpeg_decodes_rightly_count_as_usual():
    def seen(data):
        plain = look(memoryview(data), port([8, 8, 3], "uint8", fit="crop"))
        return plain and plain.usual

    whole = photo(40, 50)
    for data in (
        whole,
        whole + b"more",
        photo(40, 50, mode="L"),
        *(photo(40, 50, subsampling=n) for n in (0, 1)),
    ):
        assert seen(data) is True
    for data in (photo(40, 50, progressive=True), photo(8, 50), photo(40, 50, codec="PNG")):
        assert seen(data) is False
    Image.fromarray(scene(40, 50)).save(keyed := io.BytesIO(), "PNG", transparency=(0, 0, 0))
    for data in (photo(40, 50, mode="CMYK"), photo(40, 50, keep_rgb=True), keyed.getvalue()):
        assert seen(data) is None
    for data in (whole, photo(20, 20, codec="PNG")):
        assert {seen(data[:length]) for length in range(len(data) - 4)} == {None}
