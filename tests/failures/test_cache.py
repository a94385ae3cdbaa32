import ctypes
import os
from pathlib import Path

import numpy as np

from tests.failures.support import kernel, pipeline, run, started

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


def heed_permissions():
    """Even as root."""
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


def test_a_cache_that_is_shared_then_damaged_then_read_only(backend, monkeypatch):
    cache = Path("cache").absolute()
    monkeypatch.setenv("GPUFLOW_CACHE_DIR", str(cache))
    pipeline(kernel("seven", "y[0] = 7;"))
    with started("-o", "y=a.npy", backend=backend) as one, started("-o", "y=b.npy", backend=backend) as other:
        assert [process.communicate(timeout=300)[1] for process in (one, other)] == [b"", b""]
    assert np.load("a.npy")[0] == np.load("b.npy")[0] == 7
    entries = sorted(filter(Path.is_file, cache.rglob("*")))
    assert entries and not any(entry.name.startswith(".") for entry in entries)

    damaged = {}
    for number, entry in enumerate(entries):
        data = entry.read_bytes()
        damaged[entry] = (
            data[: len(data) // 2] if number % 2 else data[:-9] + bytes(~b & 255 for b in data[-9:])
        )
        entry.write_bytes(damaged[entry])
    assert run("-o", "y=c.npy", backend=backend).stderr == ""
    assert np.load("c.npy")[0] == 7
    assert all(entry.read_bytes() != data for entry, data in damaged.items())

    pipeline(kernel("nine", "y[0] = 9;"))
    folders = [cache, *filter(Path.is_dir, cache.rglob("*"))]
    try:
        for folder in folders:
            os.chmod(folder, 0o555)
        (told,) = run("-o", "y=d.npy", backend=backend, preexec_fn=heed_permissions).stderr.splitlines()
    finally:
        for folder in folders:
            os.chmod(folder, 0o755)
    assert "cannot write the cache" in told and np.load("d.npy")[0] == 9
