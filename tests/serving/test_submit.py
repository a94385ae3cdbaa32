import asyncio
import concurrent.futures
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuflow
from tests.serving.support import FAILING, HELD, batch_size, item, ledger, number_of, only_guarded

pytestmark = pytest.mark.usefixtures("no_rechecks")


@pytest.mark.parametrize("batch", [None, 4])
def test_items_run_in_the_order_given_whichever_way_they_come(backend, batch):
    with ledger(batch).compile(backend) as executor:
        futures = [executor.submit(item(number)) for number in range(50)]
        executor.run(item(50))
        futures.append(executor.submit(item(51)))
        list(executor.stream(map(item, range(52, 60))))
        futures.append(executor.submit(item(60)))
        assert executor.read("ledger").tolist() == list(range(61))
    assert [number_of(future.result(0)) for future in futures] == [*range(50), 51, 60]
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)


def test_full_slots_make_submit_wait_or_refuse(backend, gate):
    with ledger(guarded=True).compile(backend, in_flight=3) as executor:
        futures = [executor.submit(item(number), block=False) for number in (HELD, 1, 2)]
        with pytest.raises(gpuflow.BusyError, match="every slot is full"):
            executor.submit(item(99), block=False)
        waiter = threading.Thread(target=lambda: futures.append(executor.submit(item(3))))
        waiter.start()
        waiter.join(0.2)
        assert waiter.is_alive() and not futures[0].cancel()
        gate.open.set()
        waiter.join()
        assert executor.read("ledger").tolist() == [HELD, 1, 2, 3]


def test_slots_that_a_paused_stream_has_finished_with_are_not_full(backend):
    with ledger().compile(backend, in_flight=2) as executor:
        next(stream := executor.stream(map(item, range(9))))
        futures = []
        while len(futures) < 5:
            try:
                futures.append(executor.submit(item(100), block=False))
            except gpuflow.BusyError:
                time.sleep(0.001)
        assert list(map(number_of, stream)) == list(range(1, 9))


def test_a_future_resolves_while_a_later_item_is_stuck(backend, gate):
    with ledger(guarded=True).compile(backend, in_flight=3) as executor:
        first, stuck = executor.submit(item(1)), executor.submit(item(HELD))
        assert number_of(first.result(100)) == 1 and not stuck.done()
        gate.open.set()


def test_samples_share_the_batches_that_gather_while_one_runs(backend, gate):
    with ledger(4, guarded=True).compile(backend, in_flight=3) as executor:
        futures = [executor.submit(item(number)) for number in (HELD, 1, 2, 3, 4, 5, 6)]
        gate.open.set()
        assert [batch_size(future.result(100)) for future in futures] == [1, 4, 4, 4, 4, 2, 2]


def test_a_batch_waits_for_max_wait_unless_it_fills(backend):
    with ledger(4).compile(backend, max_wait=0.3) as executor:
        start = time.perf_counter()
        futures = [executor.submit(item(number)) for number in range(2)]
        assert [batch_size(future.result(100)) for future in futures] == [2, 2]
        assert time.perf_counter() - start >= 0.3
    with ledger(4).compile(backend, max_wait=math.inf) as executor:
        futures = [executor.submit(item(number)) for number in range(6)]
        assert [batch_size(future.result(100)) for future in futures[:4]] == [4] * 4
        assert not concurrent.futures.wait(futures[4:], 0.1).done
        assert batch_size(executor.run(item(6))) == 1
        futures.append(executor.submit(item(7)))
    assert [batch_size(future.result(0)) for future in futures[4:]] == [2, 2, 1]


@pytest.mark.parametrize("given", [-1, math.nan, "1", None, True])
def test_a_bad_max_wait(given):
    with pytest.raises(gpuflow.UsageError, match=r"max_wait .* is a number of seconds"):
        ledger().compile("cpu", max_wait=given)


def test_a_bad_input_fails_alone_and_a_failure_on_the_device_fails_its_batch(backend):
    with ledger(2, guarded=True).compile(backend, max_wait=math.inf) as executor:
        given = [item(0), item(1, n=3), item(2), item(3), item(FAILING), item(5), item(6)]
        futures = list(map(executor.submit, given))
        kinds = [type(future.exception(100)).__name__ for future in futures]
        assert kinds == ["NoneType", "InputError", "NoneType", "RunError", "RunError", "NoneType", "NoneType"]
        assert executor.read("ledger").tolist() == [0, 2, 5, 6]


def test_a_callback_may_submit_run_and_close(backend, gate):
    executor, ended = ledger(guarded=True).compile(backend, in_flight=1), threading.Event()

    def carry_on(future):
        executor.submit(item(2)), executor.submit(item(3)), executor.submit(item(4))
        executor.run(item(5))
        seen.extend(executor.read("ledger"))
        executor.close()
        ended.set()

    seen = []
    executor.submit(item(HELD)).add_done_callback(carry_on)
    gate.open.set()
    assert ended.wait(100) and seen == [HELD, 2, 3, 4, 5]


