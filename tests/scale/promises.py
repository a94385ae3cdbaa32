"""What every executor promises, whatever it spreads over. Each takes an executor of `pipeline`."""

import asyncio
import itertools
import queue
import threading

import numpy as np
import pytest

import gpuflow
from tests.support import buffer, load, mix

BIAS = np.arange(8, dtype=np.uint32)


def pipeline(batch=None):
    """``y = 3 * x + bias``, in batches or not."""
    rows = [f"[{row}]" for row in range(batch)] if batch else [""]
    shape = [batch, 8] if batch else [8]
    buffers = buffer("x", shape, init=2), buffer("y", shape), buffer("bias", init=BIAS)
    kernels = [mix(f"k{number}", f"x{row}", "bias", f"y{row}") for number, row in enumerate(rows)]
    return load(*buffers, *kernels, inputs=["x"], outputs=["y"], batch=bool(batch))


def numbered(numbers):
    """One array, refilled."""
    array = np.empty(8, np.uint32)
    for number in numbers:
        array[:] = number
        yield {"x": array}


def assert_right(results, count, first=0):
    got = np.array([result["y"] for result in results])
    np.testing.assert_array_equal(got, 3 * np.arange(first, first + count)[:, None] + BIAS)


def results_come_in_order_and_belong_to_the_caller(executor):
    results = list(executor.stream(numbered(range(1003))))
    assert_right(results, 1003)
    assert all(result["y"].flags.writeable for result in results)
    assert list(executor.stream([])) == []


def a_stream_is_lazy_and_can_be_abandoned(executor):
    counter = itertools.count()
    results = executor.stream(numbered(counter))
    assert next(counter) == 0
    assert_right(itertools.islice(results, 8000), 8000, first=1)
    assert next(counter) < 8000 + 7 * 1024
    results.close()
    assert_right(executor.stream(numbered(range(50))), 50)


def results_before_a_bad_item_are_given_first(executor):
    def unreadable():
        yield from numbered(range(101))
        raise OSError("the camera is gone")

    for items, error, words in (
        (unreadable(), OSError, "camera"),
        (itertools.chain(numbered(range(101)), [{"x": np.zeros(3)}]), gpuflow.InputError, "expected uint32"),
        (itertools.chain(numbered(range(101)), [{"z": 1}], numbered(range(9))), gpuflow.InputError, "'z'"),
        (itertools.chain(numbered(range(101)), [BIAS]), gpuflow.InputError, "mapping"),
    ):
        results = []
        with pytest.raises(error, match=words):
            results.extend(executor.stream(items))
        assert_right(results, 101)


def run_read_and_reset_work(executor):
    executor.reset()
    assert_right([executor.run()], 1, first=2)
    assert_right([executor.run({"x": [5] * 8})], 1, first=5)
    np.testing.assert_array_equal(executor.read("bias"), BIAS)
    with pytest.raises(gpuflow.UsageError, match="'y' is not state"):
        executor.read("y")


def threads_share_it(executor):
    found = {}

    def work(first):
        found[first] = list(executor.stream(numbered(range(first, first + 200))))

    threads = [threading.Thread(target=work, args=(first,)) for first in (0, 1000, 2000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for first in (0, 1000, 2000):
        assert_right(found[first], 200, first)


def futures_resolve_by_themselves_and_fail_alone(executor):
    futures = list(map(executor.submit, numbered(range(150))))
    bad = executor.submit({"x": np.zeros(3)})
    futures += map(executor.submit, numbered(range(150, 300)))
    assert_right([future.result(100) for future in futures], 300)
    assert isinstance(bad.exception(100), gpuflow.InputError)


def coroutines_share_it(executor):
    async def main():
        return await asyncio.gather(*(executor.arun({"x": [number] * 8}) for number in range(100)))

    assert_right(asyncio.run(main()), 100)


def a_live_source_may_wait_for_each_result(executor):
    def source():
        for item in numbered(range(20)):
            yield item
            replies.get(timeout=100)

    replies = queue.Queue()
    assert_right([replies.put(None) or result for result in executor.stream(source(), live=True)], 20)


def errors_can_be_given_in_their_places(executor):
    items = [{"z": 1} if number % 7 == 3 else {"x": [number] * 8} for number in range(50)]
    for live in (False, True):
        for number, outcome in zip(
            range(50), executor.stream(items, live=live, errors="return"), strict=True
        ):
            if number % 7 == 3:
                assert isinstance(outcome, gpuflow.InputError)
            else:
                assert_right([outcome], 1, number)


ALL = [
    futures_resolve_by_themselves_and_fail_alone,
    coroutines_share_it,
    a_live_source_may_wait_for_each_result,
    errors_can_be_given_in_their_places,
    results_come_in_order_and_belong_to_the_caller,
    a_stream_is_lazy_and_can_be_abandoned,
    results_before_a_bad_item_are_given_first,
    run_read_and_reset_work,
    threads_share_it,
]
