import itertools
import math
import sys
import types

import numpy as np
import pytest
from PIL import Image

from gpuflow.casting import exact_scalar
from gpuflow.data.convert import conform, convert
from gpuflow.errors import InputError
from gpuflow.tensor import DTYPES
from tests.data.support import assert_same, port, ramp

EDGES = [
    *(sign * (2**power + step) for power in (0, 4, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
      for step in (-1, 0, 1) for sign in (1, -1)),
    0.5, 0.1, 448.0, 1e5, 1e-60, 1e300, math.inf, -math.inf, math.nan, 1 + 2j, 0.1j, 1e300j,
]  # fmt: skip


def edge_values(dtype):
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array([edge for edge in EDGES if type(edge) is int and low <= edge <= high], dtype)
    with np.errstate(all="ignore"):
        return np.array([edge + 0.0 for edge in EDGES if dtype.kind == "c" or not edge.imag]).astype(dtype)


@pytest.mark.filterwarnings("error", "ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", DTYPES)
def test_a_value_is_converted_exactly_when_it_survives(source):
    for target, value in itertools.product(DTYPES.values(), edge_values(DTYPES[source])):
        array = np.array([value])
        with np.errstate(all="ignore"):
            before = array.item()
            after = (array if target.kind in "cb" else array.real).astype(target).item()
        survives = before == after or (before != before and after != after)  # Python compares exactly
        rounds = source in ("float64", "complex128") and target.kind not in "biu"
        if survives or (rounds and np.isfinite(after) and (target.kind == "c" or not before.imag)):
            result = convert(array, target, "x")
            assert result.dtype == target
            assert result.item() == after or after != after, (value, target)
        else:
            with pytest.raises(InputError, match="does not fit"):
                convert(array, target, "x")


@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16", "float8_e5m2", "int8", "complex64"])
@pytest.mark.parametrize("source", [">f8", ">f4", ">i8", ">u2", ">c16"])
def test_big_endian(source, target):
    assert_same(convert(np.arange(4).astype(source), DTYPES[target], "x"), ramp(4, dtype=target))


def test_refusal_gives_the_value_and_its_place():
    with pytest.raises(InputError, match=r"ids is int64, and its value 300 at \[1, 0\] does not fit uint8"):
        convert(np.asfortranarray([[1, 2], [300, 4]]), DTYPES["uint8"], "ids")


def test_rounding_is_reported_once_and_only_when_it_happens(caplog):
    convert(np.array([0.5]), DTYPES["float32"], "gains")
    assert not caplog.messages
    into = port([1])
    for index in range(3):
        convert(np.array([0.1]), DTYPES["float32"], "gains")
        conform([0.1], into, f"item {index}")
    conform([0.1], port([1]), "another run")
    assert [message.split(" is ")[0] for message in caplog.messages] == ["gains", "item 0", "another run"]


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (0.1, "float16", np.float16(0.1)), (2.0, "int8", 2), (2**64 - 1, "uint64", 2**64 - 1),
        (True, "uint64", 1), (True, "bfloat16", 1), (1, "bool", True), (-math.inf, "bfloat16", -math.inf),
        (2**100, "float32", 2.0**100), (3, "complex64", 3),
    ],
)  # fmt: skip
def test_scalars_that_fit(value, dtype, expected, caplog):
    assert_same(exact_scalar(value, DTYPES[dtype], "fill"), np.array(expected, DTYPES[dtype]))
    assert not caplog.messages


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2.5, "int32"), (256, "uint8"), (-1, "uint64"), (2**64, "uint64"), (2, "bool"), (1e6, "float16"),
        (math.inf, "float8_e4m3fn"), (math.nan, "int32"), (2**24 + 1, "float32"), (10**400, "float64"),
        ("1", "int32"), (None, "float32"), ([1], "int32"),
    ],
)  # fmt: skip
def test_scalars_that_do_not_fit(value, dtype):
    with pytest.raises(InputError, match=r"^fill"):
        exact_scalar(value, DTYPES[dtype], "fill")


def test_an_array_that_fits_is_not_copied():
    strided = ramp(4, 6)[::2, ::-2]
    assert conform(strided, port([2, 3]), "x").array is strided
    assert np.shares_memory(conform(strided, port([5, 3], counted=True), "x").array, strided)


def test_lists_scalars_and_pillow_images():
    assert_same(conform([[0, 1], [2, 3]], port([2, 2]), "x").array, ramp(2, 2))
    assert_same(conform(7, port([], "int32"), "x").array, np.array(7, np.int32))
    assert conform([], port([4, 2], counted=True), "x").array.shape == (0, 2)
    pixels = ramp(2, 4, 3, dtype="uint8")
    assert_same(conform(Image.fromarray(pixels), port([2, 4, 3], "uint8"), "x").array, pixels)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_tensors_are_borrowed(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T
    array = conform(tensor, port([3, 2], dtype), "x").array
    assert array.ctypes.data == tensor.data_ptr()
    assert_same(array, ramp(2, 3, dtype=dtype).T)
    with pytest.raises(InputError, match="detach"):
        conform(torch.zeros(2, requires_grad=True), port([2]), "x")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros((3, 2)), r"is float64\[3, 2\]; expected float32\[at most 2, 2\]"),
        (np.zeros((1, 3)), "expected float32"),
        ([[1], [1, 2]], "cannot be read as an array"),
        ("x.npy", "of type str"),
        (None, "of type NoneType"),
        ([["a", "b"]], "holds text"),
        (np.ma.masked_equal([[1, 2]], 1), "masked"),
    ],
)
def test_bad_values(value, message):
    with pytest.raises(InputError, match=f"^input 'x' .*{message}"):
        conform(value, port([2, 2], counted=True), "input 'x'")


def test_an_array_does_not_mind_that_pillow_is_half_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", types.ModuleType("PIL.Image"))
    pixels = np.full((4, 4, 3), 7, np.uint8)
    assert conform(pixels, port([4, 4, 3], "uint8", fit="crop"), "x").array.tolist() == pixels.tolist()
