import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from gpuflow.data.arrays import check_array, load_array, load_stored
from gpuflow.errors import InputError
from gpuflow.tensor import DTYPES
from tests.data.support import assert_same, copy, port, ramp, read

SAVERS = {
    "a.npy": np.save,
    "a.npz": np.savez,
    "packed.npz": np.savez_compressed,
    "a.safetensors": lambda path, array: safetensors.numpy.save_file({"a": array}, path),
    "a.raw": lambda path, array: array.tofile(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_as_one_item_and_as_many(name):
    data = ramp(5, 2, 3)
    SAVERS[name](name, data)
    check_array(name, port([5, 2, 3]))
    assert_same(load_array(name, port([5, 2, 3])), data)
    assert_same(read(name, port([2, 3])), data)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "packed.npz"])
@pytest.mark.parametrize("shape", [(7, 2, 3), (9000, 2, 3), (9000,)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8", "<i2"])
def test_fortran_order_and_other_dtypes(name, shape, dtype):
    data = ramp(*shape) % 30011
    SAVERS[name](name, np.asfortranarray(data.astype(dtype)))
    assert_same(load_array(name, port(shape)), data)
    assert_same(read(name, port(shape[1:])), data)
    assert_same(read(name, port(shape[1:]), indexes=[5, 6, 1, 3]), data[[5, 6, 1, 3]])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_npy_versions(version):
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, ramp(2, 3), version=(version, 0))
    assert_same(load_array("a.npy", port([2, 3])), ramp(2, 3))


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }",
        "{u'descr': u'<f4', u'fortran_order': False, u'shape': (2, 3)}",
        "{'shape':(2,3,),'fortran_order':False,'descr':'<f4'}",
        '{ "descr" : "f4", "fortran_order" : False, "shape" : [2, 3] , }',
    ],
)
def test_npy_headers_of_other_writers(header):
    text = f"{header:117}\n".encode()
    Path("a.npy").write_bytes(b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + ramp(6).tobytes())
    assert_same(load_array("a.npy", port([2, 3])), ramp(2, 3))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".bin"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64"])
def test_every_bit_pattern_goes_from_file_to_file(dtype, suffix):
    data = (np.arange(256) % (2 if dtype == "bool" else 256)).astype(np.uint8).view(DTYPES[dtype])
    np.save("in.npy", data.reshape(4, -1))
    copy("in.npy", f"out{suffix}", port([data.size // 4], dtype))
    for load in (load_array, load_stored):
        result = load(f"out{suffix}", port([4, data.size // 4], dtype))
        assert (result.dtype, result.tobytes()) == (data.dtype, data.tobytes())


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_other_libraries_read_our_small_floats(dtype):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    np.save("in.npy", ramp(4))
    copy("in.npy", "out.npy", port([4], dtype))
    copy("in.npy", "out.safetensors", port([4], dtype))
    assert_same(np.load("out.npy").view(DTYPES[dtype]), ramp(4, dtype=dtype))
    tensor = load_file("out.safetensors")["x"]
    assert (tensor.dtype, tensor.float().tolist()) == (getattr(torch, dtype), [0, 1, 2, 3])


def test_anonymous_bytes_are_not_guessed_at():
    np.save("a.npy", ramp(4, dtype="bfloat16"))
    with pytest.raises(InputError, match=r"a.npy: .*V2.*float16"):
        load_array("a.npy", port([4], "float16"))


def test_keys():
    np.savez("12:30.npz", **{"x": ramp(2), "layer:0/weight": ramp(2) + 5})
    assert_same(load_array("12:30.npz", port([2])), ramp(2))
    assert_same(load_array("12:30.npz:layer:0/weight", port([2])), ramp(2) + 5)
    with pytest.raises(InputError, match="did you mean 'layer:0/weight'"):
        load_array("12:30.npz:layer:0/wieght", port([2]))
    with pytest.raises(InputError, match=r"2 arrays \(x, layer:0/weight\).*npz:KEY"):
        load_array("12:30.npz", port([2], name="w"))


def test_load_stored_neither_checks_nor_converts():
    np.save("a.npy", np.array([0.1, 1e300]))
    assert_same(load_stored("a.npy", port([7], "int8")), np.array([0.1, 1e300]))


@pytest.mark.parametrize("check", [check_array, load_array])
def test_check_and_load_refuse_alike(check):
    np.save("weights.npy", np.array([1, 300]))
    Path("weights.csv").touch()
    for spec, into, message in [
        ("weights.npy", port([3]), r"weights.npy: .* is int64\[2\]; expected float32\[3\]"),
        ("weights.npy", port([2], "int8"), "300"),
        ("wieghts.npy", port([2]), "no such file; did you mean 'weights.npy'"),
        ("weights.csv", port([2]), "it is a table"),
        (".", port([2]), "folder"),
    ]:
        with pytest.raises(InputError, match=message):
            check(spec, into)


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_cut_anywhere_is_refused(name):
    SAVERS[name](name, ramp(2, 3))
    whole = Path(name).read_bytes()
    for length in range(len(whole)):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"^{name}: .*truncated"):
            check_array(name, port([2, 3]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*SAVERS, "a.png", "a.jpg", "a.tif", "a.bmp", "a.webp", "a.gif", "a.ppm"])
def test_a_damaged_file_gives_an_array_or_an_input_error(name):
    SAVERS.get(name, lambda path, array: Image.fromarray(array).save(path))(name, ramp(4, 6, dtype="uint8"))
    whole, random = np.fromfile(name, np.uint8), np.random.default_rng(0)
    for _ in range(300):
        damaged = whole.copy()
        damaged[random.integers(len(whole), size=2)] = random.integers(256, size=2)
        damaged.tofile(name)
        try:
            assert load_array(name, port([4, 6], "uint8")).shape == (4, 6)
        except InputError as error:
            assert name in str(error)


def test_a_flipped_bit_in_an_archive_is_noticed():
    np.savez("a.npz", ramp(5000))
    damaged = np.fromfile("a.npz", np.uint8)
    damaged[10_000] ^= 1
    damaged.tofile("a.npz")
    with pytest.raises(InputError, match="damaged"):
        load_array("a.npz", port([5000]))


class LeavesATrace:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "packed.npz"])
def test_objects_are_never_unpickled(name):
    SAVERS[name](name, np.array([LeavesATrace()]))
    for load in (check_array, load_array, load_stored, read):
        with pytest.raises(InputError, match="pickled Python objects"):
            load(name, port([1]))
    assert not Path("unpickled").exists()


def test_files_that_are_not_what_their_name_says():
    Path("a.npy").write_bytes(pickle.dumps(LeavesATrace()))
    zipfile.ZipFile("a.npz", "w").close()
    np.save("table.npy", np.zeros(1, [("it's (a)", "f4")]))
    for name, message in [("a.npy", "not a .npy"), ("a.npz", "no arrays"), ("table.npy", "expected numbers")]:
        with pytest.raises(InputError, match=message):
            load_array(name, port([1]))
    assert not Path("unpickled").exists()
