import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from gpuflow.data.convert import conform
from gpuflow.data.images import picture
from gpuflow.data.sources.opening import open_inputs
from gpuflow.errors import InputError, UsageError
from tests.data.support import assert_same, copy, port, ramp, read

COLOURS = ramp(4, 6, 3, dtype="uint8") * 3
GREY = COLOURS[..., 0]


def rgb(**options):
    return port([4, 6, 3], "uint8", **options)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("name", ["a.png", "A.PNG", "a.bmp", "a.Tiff", "a.ppm"])
def test_lossless_formats(name, caplog):
    Image.fromarray(COLOURS).save(name)
    assert_same(read(name, rgb())[0], COLOURS)
    assert_same(read(name, port([4, 6, 3]))[0], COLOURS.astype(np.float32))
    assert not caplog.messages


def test_grey_and_palette(caplog):
    Image.fromarray(GREY).save("grey.png")
    assert_same(read("grey.png", port([4, 6], "uint8"))[0], GREY)
    assert_same(read("grey.png", port([4, 6, 1], "uint8"))[0], GREY[..., None])
    assert_same(read("grey.png", rgb())[0], np.dstack([GREY] * 3))
    indexed = Image.fromarray(ramp(4, 6, dtype="uint8"))
    indexed.putpalette(COLOURS.tobytes())
    indexed.save("palette.png")
    assert_same(read("palette.png", rgb())[0], COLOURS)
    assert not caplog.messages


def test_what_is_dropped_is_reported_once(caplog):
    with_alpha = np.dstack([COLOURS, GREY])
    for name in ("a.png", "b.png"):
        Image.fromarray(with_alpha).save(name)
    assert_same(read(".", port([4, 6, 4], "uint8"))[1], with_alpha)
    assert_same(read(".", rgb())[1], COLOURS)
    assert ["alpha channel is dropped" in message for message in caplog.messages] == [True]
    luma = read(".", port([4, 6], "uint8"))[0]
    np.testing.assert_allclose(luma, COLOURS @ [0.299, 0.587, 0.114], atol=0.51)
    assert caplog.text.count("turned to grey") == 1


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bit_grey_is_never_clipped(name, caplog):
    deep = GREY.astype(np.uint16) * 256 + 7
    Image.fromarray(deep).save(name)
    assert_same(read(name, port([4, 6], "uint16"))[0], deep)
    assert_same(read(name, port([4, 6]))[0], deep.astype(np.float32))
    assert not caplog.messages
    assert_same(read(name, rgb())[0], np.dstack([GREY] * 3))
    assert "upper 8 bits" in caplog.text


def test_small_labels_in_a_32_bit_image_are_not_taken_for_dark_16_bit_grey(caplog):
    labels = ramp(4, 6, dtype="int32")
    Image.fromarray(labels).save("a.tif")
    assert_same(read("a.tif", port([4, 6], "uint8"))[0], labels.astype(np.uint8))
    assert_same(conform(Image.fromarray(labels), port([4, 6], "uint8"), "it").array, labels.astype(np.uint8))
    assert not caplog.text
    Image.fromarray(labels + 300).save("a.tif")
    with pytest.raises(InputError, match="does not fit uint8"):
        read("a.tif", port([4, 6], "uint8"))


