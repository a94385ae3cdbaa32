"""``gpuflow verify``."""

from __future__ import annotations

import contextlib

from gpuflow.cli.terminal import Progress, print_json, report, say
from gpuflow.data.stdout import stdout_to_stderr
from gpuflow.errors import RunError, counted
from gpuflow.tools.verify.checks import verify
from gpuflow.tools.workload import Workload


def show(workload: Workload, json: bool) -> int:
    """Returns the exit status."""
    with stdout_to_stderr(), contextlib.closing(Progress(workload.items)) as progress:
        found = verify(workload, progress.update)
    for finding in found.findings:
        report(RunError(f"item {found.items}: {finding.message}", finding.location))
    if json:
        findings = [
            {**vars(finding), "item": found.items, "location": finding.location and str(finding.location)}
            for finding in found.findings
        ]
        print_json({"name": workload.program.name, "ok": not findings, **vars(found), "findings": findings})
    elif not found.findings:
        loose = f", but for {', '.join(found.inexact)}, which may vary within tolerance" * bool(found.inexact)
        lines = [
            f"expect    {', '.join(found.expected)} as expected"
            if found.expected
            else "expect    none given",
            "memory    no stray write, and no result depends on memory that nothing wrote",
            *["samples   no result changes with a sample's neighbours"] * (workload.program.rows > 1),
            f"schedule  exactly the serial results{loose}",
            f"{workload.program.name}: ok ({counted(found.items, 'item')} on {found.description})",
        ]
        say("\n".join(lines))
    return 1 if found.findings else 0
