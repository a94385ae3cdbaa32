"""The steps of one item as an SVG graph: a row for each stream, and time from left to right."""

from __future__ import annotations

from gpuflow.tools.profile.markup import Markup, colour, element
from gpuflow.tools.profile.model import Profile
from gpuflow.tools.wording import duration

_HEIGHT, _ROW, _GAP, _MARGIN = 36, 46, 34, 8
#: The width of a letter of the monospace labels, and the most letters in one.
_LETTER, _LETTERS = 7.3, 24


def _shortened(name: str) -> str:
    """Unrolled nodes differ at the end of their names."""
    return name if len(name) <= _LETTERS else f"{name[: _LETTERS - 9]}…{name[-8:]}"


def graph(profile: Profile) -> Markup:
    steps = profile.plan.schedule.steps
    columns: list[int] = []
    edges: list[tuple[int, int]] = []
    tails: dict[int, int] = {}
    for index, step in enumerate(steps):
        # Every other edge follows from these.
        before = [*step.waits, *([tails[step.stream]] if step.stream in tails else [])]
        columns.append(1 + max((columns[earlier] for earlier in before), default=-1))
        edges += ((earlier, index) for earlier in before)
        tails[step.stream] = index

    labels = [
        (_shortened(step.op.name), f"{step.op.kind} {duration(profile.costs[step.op.name].time)}")
        for step in steps
    ]
    widths = [0.0] * (1 + max(columns, default=0))
    for column, lines in zip(columns, labels, strict=True):
        widths[column] = max(widths[column], 14 + _LETTER * max(map(len, lines)))
    lefts = [float(_MARGIN)]
    for width in widths:
        lefts.append(lefts[-1] + width + _GAP)
    tops = [_MARGIN + _ROW * step.stream for step in steps]

    def edge(earlier: int, later: int) -> Markup:
        x1, x2 = lefts[columns[earlier] + 1] - _GAP, lefts[columns[later]]
        y1, y2 = tops[earlier] + _HEIGHT / 2, tops[later] + _HEIGHT / 2
        # It stays on the lower row, which is the likelier to be empty, and bends in the gap at the other end.
        bend = x1 if y2 > y1 else x2 - _GAP
        middle = bend + _GAP / 2
        curve = f"C{middle:.0f} {y1} {middle:.0f} {y2} {bend + _GAP:.0f} {y2}"
        line = f"M{x1:.0f} {y1} H{bend:.0f} {curve} H{x2:.0f}"
        reasons = "; ".join(map(str, steps[later].needs.get(earlier, []))) or "only the same stream"
        style = "event" if earlier in steps[later].waits else "" if earlier in steps[later].needs else "loose"
        ends = {"data_from": steps[earlier].op.name, "data_to": steps[later].op.name}
        return element("path", element("title", reasons), d=line, class_=f"edge {style}", **ends)

    critical = set(profile.critical_path()[0])

    def node(index: int) -> Markup:
        step, (name, detail) = steps[index], labels[index]
        needs = (
            f"follows {steps[earlier].op.name}: {'; '.join(map(str, why))}"
            for earlier, why in list(step.needs.items())[:12]
        )
        return element(
            "g",
            element("title", "\n".join([f"{step.op.name}, on stream {step.stream}", *needs])),
            element(
                "rect", width=f"{widths[columns[index]]:.0f}", height=_HEIGHT, rx=5, fill=colour(step.stream)
            ),
            element("text", name, x=7, y=15, class_="name"),
            element("text", detail, x=7, y=29),
            transform=f"translate({lefts[columns[index]]:.0f} {tops[index]})",
            class_="node" + " critical" * (step.op.name in critical),
            data_step=step.op.name,
        )

    width, height = round(lefts[-1] - _GAP + _MARGIN), max(tops, default=0) + _HEIGHT + _MARGIN
    return element(
        "svg",
        (edge(*pair) for pair in edges),
        map(node, range(len(steps))),
        viewBox=f"0 0 {width} {height}",
        class_="zoomed",
        style=f"width:{width}px",
        role="img",
        aria_label="The graph of steps",
    )