def test_sixteen_bit_colour(caplog):
    rows = b"".join(b"\0" + (row.astype(np.uint16) * 256 + 7).astype(">u2").tobytes() for row in COLOURS)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 6, 4, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(rows),
        b"IEND": b"",
    }
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(png_chunk, chunks, chunks.values())))
    assert_same(read("a.png", rgb())[0], COLOURS)
    assert "upper 8 bits" in caplog.text
    with pytest.raises(InputError, match="only 8 bits can be decoded"):
        read("a.png", port([4, 6, 3], "uint16"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(name, orientation):
    Image.fromarray(COLOURS).save(name, exif=exif_with(orientation))
    with Image.open(name) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    assert upright.shape[:2] == ((6, 4) if orientation > 4 else (4, 6))
    assert_same(read(name, port(upright.shape, "uint8"))[0], upright)
    with open_inputs({"x": name}, {"x": port([8, 8, 3], "uint8", fit="crop")}, None) as inputs:
        assert next(inputs.items())["x"].original_size == upright.shape[:2]


def test_orientation_after_the_pixels_of_a_png():
    Image.fromarray(COLOURS).save("a.png")
    data = Path("a.png").read_bytes()
    Path("a.png").write_bytes(data[:-12] + png_chunk(b"eXIf", exif_with(6).tobytes()[6:]) + data[-12:])
    assert_same(read("a.png", port([6, 4, 3], "uint8"))[0], np.rot90(COLOURS, -1))


def test_errors_name_the_file():
    Image.fromarray(COLOURS).save("good.png")
    Image.fromarray(COLOURS[:3]).save("short.png")
    Path("cut.png").write_bytes(Path("good.png").read_bytes()[:50])
    Path("page.jpg").write_text("<html>")
    for name, into, message in [
        ("sh*.png", rgb(), r"short.png: .*3 high and 6 wide; expected uint8\[4, 6, 3\].*fit"),
        ("cut.png", rgb(), "cut.png: .*truncated"),
        ("page.jpg", rgb(), "page.jpg: it is not an image"),
        ("good.png", port([3, 4, 6]), r"good.png: .*\[height, width, 3\]"),
        ("good.png", port([6, 3], "uint8"), "good.png: .*4 high and 6 wide"),
    ]:
        with pytest.raises(InputError, match=message):
            read(name, into)


def test_a_tiff_whose_offsets_are_floats_is_refused():
    Image.fromarray(COLOURS).save("a.tif")
    as_long, as_float = struct.pack("<HH", 273, 4), struct.pack("<HH", 273, 11)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(as_long, as_float))
    with pytest.raises(InputError, match=r"a.tif: .*damaged"):
        read("a.tif", rgb())


def documented_inverse(mode, size, target):
    """Scale and shift by axis, as docs/media.md has them: original = fitted * scale + shift."""
    size, target = np.array(size), np.array(target)
    if mode == "stretch":
        return size / target, np.zeros(2), target
    if mode == "crop":
        scale = min(size / target)
        return np.array([scale, scale]), (size - target * scale) / 2, target
    inner = np.maximum(1, np.floor(size * min(target / size) + 0.5))
    return size / inner, -((target - inner) // 2) * size / inner, inner


@pytest.mark.parametrize("mode", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("size", [(301, 500), (500, 123), (21, 30), (96, 128)])
def test_fitted_pixels_map_back_as_documented(mode, size):
    centres = np.moveaxis(np.indices(size, np.float32) + 0.5, 0, 2)
    centres.flags.writeable = False
    fitted, original_size = conform(centres, port([48, 64, 2], fit=mode), "x")
    scale, shift, inner = documented_inverse(mode, size, (48, 64))
    expected = np.moveaxis(np.indices((48, 64)) + 0.5, 0, 2) * scale + shift
    margin = np.maximum(scale, 1)
    inside = ((expected > margin) & (expected < size - margin)).all(axis=2)
    assert original_size == size
    assert inside.sum() > 300
    np.testing.assert_allclose(fitted[inside], expected[inside], atol=0.1)
    assert not fitted[((expected < 0) | (expected > size)).any(axis=2)].any()
    assert np.count_nonzero(fitted[..., 0]) == inner.prod()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "bfloat16", "int32", "complex64"])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_fit_keeps_flat_colour_in_any_layout(dtype, channels):
    into = port([5, 7, *channels], dtype, fit="stretch")
    assert_same(conform(np.full((9, 2, *channels), 3), into, "x").array, np.full(into.shape, 3, into.dtype))


def test_fit_applies_to_each_frame_of_an_array_file():
    frames = ramp(5, 8, 9, 3, dtype="uint8")
    np.save("frames.npy", frames)
    expected = [Image.fromarray(frame).resize((6, 4), Image.Resampling.BILINEAR) for frame in frames]
    assert_same(read("frames.npy", rgb(fit="stretch")), np.stack(expected))


def test_images_as_destinations():
    np.save("one.npy", COLOURS)
    np.save("two.npy", np.stack([COLOURS, COLOURS + 1]))
    copy("one.npy", "one.png", rgb())
    copy("two.npy", "out/*.webp", rgb())
    assert_same(np.asarray(Image.open("one.png")), COLOURS)
    assert_same(np.asarray(Image.open("out/000001.webp")), COLOURS + 1)
    assert copy("two.npy", "out/*.webp", rgb(), resume=True) == []
    with pytest.raises(UsageError, match=r"holds one item; use 'out/\*.png'"):
        copy("two.npy", "two.png", rgb())
    with pytest.raises(UsageError, match=r"float32\[4, 6, 3\], and .png takes uint8"):
        copy("one.npy", "float.png", port([4, 6, 3]))


@pytest.mark.parametrize(("most", "scaled"), [(1023, True), (65535, False)])
def test_a_pgm_of_another_range_is_scaled_with_a_notice(tmp_path, caplog, most, scaled):
    (path := tmp_path / "a.pgm").write_bytes(b"P5 2 1 %d\n" % most + struct.pack(">2H", 0, most))
    with Image.open(path) as image:
        assert conform(image, port([1, 2], "uint16"), "it").array.tolist() == [[0, 65535]]
    assert ("runs from 0 to 1023" in caplog.text) == scaled


def test_a_deep_ppm_does_not_lose_its_lower_bits_in_silence(caplog):
    Path("a.ppm").write_bytes(b"P6 1 1 65535\n" + struct.pack(">3H", 0, 0x8080, 65535))
    with pytest.raises(InputError, match="only 8 bits can be decoded"):
        read("a.ppm", port([1, 1, 3], "uint16"))
    assert read("a.ppm", port([1, 1, 3], "uint8"))[0].tolist() == [[[0, 128, 255]]] and "upper" in caplog.text


def write_png(rows, width, depth, colour_type, *before, after=()):
    head = (b"IHDR", struct.pack(">IIBBBBB", width, len(rows), depth, colour_type, 0, 0, 0))
    pixels = (b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    chunks = (
        it if isinstance(it, bytes) else png_chunk(*it)
        for it in (head, *before, pixels, *after, (b"IEND", b""))
    )
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize(("depth", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_the_transparent_level_of_a_png_at_every_depth(depth, channels, caplog):
    key = 2**depth - 1
    # At 16 bits, the opaque pixel differs only in its lower byte.
    bits = "".join(f"{level:0{depth}b}" * channels for level in (key, key - 1)).ljust(8, "0")
    transparent = (b"tRNS", struct.pack(">H", key) * channels)
    write_png([int(bits, 2).to_bytes(len(bits) // 8)], 2, depth, channels - 1, transparent)
    got = read("a.png", port([1, 2, 4], "uint8"))[0]
    assert got[0, 0].tolist() == [255, 255, 255, 0] and got[0, 1, 3] == 255
    with Image.open("a.png") as image:
        for _ in range(2):
            assert_same(conform(image, port([1, 2, 4], "uint8"), "it").array, got)
    assert "alpha" not in caplog.text
    read("a.png", port([1, 2, 3], "uint8"))
    assert "alpha channel is dropped" in caplog.text


ODD_CHUNKS = {
    "large text": png_chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(5 << 20))),
    "large profile": png_chunk(b"iCCP", b"name\0\0" + zlib.compress(bytes(5 << 20))),
    "misleading text": png_chunk(b"tEXt", b"transparency\0none"),
    "short density": png_chunk(b"pHYs", b"\1"),
    "wrong checksum": png_chunk(b"tEXt", b"a\0b")[:-4] + b"oops",
}


@pytest.mark.parametrize("name", ODD_CHUNKS)
@pytest.mark.parametrize("late", [False, True])
def test_sound_pixels_beside_odd_png_metadata(name, late):
    chunks = [ODD_CHUNKS[name], (b"eXIf", exif_with(6).tobytes()[6:])]
    write_png([row.tobytes() for row in GREY], 6, 8, 0, *chunks * (not late), after=chunks * late)
    assert_same(read("a.png", port([6, 4], "uint8"))[0], np.rot90(GREY, -1))


@pytest.mark.parametrize(
    ("marker", "content"),
    [
        (0xE0, b"JFIF\0"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0junk"),
        (0xEE, b"Adobe"),
        (0xED, b"Photoshop 3.0\08BIM\4\4"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sound_pixels_beside_odd_jpeg_metadata(marker, content):
    Image.fromarray(COLOURS).save("a.jpg", exif=exif_with(6))
    expected, data = read("a.jpg", port([6, 4, 3], "uint8"))[0], Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(
        data[:2] + struct.pack(">BBH", 255, marker, len(content) + 2) + content + data[2:]
    )
    assert_same(read("a.jpg", port([6, 4, 3], "uint8"))[0], expected)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_damaged_exif_is_ignored_with_a_notice(name, caplog):
    Image.new("L", (6, 4), 90).save(name, exif=b"Exif\0\0not a header", dpi=(72, 72), lossless=True)
    assert (read(name, rgb())[0] == 90).all() and "damaged EXIF" in caplog.text


@pytest.mark.parametrize("name", ["a.avif", "a.jfif"])
def test_formats_that_browsers_save(name):
    np.save("one.npy", np.full((4, 6, 3), (200, 90, 30), np.uint8))
    copy("one.npy", name, rgb())
    np.testing.assert_allclose(read(name, rgb())[0].astype(int), np.load("one.npy"), atol=2)


@pytest.mark.parametrize(("name", "source"), [("a.HEIC", "a.HEIC"), ("a.heic", "."), ("a.jpg", "a.jpg")])
def test_heic_is_refused_by_name(name, source):
    Path(name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    with pytest.raises(InputError, match=r"HEIC .*convert them"):
        read(source, rgb())


def test_an_image_whose_file_is_closed_is_refused():
    Image.fromarray(COLOURS).save("a.jpg")
    with Image.open("a.jpg") as image:
        pass
    with pytest.raises(InputError, match="has been closed"):
        conform(image, rgb(), "it")


def test_a_picture_past_the_limit_is_refused_before_it_is_decoded():
    write_png([b""], 2**28 + 1, 1, 0)
    with pytest.raises(InputError, match="limit of 268,435,456 pixels"):
        read("a.png", rgb(fit="crop"))


@pytest.mark.parametrize("fit", [None, "stretch", "crop", "letterbox"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "dtype", "channels"), [("a.png", "uint8", [3]), ("a.png", "uint16", []), ("a.tif", "uint8", [4])]
)
def test_bands_give_the_pixels_of_the_whole(monkeypatch, fit, orientation, name, dtype, channels):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (37, 50, *channels), dtype)
    Image.fromarray(pixels).save(name, exif=exif_with(orientation))
    size = [11, 13] if fit else [50, 37] if orientation > 4 else [37, 50]
    whole = read(name, into := port([*size, *channels], dtype, fit=fit))[0]
    monkeypatch.setattr(picture, "_BAND_PIXELS", 400)
    assert_same(read(name, into)[0], whole)


def test_a_large_picture_is_held_once():
    write_png([bytes(2040)] * 12240, 16320, 1, 0, (b"tRNS", b"\0\1"))
    program = """if True:
        import re, numpy, PIL.Image
        from gpuflow.data.arrays import load_array, Port
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        before = peak()
        assert load_array("a.png", Port("x", (8, 8, 4), numpy.dtype("uint8"), fit="crop"))[..., 3].all()
        print(peak() - before)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == "" and int(done.stdout) < 1.5 * 16320 * 12240
