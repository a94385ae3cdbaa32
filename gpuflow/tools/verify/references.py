"""Checks an item against ``expect``. A reference gets the state as it was before that item."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from gpuflow.data.record import Item
from gpuflow.errors import RunError
from gpuflow.ops import node_of
from gpuflow.runtime.expect import Expectations, item_values
from gpuflow.tensor import Array
from gpuflow.tools.verify.agreement import Results
from gpuflow.tools.verify.findings import Finding
from gpuflow.tools.verify.probe import Probe, State, restore_state, save_state
from gpuflow.tools.verify.undefined import last_writer


class References:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._program = program = probe.program
        self._expectations = Expectations(program)
        #: A file holds the state after the last item, and says nothing of the others.
        self._at_end = [name for name, it in program.expect.items() if name in program.final and it.file]
        self._each = [name for name in program.expect if name not in self._at_end]
        wanted = {other for name in self._each for other in self._expectations.wanted(name)}
        self._state_names = wanted - set(program.fed) - set(program.params)

    def check(self, samples: Sequence[Item], first: int, before: State, results: Results) -> list[Finding]:
        """``results`` came from the state ``before``. Leaves the probe's state as it found it."""
        if not self._each:
            return []
        probe, after = self._probe, save_state(self._probe.machine)
        findings: list[Finding] = []
        for row, item in enumerate(samples):
            sample = probe.loaded(item, row)
            restore_state(probe.machine, before)
            state = {name: probe.executor.read(name) for name in self._state_names}
            got = {**results[-1], **results[row]}
            if before and len(samples) > 1:  # a reference describes one sample, so each runs as its own batch
                got = dict(probe.run([sample], before).results[0])
                before = save_state(probe.machine)
            values = state | item_values(self._program, sample)
            if findings := self._failures(self._each, got, values, first + row):
                break
        restore_state(probe.machine, after)
        return findings

    def check_end(self) -> list[Finding]:
        return self._failures(self._at_end, {n: self._probe.executor.read(n) for n in self._at_end}, {}, 0)

    def _failures(
        self, names: Iterable[str], got: Mapping[str, Array], values: Mapping[str, Array], number: int
    ) -> list[Finding]:
        findings = []
        for name in names:
            try:
                self._expectations.check(name, got[name].copy(), lambda key: values[key].copy(), number)
            except RunError as error:
                if error.__cause__ and not isinstance(error.__cause__, AssertionError):
                    raise  # the reference itself is broken
                writer = last_writer(self._program, self._program.endpoints[name].region)
                node = node_of(writer) if writer else None
                message = error.message + (f"; '{node}' writes it last" if node else "")
                findings.append(Finding("expect", node, message, error.location))
        return findings
