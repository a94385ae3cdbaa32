"""The queue of ``submit`` and ``arun``, in which files wait to be decoded."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed, wait

import numpy as np
import pytest

import gpuflow
from gpuflow.data.decoding import Decoder
from tests.media.support import photo
from tests.serving.support import FAILING, HELD, eventually, item, ledger, number_of
from tests.support import buffer, load

#: The queue, a share for each preparing thread, and the lanes.
MOST_ACCEPTED = 2 * 256 + 64


def sizing(rows=8):
    nodes = (
        buffer("size", [rows, 2], "int32"),
        buffer("x", [rows, 8, 8, 3], "uint8", fit={"mode": "crop", "size": "size"}),
    )
    return load(*nodes, batch=True, inputs=["x"], outputs=["size"])


PHOTOS = [photo(16 + number, 16, number) for number in range(40)]


@pytest.fixture
def held_decoder(monkeypatch):
    """Decoding waits for the event. The list gets the number of files of each call."""
    load, go, sizes = Decoder.load, threading.Event(), []

    def held(self, files, *arguments):
        sizes.append(len(files))
        assert go.wait(200)
        return load(self, files, *arguments)

    monkeypatch.setattr(Decoder, "load", held)
    yield go, sizes
    go.set()


def test_each_caller_gets_its_own_photo_and_its_own_error(backend):
    files = [b"no photo" if number % 50 == 7 else PHOTOS[number % 40] for number in range(700)]
    expected = [None if number % 50 == 7 else 16 + number % 40 for number in range(700)]

    def heights(outcomes):
        return [None if isinstance(it, gpuflow.InputError) else it["size"][0] for it in outcomes]

    async def awaited():
        return await asyncio.gather(*(executor.arun({"x": it}) for it in files), return_exceptions=True)

    with sizing().compile(backend) as executor, ThreadPoolExecutor(8) as pool:
        assert heights(asyncio.run(awaited())) == expected
        futures = list(pool.map(lambda it: executor.submit({"x": it}), files))
        assert heights(it.exception() or it.result() for it in futures) == expected
        assert heights(executor.stream(({"x": it} for it in files), errors="return")) == expected


def test_submit_waits_when_the_queue_is_full(held_decoder):
    (go, sizes), futures = held_decoder, []
    with sizing().compile("cpu") as executor, ThreadPoolExecutor(1) as pool:
        with pytest.raises(gpuflow.BusyError, match="queue is full"):
            while len(futures) < MOST_ACCEPTED:
                futures.append(executor.submit({"x": PHOTOS[len(futures) % 40]}, block=False))
        late = pool.submit(executor.submit, {"x": PHOTOS[0]})
        with pytest.raises(TimeoutError):
            late.result(0.2)
        go.set()
        assert [it.result()["size"][0] for it in futures] == [16 + at % 40 for at in range(len(futures))]
        assert late.result().result()["size"][0] == 16 and max(sizes) > 1


def test_arun_can_refuse_and_a_cancelled_call_is_not_run(gate):
    async def main():
        first = asyncio.create_task(executor.arun(item(HELD)))
        await asyncio.to_thread(gate.reached.wait)
        calls = [asyncio.create_task(executor.arun(item(it))) for it in range(1, MOST_ACCEPTED)]
        await asyncio.sleep(0)
        with pytest.raises(gpuflow.BusyError, match="queue is full"):
            await executor.arun(item(0), block=False)
        for call in calls[-100:]:
            call.cancel()
        await asyncio.sleep(0)
        gate.open.set()
        return [number_of(it) for it in await asyncio.gather(first, *calls[:-100])]

    with ledger(guarded=True).compile("cpu") as executor:
        assert (
            asyncio.run(main()) == executor.read("ledger").tolist() == [HELD, *range(1, MOST_ACCEPTED - 100)]
        )


def test_closing_finishes_what_was_submitted(held_decoder):
    go, sizes = held_decoder
    with sizing().compile("cpu") as executor:
        futures = [executor.submit({"x": it}) for it in PHOTOS]
        eventually(lambda: sizes)
        threading.Timer(0.1, go.set).start()
    assert [it.result(0)["size"][0] for it in futures] == list(range(16, 56))


def test_an_item_that_joins_the_queue_as_the_executor_closes_gets_an_answer(held_decoder, monkeypatch):
    (go, sizes), executor = held_decoder, sizing().compile("cpu")
    batcher, closer = executor._batcher, threading.Thread(target=executor.close)
    enqueue, put, shut_down = batcher._enqueue, batcher.intake.put, executor._core.shut_down
    found_empty = threading.Event()

    def late(request):
        closer.start()
        assert found_empty.wait(100)
        enqueue(request)

    def slowly():
        found_empty.set()
        eventually(lambda: sizes)
        shut_down()

    monkeypatch.setattr(batcher, "_enqueue", late)
    monkeypatch.setattr(batcher.intake, "put", lambda job: (put(job), eventually(lambda: sizes)))
    monkeypatch.setattr(executor._core, "shut_down", slowly)
    future = executor.submit({"x": PHOTOS[0]})
    eventually(lambda: executor._lifetime._ended)
    go.set()
    closer.join()
    assert "closed" in str(future.exception(0))


def test_an_array_behind_queued_files_may_be_refilled(held_decoder):
    nodes = [buffer("x", [2, 16, 16, 3], "uint8")]
    with load(*nodes, batch=True, inputs=["x"], outputs=["x"]).compile("cpu") as executor:
        executor.submit({"x": PHOTOS[0]})
        future = executor.submit({"x": (array := np.ones((16, 16, 3), np.uint8))})
        array[...] = 2
        held_decoder[0].set()
        assert (future.result()["x"] == 1).all()


@pytest.mark.parametrize("early", [True, False])
def test_futures_suit_the_library_whenever_it_first_sees_them(gate, early):
    with ledger(guarded=True).compile("cpu", in_flight=4) as executor:
        futures, called = [executor.submit(item(it)) for it in (HELD, FAILING, 3)], []
        if early:
            assert not wait(futures, 0.01).done and all(it.running() and not it.cancel() for it in futures)
            futures[2].add_done_callback(called.append)
        gate.open.set()
        assert number_of(futures[2].result()) == 3
        if not early:
            futures[2].add_done_callback(called.append)
        assert set(as_completed(futures)) == set(futures) and all(
            it.done() and not it.running() for it in futures
        )
        assert "raised RunError" in repr(futures[1]) and not hasattr(futures[0], "_absent")
    assert called == [futures[2]]
