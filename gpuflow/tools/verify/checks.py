"""Takes the items through every check, and stops at the first that fails one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from gpuflow.data.record import Item
from gpuflow.runtime.executor import Executor
from gpuflow.tools.verify import neighbours, overreach, undefined
from gpuflow.tools.verify.agreement import Agreement, Results
from gpuflow.tools.verify.findings import Finding
from gpuflow.tools.verify.probe import (
    OTHER_POISONS,
    USUAL_POISON,
    Probe,
    State,
    read_written_state,
    save_state,
)
from gpuflow.tools.verify.references import References
from gpuflow.tools.verify.schedule import explain_schedule
from gpuflow.tools.workload import Workload

T = TypeVar("T")
#: How often single or default data is run, so that every slot is used again and again.
_REPEATS = 16
#: The optimised run takes this many items back to back, or fewer if they are large.
_BURST_ITEMS = 64
_BURST_BYTES = 2**29


@dataclass
class Report:
    description: str
    #: How many items passed; with findings, the number of the one that did not (of a batch, its first).
    items: int = 0
    findings: list[Finding] = field(default_factory=list)
    expected: tuple[str, ...] = ()
    #: The results that were held to a tolerance, since they may vary from run to run.
    inexact: tuple[str, ...] = ()


def verify(workload: Workload, progress: Callable[[int], None] = lambda done: None) -> Report:
    """On default data, every bucket that has such; on other data, the last, which holds all of it."""
    report = _verify(workload, progress)
    for number, program in enumerate(() if workload.sources else workload.whole.each_bucket[:-1]):
        if not report.findings and all(program.endpoints[it].region.buffer.init for it in program.inputs):
            before, report = report.items, _verify(replace(workload, bucket=number), progress)
            report.items += 0 if report.findings else before
            where = " and ".join(f"{it} is {program.params[it]}" for it in program.bucket_values)
            report.findings = [replace(it, message=f"where {where}: {it.message}") for it in report.findings]
    return report


def _verify(workload: Workload, progress: Callable[[int], None]) -> Report:
    program, options = workload.as_run
    batch = program.rows
    with (
        workload.once(_REPEATS * batch) as samples,
        contextlib.closing(Probe(workload, program)) as probe,
        contextlib.ExitStack() as later,
    ):
        report = Report(probe.executor.description, expected=tuple(program.expect))
        serial, optimised = _Serial(probe), None
        ports = (program.endpoints[name].region for name in (*program.inputs, *program.outputs))
        burst = min(max(_BURST_BYTES // (1 + sum(region.nbytes for region in ports)), 8), _BURST_ITEMS)
        for items in _groups(_groups(samples, batch), burst):
            start, before, expected = report.items, save_state(probe.machine), []
            for item in items:
                results, report.findings = serial.check(item, report.items)
                if report.findings:
                    return report
                expected.append(results)
                report.items += len(item)
                progress(report.items)

            if not start and (found := neighbours.find(probe, serial.agreement, items[0], before)):
                report.findings, report.items = found, start
                return report

            # Only now: on the CPU, a kernel that writes out of bounds would damage an unguarded process.
            optimised = optimised or later.enter_context(
                Executor(workload.machine(program, options, shuffle=0))
            )
            got = list(_groups(optimised.stream(itertools.chain.from_iterable(items)), batch))
            got[-1][-1] |= read_written_state(optimised)
            for position, (own, other) in enumerate(zip(got, expected, strict=True)):
                if wrong := serial.agreement.mismatches(own, other):
                    context = workload, optimised.plan, probe, serial.agreement
                    report.findings = [explain_schedule(*context, items, before, wrong[0])]
                    report.items = start + position * batch
                    return report
            if found := overreach.find(probe, serial.agreement, items[0], before, expected[0]):
                report.findings, report.items = found, start
                return report
        report.findings = serial.references.check_end()
        names = (*program.outputs, *program.final)
        report.inexact = tuple(name for name in names if not serial.agreement.is_exact(name))
        return report


def _groups(things: Iterator[T], size: int) -> Iterator[list[T]]:
    while group := list(itertools.islice(things, size)):
        yield group


class _Serial:
    """The checks that need only the serial machine."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.agreement = Agreement(probe.program)
        self.references = References(probe)
        self._last: tuple[Sequence[Item], Results] = (), ()
        # A file may expect something else of each item.
        self._repeatable = not probe.program.written_state and not any(
            expectation.file for expectation in probe.program.expect.values()
        )

    def check(self, samples: Sequence[Item], number: int) -> tuple[Results, list[Finding]]:
        if self._repeatable and _same(samples, self._last[0]):
            return self._last[1], []
        probe, state = self._probe, save_state(self._probe.machine)
        # The milder poison goes first: as an index, the other one may crash the device.
        usual = probe.run(samples, state, watch=True)
        if usual.strays:
            return (), usual.strays
        findings: list[Finding] = []
        for poison in OTHER_POISONS:
            probe.poisons = USUAL_POISON, poison
            other = probe.run(samples, state, probe.areas, watch=poison == OTHER_POISONS[0])
            if other.strays:
                return (), other.strays
            if findings := self._undefined(samples, state, usual.results, other.results):
                break
        else:  # a copy that overruns both of its buffers puts one poison over the same poison
            if strays := probe.run(samples, state, watch=True, noise=True).strays:
                return (), strays
        findings += self.references.check(samples, number, state, usual.results)
        self._last = samples, usual.results
        return usual.results, findings

    def _undefined(
        self, samples: Sequence[Item], state: State, usual: Results, other: Results
    ) -> list[Finding]:
        """Two poisons gave ``usual`` and ``other``. Whether the poison is the cause takes a third run."""
        probe, agreement = self._probe, self.agreement
        if not agreement.mismatches(other, usual):
            return []
        again = probe.run(samples, state).results
        agreement.varying.update(mismatch.name for mismatch in agreement.mismatches(again, usual))
        if wrong := agreement.mismatches(again, usual):
            return [undefined.explain_variation(probe, agreement, samples, state, wrong[0])]
        if wrong := agreement.mismatches(other, usual):
            return [undefined.explain_poison(probe, agreement, samples, state, usual, wrong[0])]
        return []


def _same(first: Sequence[Item], second: Sequence[Item]) -> bool:
    """Repeated data is the very same object each time."""
    return len(first) == len(second) and all(
        one.keys() == other.keys() and all(one[name] is other[name] for name in one)
        for one, other in zip(first, second, strict=True)
    )
