"""TIFFs from a writer that is not Pillow."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from gpuflow.data.convert import conform
from gpuflow.errors import InputError
from tests.data.support import assert_same, port, ramp, read

STORAGE = [
    {"byteorder": order, "compression": compression, "tile": tile}
    for order, compression, tile in itertools.product("<>", [None, "zlib"], [None, (16, 16)])
]


def noise(dtype, *shape):
    random = np.random.default_rng(0)
    if dtype.startswith("float"):
        return random.normal(size=shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "float32"])
def test_grey_keeps_its_values_however_it_is_stored(dtype):
    grey = noise(dtype, 20, 24)
    for storage in STORAGE:
        if (dtype, storage["byteorder"]) != ("uint32", ">"):
            tifffile.imwrite("a.tif", grey, **storage)
            for target in dtype, "float64":
                assert_same(read("a.tif", port([20, 24], target))[0], grey.astype(target))


def test_an_open_image_is_right_each_time_that_it_is_given():
    tifffile.imwrite("a.tif", ramp(4, 6), byteorder=">", compression="zlib")
    with Image.open("a.tif") as image:
        for _ in range(2):
            assert_same(conform(image, port([4, 6]), "it").array, ramp(4, 6))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_colour_is_right_or_refused_by_name(dtype, planes):
    colours = noise(dtype, 20, 24, 3)
    stored = np.moveaxis(colours, 2, 0) if planes == "separate" else colours
    for storage in STORAGE:
        tifffile.imwrite("a.tif", stored, photometric="rgb", planarconfig=planes, **storage)
        if (dtype, planes, storage["compression"]) == ("uint16", "separate", None):
            with pytest.raises(InputError, match="3 channels of uint16 in separate planes"):
                read("a.tif", port([20, 24, 3], "uint8"))
        else:
            upper = (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
            assert_same(read("a.tif", port([20, 24, 3], "uint8"))[0], upper)


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (noise("float64", 4, 6), {}, "a TIFF with 1 channel of float64"),
        (noise("float16", 4, 6), {"bigtiff": True}, "a TIFF with 1 channel of float16"),
        (noise("float32", 4, 6, 3), {"photometric": "rgb"}, "a TIFF with 3 channels of float32"),
        (noise("uint32", 4, 6), {"byteorder": ">"}, "a big-endian TIFF with 1 channel of uint32"),
        (noise("uint8", 4, 6), {"byteorder": ">", "bigtiff": True}, "a big-endian BigTIFF"),
        (noise("uint8", 2, 4, 6), {"planarconfig": "separate", "extrasamples": [2]}, "separate planes"),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_sound_tiff_that_cannot_be_decoded_is_not_called_damaged(array, options, cause):
    tifffile.imwrite("a.tif", array, **options)
    with pytest.raises(InputError, match=rf"a\.tif: .*{cause}.*\.npy"):
        read("a.tif", port([4, 6]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_cut_header_is_called_damaged():
    tifffile.imwrite("a.tif", noise("float64", 4, 6))
    whole = Path("a.tif").read_bytes()
    for length in range(0, 60, 3):
        Path("a.tif").write_bytes(whole[:length])
        with pytest.raises(InputError, match="damaged"):
            read("a.tif", port([4, 6]))


def test_deep_grey_whose_zero_is_white_gets_a_notice(caplog):
    tifffile.imwrite("a.tif", grey := ramp(4, 6, dtype="uint16"), photometric="miniswhite")
    assert_same(read("a.tif", port([4, 6], "uint16"))[0], grey)
    assert "0 is white" in caplog.text
