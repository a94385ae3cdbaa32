"""A job's use of the pipeline's own data: where it may stand in for a source, and what it must give."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection

from gpuflow import ops
from gpuflow.data.record import singly
from gpuflow.errors import InputError, notice
from gpuflow.jobs.summary import Summary
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.expect import Expectations, item_values
from gpuflow.runtime.inputs import Defaults
from gpuflow.tensor import Array


def require_defaults(program: ops.Program, given: Collection[str]) -> None:
    Defaults(program).require(left := [name for name in program.inputs if name not in given])
    for name in left if given else ():
        if (buffer := program.endpoints[name].region.buffer).is_random:
            raise InputError(
                f"the input '{name}' would be random numbers, beside real data for '{next(iter(given))}'; "
                f"give it data too (-i {name}=FILE), or if noise is meant, take it out of 'inputs'",
                buffer.location,
            )


def check_default_data(executor: Executor, summary: Summary) -> None:
    """References describe one item on the initial state. Each row of a batch has default data of its own."""
    program = executor.plan.program
    stateful = bool(program.written_state)

    def lookup(row: int, name: str) -> Array:
        if name not in program.fed:
            return executor.read(name)
        return item_values(program, {each: executor.defaults.sample(each, row) for each in program.taken})[
            name
        ]

    if program.expect and stateful:
        executor.reset()
    expectations = Expectations(program)
    for name in program.expect:
        if name in program.final and summary.items > 1 and stateful:
            notice(f"'{name}' depends on all the items, so it is not checked; gpuflow verify does that")
            continue
        first = itertools.islice(singly(summary.kept), 1 if stateful else program.rows)
        results = [summary.final] if name in program.final else first
        for row, result in enumerate(results):
            expectations.check(name, result[name], functools.partial(lookup, row), row)
        summary.checked.append(name)
