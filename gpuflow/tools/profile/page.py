"""A profile as one HTML page that needs no network."""

from __future__ import annotations

import base64
import hashlib
from pathlib import Path

from gpuflow.errors import format_bytes
from gpuflow.tools.profile import page_bars, page_graph, text
from gpuflow.tools.profile.markup import Markup, element
from gpuflow.tools.profile.model import Profile
from gpuflow.tools.profile.verdict import Verdict


def as_html(profile: Profile, verdict: Verdict) -> str:
    plan = profile.plan
    style, script = (Path(__file__).with_suffix(suffix).read_text() for suffix in (".css", ".js"))
    signature = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{signature}'"
    head = element(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        element("title", f"{plan.program.name}: gpuflow profile"),
        element("style", Markup(style)),
    )
    figures = (element("div", element("dt", k), element("dd", v)) for k, v in text.figures(profile).items())
    body = element(
        "body",
        element("h1", plan.program.name, element("small", f" on {profile.description}")),
        element(
            "div",
            element("strong", verdict.headline),
            element("ul", (element("li", advice) for advice in verdict.advice)),
            id="verdict",
        ),
        element("dl", figures),
        _section(
            "timeline",
            "A colour for each item. Where a bar is pale, the step waits for the hardware or shares it."
            + _stretch(profile),
            page_bars.timeline(profile),
        ),
        _section(
            "graph",
            "A row and a colour for each stream. Red edges need an event; the critical path is outlined.",
            page_graph.graph(profile),
        ),
        _section(
            "steps", "Each step by itself. Click a heading to sort, or a step to find it.", _table(profile)
        ),
        _section(
            "memory",
            f"{format_bytes(plan.device_bytes(plan.in_flight))} on the device with {plan.in_flight} in "
            "flight. Buffers in one row share bytes; steps run from left to right. Blue: input, "
            "orange: state, green: scratch.",
            page_bars.memory_map(profile),
        ),
        element("script", Markup(script)),
    )
    return "<!doctype html>\n" + element("html", head, body, lang="en")


def _stretch(profile: Profile) -> str:
    starts = [span.start for span in profile.spans if span.slot is None and span.name == "queue"]
    factor = (starts[-1] - starts[0]) / (len(starts) - 1) / profile.period if len(starts) > 1 else 1.0
    return f" Its timers made this pass {factor:.0f}x slower than a plain run." if factor >= 2 else ""


def _section(name: str, legend: str, content: Markup) -> Markup:
    if name == "steps":
        controls = [Markup('<input type="search" placeholder="filter" aria-label="Filter the steps">')]
    else:
        zooms = (("out", "\N{MINUS SIGN}"), ("fit", "fit"), ("in", "+"))
        controls = [element("button", label, data_zoom=way, aria_label=f"zoom {way}") for way, label in zooms]
    header = element("header", element("h2", name.capitalize()), element("p", legend), controls)
    return element("section", header, element("div", content, class_="view"), id=name)


def _table(profile: Profile) -> Markup:
    headings, rows = text.table(profile)
    longest = max((row.cost.time for row, _ in rows), default=0.0) or 1.0
    lines = []
    for position, (row, cells) in enumerate(rows):
        keys = text.sort_keys(profile, row, position)
        shade = f"--share:{100 * row.cost.time / longest:.1f}%"
        lines.append(
            element(
                "tr",
                (element("td", cell, data_key=key) for cell, key in zip(cells, keys, strict=True)),
                data_step=row.name,
                style=shade,
            )
        )
    head = element("thead", element("tr", (element("th", heading) for heading in headings)))
    return element("table", head, element("tbody", lines))
