"""How large a pipeline may be. Each is far above real use, and keeps a bad file from hanging a machine.

Loops are counted before anything is built. Expressions, filled-in text and loops over a buffer's size are
held to their limits when they are reached.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

from gpuflow.errors import SpecError

FILE_BYTES = 8 * 2**20
#: Of a file, counted as lines and commas, which needs no parsing; and of a list that an expression makes.
VALUES = 500_000
NESTING = 64
#: The body of a loop with ``swap`` is built twice.
NESTED_SWAPS = 4
BUCKETS = 32
#: Where two params have buckets, each pair of values is compiled.
BUCKET_PLANS = 128
#: How often the nodes are gone through again, because a later one has changed the type of an earlier name.
REVISIONS = 32
#: Values that aliases repeat, in all.
ALIASED_VALUES = 1_000_000
#: After ``for`` is unrolled, counting those that ``when`` leaves out.
NODES = 50_000
TOO_MANY_NODES = f"a pipeline is limited to {NODES:,} nodes after unrolling; 'repeat' loops without unrolling"
EXPRESSION_CHARACTERS = 2_000
EXPRESSION_DEPTH = 100
#: Of one text in which ``{EXPR}`` is replaced.
FILLED_CHARACTERS = 10_000
INTEGER_BITS = 128
#: Of ``round``, on either side of the point.
DECIMALS = 38
AXES = 16
BUFFER_BYTES = 2**48
BATCH_ROWS = 2**20
#: Of one ``compute`` node. Each of its statements is limited as an expression is.
COMPUTE_CHARACTERS = 100_000
#: Of a value in a statement, stored or not. A grid has room for that many.
VALUE_ELEMENTS = 2**36
#: Of a list that a statement writes out or computes.
LIST_ITEMS = 2_000

Work: TypeAlias = Literal[
    "nodes", "passes", "values", "characters", "loop text", "filled text", "statements", "statement text"
]
#: For each kind of work, how much of it there may be after unrolling, and what messages call it.
_TOTALS: dict[Work, tuple[int, str]] = {
    "nodes": (NODES, "nodes"),
    "passes": (150_000, "loops and passes"),
    "values": (2_000_000, "values in its nodes (copy items, arguments and so on)"),
    "characters": (200_000_000, "characters in its nodes"),
    "loop text": (1_000_000, "characters in the heads of its loops"),
    "filled text": (20_000_000, "characters of text with {...} filled in"),
    "statements": (5_000, "compute statements"),
    "statement text": (500_000, "characters in compute statements"),
}


class Excess(SpecError):
    """The pipeline is past a limit."""


class Tally:
    """The work of unrolling so far."""

    def __init__(self) -> None:
        self._done = dict.fromkeys(_TOTALS, 0)
        #: The identities of the loops that a count ahead had to leave out.
        self.uncounted: set[int] = set()

    def copy(self) -> Tally:
        other = Tally()
        other._done.update(self._done)
        return other

    def add(self, work: Work, amount: int) -> None:
        most, what = _TOTALS[work]
        self._done[work] += amount
        if self._done[work] > most:
            raise Excess(
                f"a pipeline is limited to {most:,} {what} after unrolling; 'repeat' loops without unrolling"
            )
