"""Runs a pipeline under Nsight Systems."""

from __future__ import annotations

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpuflow import tracing
from gpuflow.data.atomic import writing
from gpuflow.errors import RunError, UsageError
from gpuflow.tools.profile import nsight_report
from gpuflow.tools.profile.model import NsightTimes, Profile
from gpuflow.tools.profile.nsight_child import ALONE, RUN, Recording
from gpuflow.tools.workload import Workload

_INSTALLS = ("bin/nsys", "nsight-systems*/*/bin/nsys", "nsight-compute*/**/target-linux-*/nsys")
#: Nsight's viewer slows down on long reports, and every item looks alike.
_MOST_ITEMS = 200
_MOST_STEPS = 50_000


def find_nsys() -> str | None:
    """``GPUFLOW_NSYS``, else the one on the PATH, else one in conda's or NVIDIA's folders."""
    if chosen := os.environ.get("GPUFLOW_NSYS"):
        return shutil.which(chosen)
    if found := shutil.which("nsys"):
        return found
    roots = [os.environ.get(name) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")]
    for root in (*filter(None, roots), "/usr/local/cuda", "/opt/nvidia"):
        for pattern in _INSTALLS:
            if matches := sorted(Path(root).glob(pattern)):
                return str(matches[-1])
    return None


def require_nsys(workload: Workload) -> str:
    if workload.reads_stdin:
        raise UsageError("--nsys runs the pipeline in another process, so it cannot read stdin; give a file")
    if (nsys := find_nsys()) is None:
        chosen = os.environ.get("GPUFLOW_NSYS")
        missing = f"GPUFLOW_NSYS is '{chosen}', which is no program" if chosen else "nsys was not found"
        raise UsageError(
            f"--nsys needs Nsight Systems, but {missing}; install it (conda-forge's nsight-compute "
            "holds one), and put it on the PATH or in GPUFLOW_NSYS"
        )
    return nsys


def record(nsys: str, workload: Workload, profile: Profile, report: Path) -> NsightTimes:
    """Writes ``report``, and reads each step's time from it."""
    pipeline, plan = workload.pipeline, profile.plan
    assert pipeline.path
    steps = sum(row.cost.passes for row in profile.rows()) or 1
    batches = max(min(_MOST_ITEMS, int(_MOST_STEPS / steps)), 2 * plan.in_flight)
    count = workload.items or min(profile.items, batches * plan.program.rows)
    job = Recording(
        pipeline.path,
        pipeline.overrides,
        workload.ordinal,
        workload.options,
        workload.sources,
        count,
        workload.decode,
        workload.every,
        workload.recursive,
    )
    on_gpu = workload.ordinal is not None
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
        made, database, order = (Path(folder, name) for name in ("run.nsys-rep", "run.sqlite", "job"))
        order.write_bytes(pickle.dumps(job))
        flags = [
            *(["--trace=cuda,nvtx", "--cuda-graph-trace=node"] if on_gpu else ["--trace=nvtx"]),
            # Sampling the CPU needs rights that containers lack.
            "--sample=none",
            "--cpuctxsw=none",
            # Only the capture of a graph tells which node each of its kernels belongs to.
            "--capture-range=nvtx",
            f"--nvtx-capture={'capture' if on_gpu else RUN}@{tracing.DOMAIN}",
            "--capture-range-end=none",
        ]
        child = [sys.executable, "-m", "gpuflow.tools.profile.nsight_child", str(order)]
        _run(made, nsys, "profile", *flags, "--output", made, *child)
        with writing(report):
            shutil.move(made, report)
        _run(database, nsys, "export", "--type=sqlite", "--output", database, report.absolute())
        uneven = {row.name for row in profile.rows() if row.loop or row.step.bodies}
        as_run, alone = nsight_report.step_times(database, (RUN, ALONE), on_gpu, uneven)
    return NsightTimes(str(report), "GPU" if on_gpu else "host", as_run, alone)


def _run(product: Path, *command: str | Path) -> None:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    if done.returncode or not product.exists():
        output = "\n".join(done.stdout.decode(errors="replace").strip().splitlines()[-20:])
        raise RunError(f"nsys {command[1]} failed, with exit status {done.returncode}:\n{output}")
