"""Every format gives the same pieces, and takes a joined result."""

import functools
import os
import tracemalloc
import wave

import av
import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.io import wavfile

from gpuflow import InputError, RunError, UsageError
from gpuflow.data.images import picture
from gpuflow.data.sinks import joining
from gpuflow.data.sources import windows
from tests.media.support import scene
from tests.support import buffer, load
from tests.windows.support import noise, passing, process, through, write_wav


@functools.cache
def tiles(rest=(), dtype="uint16"):
    return passing([20, 24], [3, 2], rest, dtype, edge="reflect")


def in_hdf5(path, array, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan/pixels", data=array, **options)
        file["scan/other"] = [1]


WRITERS = {
    "x.npy": np.save,
    "fortran.npy": lambda path, it: np.save(path, np.asfortranarray(it)),
    "swapped.npy": lambda path, it: np.save(path, it.astype(">i4")),
    "x.npz": lambda path, it: np.savez(path, x=it),
    "packed.npz": lambda path, it: np.savez_compressed(path, x=np.asfortranarray(it)),
    "x.safetensors": lambda path, it: save_file({"x": it}, path),
    "x.h5:scan/pixels": in_hdf5,
    "packed.hdf5:/scan/pixels": functools.partial(in_hdf5, chunks=(16, 16), compression="gzip", dtype=">u2"),
    "x.png": lambda path, it: Image.fromarray(it).save(path),
    "x.tif": tifffile.imwrite,
    "swapped.tif": functools.partial(tifffile.imwrite, byteorder=">", bigtiff=True),
    "tiled.tif": functools.partial(tifffile.imwrite, tile=(16, 32)),
    "packed.tif": functools.partial(tifffile.imwrite, tile=(32, 16), compression="lzw", predictor=True),
    "strips.tif": functools.partial(tifffile.imwrite, rowsperstrip=7, compression="zlib"),
    "turned.tif": lambda path, it: tifffile.imwrite(path, it[::-1, ::-1], extratags=[(274, "H", 1, 3)]),
}


@pytest.mark.parametrize("source", WRITERS)
def test_reading(source):
    WRITERS[source](source.partition(":")[0], whole := 300 * noise(61, 50, dtype="uint16"))
    np.testing.assert_array_equal(through(tiles(), source), whole)


@pytest.mark.parametrize(
    "options",
    [
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "tile": (16, 16)},
        {"tile": (32, 32), "compression": "jpeg"},
    ],
)
def test_a_slide_is_past_the_limit_of_a_picture(options, monkeypatch):
    monkeypatch.setattr(picture, "most_pixels", 2000)
    whole = scene(90, 70)
    with tifffile.TiffWriter("slide.tif") as file:
        file.write(
            whole.transpose(2, 0, 1) if "planarconfig" in options else whole, photometric="rgb", **options
        )
        file.write(whole[::2, ::2], photometric="rgb", subfiletype=1)
    stored = tifffile.imread("slide.tif", key=0) if "compression" in options else whole
    np.testing.assert_array_equal(through(tiles((3,), "uint8"), "slide.tif"), stored)
    Image.fromarray(whole).save("slide.png")
    with pytest.raises(InputError, match=r"past the limit.*reads a larger one in parts"):
        through(tiles((3,), "uint8"), "slide.png")


def test_a_damaged_tile_is_named():
    tifffile.imwrite("x.tif", noise(64, 64, dtype="uint16"), tile=(16, 16), compression="zlib")
    with tifffile.TiffFile("x.tif") as file, open("x.tif", "r+b") as raw:
        raw.seek(file.pages[0].dataoffsets[-1] + 20)
        raw.write(bytes(30))
    with pytest.raises(InputError, match=r"x.tif: the image is damaged"):
        through(tiles(), "x.tif")


READERS = {
    "y.npz": lambda path: np.load(path)["y"],
    "y.safetensors": lambda path: load_file(path)["y"],
    "y.raw": lambda path: np.fromfile(path, np.uint16).reshape(61, 50),
    "y.h5:a/b": lambda path: h5py.File(path)["a/b"][()],
    "y.png": Image.open,
    "y.tif": Image.open,
}


@pytest.mark.parametrize("place", READERS)
def test_writing(place):
    np.save("x.npy", whole := 300 * noise(61, 50, dtype="uint16"))
    path = place.partition(":")[0]
    for each in (place, f"out/*{place[1:]}"):
        process(tiles(), "x.npy", each)
    for each in (path, f"out/x{path[1:]}"):
        np.testing.assert_array_equal(READERS[place](each), whole)
    assert process(tiles(), "x.npy", f"out/*{place[1:]}", resume=True)["items"] == 0


