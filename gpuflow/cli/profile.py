"""``gpuflow profile``."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import replace
from pathlib import Path

from gpuflow.cli import reports
from gpuflow.cli.terminal import print_json, say
from gpuflow.data.stdout import stdout_to_stderr
from gpuflow.errors import UsageError, notice
from gpuflow.tools.profile import nsight, page, text
from gpuflow.tools.profile.measure import measure
from gpuflow.tools.profile.trace import as_trace
from gpuflow.tools.profile.verdict import judge
from gpuflow.tools.workload import Workload

_PATIENCE_SECONDS = 15
_SLOW = "still measuring: a profile builds the pipeline up to four times, and runs some 25 items or batches"


def show(
    workload: Workload, seconds: float, trace: Path | None, html: Path | None, nsys: Path | None, json: bool
) -> None:
    if nsys and nsys.suffix != ".nsys-rep":
        raise UsageError(f"Nsight Systems opens files that end in .nsys-rep; give --nsys {nsys}.nsys-rep")
    given = {"--trace": trace, "--html": html, "--nsys": nsys}
    places = {flag: path for flag, path in given.items() if path}
    reports.check_places(places, workload)
    program = nsight.require_nsys(workload) if nsys else None
    reminder = threading.Timer(_PATIENCE_SECONDS, notice, [_SLOW])
    with stdout_to_stderr(), contextlib.ExitStack() as stack:
        stack.callback(reminder.cancel)
        reminder.start()
        profile = measure(workload, seconds)
    verdict = judge(profile)
    try:
        if program and nsys:
            profile = replace(profile, nsight=nsight.record(program, workload, profile, nsys))
    finally:  # what was measured is worth having even if Nsight fails
        print_json(text.as_json(profile, verdict)) if json else say(text.as_text(profile, verdict))
        if trace:
            reports.write(trace, as_trace(profile))
        if html:
            reports.write(html, page.as_html(profile, verdict))
    for path in places.values():
        notice(f"wrote {path}")
