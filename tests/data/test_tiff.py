"""TIFFs from a writer that is not Pillow."""

import importlib.util
import io
import itertools
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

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


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "float32", "float64"]
)
def test_grey_keeps_its_values_however_it_is_stored(dtype):
    grey = noise(dtype, 20, 24)
    for storage in STORAGE:
        for bigtiff in False, True:
            tifffile.imwrite("a.tif", grey, bigtiff=bigtiff, **storage)
            for target in dtype, "float64":
                assert_same(read("a.tif", port([20, 24], target))[0], grey.astype(target))


def test_an_open_image_is_right_each_time_that_it_is_given():
    tifffile.imwrite("a.tif", ramp(4, 6), byteorder=">", compression="zlib")
    with Image.open("a.tif") as image:
        for _ in range(2):
            assert_same(conform(image, port([4, 6]), "it").array, ramp(4, 6))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float16", "float32"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(
    ("photometric", "count"), [("rgb", 3), ("rgb", 4), ("minisblack", 3), ("minisblack", 7)]
)
def test_colours_and_bands_keep_their_values(dtype, planes, photometric, count):
    samples = noise(dtype, 20, 24, count)
    stored = np.moveaxis(samples, 2, 0) if planes == "separate" else samples
    for storage in STORAGE:
        tifffile.imwrite("a.tif", stored, photometric=photometric, planarconfig=planes, **storage)
        assert_same(read("a.tif", port(samples.shape, dtype))[0], samples)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "int32", "uint32", "float32"])
def test_an_image_that_is_loaded_keeps_its_width_and_sign(dtype):
    tifffile.imwrite("a.tif", grey := noise(dtype, 4, 6))
    with Image.open("a.tif") as image:
        image.load()
    assert_same(conform(image, port([4, 6], "float64"), "it").array, grey.astype(np.float64))


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (noise("uint16", 4, 6, 3), {"photometric": "rgb"}),
        (ramp(4, 6), {"byteorder": ">", "compression": "zlib"}),
    ],
)
def test_an_image_that_pillow_has_loaded_wrongly_is_refused(array, options):
    tifffile.imwrite("a.tif", array, **options)
    with Image.open("a.tif") as image, pytest.raises(InputError, match="without calling load"):
        image.load()
        conform(image, port(array.shape), "it")


def test_twelve_bits_keep_their_values_or_their_upper_eight():
    tifffile.imwrite("a.tif", np.uint8([[0xAB, 0xC1, 0x23]]))
    with tifffile.TiffFile("a.tif", mode="r+b") as tiff:
        tiff.pages[0].tags["BitsPerSample"].overwrite(12)
        tiff.pages[0].tags["ImageWidth"].overwrite(2)
    assert read("a.tif", port([1, 2], "uint16"))[0].tolist() == [[0xABC, 0x123]]
    assert read("a.tif", port([1, 2], "uint8"))[0].tolist() == [[0xAB, 0x12]]


def test_deep_colour_into_other_channels(caplog):
    tifffile.imwrite("a.tif", colours := noise("uint16", 4, 6, 3), photometric="rgb")
    assert_same(read("a.tif", port([4, 6, 4], "uint16"))[0][..., 3], np.full((4, 6), 65535, np.uint16))
    assert not caplog.text
    assert_same(read("a.tif", port([4, 6, 3], "uint8"))[0], (colours >> 8).astype(np.uint8))
    np.testing.assert_allclose(read("a.tif", port([4, 6]))[0], colours @ [0.299, 0.587, 0.114], atol=0.5)
    assert "upper 8 bits" in caplog.text and "turned to grey" in caplog.text