@pytest.mark.parametrize(
    ("source", "place"), [("x.npy", "y.tif"), ("x.tif", "y.h5"), ("x.h5", "y.npy"), ("x.wav", "y.wav")]
)
def test_no_whole_is_held(source, place, monkeypatch):
    monkeypatch.setattr(windows, "_AHEAD_BYTES", 1)
    monkeypatch.setattr(windows, "_RUN_BYTES", 1)
    monkeypatch.setattr(joining, "_STRIP_BYTES", 1 << 20)
    monkeypatch.setattr("gpuflow.data.sources.wholes._BURST_BYTES", 1)
    monkeypatch.setattr("gpuflow.data.images.parts._KEPT_BYTES", 1 << 20)
    monkeypatch.setattr("gpuflow.data.background._QUEUE_BYTES", 1 << 20)
    monkeypatch.setattr("gpuflow.jobs.summary._KEPT_ITEMS", 1)
    whole = np.zeros((4096, 4096), np.int16)
    if source == "x.wav":
        write_wav(source, whole.ravel())
        pipeline = passing([1 << 18], [16], dtype="int16", out={"sample_rate": 8000})
    else:
        {"x.npy": np.save, "x.tif": WRITERS["packed.tif"], "x.h5": in_hdf5}[source](source, whole)
        source, pipeline = (
            source.replace("h5", "h5:scan/pixels"),
            passing([512, 512], [16, 16], dtype="int16"),
        )
    with pipeline.compile("cpu"):  # so that the compiler's memory is not counted
        tracemalloc.start()
    try:
        process(pipeline, source, place)
        assert tracemalloc.get_traced_memory()[1] < 0.7 * whole.nbytes
    finally:
        tracemalloc.stop()


def copying(shape, dtype, **keys):
    nodes = (
        buffer("x", shape, dtype),
        buffer("y", shape, dtype, **keys),
        {"copy": "same", "from": "x", "to": "y"},
    )
    return load(*nodes, inputs=["x"], outputs=["y"])


def test_hdf5_is_as_npz_is():
    in_hdf5("x.h5", rows := noise(5, 3), chunks=(2, 3))
    pipeline = copying([3], "int32")
    process(pipeline, "x.h5:scan/pixels", "y.h5")
    np.testing.assert_array_equal(through(pipeline, "y.h5"), rows)
    with pytest.raises(InputError, match=r"2 arrays \(scan/other, scan/pixels\); pick one with x.h5:KEY"):
        through(pipeline, "x.h5")
    with pytest.raises(InputError, match=r"no array 'scan/pixel'.*scan/pixels"):
        through(pipeline, "x.h5:scan/pixel")
    with pytest.raises(UsageError, match="would be replaced whole, and lose scan/other, scan/pixels"):
        process(pipeline, "y.h5", "x.h5:result")
    layout = h5py.VirtualLayout((5, 3), "i4")
    layout[:] = h5py.VirtualSource("y.h5", "y", (5, 3))
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    np.testing.assert_array_equal(through(pipeline, "virtual.h5"), rows)
    os.remove("y.h5")
    with pytest.raises(InputError, match=r"takes a part from y\.h5, which is missing"):
        through(pipeline, "virtual.h5")
    os.truncate("x.h5", 900)
    with pytest.raises(InputError, match="damaged or truncated"):
        through(pipeline, "x.h5:scan/pixels")


def test_radio_captures():
    pairs = noise(10, 2) - 100
    (whole := (pairs @ [1, 1j] / 32768).astype(np.complex64)).tofile("x.cf32")
    write_wav("x.wav", pairs)
    pipeline = passing([4], [1], dtype="complex64", out={"sample_rate": 8000})
    for source in ("x.cf32", "x.wav"):
        np.testing.assert_array_equal(through(pipeline, source), whole)
    np.testing.assert_array_equal(through(copying([5], "complex128"), "x.cf32"), whole.reshape(2, 5))
    process(pipeline, "x.wav", "y.cf32")
    process(pipeline, "y.cf32", "y.wav")
    np.testing.assert_array_equal(wavfile.read("y.wav")[1], pairs / 32768)
    with pytest.raises(InputError, match="it holds complex64 values"):
        through(copying([20], "float32"), "x.cf32")


@pytest.mark.parametrize("dtype", ["int16", "int32", "float16", "float32", "float64"])
@pytest.mark.parametrize("rest", [(), (2,), (3,)])
def test_sound_is_written_without_loss(dtype, rest):
    whole = (noise(5000, *rest) - 100) / (1 if "int" in dtype else 128)
    np.save("x.npy", whole := whole.astype(dtype))
    pipeline = copying(whole.shape, dtype, sample_rate=22050)
    process(pipeline, "x.npy", "y.wav")
    rate, samples = wavfile.read("y.wav")
    assert rate == 22050 and np.array_equal(samples, whole)
    if dtype == "int32":
        with pytest.raises(UsageError, match="FLAC holds at most 24 bits"):
            process(pipeline, "x.npy", "y.flac")
        return
    process(pipeline, "x.npy", "y.flac")
    np.testing.assert_array_equal(through(pipeline, "y.flac"), whole)


