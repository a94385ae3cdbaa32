import faulthandler
import sys

import pytest

from tests.serving.support import GATE


@pytest.fixture(autouse=True)
def deadline():
    """A deadlock ends the process with every thread's stack, where it would otherwise hang the run."""
    faulthandler.dump_traceback_later(240, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def gate():
    GATE.reset()
    yield GATE
    GATE.open.set()


@pytest.fixture
def no_rechecks(monkeypatch):
    """With no interrupts about, every sleeper must be woken by the change that it waits for."""
    monkeypatch.setattr("gpuflow.threads.RECHECK_SECONDS", 1000)
