"""Seeded, random uses of one executor, against a model that is a list of the items that have run."""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest

import gpuflow
from tests.serving.support import FAILING, ledger, number_of

SEEDS = int(os.environ.get("GPUFLOW_TEST_SEEDS", 30))


class Client:
    """One thread's, or one stream's, items. They must run in this order, each at most once."""

    def __init__(self, world, seed):
        self.world, self.random = world, random.Random(seed)
        self.numbers, self.futures = [], []
        self.refilled = np.empty(world.n, np.uint32)
        world.clients.append(self)

    def item(self):
        number = next(self.world.numbers)
        array = self.random.choice([self.refilled, self.refilled, None])
        if array is None:
            array = gpuflow.pinned_empty(self.world.n, np.uint32)
        array[:] = number
        self.numbers.append(number)
        return number, {"x": array}

    def got(self, number, result):
        assert number_of(result) == number
        self.world.places[number] = int(result["about"][0])

    def run(self):
        number, item = self.item()
        self.got(number, self.world.executor.run(item))

    def submit(self):
        for _ in range(self.random.randint(1, 9)):
            number, item = self.item()
            try:
                self.futures.append((number, self.world.executor.submit(item, self.random.random() < 0.8)))
            except gpuflow.BusyError:
                self.world.refused.add(number)

    def arun(self):
        number, item = self.item()
        self.got(number, asyncio.run(self.world.executor.arun(item)))

    def bad_input(self):
        assert isinstance(self.world.executor.submit({"x": [1, 2]}).exception(), gpuflow.InputError)

    def fail_on_the_device(self):
        if self.world.guarded:
            with pytest.raises(gpuflow.RunError, match="unlucky"):
                self.world.executor.run({"x": np.full(self.world.n, FAILING, np.uint32)})

    def collect(self):
        while self.futures:
            self.got(self.futures[-1][0], self.futures[-1][1].result(100))
            self.futures.pop()

    def stream(self):
        for _ in self.open_stream(self.random.randint(0, 12)):
            pass

    def open_stream(self, length):
        own, given = Client(self.world, self.random.random()), []

        def source():
            for _ in range(length):
                number, item = own.item() if own.random.random() < 0.9 else (None, {"z": 0})
                given.append(number)
                yield item

        outcomes = self.world.executor.stream(source(), live=self.random.random() < 0.4, errors="return")
        for position, outcome in zip(range(length), outcomes, strict=True):
            if given[position] is None:
                assert isinstance(outcome, gpuflow.InputError)
            else:
                own.got(given[position], outcome)
            yield

    def act(self):
        acts = [self.run, self.submit, self.stream, self.collect, self.bad_input, self.fail_on_the_device]
        self.random.choice(acts)()


class World:
    def __init__(self, backend, seed):
        self.random = chooser = random.Random(seed)
        self.n, self.guarded = chooser.choice([8, 20_000]), chooser.random() < 0.3
        pipeline = ledger(chooser.choice([None, 3]), self.n, self.guarded, 30_000 * (backend == "cuda"))
        settings = {"in_flight": chooser.choice([None, 1, 2, 4]), "max_wait": chooser.choice([0, 0, 0.002])}
        self.shuffled = backend == "cpu" and seed % 4 == 1
        varied = {"shuffle": seed} if self.shuffled else {"graph": seed % 3 > 0}
        self.executor = pipeline.compile(backend, **settings, **varied)
        self.numbers, self.clients = itertools.count(1), []
        #: The model: where each item that gave a result stands in the ledger, and the items that never may.
        self.places, self.refused = {}, set()
        self.entries, self.paused, self.threads, self.errors = [], [], [], []
        self.closing = False
        self.main = Client(self, seed)

    def start_a_thread(self):
        def work(client):
            try:
                for _ in range(8):
                    client.random.choice([client.act, client.act, client.act, client.arun])()
            except BaseException as error:
                if not (self.closing and isinstance(error, gpuflow.UsageError)):
                    self.errors.append(error)

        self.threads.append(threading.Thread(target=work, args=(Client(self, self.random.random()),)))
        self.threads[-1].start()

    def pause_a_stream(self):
        self.paused.append(stream := self.main.open_stream(self.random.randint(2, 30)))
        next(stream)

    def resume_a_stream(self):
        if self.paused:
            list(itertools.islice(self.random.choice(self.paused), self.random.randint(1, 9)))

    def abandon_a_stream(self):
        if self.paused:
            cycle = [self.paused.pop()]
            if self.random.random() < 0.7:  # the collector then ends it, anywhere and on any thread
                cycle.append(cycle)
                gc.set_threshold(self.random.randint(20, 300), 1, 1000)

    def interrupt(self):
        if self.shuffled:  # any item's step may then be running on this thread
            return
        client = Client(self, self.random.random())
        with signalled(self.random, signal.default_int_handler):
            for _ in range(6):
                client.random.choice([client.run, client.submit, client.stream, client.collect])()

    def check(self):
        known = dict(self.places)
        entries = self.executor.read("ledger").tolist()
        assert entries[: len(self.entries)] == self.entries
        self.entries, where = entries, {number: place for place, number in enumerate(entries)}
        assert len(where) == len(entries) and not self.refused & where.keys() and FAILING not in where
        assert known.items() <= where.items()
        assert all(number in where for number, _ in self.main.futures)
        assert where.keys() <= {number for client in self.clients for number in client.numbers}
        for client in self.clients:
            places = [where[number] for number in client.numbers if number in where]
            assert places == sorted(places)

    def close(self):
        self.closing = True
        if self.random.random() < 0.5:
            with (
                contextlib.suppress(gpuflow.UsageError),
                signalled(self.random, lambda *_: self.executor.close()),
            ):
                for _ in range(50):
                    self.main.act()
        self.executor.close()
        for thread in self.threads:
            thread.join()
        for client in self.clients:
            assert all(future.done() for _, future in client.futures)
            client.collect()
        assert len(set(self.places.values())) == len(self.places)
        with pytest.raises(gpuflow.UsageError, match="closed"):
            self.main.run()


@contextlib.contextmanager
def signalled(chooser, handler):
    def strike(number, frame):
        if frame.f_code.co_filename != contextlib.__file__ and frame.f_code.co_name != "signalled":
            handler(number, frame)

    previous = signal.signal(signal.SIGALRM, strike)
    try:
        signal.setitimer(signal.ITIMER_REAL, chooser.uniform(0.00005, 0.003))
        yield
    except KeyboardInterrupt:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.fixture
def restless():
    interval, threshold = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
    gc.set_threshold(*threshold)


# The test's own generators are finalised too, and an interrupt may strike there.
@pytest.mark.filterwarnings("ignore:(?s).*KeyboardInterrupt:pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_mix_of_uses_matches_the_model(backend, seed, restless):
    world = World(backend, seed)
    steps = [world.start_a_thread, world.pause_a_stream, world.resume_a_stream, world.abandon_a_stream]
    steps += [world.check, *[world.interrupt, world.main.act] * 3]
    try:
        for _ in range(120):
            world.random.choice(steps)()
        world.check()
    finally:
        world.close()
    assert world.errors == [] and len(world.places) > 50
