"""A lane for a batch, in which a sample's failure is its own."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpuflow import ops
from gpuflow.backends.protocol import Slot
from gpuflow.data.record import singly
from gpuflow.errors import GpuflowError, InputError, OutOfMemoryError, RunError, notice
from gpuflow.runtime.lanes.protocol import Interrupted
from gpuflow.runtime.lanes.slots import LaneContext, SlotLane
from gpuflow.runtime.lanes.staging import Saved, Stager
from gpuflow.runtime.results import Piece
from gpuflow.tensor import Array

#: Up to so many suspects are run singly. More are run in so many parts, and those that fail are split again.
_PARTS = 64
_STATEFUL = ", in a batch that writes state; so all of that batch fails"
_TOGETHER = (
    "it fails for no one sample, but for the batch or the zeros that pad it; "
    "with 'across_samples', the samples cannot be run apart"
)


class _Verdict(NamedTuple):
    """Of one run of a batch."""

    fetched: dict[str, Any]
    #: By row.
    failed: dict[int, RunError]
    #: A failure of any of the other rows, or of the padding.
    unknown: GpuflowError | None = None
    #: The results of the other rows do not count.
    void: bool = False


class _Trial(NamedTuple):
    #: Among the rows of the whole batch.
    rows: Array
    #: The padding is copies of the first of them, not zeros.
    copies: bool = False
    #: What the same rows failed with when it was the other.
    before: GpuflowError | None = None
    #: They are all that are left of a batch that mixes samples, and so may not be parted.
    together: bool = False


@dataclass
class _Search:
    """It outlasts an interrupt, after which `collect` is called again."""

    saved: Saved
    outcomes: list[Any]
    trials: list[_Trial] = field(default_factory=list)
    running: bool = False
    #: Samples that mix have been run apart, which shows who fails, but gives the rest wrong results.
    parted: bool = False


class BatchLane(SlotLane):
    """Where a check cannot tell the row, or the others have felt the failure, samples are run again."""

    def __init__(self, context: LaneContext, slot: Slot) -> None:
        super().__init__(context, slot)
        program = self._program
        self._stateful, self._rows = bool(program.written_state), program.rows
        touched = {use.region.buffer for op in program.ops for use in op.uses if use.access.writes}
        in_place = (
            program.endpoints[name].region.buffer for name in program.fed if name not in slot.uploaded
        )
        self._spoils_inputs = not touched.isdisjoint(in_place)
        self._saved: Saved | None = None
        self._search: _Search | None = None
        self._settled: list[Piece] | None = None
        self._restager: Stager | None = None

    def launch(self, rows: int, alone: bool) -> None:
        self._search = self._settled = None
        self._saved = self._stager.save(rows) if self._spoils_inputs else None
        if rows < self._rows or self._program.batch_count:
            self._stager.finish_batch(rows)
        with self._context.launching:
            self.slot.submit(self._stager.loans_in(rows) if self._loans else (), alone)
        if self._context.launched:
            self._context.launched(rows)
        if self._context.settles_at_launch:
            self._settled = self._settle(rows, None)

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        if failure and self._context.settles_at_launch:
            self._search = None
        if (pieces := self._settled) is None:
            self._settled = pieces = self._settle(rows, failure)
        if self._loans:
            self._loans.clear()
        self._search = self._saved = self._settled = None
        return pieces

    def _settle(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        if not self._search:
            fetched = self._fetch(failure)
            if type(fetched) is dict and not self._program.failures:
                return self._unpacker.rows(fetched, 0, rows)
            verdict = self._judge(rows, fetched)
            if not (verdict.unknown or verdict.void):
                return self._pieces(verdict, rows)
            if not self._may_run_again(verdict):
                return self._all_failed(verdict, rows)
            search = _Search(self._saved or self._stager.save(rows), [None] * rows)
            search.trials = self._conclude(search, _Trial(np.arange(rows)), verdict)
            self._search = search
        search = self._search
        while search.trials or search.parted:
            if not search.trials:
                passed = np.flatnonzero([not isinstance(it, Exception) for it in search.outcomes])
                search.trials, search.parted = [_Trial(passed, together=True)] * bool(passed.size), False
                continue
            verdict = self._run(search, trial := search.trials[-1])
            search.trials[-1:] = self._conclude(search, trial, verdict)
        return search.outcomes

    def _judge(self, rows: int, fetched: dict[str, Any] | GpuflowError) -> _Verdict:
        if isinstance(fetched, GpuflowError):
            return _Verdict({}, {}, fetched)
        failed: dict[int, RunError] = {}
        if not (self._program.failures and (flags := fetched[ops.FAILURES]).any()):
            return _Verdict(fetched, failed)
        unknown = self._unpacker.failure(flags)
        for number, check in enumerate(self._program.failures):
            if check.fatal and flags[number]:  # the samples that have failed so far may be its cause
                return _Verdict(fetched, failed, None if failed else unknown, void=True)
            own = flags[check.samples_at : check.samples_at + rows * bool(check.samples_at)]
            for row in own.nonzero()[0].tolist():
                failed.setdefault(row, check.error(own[row]))
            if check.holds_back and own.any():
                return _Verdict(fetched, failed, void=True)
        return _Verdict(fetched, failed, void=bool(failed) and self._program.crosses_samples)

    def _pieces(self, verdict: _Verdict, rows: int) -> list[Piece]:
        pieces: list[Piece] = []
        start = 0
        if self._program.exhaustions:
            self._unpacker.count_exhausted(verdict.fetched[ops.FAILURES], rows - len(verdict.failed))
        for row in sorted(verdict.failed):
            pieces += (*self._unpacker.rows(verdict.fetched, start, row), verdict.failed[row])
            start = row + 1
        return pieces + self._unpacker.rows(verdict.fetched, start, rows)

    def _may_run_again(self, verdict: _Verdict) -> bool:
        error = verdict.unknown
        if self._stateful:
            unwritten = not any(it.spoils_state for it in verdict.failed.values())
            return self._context.settles_at_launch and unwritten and not error
        if self._context.fault or isinstance(error, OutOfMemoryError | Interrupted):
            return False
        return self._program.rows > 1 and isinstance(error, RunError | InputError | None)

    def _all_failed(self, verdict: _Verdict, rows: int) -> list[Piece]:
        error = verdict.unknown
        is_impersonal = self._context.fault or isinstance(error, OutOfMemoryError | Interrupted)
        if self._stateful and rows > 1 and not is_impersonal:
            if error:
                error = self._unexplained(error, f"it failed for a sample that cannot be told{_STATEFUL}")
            else:
                error = RunError(
                    f"another sample failed it{_STATEFUL}", next(iter(verdict.failed.values())).location
                )
            error.spoils_state = True
        assert error or len(verdict.failed) == rows
        return [verdict.failed.get(row) or error for row in range(rows)]  # type: ignore[misc]

    def _unexplained(self, error: GpuflowError, problem: str) -> RunError:
        """The error's own message may show the values of any sample, so only the program's log gets it."""
        notice(str(error))
        return RunError(problem, error.location)

    def _conclude(self, search: _Search, trial: _Trial, verdict: _Verdict) -> list[_Trial]:
        """Notes the outcomes that are known now. Gives what to run for the rest, the first of it last."""
        rows, error = trial.rows, verdict.unknown
        search.parted |= bool(error) and not trial.together and self._program.mixes_samples
        if not (error or verdict.void):
            self._context.padding_fails |= bool(trial.copies and trial.before)
            pieces = self._pieces(verdict, len(rows))
        elif not self._may_run_again(verdict):
            pieces = self._all_failed(verdict, len(rows))
        elif not error:
            for row, own in verdict.failed.items():
                search.outcomes[rows[row]] = own
            rest = np.delete(rows, list(verdict.failed))
            return [_Trial(rest, together=trial.together)] * bool(rest.size)
        elif trial.together:
            pieces = [self._unexplained(error, _TOGETHER) if len(rows) > 1 else error] * len(rows)
        elif (
            len(rows) < self._program.rows
            and not trial.before
            and (len(rows) == 1 or self._context.padding_fails)
        ):
            return [_Trial(rows, True, error)]
        elif len(rows) > 1:
            return [_Trial(it) for it in reversed(np.array_split(rows, min(len(rows), _PARTS)))]
        else:  # a function's own error may have been about the zeros, and a check's about the copies
            pieces = [trial.before if trial.before and not error.__cause__ else error]
        for row, outcome in zip(rows.tolist(), singly(pieces), strict=True):
            search.outcomes[row] = outcome
        return []

    def _run(self, search: _Search, trial: _Trial) -> _Verdict:
        context, rows, failure = self._context, len(trial.rows), None
        with context.launching:
            if search.running:
                context.recover(self.slot, Interrupted("the item was interrupted"))
            # Another thread may be filling another lane, with the usual copier.
            stager = self._restager = self._restager or self._new_stager(context.spare_copier)
            padding = self._program.rows - rows if trial.copies else 0
            stager.restore(search.saved, np.append(trial.rows, trial.rows[:1].repeat(padding)))
            stager.finish_batch(rows, padding)
            search.running = True
            try:
                self.slot.submit(stager.loans_in(rows + padding), False)
            except GpuflowError as error:
                failure = error
            verdict = self._judge(rows, self._fetch(failure))
            search.running = False
            stager.loans.clear()
        return verdict
