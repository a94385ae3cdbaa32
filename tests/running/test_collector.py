"""A collection runs finalisers, and so other threads, in the middle of anything."""

import ast
import contextlib
import gc
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpuflow import garbage, syntax
from gpuflow.data.arrays import load_array
from tests.data.support import assert_same, port, ramp
from tests.support import buffer, load


@contextlib.contextmanager
def parsing_in_every_collection():
    """As another thread may. On Python 3.11, that can break the syntax tree that is being built."""
    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda phase, facts: ast.parse("1"))
    gc.set_threshold(3)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


def test_a_header_is_read_while_others_parse(tmp_path):
    np.save(path := str(tmp_path / "a.npy"), ramp(2, 3))
    load_array(path, port([2, 3]))  # its imports
    with parsing_in_every_collection():
        array = load_array(path, port([2, 3]))
    assert_same(array, ramp(2, 3))


def test_statements_are_parsed_while_others_parse():
    with parsing_in_every_collection():
        tree = syntax.module("y = x + 1\n" * 50)
    assert [ast.unparse(it) for it in tree.body] == ["y = x + 1"] * 50


def test_parsing_on_threads_leaves_the_collector_and_the_warnings_as_they_were():
    filters, interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            trees = list(pool.map(syntax.expression, map(str, range(10_000))))
    finally:
        sys.setswitchinterval(interval)
    assert [it.value for it in trees] == list(range(10_000))
    assert gc.isenabled() and warnings.filters == filters


def test_a_pause_lasts_when_an_earlier_one_ends():
    with contextlib.ExitStack() as later:
        with garbage.collection_paused():
            later.enter_context(garbage.collection_paused())
        assert not gc.isenabled()
    assert gc.isenabled()


def test_a_collector_that_the_program_turned_off_stays_off():
    gc.disable()
    try:
        load(buffer("x"), {"compute": "double", "do": "y = x + x"}, inputs=["x"], outputs=["y"])
        assert not gc.isenabled()
    finally:
        gc.enable()
