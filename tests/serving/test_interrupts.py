"""A signal at each point in turn where CPython could deliver one: a function's start, and a call's end."""

import itertools
import sys

import numpy as np
import pytest

import gpuflow
from tests.serving.support import item, ledger, number_of
from tests.support import buffer, load, mix

N = 20_000
WAYS = {
    "run": lambda executor, items: [executor.run(each) for each in items[:2]],
    "stream": lambda executor, items: list(executor.stream(items)),
    "live": lambda executor, items: list(executor.stream(items[:2], live=True)),
    "submit": lambda executor, items: [executor.submit(each) for each in items],
    "read": lambda executor, items: executor.read("ledger"),
}


def struck(point, handler, work):
    """Whether ``work`` lasted until that point."""
    countdown = [point]

    def profiler(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            countdown[0] -= 1
            if countdown[0] == -1:
                handler()

    sys.setprofile(profiler)
    try:
        work()
    finally:
        sys.setprofile(None)
    return countdown[0] < 0


def interrupt():
    raise KeyboardInterrupt


def victims(n):
    pinned = gpuflow.pinned_empty(n, np.uint32)
    pinned[:] = 777
    return [{"x": pinned}, item(778, n), {"x": pinned}]


@pytest.mark.parametrize(("batch", "n"), [(None, 8), (None, N), (2, N)])
@pytest.mark.parametrize("way", WAYS)
def test_an_interrupt_harms_no_other_item(backend, way, batch, n):
    items, pipeline = victims(n), ledger(batch, n, delay=50_000 * (backend == "cuda"))
    with pipeline.compile(backend, in_flight=2) as executor:
        for point in itertools.count():
            executor.reset()
            paused = executor.stream(item(number, n) for number in range(1, 6))
            results, future = [next(paused)], executor.submit(item(6, n))
            try:
                if not struck(point, interrupt, lambda: WAYS[way](executor, items)):
                    break
            except KeyboardInterrupt:
                pass
            results += [*paused, future.result(100), executor.run(item(7, n))]
            assert list(map(number_of, results)) == list(range(1, 8)), point
            entries = executor.read("ledger")
            assert [entries[result["about"][0]] for result in results] == list(range(1, 8)), point
    assert point > 10


@pytest.mark.parametrize("n", [8, N])
def test_an_interrupt_of_the_submit_that_fills_a_batch_spares_the_samples_before(backend, n):
    nodes = buffer("x", [2, n]), buffer("y", [2, n]), mix("k", "x", "x", "y", 2 * n)
    with load(*nodes, inputs=["x"], outputs=["y"], batch=True).compile(backend, max_wait=1000) as executor:
        for point in itertools.count():
            future = executor.submit(item(point, n))
            try:
                if not struck(point, interrupt, lambda: executor.submit(victims(n)[0])):
                    break
            except KeyboardInterrupt:
                pass
            assert number_of(executor.run(item(5, n))) == 5 and number_of(future.result(100)) == point
    assert point > 10


@pytest.mark.parametrize("way", ["run", "stream", "submit"])
def test_an_interrupt_harms_no_other_item_on_several_devices(backend, way):
    nodes = buffer("x", [N]), buffer("y", [N]), mix("k", "x", "x", "y", N)
    items = victims(N)
    with load(*nodes, inputs=["x"], outputs=["y"]).compile(backend, device=[0, 0], in_flight=1) as executor:
        for point in itertools.count():
            try:
                if not struck(point, interrupt, lambda: WAYS[way](executor, items)):
                    break
            except KeyboardInterrupt:
                pass
            assert [number_of(it) for it in executor.stream(item(i, N) for i in range(3))] == [0, 1, 2], point
    assert point > 10


@pytest.mark.parametrize("way", WAYS)
def test_a_handler_may_close_anywhere(backend, way):
    items = victims(8)
    for point in itertools.count(0, 1 if backend == "cuda" else 3):
        with ledger(2).compile(backend, in_flight=1) as executor:
            future = executor.submit(item(6))
            try:
                if not struck(point, executor.close, lambda: WAYS[way](executor, items)):
                    break
            except gpuflow.UsageError as error:
                assert "closed" in str(error)
        assert number_of(future.result(0)) == 6
    assert point > 10
