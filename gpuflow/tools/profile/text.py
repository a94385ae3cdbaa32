"""A profile for the terminal, and as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gpuflow.errors import counted, format_bytes, printable
from gpuflow.tools.profile.model import Profile, Row
from gpuflow.tools.profile.verdict import Verdict
from gpuflow.tools.wording import duration

#: Beyond a few rows, the table leaves out steps with less than this share.
_FEW_ROWS, _MOST_ROWS, _MINOR = 12, 40, 0.005
_MOST_ON_PATH = 8


def table(profile: Profile) -> tuple[list[str], list[tuple[Row, list[str]]]]:
    """The headings, and the cells of each row. The first two columns are text, and the rest numbers."""
    clock = "GPU" if profile.backend == "cuda" else "CPU"
    nsight = _nsight_columns(profile)
    headings = ["node", "kind", "stream", f"{clock} time", *nsight, "share", "size", "GB/s"]
    work, rows = profile.work or 1.0, []
    for row in profile.rows():
        step, nbytes, speed = row.step, row.nbytes, row.bytes_per_second
        kind = step.op.kind + " (host)" * (clock == "GPU" and row.resource == "host")
        if row.arrival and row.arrival.on_gpu:
            kind = "copy from decoder"
        if row.loop:
            kind += f" x{_amount(row.cost.passes)}"
        if taken := [(case, mean) for case, mean in row.runs if mean or len(row.runs) <= 2]:
            runs = (f"{case} {n:.0%}" if case else f"{_amount(n)} passes" for case, n in taken)
            kind += f": {', '.join(runs)}"
        cells = ["  " * row.depth + row.name, kind, str(step.stream), duration(row.cost.time)]
        cells += (duration(times[row.name]) if row.name in times else "" for times in nsight.values())
        cells += [
            f"{row.cost.time / work:.0%}",
            format_bytes(nbytes) if nbytes else "",
            f"{speed / 1e9:.1f}" if speed else "",
        ]
        rows.append((row, cells))
    return headings, rows


def _amount(mean: float) -> str:
    return f"{mean:,.0f}" if mean >= 10 else f"{mean:.2g}"


def sort_keys(profile: Profile, row: Row, position: int) -> list[float | str]:
    """One for each cell of ``table``; the largest number sorts first."""
    step, time = row.step, row.cost.time
    nsight = (times.get(row.name, 0.0) for times in _nsight_columns(profile).values())
    sizes = row.nbytes or 0, row.bytes_per_second or 0
    return [-position, step.op.kind, -step.stream, time, *nsight, time, *sizes]


def _nsight_columns(profile: Profile) -> dict[str, Mapping[str, float]]:
    nsight = profile.nsight
    return {"Nsight alone": nsight.alone, "Nsight in run": nsight.as_run} if nsight else {}


def figures(profile: Profile) -> dict[str, str]:
    path, length = profile.critical_path()
    if len(path) > _MOST_ON_PATH:
        path = [*path[:4], f"({len(path) - 7} more)", *path[-3:]]
    host = ", ".join(f"{name} {duration(time)}" for name, time in profile.host._asdict().items())
    batch = profile.plan.program.batch
    notes = {}
    if found := profile.decoding:
        notes["decode"] = f"{duration(found.time)} by itself, beside the steps; {found.on_gpu:.0%} on the GPU"
    if any(row.step.bodies for row in profile.rows()):
        notes["blocks"] = f"averaged over {counted(profile.timed_items, 'item')}; --items sets how many"
    return notes | {
        "rate": f"{profile.items_per_second:,.1f} items/s over {counted(profile.items, 'item')}, "
        f"{profile.plan.in_flight} in flight" + (f"; times are for a batch of {batch}" if batch else ""),
        "latency": "p50 {}, p99 {}".format(*map(duration, profile.latency))
        + f"; {duration(profile.lone_latency)} for a lone item",
        "critical path": f"{duration(length)}: {' > '.join(path)}",
        "overlap": f"{profile.overlap:.0%}: {duration(profile.work)} of steps "
        f"in every {duration(profile.period)}",
        "host": host.replace("read ", "wait for decoding ", 1) if profile.decoding else host,
    }


def _is_minor(row: Row, profile: Profile) -> bool:
    """Decoded inputs and blocks are looked for, however short they are."""
    return row.cost.time < _MINOR * profile.work and not (row.arrival or row.step.bodies)


def as_text(profile: Profile, verdict: Verdict) -> str:
    headings, rows = table(profile)
    longest = sorted(rows, key=lambda pair: -pair[0].cost.time)
    hidden = {row.name for row, _ in longest[_MOST_ROWS:]}
    if len(rows) > _FEW_ROWS and not _is_minor(longest[0][0], profile):
        hidden |= {row.name for row, _ in rows if _is_minor(row, profile)}
    shown = [
        [printable(cell).replace("\n", " ") for cell in cells]
        for row, cells in rows
        if row.name not in hidden
    ]
    widths = [max(map(len, column)) for column in zip(headings, *shown, strict=True)]
    lines = [f"{profile.plan.program.name} on {profile.description}", ""]
    for cells in (headings, *shown):
        padded = (
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        lines.append("  ".join(padded).rstrip())
    if hidden:
        rest = duration(sum(row.cost.time for row, _ in rows if row.name in hidden and not row.step.bodies))
        lines.append(
            f"and {counted(len(hidden), 'shorter step')}, {rest} together; --json and --html list them"
        )
    lines += ["", *(f"{name:15}{value}" for name, value in figures(profile).items()), "", verdict.headline]
    lines += (f"  - {advice}" for advice in verdict.advice)
    if profile.backend == "cpu":
        lines.append("These are the CPU's times, which say little about a GPU's.")
    return printable("\n".join(lines))


def as_json(profile: Profile, verdict: Verdict) -> dict[str, Any]:
    path, length = profile.critical_path()
    nsight = profile.nsight
    steps = []
    for row in profile.rows():
        entry = {
            "name": row.name,
            "node": row.step.op.node,
            "kind": row.step.op.kind,
            "resource": row.resource,
            "stream": row.step.stream,
            "loop": row.loop,
            "passes": row.cost.passes,
            "runs": {case or "passes": mean for case, mean in row.runs},
            "time_us": row.cost.time,
            "bytes": row.nbytes,
            "bytes_per_second": row.bytes_per_second,
        }
        if nsight:
            entry |= {"nsight_us": nsight.as_run.get(row.name), "nsight_alone_us": nsight.alone.get(row.name)}
        steps.append(entry)
    return {
        "name": profile.plan.program.name,
        "backend": profile.backend,
        "description": profile.description,
        "items": profile.items,
        "batch": profile.plan.program.batch,
        "in_flight": profile.plan.in_flight,
        "items_per_second": profile.items_per_second,
        "latency_us": {"p50": profile.latency[0], "p99": profile.latency[1], "lone": profile.lone_latency},
        "decode": profile.decoding and {"time_us": profile.decoding.time, "on_gpu": profile.decoding.on_gpu},
        "steps": steps,
        "critical_path": {"steps": path, "time_us": length},
        "overlap": profile.overlap,
        "host_us": profile.host._asdict(),
        "verdict": asdict(verdict),
        "nsight": {"report": nsight.report, "clock": nsight.clock} if nsight else None,
    }
