"""A pipeline that keeps a ledger of the items that it has run."""

import functools
import threading
import time

import numpy as np

from tests.support import buffer, load

LEDGER_ROWS = 1 << 16
#: The ``call`` node fails on this item, and waits at the gate with any from ``HELD`` up.
FAILING, HELD = 4_000_000, 5_000_000
CODE = """
__global__ void echo(const unsigned* x, unsigned* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 4 * x[i];
}
__global__ void enter(const unsigned* x, const int* real, int n, int* length, unsigned* ledger, int* about) {
    int rows = real ? *real : 1, before = *length;
    for (long long start = clock64(); clock64() - start < DELAY;) {}
    for (int row = 0; row < rows; ++row) {
        ledger[before + row] = x[row * n + n - 1];
        about[2 * row] = before + row;
        about[2 * row + 1] = rows;
    }
    *length = before + rows;
}
"""


class Gate:
    def reset(self):
        self.reached, self.open, self.action = threading.Event(), threading.Event(), None


GATE = Gate()


def guard(x):
    if (x == FAILING).any():
        raise ValueError("unlucky")
    if x.max() >= HELD:
        GATE.reached.set()
        assert (GATE.action or functools.partial(GATE.open.wait, 200))()


@functools.cache
def ledger(batch=None, n=8, guarded=False, delay=0):
    """``y`` is ``4 * x``. ``about`` is the item's place among all that have run, and its batch's size."""
    rows, total = [batch] if batch else [], n * (batch or 1)
    code = {"code": CODE, "defines": {"DELAY": delay}}
    call = {"call": "guard", "function": f"{__name__}:guard", "args": ["x"]}
    arguments = ["x", "real" if batch else None, n, "length", "ledger", "about"]
    return load(
        buffer("x", [*rows, n]),
        buffer("y", [*rows, n]),
        buffer("about", [*rows, 2], "int32"),
        buffer("real", [], "int32"),
        buffer("length", [], "int32", init=0),
        buffer("ledger", [LEDGER_ROWS], init=0, count="length"),
        *[call] * guarded,
        {"kernel": "echo", **code, "threads": [total], "args": ["x", "y", total]},
        {"kernel": "enter", **code, "grid": 1, "block": 1, "args": arguments, "after": ["guard"] * guarded},
        inputs=["x"],
        outputs=["y", "about"],
        batch={"count": "real"} if batch else False,
    )


def only_guarded():
    """With no state, so that it can be spread over devices."""
    call = {"call": "guard", "function": f"{__name__}:guard", "args": ["x"]}
    return load(buffer("x"), call, inputs=["x"], outputs=["x"])


def item(number, n=8):
    return {"x": np.full(n, number, np.uint32)}


def number_of(result):
    """Of the item that it belongs to, which must be the same throughout."""
    assert (result["y"] == result["y"][0]).all()
    return int(result["y"][0]) // 4


def batch_size(result):
    return int(result["about"][1])


def eventually(condition):
    due = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < due
        time.sleep(0.002)