def test_a_stuck_callback_holds_back_submit_and_nothing_else(backend, gate):
    release = threading.Event()
    with ledger(guarded=True).compile(backend, in_flight=2) as executor:
        executor.submit(item(HELD)).add_done_callback(lambda _: release.wait(200))
        gate.open.set()
        futures = []
        flood = threading.Thread(target=lambda: futures.extend(executor.submit(item(1)) for _ in range(500)))
        flood.start()
        flood.join(0.5)
        assert number_of(executor.run(item(7))) == 7
        assert len(executor.read("ledger")) < 10
        release.set()
        flood.join()
    assert [number_of(future.result(0)) for future in futures] == [1] * 500


def test_many_threads_wait_on_futures_in_every_usual_way(backend, gate):
    with ledger(4, guarded=True).compile(backend, in_flight=4) as executor, ThreadPoolExecutor(20) as pool:
        futures = [executor.submit(item(number)) for number in (HELD, *range(1, 10))]
        waiters = [pool.submit(future.result) for future in futures * 2]
        with pytest.raises(TimeoutError):
            futures[0].result(0.05)
        assert "running" in repr(futures[0])
        gate.open.set()
        assert set(concurrent.futures.as_completed(futures, 100)) == set(futures)
        assert [number_of(waiter.result(100)) for waiter in waiters] == [HELD, *range(1, 10)] * 2


def test_arun_leaves_the_loop_free_keeps_the_order_and_can_be_cancelled(backend, gate):
    async def main():
        tasks = [asyncio.create_task(executor.arun(item(number))) for number in (HELD, *range(1, 20))]
        while not gate.reached.is_set():
            await asyncio.sleep(0.001)
        tasks.pop(10).cancel()
        await asyncio.sleep(0.01)
        gate.open.set()
        with pytest.raises(gpuflow.InputError):
            await executor.arun(item(1, n=3))
        return list(map(number_of, await asyncio.gather(*tasks)))

    with ledger(guarded=True).compile(backend, in_flight=2) as executor:
        assert (
            asyncio.run(main()) == executor.read("ledger").tolist() == [HELD, *range(1, 10), *range(11, 20)]
        )
    with pytest.raises(gpuflow.UsageError, match="closed"):
        asyncio.run(executor.arun(item(1)))


def test_closing_finishes_the_calls_of_arun_that_wait_for_a_slot(backend, gate):
    async def main():
        tasks = [asyncio.create_task(executor.arun(item(number))) for number in (HELD, *range(1, 9))]
        await asyncio.sleep(0)
        threading.Timer(0.1, gate.open.set).start()
        executor.close()
        return list(map(number_of, await asyncio.gather(*tasks)))

    executor = ledger(guarded=True).compile(backend, in_flight=1)
    assert asyncio.run(main()) == [HELD, *range(1, 9)]


def test_a_callback_that_waits_for_a_later_future_is_refused(backend, gate):
    def impatient(_):
        with pytest.raises(gpuflow.UsageError, match="cannot wait for a later future"):
            later.result()
        refused.append(True)

    refused = []
    with ledger(guarded=True).compile(backend, in_flight=2) as executor:
        executor.submit(item(HELD)).add_done_callback(impatient)
        later = executor.submit(item(1))
        gate.open.set()
    assert refused and number_of(later.result(0)) == 1


@pytest.mark.parametrize("device", [0, [0, 0]])
def test_a_node_that_uses_its_own_executor_is_refused(backend, device, gate):
    with only_guarded().compile(backend, device=device) as executor:
        for gate.action in (lambda: executor.run(item(1)), lambda: executor.submit(item(1)), executor.reset):
            for way in (executor.run, lambda given: executor.submit(given).result()):
                with pytest.raises(gpuflow.RunError, match="may only close the executor"):
                    way(item(HELD))
        assert executor.run(item(2))["x"][0] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [None, 4])
def test_gpu_arrays_are_ordered_behind_the_callers_own_stream(batch):
    torch = pytest.importorskip("torch")

    def late(number):
        x = torch.zeros(8, dtype=torch.int32, device="cuda")
        torch.cuda._sleep(5_000_000)
        return {"x": (x + number).view(torch.uint32)}

    async def main():
        return [await executor.arun(late(number)) for number in range(10, 15)]

    with ledger(batch).compile("cuda") as executor, torch.cuda.stream(torch.cuda.Stream()):
        results = [future.result() for future in [executor.submit(late(number)) for number in range(10)]]
        results += asyncio.run(main())
    np.testing.assert_array_equal(list(map(number_of, results)), range(15))
