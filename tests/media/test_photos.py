import asyncio
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuflow
from gpuflow.backends.copier import files as reading
from gpuflow.backends.cuda.decoding import nvjpeg
from gpuflow.data.values import Encoded
from tests.data.support import assert_same
from tests.media.support import filtered_png, folder_of, gap, levels, lines, passing, photo, run, scene
from tests.support import buffer, command, load, visible

USUAL = {
    **{f"turned{n}.jpg": photo(90 + n, 61 + 3 * n, n, orientation=n) for n in range(1, 9)},
    **{f"sampled{n}.jpg": photo(75, 101, n, subsampling=n, quality=90) for n in range(3)},
    "grey.jpg": photo(64, 48, mode="L"),
    "least.jpg": photo(16, 16),
    "restarts.jpg": photo(100, 120, restart_marker_rows=1, optimize=True),
    "trailer.jpg": photo(64, 64) + b"more",
}
UNUSUAL = {
    "progressive.jpg": photo(70, 90, progressive=True, orientation=6),
    "cmyk.jpg": photo(70, 90, mode="CMYK"),
    "rgb.jpg": photo(70, 90, keep_rgb=True),
    "tiny.jpg": photo(3, 5),
    "plain.png": photo(70, 90, codec="PNG"),
    "palette.png": photo(70, 90, mode="P", codec="PNG"),
    "misnamed.jpg": photo(70, 90, mode="L", codec="PNG"),
}
DAMAGED = {
    "cut.jpg": photo(200, 200)[:-300],
    "empty.jpg": b"",
    "half.png": photo(70, 90, codec="PNG")[:900],
}


@pytest.mark.parametrize("fit", ["stretch", "crop", {"mode": "letterbox", "fill": 114}, "pad"])
@pytest.mark.parametrize(
    ("shape", "dtype", "batch"), [((120, 128, 3), "uint8", 8), ((128, 120), "float32", None)]
)
def test_a_mixed_folder_gives_the_same_pixels_whoever_decodes(backend, fit, shape, dtype, batch):
    pipeline, source = passing(shape, dtype, batch, fit), folder_of(USUAL | UNUSUAL | DAMAGED)

    def results(folder, backend, *flags):
        flags = "-i", f"x={source}", "-o", f"y={folder}/", "-o", f"size={folder}.jsonl", *flags
        summary = run(pipeline, *flags, "--on-error", "skip", backend=backend)
        assert {Path(it["source"]).name for it in summary["skipped"]} == set(DAMAGED)
        return summary["decoded"], {file: np.load(f"{folder}/{file}") for file in visible(folder)}

    _, expected = results("expected", "cpu")
    for decode in ("auto", "cpu"):
        counts, got = results(decode, backend, "--decode", decode)
        on_gpu = len(USUAL) * (backend == "cuda" and decode == "auto")
        assert got.keys() == expected.keys() and lines(f"{decode}.jsonl") == lines("expected.jsonl")
        assert {
            name: it
            for name in got
            if (it := gap(got[name], expected[name])) > levels(backend) * bool(on_gpu)
        } == {}
        assert counts == {"gpu": on_gpu, "cpu": len(USUAL) + len(UNUSUAL) - on_gpu}


@pytest.mark.gpu
@pytest.mark.parametrize("backends", [nvjpeg.BACKENDS, (nvjpeg.KERNELS,)])
@pytest.mark.parametrize("device", ["0", "0,0"])
def test_many_photos_of_mixed_sizes_keep_their_order(backends, device, monkeypatch):
    monkeypatch.setattr(nvjpeg, "BACKENDS", backends)
    sizes = np.random.default_rng(0).integers(16, 400, (300, 2)).tolist()
    source = folder_of({f"{n}.jpg": photo(*size, n) for n, size in enumerate([*sizes, (1080, 1920)])})
    pipeline = passing((48, 64, 3), batch=24, fit="crop")
    flags = "-i", f"x={source}", "-o", "y=got.npy", "--device", device
    summary = run(pipeline, *flags, backend="cuda")
    run(pipeline, "-i", f"x={source}", "-o", "y=expected.npy")
    assert summary["decoded"] == {"gpu": 301, "cpu": 0}
    assert gap(np.load("got.npy"), np.load("expected.npy")) <= levels("cuda")


@pytest.mark.gpu
def test_without_jpeg_engines_a_mixed_folder_is_decoded_by_kernels(monkeypatch):
    monkeypatch.setattr(nvjpeg, "BACKENDS", (nvjpeg.KERNELS,))
    pipeline, source = passing((128, 128, 3), fit="pad"), folder_of(USUAL | UNUSUAL)
    summary = run(pipeline, "-i", f"x={source}", "-o", "y=got.npy", backend="cuda")
    run(pipeline, "-i", f"x={source}", "-o", "y=expected.npy")
    assert summary["decoded"] == {"gpu": len(USUAL), "cpu": len(UNUSUAL)}
    assert gap(np.load("got.npy"), np.load("expected.npy")) <= 3


