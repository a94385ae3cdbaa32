"""Builds HTML in which all that is not an element is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable

#: One for each stream or item, in turn. Black text is readable on all of them.
_PALETTE = (
    "#8ecae6", "#ffb866", "#9bd69b", "#d3b3ec", "#f5a3a3",
    "#e8d96a", "#7fd6cc", "#f3b0d8", "#c9b79c", "#b4bff5",
)  # fmt: skip


class Markup(str):
    """Text that is HTML already."""


def element(tag: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """``class_`` and ``data_step`` stand for ``class`` and ``data-step``. None leaves an attribute out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    content = "".join(part if isinstance(part, Markup) else html.escape(part) for part in parts)
    return Markup(f"<{tag}{written}>{content}</{tag}>")


def colour(number: int) -> str:
    return _PALETTE[number % len(_PALETTE)]
