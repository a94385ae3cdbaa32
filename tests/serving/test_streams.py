"""Live streams, slow and waiting sources, and errors in an item's place."""

import itertools
import json
import math
import queue
import select
import threading
import time

import numpy as np
import pytest

import gpuflow
from tests.failures.support import copying, started
from tests.serving.support import FAILING, batch_size, eventually, item, ledger, number_of
from tests.support import buffer, load, write


def test_a_live_source_has_a_thread_of_its_own_and_an_ordinary_one_has_the_callers(backend):
    def source():
        threads.append(threading.current_thread())
        yield item(1)

    threads = []
    with ledger().compile(backend) as executor:
        for live in (False, True):
            list(executor.stream(source(), live=live))
    assert threads[0] is threading.current_thread() is not threads[1]


def test_a_live_stream_reads_a_bounded_way_ahead_and_stops_when_it_is_dropped(backend):
    counter, before = itertools.count(), threading.active_count()
    with ledger(4).compile(backend, in_flight=2) as executor:
        running = threading.active_count()
        stream = executor.stream(map(item, counter), live=True)
        assert [number_of(next(stream)) for _ in range(10)] == list(range(10))
        time.sleep(0.2)
        del stream
        eventually(lambda: threading.active_count() <= running)
    assert next(counter) <= 10 + 2 * 8 + 1 and threading.active_count() <= before


def test_the_end_of_a_live_source_sends_its_last_batch_off(backend):
    with ledger(4).compile(backend, max_wait=math.inf) as executor:
        results = executor.stream(map(item, range(10)), live=True)
        assert list(map(batch_size, results)) == [4] * 8 + [2] * 2


def test_closing_ends_a_live_stream_whose_source_is_waiting(backend):
    source, executor = queue.Queue(), ledger().compile(backend)
    threading.Timer(0.1, executor.close).start()
    with pytest.raises(gpuflow.UsageError, match="closed"):
        next(executor.stream(iter(source.get, None), live=True))
    source.put(None)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("batch", [None, 2])
def test_a_failure_on_the_device_is_given_in_its_items_place(backend, batch, live):
    with ledger(batch, guarded=True).compile(backend, max_wait=math.inf) as executor:
        outcomes = executor.stream(map(item, [0, 1, FAILING, 3, 4]), live=live, errors="return")
        found = [type(it) if isinstance(it, Exception) else number_of(it) for it in outcomes]
    assert found == [0, 1, gpuflow.RunError, gpuflow.RunError if batch else 3, 4]


@pytest.mark.parametrize("live", [False, True])
def test_a_long_run_of_bad_items_does_not_hold_a_batch_back_for_ever(backend, live):
    with ledger(4).compile(backend, max_wait=math.inf) as executor:
        outcomes = executor.stream(
            itertools.chain([item(7)], itertools.repeat({})), live=live, errors="return"
        )
        assert number_of(next(outcomes)) == 7 and isinstance(next(outcomes), gpuflow.InputError)


def test_wrong_arguments_get_their_remedy():
    async def source():
        yield item(1)

    with ledger().compile("cpu") as executor:
        with pytest.raises(gpuflow.UsageError, match="'raise' or 'return'"):
            executor.stream([], errors="ignore")
        with pytest.raises(gpuflow.UsageError, match="await arun"):
            executor.stream(source())


@pytest.mark.parametrize("batch", [None, 2])
def test_a_slow_source_is_asked_only_once_the_results_before_are_given(backend, batch, monkeypatch):
    # Each frame also moves the stream's clock by an hour, so that the source is slow beside any machine.
    monkeypatch.setattr(
        "gpuflow.runtime.clients.streams.perf_counter", lambda: time.perf_counter() + 3600 * len(owed)
    )

    def camera():
        for number in range(8):
            owed.append(number - len(given))
            time.sleep(0.25)
            yield item(number)

    owed, given, nodes = [], [], [buffer("x", [batch, 8] if batch else [8])]
    pipeline = load(*nodes, inputs=["x"], outputs=["x"], batch=bool(batch))
    with pipeline.compile(backend, device=[0, 0]) as executor:
        given.extend(executor.stream(camera()))
    assert owed == ([0, 1] * 4 if batch else [0] * 8)


@pytest.mark.parametrize("n", [8, 20_000])
@pytest.mark.parametrize("in_flight", [1, 3])
def test_others_pass_a_half_filled_batch_which_then_goes_on_whole(backend, in_flight, n):
    pinned, refilled = gpuflow.pinned_empty(n, np.uint32), np.empty(n, np.uint32)
    pinned[:] = 1

    def source():
        yield {"x": pinned}
        for number in range(2, 9):
            refilled[:] = number
            yield {"x": refilled}
            if number in (2, 3):
                assert number_of(executor.run(item(100 + number, n))) == 100 + number
                assert number_of(executor.submit(item(200 + number, n)).result()) == 200 + number

    with ledger(4, n).compile(backend, in_flight=in_flight) as executor:
        results = list(executor.stream(source()))
        assert [(number_of(it), batch_size(it)) for it in results] == [(number, 4) for number in range(1, 9)]
        assert executor.read("ledger").tolist() == [102, 202, 103, 203, *range(1, 9)]


def test_a_busy_stream_does_not_keep_others_out(backend):
    stop = threading.Event()
    with load(buffer("x"), inputs=["x"], outputs=["x"]).compile(backend) as executor:
        endless = (item(0) for _ in iter(stop.is_set, True))
        busy = threading.Thread(target=lambda: all(executor.stream(endless)))
        busy.start()
        found = [executor.run(item(number))["x"][0] for number in range(50)]
        stop.set()
        busy.join()
    assert found == list(range(50))


@pytest.mark.parametrize("batch", [None, 3])
def test_stdin_in_floods_and_trickles_keeps_its_order_and_its_batches(backend, batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, json.dumps(ledger(batch).document.value))
    with started("-i", "x=-", "-o", "about=-", backend=backend) as process:
        sent = answered = 0
        for count in (1000, 1, 2, 700, 1, 3, 500):
            process.stdin.write(bytes(32 * count))
            process.stdin.flush()
            sent += count
            owed = range(answered, answered := sent - sent % (batch or 1))
            replies = np.frombuffer(process.stdout.read(8 * len(owed)), np.int32).reshape(-1, 2)
            assert replies.tolist() == [[place, batch or 1] for place in owed]


@pytest.mark.parametrize(
    ("batch", "flags", "asked"), [(False, [], 1), (True, [], 4), (True, ["--max-wait", 0.01], 1)]
)
def test_stdin_is_answered_while_it_is_open(backend, batch, flags, asked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copying(shape=[4, 8] if batch else [8], batch=batch)
    with started("-i", "x=-", "-o", "y=-", "--device=0,0", *flags, backend=backend, bufsize=0) as process:
        for turn in range(5):
            for row in range(asked):
                if turn and row:
                    assert not select.select([process.stdout], [], [], 0.05)[0]
                process.stdin.write(item(turn)["x"].tobytes())
            assert (
                b"".join(process.stdout.read(32) for _ in range(asked))
                == item(turn, 8 * asked)["x"].tobytes()
            )
        process.stdin.close()
        assert process.wait(100) == 0
