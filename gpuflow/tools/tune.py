"""``gpuflow tune``: changes one thing at a time, and keeps a change that is right and clearly faster."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gpuflow import ops
from gpuflow.data.record import Item
from gpuflow.driver.api import CudaError
from gpuflow.errors import GpuflowError, RunError
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.tuned import Settings
from gpuflow.tools import candidates, pace
from gpuflow.tools.verify.agreement import Agreement, Results
from gpuflow.tools.verify.probe import Probe, read_written_state, save_state
from gpuflow.tools.workload import Workload

_ROUNDS = 7
#: A smaller gain is not worth a setting, however steady.
_LEAST_GAIN = 1.03
_CHECKED_ITEMS = 3
#: For another engine: the relative error of a float result, and the share of integers that may differ.
_MOST_ERROR, _MOST_CHANGED = 0.01, 0.05


class Trial(NamedTuple):
    change: str
    outcome: Literal["kept", "not clearly faster", "rejected"]
    #: Its rate over that of the best settings so far; or why it was rejected.
    ratio: float | None = None
    reason: str | None = None


@dataclass
class Outcome:
    description: str
    settings: Settings
    default_rate: float
    rate: float
    trials: list[Trial] = field(default_factory=list)


def beats(rates: Sequence[float], others: Sequence[float]) -> bool:
    """Whether the gain is above the noise: but for one outlier on each side, every round was faster."""
    clear = sorted(rates)[1] > sorted(others)[-2]
    return clear and statistics.median(rates) > _LEAST_GAIN * statistics.median(others)


def tune(
    workload: Workload, seconds: float = 0.5, tell: Callable[[Trial], None] = lambda trial: None
) -> Outcome:
    """``seconds`` is the time for which each candidate runs. An existing ``.tuned.json`` plays no part."""
    with workload.endless() as items, contextlib.closing(_Search(workload, items, seconds)) as search:
        changes = itertools.chain(
            candidates.for_models(workload, lambda: search.settings),
            candidates.for_kernels(workload.program, lambda: search.settings),
            candidates.for_schedule(workload, lambda: search.settings, lambda: search.best.plan),
        )
        trials = []
        for change, settings in changes:
            trials.append(search.attempt(change, settings))
            tell(trials[-1])
        return Outcome(search.best.description, *search.confirm(), trials)


class _Search:
    def __init__(self, workload: Workload, items: Iterator[Item], seconds: float) -> None:
        self._workload, self._items, self._seconds = workload, items, seconds
        program = workload.program
        self._checked = [list(itertools.islice(items, program.rows)) for _ in range(_CHECKED_ITEMS)]
        self._agreement = Agreement(program)
        self._expected, problem = self._guarded(program)
        if problem := problem or self._wrong(self._guarded(program, other_poison=True)[0], self._expected):
            raise RunError(f"the pipeline as written cannot be tuned, since {problem}; run gpuflow verify")
        self.settings, self._as_written = Settings(), self._expected
        self.best = Executor(workload.machine(program, workload.options))
        pace.warm_up(self.best, items, seconds / 2)

    def close(self) -> None:
        self.best.close()

    def attempt(self, change: str, settings: Settings) -> Trial:
        with contextlib.ExitStack() as stack:
            try:
                program, expected = self.best.plan.program, self._expected
                if settings.tuning() != self.settings.tuning():
                    program = self._workload.pipeline.lower(program.target, settings.tuning())
                    results, problem = self._guarded(program)
                    if not problem and settings.models != self.settings.models:
                        problem, expected = _too_far(results, self._as_written), results
                    if problem := problem or self._wrong(results, expected):
                        return Trial(change, "rejected", reason=problem)
                machine = self._workload.machine(program, settings.under(self._workload.options))
                executor = stack.enter_context(Executor(machine))
                if problem := self._wrong(self._as_scheduled(executor), expected):
                    return Trial(change, "rejected", reason=problem)
                rates, others = self._race(executor, self.best, give_up=True)
            except GpuflowError as error:
                if isinstance(error, CudaError) and error.fatal:
                    problem = (
                        f"trying {change} made the GPU unusable for this process, so take it out of 'tune'"
                    )
                    raise RunError(f"{problem}: {error.message}", error.location) from None
                return Trial(change, "rejected", reason=error.message.partition("\n")[0])
            ratio = statistics.median(rates) / statistics.median(others)
            if len(rates) < _ROUNDS or not beats(rates, others):
                return Trial(change, "not clearly faster", ratio)
            stack.pop_all()
            self.best.close()
            self.best, self.settings, self._expected = executor, settings, expected
            return Trial(change, "kept", ratio)

    def confirm(self) -> tuple[Settings, float, float]:
        """Among many trials one may win by luck, so the winner meets the default once more."""
        if self.settings == Settings():
            rate = pace.run_for(self.best, self._items, self._seconds).rate
            return self.settings, rate, rate
        with Executor(self._workload.machine(self._workload.program, self._workload.options)) as default:
            defaults, rates = self._race(default, self.best)
        before = statistics.median(defaults)
        if beats(rates, defaults):
            return self.settings, before, statistics.median(rates)
        return Settings(), before, before

    def _race(
        self, first: Executor, second: Executor, give_up: bool = False
    ) -> tuple[list[float], list[float]]:
        """They take turns, so that a drift in clocks or load touches both."""
        length, count = self._seconds / _ROUNDS, self._workload.items
        pace.warm_up(first, self._items, length)
        rates: list[float] = []
        others: list[float] = []
        while len(rates) < _ROUNDS:
            for executor, own in ((first, rates), (second, others)):
                if executor.plan.program.written_state:
                    executor.reset()
                own.append(pace.run_for(executor, self._items, length, count).rate)
            if give_up and len(rates) > 1 and sorted(rates)[1] <= sorted(others)[-2]:
                break  # more rounds cannot make it win
        return rates, others

    def _guarded(self, program: ops.Program, other_poison: bool = False) -> tuple[list[Results], str | None]:
        """Serially and between guards, so that a bad candidate harms nothing."""
        results = []
        with contextlib.closing(Probe(self._workload, program)) as probe:
            for samples in self._checked:
                run = probe.run(samples, save_state(probe.machine), probe.areas * other_poison, watch=True)
                if run.strays:
                    return [], run.strays[0].message.partition("; check")[0]
                results.append(run.results)
        return results, None

    def _as_scheduled(self, executor: Executor) -> list[Results]:
        flat = list(executor.stream(itertools.chain.from_iterable(self._checked)))
        flat[-1] |= read_written_state(executor)
        batch = len(self._checked[0])
        return [flat[start : start + batch] for start in range(0, len(flat), batch)]

    def _wrong(self, results: list[Results], wanted: list[Results]) -> str | None:
        for got, expected in zip(results, wanted, strict=False):
            for mismatch in self._agreement.mismatches(got, expected, loosely=True):
                return f"'{mismatch.name}' changes: {mismatch.problem}"
        return None


def _too_far(results: list[Results], wanted: list[Results]) -> str | None:
    """Engines round differently, so their results are judged as a whole."""
    rows, others = (list(itertools.chain.from_iterable(it)) for it in (results, wanted))
    for name in others[0]:
        got, expected = (np.concatenate([np.ravel(row[name]) for row in it]) for it in (rows, others))
        if got.shape != expected.shape:
            return f"'{name}' changes its length"
        if got.dtype.kind in "iub":
            if (share := np.count_nonzero(got != expected) / max(got.size, 1)) > _MOST_CHANGED:
                return f"{share:.0%} of '{name}' changes"
            continue
        got, expected, finite = got.astype(complex), expected.astype(complex), np.isfinite(expected)
        error, size = np.linalg.norm(got[finite] - expected[finite]), np.linalg.norm(expected[finite])
        if not error <= _MOST_ERROR * size:
            return f"'{name}' changes by more than {_MOST_ERROR:.0%}"
    return None
