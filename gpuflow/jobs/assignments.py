"""Flags of the form ``NAME=VALUE``."""

from __future__ import annotations

from collections.abc import Iterable

from gpuflow.errors import UsageError


def assignments(given: Iterable[str], flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise UsageError(f"{flag} takes NAME=VALUE, not '{text}'")
        if name in found:
            raise UsageError(f"{flag} gives '{name}' twice")
        found[name] = value
    return found