@pytest.mark.gpu
def test_without_jpeg_engines_a_few_large_photos_are_decoded_by_kernels(monkeypatch):
    monkeypatch.setattr(nvjpeg, "BACKENDS", (nvjpeg.KERNELS,))
    kinds = [{"subsampling": n} for n in range(3)] + [{"mode": "L"}, {"restart_marker_rows": 1}]
    large = [photo(1101 + 90 * n, 1503 - 70 * n, n, quality=98, **it) for n, it in enumerate(2 * kinds)]
    assert np.median([len(it) for it in large]) > nvjpeg._LARGE_FILE_BYTES
    files = {f"{n}.jpg": it for n, it in enumerate(large)} | USUAL
    files["4bad.jpg"] = large[0].replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff")
    flags = passing((2000, 1600, 3), fit="pad"), "-i", f"x={folder_of(files)}", "--on-error", "skip"
    summary = run(*flags, "-o", "y=got/", backend="cuda")
    run(*flags, "-o", "y=expected/")
    assert summary["decoded"] == {"gpu": len(files) - 1, "cpu": 0} and len(summary["skipped"]) == 1
    assert max(gap(np.load(f"got/{it}"), np.load(f"expected/{it}")) for it in visible("expected")) <= 3


@pytest.mark.gpu
def test_many_photos_from_the_cpu_give_its_bits():
    sizes = [*np.random.default_rng(0).integers(1, 200, (600, 2)).tolist(), (1100, 1500), (1500, 1100)]
    files = [photo(*size, n) if n % 2 else filtered_png(*size, 3 - n % 4) for n, size in enumerate(sizes)]
    flags = "-i", f"x={folder_of({f'{n}.png': data for n, data in enumerate(files)})}", "--decode", "cpu"
    pipeline = passing((48, 64, 3), batch=24, fit="stretch")
    for backend in ("cuda", "cpu"):
        run(pipeline, *flags, "-o", f"y={backend}.npy", backend=backend)
    assert_same(np.load("cuda.npy"), np.load("cpu.npy"))


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_photo_ends_the_run_after_those_before_it(backend, name):
    source = folder_of({"a.jpg": USUAL["grey.jpg"], name: DAMAGED[name], "z.jpg": USUAL["grey.jpg"]})
    with pytest.raises(gpuflow.InputError, match=f"{name}: .*damaged"):
        run(passing((8, 8, 3), batch=4, fit="crop"), "-i", f"x={source}", "-o", "y=out/", backend=backend)
    assert visible("out") == ["a.npy"]


@pytest.mark.parametrize("batch", [None, 4])
def test_a_program_gives_bytes_and_paths(backend, batch):
    good = [*USUAL.values(), *UNUSUAL.values()]
    Path("one.jpg").write_bytes(good[0])
    np.save("one.npy", scene(32, 32))

    def rewriting():
        for data in good:
            Path("same.jpg").write_bytes(data)
            yield {"x": Path("same.jpg")}

    with gpuflow.load(passing((32, 32, 3), batch=batch, fit="stretch")).compile(backend) as executor:
        expected = [executor.run({"x": Image.open(io.BytesIO(data))})["y"] for data in good]
        assert executor.decoded == {"gpu": 0, "cpu": 0}
        with ThreadPoolExecutor(4) as pool:
            submitted = list(pool.map(lambda data: executor.submit({"x": data}).result(), good))
        on_gpu = len(USUAL) * (backend == "cuda")
        assert executor.decoded == {"gpu": on_gpu, "cpu": len(good) - on_gpu}
        live = executor.stream(({"x": data} for data in good), live=True)
        for results in (submitted, executor.stream(rewriting()), live):
            assert gap([it["y"] for it in results], expected) <= levels(backend)
        assert gap(executor.run({"x": bytearray(good[0])})["y"], expected[0]) <= levels(backend)
        assert gap(asyncio.run(executor.arun({"x": Path("one.jpg")}))["y"], expected[0]) <= levels(backend)

        given = [good[0], DAMAGED["cut.jpg"], scene(32, 32), Path("none.jpg"), Path("one.npy"), good[1]]
        outcomes = list(executor.stream(({"x": it} for it in given), errors="return"))
    assert "none.jpg: no such file" in str(outcomes.pop(3))
    assert "input 'x': the image is damaged" in str(outcomes.pop(1))
    assert gap(
        [it["y"] for it in outcomes], [expected[0], scene(32, 32), scene(32, 32), expected[1]]
    ) <= levels(backend)


def test_the_photos_before_a_source_fails_are_given_first():
    def source():
        yield from [{"x": USUAL["grey.jpg"]}] * 2
        raise KeyError("mine")

    results = []
    pipeline = gpuflow.load(passing((8, 8), batch=4, fit="crop"))
    with pipeline.compile("cpu") as executor, pytest.raises(KeyError):
        results.extend(executor.stream(source()))
    assert len(results) == 2


