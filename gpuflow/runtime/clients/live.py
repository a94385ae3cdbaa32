"""A live stream: a thread of its own reads the source, and each result is given as soon as it is ready."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from gpuflow.data.record import Item
from gpuflow.errors import InputError, UsageError
from gpuflow.runtime.clients.batcher import Batcher
from gpuflow.runtime.core.core import Core
from gpuflow.runtime.core.flight import Seat
from gpuflow.runtime.results import Outcome
from gpuflow.threads import RECHECK_SECONDS, sleep_on


class LiveStream:
    """The batcher starts the thread, which is not safe where Ctrl-C can strike."""

    def __init__(
        self, owner: object, core: Core, items: Iterator[Item], raising: bool, batcher: Batcher
    ) -> None:
        self._owner, self._core, self._items, self._starter = owner, core, items, batcher.intake
        self._reader = _Reader(core, raising, batcher)

    def results(self) -> Iterator[Outcome]:
        core, reader = self._core, self._reader
        preparer, stateful = core.lanes.preparer, bool(core.lanes.plan.program.written_state)
        try:
            self._starter.put(lambda: reader.start(self._items))
            while (receipt := self._next_receipt()) is not None:
                outcome = receipt if isinstance(receipt, Exception) else core.each(receipt[0])[receipt[1]]
                if isinstance(outcome, Exception) and (reader.raising or isinstance(outcome, UsageError)):
                    raise outcome
                reader.given.put(None)
                yield outcome
            if reader.problem:
                raise reader.problem
        finally:
            reader.stopped = True
            if stateful and preparer.has_borrowed:
                core.settle()

    def _next_receipt(self) -> Seat | Exception | None:
        receipts = self._reader.receipts
        while True:
            try:
                return receipts.get(timeout=RECHECK_SECONDS)
            except Empty:
                pass
            if receipts.empty():
                self._core.check()


class _Reader:
    def __init__(self, core: Core, raising: bool, batcher: Batcher) -> None:
        self._core, self.raising, self._batcher = core, raising, batcher
        #: For each item, where its result will be or why it has none. None ends them.
        self.receipts: SimpleQueue[Seat | Exception | None] = SimpleQueue()
        #: An entry for each that the caller has taken.
        self.given: SimpleQueue[None] = SimpleQueue()
        self.problem: BaseException | None = None
        self.stopped = self._refusals = False

    def start(self, items: Iterator[Item]) -> None:
        try:
            threading.Thread(target=self._run, args=(items,), name="gpuflow-source", daemon=True).start()
        except RuntimeError as error:
            self.problem = error
            self.receipts.put(None)

    def _run(self, items: Iterator[Item]) -> None:
        try:
            self._read(items)
        except BaseException as error:
            self.problem = error
        self._core.flush()
        self.receipts.put(None)

    def _read(self, items: Iterator[Item]) -> None:
        core, lanes, ahead = self._core, self._core.lanes, 0
        # While this thread runs a batch, it gathers no samples for the next.
        may_launch = lanes.launch_is_quick or not lanes.plan.program.batch
        for item in items:
            if self.stopped:
                return
            try:
                inputs = lanes.prepare(item)
            except Exception as error:
                self._refuse(error)
            else:
                if self._batcher.submitted:
                    self._batcher.await_submitted()
                try:
                    self.receipts.put(core.share(inputs, None, block=True, may_launch=may_launch))
                except InputError as error:
                    self._refuse(error)
            ahead += 1
            while ahead >= 2 * core.capacity and not self.stopped:
                core.check()
                if not (given := sleep_on(self.given)) and self._refusals:
                    core.flush()  # refused items may have used up the room for the rest of a batch
                ahead -= given
            if self.stopped:
                return

    def _refuse(self, error: Exception) -> None:
        if self.raising:
            raise error
        self._refusals = True
        self.receipts.put(error)
