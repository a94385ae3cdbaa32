"""Files as people have them, through the command line."""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tests.failures.support import copying, ramp, refusal, run
from tests.support import command, visible, write


def test_1003_images_in_batches_of_8(backend):
    copying(shape=[8, 2, 3, 3], dtype="uint8", batch=True)
    images = np.random.default_rng(0).integers(0, 256, (1003, 2, 3, 3), np.uint8)
    os.mkdir("photos")
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"photos/shot{number}.png")
    assert "1,003 items" in run("-i", "x=photos", "-o", "y=y.npy", backend=backend).stdout
    assert_array_equal(np.load("y.npy"), images)


def test_arrays_of_every_layout_in_one_folder():
    copying(shape=[3, 4], dtype="float32")
    plain = np.arange(12, dtype=np.float32).reshape(3, 4) / 7
    os.mkdir("in")
    np.save("in/fortran.npy", np.asfortranarray(plain))
    np.save("in/big.npy", plain.astype(">f4"))
    np.save("in/strided.npy", plain.repeat(2, axis=1)[:, ::2])
    np.save("in/double.npy", np.arange(12).reshape(3, 4) / 7)
    np.savez_compressed("in/packed.npz", plain)
    for version in (1, 2, 3):
        with open(f"in/version{version}.NPY", "wb") as file:
            np.lib.format.write_array(file, plain, (version, 0))
    (told,) = run("-i", "x=in", "-o", "y=y.npy").stderr.splitlines()
    assert "float64 and is rounded to float32" in told
    assert_array_equal(np.load("y.npy"), np.stack([plain] * 8))


def test_images_of_every_kind_among_strays():
    copying(shape=[2, 4, 3], dtype="uint8")
    grey = np.arange(8, dtype=np.uint8).reshape(2, 4) * 30
    os.mkdir("in")
    image = Image.fromarray(grey)
    image.save("in/grey.PNG")
    image.convert("P").save("in/palette.png")
    image.convert("RGBA").save("in/rgba.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("in/deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(grey)).save("in/turned.png", exif=exif)
    Path("in/.DS_Store").write_bytes(b"\0\0\0\1Bud1")
    Path("in/notes.txt").write_text("hello")
    assert "notes.txt" in run("-i", "x=in/", "-o", "y=out/").stderr
    assert sorted(visible("out")) == ["deep.npy", "grey.npy", "palette.npy", "rgba.npy", "turned.npy"]
    for result in Path("out").glob("[!.]*"):
        assert_array_equal(np.load(result), np.dstack([grey] * 3), result.name)

    image.resize((5, 5)).save("in/large.png")
    message = run("-i", "x=in/", status=2).stderr.splitlines()[-1]
    assert "large.png" in message and "fit" in message


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_truncated_files_and_objects_are_refused():
    copying()
    ramp(5)
    os.truncate("x.npy", 200)
    assert "x.npy" in (message := refusal("-i", "x=x.npy")) and "truncated" in message
    np.save("objects.npy", np.array([Trap()] * 8))
    assert "objects.npy" in (message := refusal("-i", "x=objects.npy")) and "Python objects" in message
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_pipeline_from_windows_with_accents_run_from_elsewhere(encoding):
    folder = Path("mes données")
    folder.mkdir()
    np.save(folder / "début 1.npy", np.arange(4, dtype=np.int32))
    (folder / "noyau é.cu").write_text("__global__ void add(const int* x, int* y) { y[threadIdx.x] = x[3]; }")
    text = """
        version: 1
        x-row: &row {shape: ["4"], dtype: int32}
        outputs: [y]
        nodes:
          - {allocate: x, <<: *row, init: {file: début 1.npy}}
          - {allocate: y, <<: *row}
          - {kernel: add, source: noyau é.cu, grid: [1], block: [4], args: [x, y]}
        """
    path = write(folder, text)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    os.mkdir("elsewhere")
    finished = command("run", f"../{path}", "--backend=cpu", "-o", "y=résultat 1.npy", cwd="elsewhere")
    assert finished.returncode == 0, finished.stderr
    assert np.load("elsewhere/résultat 1.npy").tolist() == [3] * 4


def test_tabs_in_a_pipeline_are_named():
    Path("pipeline.yaml").write_text("version: 1\nnodes:\n\t- allocate: x\n")
    assert (message := refusal()).startswith("pipeline.yaml:3:1: ") and "tab" in message
