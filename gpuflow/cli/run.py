"""``gpuflow run``: a job, with its progress and its summary on the terminal."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpuflow import garbage
from gpuflow.cli.terminal import Progress, print_json, say
from gpuflow.errors import counted
from gpuflow.pipeline import Pipeline


def show(pipeline: Pipeline, json: bool, **arguments: Any) -> None:
    summary = pipeline.run_job(watcher=watching, quiet=json, **arguments)
    with contextlib.redirect_stdout(sys.stderr if summary.uses_stdout else sys.stdout):
        print_json(summary.as_json()) if json else say(as_text(summary.as_json()))
    # The exit then walks none of PyTorch. A user's own objects may still have files to flush.
    if not (pipeline.program.functions() or summary.checked):
        gc.freeze()


@contextlib.contextmanager
def watching(total: int | None) -> Iterator[Callable[[int], None] | None]:
    with garbage.sparing_the_old(), contextlib.closing(Progress(total)) as progress:
        yield progress.update if sys.stderr.isatty() else None


def as_text(found: Mapping[str, Any]) -> str:
    seen, lines = found["items_in_ranges"], []
    partial = f" (range of the first {seen:,})" if seen < found["items"] else ""
    for group, note in (("outputs", partial), ("final", " (final)")):
        for name, data in found[group].items():
            span = "" if data["min"] is None else f"  {data['min']:.6g} to {data['max']:.6g}"
            if data["min"] is not None and data["min"] == data["max"]:
                span = f"  {data['min']:.6g}"
            odd = f", {data['not_finite']:,} not finite" if data["not_finite"] else ""
            values = f"  {data['values']}" if "values" in data else ""
            verdict = "  as expected" if name in found["expect_passed"] else ""
            lines.append(f"{name}: {data['type']}{span}{odd}{values}{note}{verdict}")
    if decoded := [f"{count:,} on the {where.upper()}" for where, count in found["decoded"].items() if count]:
        lines.append(f"decoded: {', '.join(decoded)}")
    if found["exhausted"]:
        lines.append(f"exhausted: {counted(found['exhausted'], 'item')}, where a loop ended at its bound")
    if found["truncated"]:
        lines.append(f"truncated: {counted(found['truncated'], 'text')}")
    if found["dropped"]:
        lines.append(f"dropped: {counted(found['dropped'], 'frame')}")
    if found["empty_rows"]:
        lines.append(f"passed over: {counted(found['empty_rows'], 'empty row')}")
    if found["skipped"]:
        lines.append(f"skipped: {counted(len(found['skipped']), 'item')}")
    engines = "".join(f", {node} on {engine}" for node, engine in found["engines"].items())
    lines.append(
        f"{counted(found['items'], 'item')} in {found['seconds']:.3g} s, "
        f"{found['items_per_second']:,.1f} items/s, on {found['description']}{engines}"
    )
    return "\n".join(lines)
