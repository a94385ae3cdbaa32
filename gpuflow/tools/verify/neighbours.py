"""Under ``batch``: changes a sample's neighbours, and sees whether its results stay."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from gpuflow import ops
from gpuflow.data.record import Item
from gpuflow.data.values import Sample
from gpuflow.tensor import Array
from gpuflow.tools.verify.agreement import Agreement, Mismatch, reached
from gpuflow.tools.verify.findings import Finding
from gpuflow.tools.verify.probe import Probe, State, restore_state, save_state
from gpuflow.tools.verify.undefined import writer_of, writes


def _turned(array: Array) -> Array:
    """Other values that are as valid: an index stays one that the sample has."""
    return np.flip(array) if array.dtype.kind in "iub" else (np.flip(array) * 0.5).astype(array.dtype)


_CHANGES: tuple[Callable[[Array], Array], ...] = (np.zeros_like, _turned)
_KEPT_ALONE = 8


def find(probe: Probe, agreement: Agreement, items: Sequence[Item], state: State) -> list[Finding]:
    """``items`` are some samples, and ``state`` is that before them. The probe's own is left as it is."""
    if (program := probe.program).rows == 1:
        return []
    after = save_state(probe.machine)
    allowed = reached(
        program.ops,
        {
            use.region.buffer
            for op in program.written
            if op.across_samples
            for use in op.uses
            if use.access.writes
        },
    )
    by_state = reached(program.ops, set(program.written_state))
    buffers = {name: program.endpoints[name].region.buffer for name in program.outputs}
    own = [name for name, buffer in buffers.items() if buffer not in allowed]
    given = [probe.loaded(items[row % len(items)], row) for row in range(program.rows)]
    # Another bucket is another kernel of the model's, whose bits may differ.
    loosely = any(op.request.varying for op in program.find(ops.Infer))
    try:
        for change in _CHANGES if own else ():
            changed = [
                {name: Sample(np.asarray(change(it.array)), it.original_size) for name, it in item.items()}
                for item in given
            ]
            sides = given, changed
            alone = [probe.outcomes(side, state) for side in sides]
            for pattern in _patterns(program.rows):
                batch = [sides[side][row] for row, side in enumerate(pattern)]
                for row, got in enumerate(probe.outcomes(batch, state)):
                    # State is there for an earlier sample to reach a later one.
                    leads = len(set(pattern[: row + 1])) == 1
                    names = [name for name in own if leads or buffers[name] not in by_state]
                    expected = alone[pattern[row]][row]
                    if isinstance(got, Exception) or isinstance(expected, Exception):
                        continue
                    if wrong := agreement.mismatches([{it: got[it] for it in names}], [expected], loosely):
                        return [_explain(probe, state, (batch, sides[pattern[row]]), row, wrong[0])]
        return []
    finally:
        restore_state(probe.machine, after)


def _patterns(rows: int) -> Iterator[list[int]]:
    """Which rows are changed. Any two rows differ in some bit, so each is once changed without the other."""
    for bit in range((rows - 1).bit_length()):
        for side in (0, 1):
            yield [row >> bit & 1 ^ side for row in range(rows)]
    # A maximum over the batch may stay as it is until all the others have changed.
    for kept in range(0, rows, -(-rows // _KEPT_ALONE)):
        yield [int(row != kept) for row in range(rows)]


def _explain(
    probe: Probe,
    state: State,
    batches: Sequence[Sequence[Mapping[str, Sample]]],
    row: int,
    mismatch: Mismatch,
) -> Finding:
    """Blames the first op on the way to the output that leaves something else in the sample's row."""
    program = probe.program
    output = program.endpoints[mismatch.name].region
    culprit = writer_of(program, Mismatch(mismatch.name, ""))
    runs = (probe.run(batch, state, snapshots=writes, raising=False).snapshots for batch in batches)
    for (op, one), (_, other) in zip(*runs, strict=False):
        regions = (it for it in one if it in other and it.shape[:1] == (program.rows,))
        differing = {it.buffer for it in regions if one[it][row].tobytes() != other[it][row].tobytes()}
        if differing and output.buffer in reached(program.ops, differing):
            culprit = op
            break
    problem = (
        f"mixes the samples of a batch: '{mismatch.name}' of sample {row} changes with its neighbours "
        f"({mismatch.problem.removeprefix('in sample 0, ')}); keep each to its own row, or if it is meant, "
        "add 'across_samples: true' to the node"
    )
    if culprit:
        return Finding.of("mixes samples", culprit, problem)
    return Finding("mixes samples", None, f"a node {problem}", output.buffer.location)