@pytest.mark.parametrize("keys", [{}, {"memory": "pinned"}, {"pad_to": 16}])
@pytest.mark.parametrize(("batch", "side"), [(None, 20), (3, 20), (None, 301), (3, 301)])
def test_pad_leaves_nothing_of_an_earlier_image(backend, batch, side, keys):
    if "pad_to" in keys:
        keys = {"pad_to": [1] * bool(batch) + [16, 16, 1]}
    sizes = [(side, side), (5, 7), (side, 1), (2, side), (side - 1, side - 1)] * 4
    images = [scene(*size, seed) | 1 for seed, size in enumerate(sizes)]
    given = [{"x": image} for image in images]
    for number in range(0, len(given), 3):
        Image.fromarray(images[number]).save(file := io.BytesIO(), "PNG")
        given[number] = {"x": file.getvalue()}
    with gpuflow.load(passing((side, side, 3), batch=batch, fit="pad", **keys)).compile(backend) as executor:
        streamed = []
        for result in executor.stream(item if executor.run(item) else {} for item in given):
            streamed.append(result)
        for results in (streamed, map(executor.run, given)):
            for result, image, size in zip(results, images, sizes, strict=True):
                assert tuple(result["size"]) == size
                assert_same(result["y"], np.pad(image, [(0, side - size[0]), (0, side - size[1]), (0, 0)]))
        for large in (scene(side + 1, 4), photo(16, side + 1)):
            with pytest.raises(gpuflow.InputError, match=f"at most {side}, at most {side}, 3"):
                executor.run({"x": large})


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize("fit", ["crop", "pad"])
def test_a_default_image_has_its_own_size(fit, batch):
    Path("a.jpg").write_bytes(photo(20, 30, orientation=6))
    with gpuflow.load(passing((40, 40, 3), batch=batch, fit=fit, init={"file": "a.jpg"})).compile(
        "cpu"
    ) as executor:
        default, given = executor.run(), executor.run({"x": Path("a.jpg")})
    assert default["size"].tolist() == [30, 20]
    assert_same(default["y"], given["y"])


def test_a_letterbox_takes_any_value_of_its_dtype():
    pipeline = gpuflow.load(passing((4, 4), "float32", fit={"mode": "letterbox", "fill": -0.5}))
    with pipeline.compile("cpu") as executor:
        result = executor.run({"x": np.full((4, 8), 9, np.uint8)})
    assert result["y"][:, 0].tolist() == [-0.5, 9, 9, -0.5]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fit": {"mode": "crop", "fill": 1}}, "'fill' is for letterbox"),
        ({"fit": {"mode": "letterbox", "fill": 256}}, "uint8 cannot hold"),
        ({"sample_rate": 0}, "1"),
        ({"sample_rate": 8000, "shape": [2, 2, 2]}, "samples x channels"),
        ({"names": "none.txt"}, "there is no file"),
        ({"names": "none.txt", "dtype": "float32"}, "buffer of integers"),
    ],
)
def test_keys_that_do_not_suit_their_buffer(keys, message):
    with pytest.raises(gpuflow.SpecError, match=message):
        load(buffer("x", (4, 4), "uint8") | keys, inputs=["x"])


def test_decode_gpu_is_refused_where_there_is_none():
    for flags, message in [(["gpu"], "--decode gpu needs a GPU"), (["fast"], "auto, gpu or cpu")]:
        done = command("run", passing((4, 4), init=0), "--backend", "cpu", "--decode", *flags)
        assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize("native", [True, False])
def test_files_are_read_until_the_room_is_full(native, monkeypatch):
    monkeypatch.setattr(reading, "_ROOM_BYTES", 8)
    monkeypatch.setattr(reading, "_FIRST_ROOM_BYTES", 2)
    if not native:
        monkeypatch.setattr(reading, "library", lambda: None)
    folder_of({"a": b"abcd", "b": b"efg", "c": b"hijk", "large": bytes(20)})
    os.mkfifo("in/pipe")
    reader = reading.FileReader(np.empty)
    places = reader.read([f"in/{name}" for name in ("a", "none", "pipe", ".", "b", "c")])
    assert [bytes(reader.data[at : at + length]) for at, length in places] == [b"abcd", b"", b"", b"", b"efg"]
    assert reader.read(["in/large", "in/a"]) == [(0, 0)]
    assert reader.read([Encoded(b"xy", ""), "in/a", Encoded(bytes(20), "")]) == [(0, 2), (2, 4)]


def test_profile_shows_decoding_and_devices_the_decoders(backend):
    source = folder_of(USUAL)
    flags = "-i", f"x={source}", "--backend", backend, "--seconds", 0.1
    done = command("profile", passing((32, 32, 3), batch=4, fit="crop"), *flags)
    assert f"{100 * (backend == 'cuda')}% on the GPU" in done.stdout, done.stderr
    listed = command("devices").stdout
    assert all(f"  {name}: " in listed for name in ("Pillow", "PyAV", "nvJPEG", "NVDEC"))
