import contextlib
import os
import time

import numpy as np
import pytest

from gpuflow import InputError
from gpuflow.backends.copier import Copier, thread_pool
from gpuflow.data.values import FileSlice, SharedFile

DATA = np.random.default_rng(0).integers(0, 256, 5 * 2**20, np.uint8)


@pytest.fixture(params=["native", "no compiler"])
def copier(request, monkeypatch, caplog):
    if request.param == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8))
    thread_pool.library.cache_clear()
    with contextlib.closing(Copier(for_gpu=True)) as made:
        assert made.expect(len(DATA)) == (request.param == "native") == ("install g++" not in caplog.text)
        yield made
    thread_pool.library.cache_clear()


@pytest.mark.parametrize("least", [2**16, 2**18, 2**20])
def test_copies_of_any_length_and_alignment_touch_only_their_bytes(copier, least):
    for start, length in np.random.default_rng(1).integers([1, least], [200, 4 * least], (40, 2)):
        target = np.zeros_like(DATA)
        copier.copy(target[start : start + length], DATA[7 : 7 + length])
        assert target[start : start + length].tobytes() == DATA[7 : 7 + length].tobytes()
        assert not target[:start].any() and not target[start + length :].any()


def test_each_copy_is_whole_on_return_whether_the_threads_are_awake_or_not(copier):
    target = np.empty(192 * 1024, np.uint8)
    for turn in range(2000):
        if turn % 100 < 10:
            time.sleep(0.002)
        copier.copy(target, source := DATA[turn:][: len(target)])
        assert target.tobytes() == source.tobytes()


def test_threads_start_as_the_copies_grow_and_end_on_close(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16))
    assert thread_pool.library()
    before, copier = set(os.listdir("/proc/self/task")), Copier(for_gpu=True)

    def started():
        return len(set(os.listdir("/proc/self/task")) - before)

    for nbytes, threads in (2**16, 0), (192 * 1024, 3), (2**17, 3), (2**22, 13):
        np.testing.assert_array_equal(copier.duplicate(DATA[:nbytes]), DATA[:nbytes])
        assert started() == threads
    copier.close()
    deadline = time.monotonic() + 10  # a joined thread stays listed for a moment
    while started() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not started()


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