def test_sound_that_cannot_be_written():
    np.save("x.npy", np.float32([0, 1.5]))
    with pytest.raises(UsageError, match="give the buffer a `sample_rate`"):
        process(copying([2], "float32"), "x.npy", "y.wav")
    with pytest.raises(UsageError, match=r"\.mp3 is only read"):
        process(copying([2], "float32", sample_rate=8000), "x.npy", "y.mp3")
    with pytest.raises(RunError, match=r"has the value 1\.5, and FLAC holds only -1 to 1"):
        process(copying([2], "float32", sample_rate=8000), "x.npy", "y.flac")
    assert os.listdir() == ["x.npy"]


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
def test_a_clips_sound_keeps_its_times(name, caplog):
    """It starts after 2 s, and drops out from 4 to 7 s. A second track is silent."""
    with av.open(name, "w") as container:
        video = container.add_stream("mpeg2video", 25, width=32, height=32)
        tracks = [container.add_stream("aac", 8000, layout="mono") for _ in range(2)]
        for number in range(25):
            (still := av.VideoFrame(32, 32)).pts = number
            container.mux(video.encode(still))
        for track, level in zip(tracks, (0.5, 0), strict=True):
            frame = av.AudioFrame.from_ndarray(
                level * np.sin(np.arange(32_000, dtype="f4"))[None], "flt", "mono"
            )
            frame.sample_rate, frame.pts = 8000, 0
            for packet in (*track.encode(frame), *track.encode()):
                delay = 2 if packet.pts * packet.time_base < 2 else 5
                packet.pts = packet.dts = packet.pts + int(delay / packet.time_base)
                container.mux(packet)
    sound = through(passing([8000], dtype="float32"), name)
    loud = [abs(sound[8000 * second + 3000 :][:2000]).max() > 0.2 for second in range(9)]
    assert (
        np.flatnonzero(loud).tolist() == [2, 3, 7, 8] and "2 tracks of sound, and only track 1" in caplog.text
    )


def test_whole_numbers_are_not_taken_for_sound():
    np.save("x.npy", np.int16([0, 9000]))
    with pytest.raises(InputError, match="takes sound from -1 to 1; divide it by 32768"):
        through(passing([4], dtype="float32", sample_rate=8000), "x.npy")
    assert through(passing([4], dtype="float32"), "x.npy").tolist() == [0, 9000]


def test_a_long_sound_is_resampled_as_a_short_one():
    write_wav("x.wav", noise(300_000, 2) * 100, 44100)
    whole = through(
        load(
            buffer("n", [], "int32"),
            buffer("x", [1 << 17], "float32", count="n", sample_rate=16000),
            inputs=["x"],
            outputs=["x"],
        ),
        "x.wav",
    )
    process(
        passing([7000], [50], dtype="float32", sample_rate=16000, out={"sample_rate": 16000}),
        "x.wav",
        "y.wav",
    )
    np.testing.assert_array_equal(wavfile.read("y.wav")[1], whole)
    with wave.open("x.wav") as file:
        assert abs(len(whole) - file.getnframes() * 16000 / 44100) < 1


@pytest.mark.parametrize("options", [{"imagej": True}, {"compression": "zlib", "tile": (16, 16)}])
def test_a_stack_is_a_volume(options):
    tifffile.imwrite("x.tif", volume := noise(7, 20, 18, dtype="uint16"), **options)
    np.testing.assert_array_equal(through(pipeline := copying(volume.shape, "float32"), "x.tif"), volume)
    with pipeline.compile("cpu") as executor, open("x.tif", "rb") as file:
        np.testing.assert_array_equal(executor.run({"x": file.read()})["y"], volume)
    with pytest.raises(InputError, match=r"\[7, 20, 18\]; expected uint16\[6, 20, 18\]"):
        through(copying([6, 20, 18], "uint16"), "x.tif")
    process(passing([3, 8, 8], [1, 2, 2], dtype="uint16"), "x.tif", "y.tif")
    np.testing.assert_array_equal(tifffile.imread("y.tif"), volume)
    with pytest.raises(InputError, match="Give the buffer a first axis for the pages"):
        through(tiles(), "x.tif")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((6, 3), "uint16"), ((6, 5, 3), "uint8"), ((6, 5, 1), "float32"), ((6, 5, 4), "uint16")],
)
def test_one_tiff_has_a_page_an_item(shape, dtype):
    np.save("x.npy", items := noise(3, *shape, dtype=dtype))
    process(pipeline := copying(shape, dtype), "x.npy", "y.tif")
    with tifffile.TiffFile("y.tif") as file:
        assert len(file.pages) == 3
    np.testing.assert_array_equal(through(pipeline, "y.tif"), items)


@pytest.mark.parametrize("place", ["y.png", "y.tif", "y.bmp"])
def test_booleans_are_black_and_white(place):
    np.save("x.npy", mask := noise(9, 11) > 100)
    process(pipeline := copying(mask.shape, "bool"), "x.npy", place)
    np.testing.assert_array_equal(Image.open(place).convert("L"), 255 * mask)
    np.testing.assert_array_equal(through(pipeline, place), mask)
