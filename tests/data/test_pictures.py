"""Pictures keep what they hold: all their rows, their depth and their channels."""

import io
import itertools
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import gpuflow
from gpuflow.data.convert import conform
from gpuflow.data.images.metadata import PNG_SIGNATURE
from tests.data.support import assert_same, port, read
from tests.data.test_tiff import noise
from tests.media.support import gap, passing
from tests.support import load

#: The first row and column of each pass, and the steps between them.
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def flat_png(height, width, bits, kind, byte, interlaced, missing):
    """Every byte of its pixels is ``byte``. The last ``missing`` rows of its stream are left out."""
    bands, rows = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind], []
    for top, left, down, across in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if length := -(-len(range(left, width, across)) * bands * bits // 8):
            rows += [bytes([0] + [byte] * length)] * len(range(top, height, down))
    chunks = [
        b"IHDR" + struct.pack(">2I5B", width, height, bits, kind, 0, 0, interlaced),
        *[b"PLTE" + np.uint8(range(256)).repeat(3).tobytes()] * (kind == 3),
        b"IDAT" + zlib.compress(b"".join(rows[: len(rows) - missing])),
        b"IEND",
    ]
    return PNG_SIGNATURE + b"".join(
        (len(it) - 4).to_bytes(4) + it + zlib.crc32(it).to_bytes(4) for it in chunks
    )


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(("bits", "kind"), [(1, 0), (8, 0), (16, 0), (8, 2), (16, 2), (8, 3), (8, 4), (8, 6)])
def test_a_png_is_refused_if_and_only_if_its_rows_end_early(bits, kind, interlaced):
    levels = (0, 255) if bits == 1 else (0, 101, 255)
    for size, level in itertools.product([(1, 5), (1, 6), (2, 1), (5, 3), (6, 9)], levels):
        into = port([*size, 3], "uint8")
        Path("a.png").write_bytes(flat_png(*size, bits, kind, level, interlaced, 0))
        assert_same(read("a.png", into)[0], np.full(into.shape, level, np.uint8))
        Path("a.png").write_bytes(cut := flat_png(*size, bits, kind, level, interlaced, 1))
        with pytest.raises(gpuflow.InputError, match=r"a\.png: .*damaged or truncated"):
            read("a.png", into)
        with pytest.raises(gpuflow.InputError, match="damaged or truncated"):
            conform(Image.open(io.BytesIO(cut)), into, "it")


def initial(name, **keys):
    node = {"allocate": "x", "init": {"file": os.path.abspath(name)}, **keys}
    with load(node, outputs=["x"]).compile("cpu") as executor:
        return executor.run({})["x"]


@pytest.mark.parametrize(
    ("name", "dtype", "axes"),
    [
        *[("a.png", "uint8", axes) for axes in ([], [3], [4])],
        ("a.png", "uint16", []),
        ("a.pgm", "uint16", []),
        *[("a.tif", dtype, []) for dtype in ("uint8", "uint16", "int16", "float32")],
        *[("a.tif", "uint16", [bands]) for bands in (2, 3, 4, 5)],
    ],
)
def test_an_init_file_keeps_its_depth_and_channels(name, dtype, axes):
    pixels = noise(dtype, 6, 7, *axes)
    if name == "a.tif":
        tifffile.imwrite(
            name, pixels, photometric="rgb" if axes in ([3], [4]) else "minisblack", planarconfig="contig"
        )
    else:
        Image.fromarray(pixels).save(name)
    assert_same(initial(name), pixels)
    assert_same(initial(name, dtype="float64"), pixels.astype(np.float64))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(("mode", "expected"), [("1", "L"), ("P", "RGB"), ("LA", "RGBA")])
def test_an_init_file_of_another_mode(name, mode, expected):
    (image := Image.fromarray(noise("uint8", 6, 7, 3)).convert(mode)).save(name)
    assert_same(initial(name), np.asarray(image.convert(expected)))


def test_the_buffer_may_say_otherwise_than_its_init_file():
    Image.fromarray(np.full((2, 2), 0x1234, np.uint16)).save("a.png")
    assert_same(initial("a.png", shape=[2, 2, 3]), np.full((2, 2, 3), 0x1234, np.uint16))
    assert_same(initial("a.png", dtype="uint8"), np.full((2, 2), 0x12, np.uint8))


@pytest.mark.parametrize("shape", [[4, 6], [4, 6, 1]])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_an_array_in_colour_is_one_picture_for_a_grey_buffer(shape, dtype):
    colours = np.ones((2, 8, 12, 1), dtype) * np.array([[[[200, 100, 10]]], [[[0, 0, 255]]]], dtype)
    expected = np.ones(shape) * np.reshape([119.64, 29.07], [2] + [1] * len(shape))
    np.save("one.npy", colours[0]), np.save("two.npy", colours)
    into, most = port(shape, dtype, fit="stretch"), 0.5 if dtype == "uint8" else 1e-3
    assert gap(read("one.npy", into), expected[:1]) < most and gap(read("two.npy", into), expected) < most
    with gpuflow.load(passing(shape, dtype, fit="stretch")).compile("cpu") as executor:
        result = executor.run({"x": colours[1]})
        assert gap(result["y"], expected[1]) < most and result["size"].tolist() == [8, 12]
        assert gap(executor.map({"x": colours})["y"], expected) < most
        with pytest.raises(gpuflow.InputError, match="one more leading axis"):
            executor.map({"x": colours[0]})
