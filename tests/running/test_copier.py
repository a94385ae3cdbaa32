import contextlib

import numpy as np
import pytest

from gpuflow import InputError
from gpuflow.backends.copier import Copier, crew
from gpuflow.data.ports import FileSlice, SharedFile

DATA = np.random.default_rng(0).integers(0, 256, 5 * 2**20, np.uint8)


@pytest.fixture(params=["native", "no compiler"])
def copier(request, monkeypatch, caplog):
    if request.param == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8))
    crew.library.cache_clear()
    with contextlib.closing(Copier()) as made:
        assert made.expect(len(DATA)) == (request.param == "native") == ("install g++" not in caplog.text)
        yield made
    crew.library.cache_clear()


def test_copies_of_any_length_and_alignment_touch_only_their_bytes(copier):
    for start, length in np.random.default_rng(1).integers([1, 2**20], [200, 4 * 2**20], (40, 2)):
        target = np.zeros_like(DATA)
        copier.copy(target[start : start + length], DATA[7 : 7 + length])
        assert target[start : start + length].tobytes() == DATA[7 : 7 + length].tobytes()
        assert not target[:start].any() and not target[start + length :].any()


def test_strided_arrays_are_copied(copier):
    source = DATA.reshape(2048, -1).T
    np.testing.assert_array_equal(copier.duplicate(source), source)


def test_a_file_is_read_in_place_and_a_short_one_is_named(copier, tmp_path):
    DATA.tofile(path := tmp_path / "data.bin")
    target = np.empty(3 * 2**20 + 1, np.uint8)
    copier.read(target, FileSlice(SharedFile(path), 129, target.shape, target.dtype))
    np.testing.assert_array_equal(target, DATA[129:][: len(target)])
    with pytest.raises(InputError, match=r"data\.bin: the file was truncated"):
        copier.read(target, FileSlice(SharedFile(path), 3 * 2**20, target.shape, target.dtype))