@pytest.mark.parametrize(("dtype", "full"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
def test_colours_that_are_multiplied_by_alpha_are_divided_again(dtype, full):
    pixel = np.array([[[0, full / 5, 0, full / 5]]]).astype(dtype)
    tifffile.imwrite("a.tif", pixel, photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(
        read("a.tif", port([1, 1, 4], dtype))[0][0, 0], [0, full, 0, full / 5], rtol=1e-6
    )


def test_bands_are_never_repeated_nor_dropped_in_silence(caplog):
    bands = noise("uint8", 5, 4, 6)
    tifffile.imwrite("a.tif", bands, photometric="minisblack", planarconfig="separate", compression="zlib")
    with pytest.raises(InputError, match="5 bands; give the buffer a last axis of 5"):
        read("a.tif", port([4, 6, 3], "uint8"))
    assert_same(read("a.tif", port([4, 6], "uint8"))[0], bands[0])
    assert "the last 4 are dropped" in caplog.text


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_orientation_of_floats(orientation, compression):
    image = Image.fromarray(ramp(4, 6))
    image.save("a.tif", compression=compression, tiffinfo={274: orientation})
    image.getexif()[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(image))
    assert_same(read("a.tif", port(upright.shape))[0], upright)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [*itertools.product(["L", "P", "RGB", "CMYK"], ["tiff_lzw", "zstd"]), ("RGB", "jpeg"), ("1", "group4")],
)
def test_the_codecs_and_colours_of_pillow_need_no_extra(mode, compression):
    Image.fromarray(noise("uint8", 16, 16, 3)).convert(mode).save("a.tif", compression=compression)
    with Image.open("a.tif") as image:
        assert_same(read("a.tif", port([16, 16, 3], "uint8"))[0], np.asarray(image.convert("RGB")))


def write_lzw(planes, **options):
    """tifffile writes LZW only with the extra, so Pillow packs each plane's bytes."""
    strips = []
    for plane in planes:
        Image.fromarray(plane.view(np.uint8)).save(file := io.BytesIO(), "TIFF", compression="tiff_lzw")
        tags = Image.open(file).tag_v2
        strips.append(file.getvalue()[tags[273][0] :][: tags[279][0]])
    shape, dtype = planes.squeeze().shape, planes.dtype
    tifffile.imwrite("a.tif", iter(strips), shape=shape, dtype=dtype, compression="zlib", **options)
    with tifffile.TiffFile("a.tif", mode="r+b") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(5)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "float32"])
@pytest.mark.parametrize("order", "<>")
def test_deep_lzw_needs_no_extra(dtype, order):
    grey = noise(dtype, 1, 4, 6)
    write_lzw(grey.astype(grey.dtype.newbyteorder(order)), byteorder=order)
    assert_same(read("a.tif", port([4, 6], dtype))[0], grey[0])


def test_lzw_bands_are_read_with_the_extra_and_ask_for_it_without():
    write_lzw(bands := noise("uint8", 3, 4, 6), photometric="minisblack", planarconfig="separate")
    if importlib.util.find_spec("imagecodecs"):
        assert_same(read("a.tif", port([4, 6, 3], "uint8"))[0], np.moveaxis(bands, 0, 2))
    else:
        with pytest.raises(InputError, match=r"3 channels of uint8 .*LZW.*gpuflow\[tiff\]"):
            read("a.tif", port([4, 6, 3], "uint8"))


def test_a_sound_tiff_that_cannot_be_decoded_is_not_called_damaged():
    tifffile.imwrite("a.tif", noise("float32", 4, 6, 4), photometric="separated")
    with pytest.raises(InputError, match=r"a\.tif: .*4 channels of float32 .*\.npy"):
        read("a.tif", port([4, 6]))


def test_an_open_image_gives_the_page_that_it_is_at():
    tifffile.imwrite("a.tif", pages := noise("uint8", 2, 5, 6), photometric="minisblack")
    with Image.open("a.tif") as image:
        image.seek(1)
        assert_same(conform(image, port([5, 6], "uint8"), "it").array, pages[1])


@pytest.mark.parametrize("storage", STORAGE)
def test_cut_pixels_are_not_filled_with_zeros(storage):
    tifffile.imwrite("a.tif", noise("uint16", 32, 32), rowsperstrip=8, **storage)
    whole = Path("a.tif").read_bytes()
    for missing in (1, 100, 512, 1024, 1500):
        Path("a.tif").write_bytes(whole[:-missing])
        with pytest.raises(InputError, match="damaged"):
            read("a.tif", port([32, 32], "uint16"))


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
