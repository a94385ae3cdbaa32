"""Which of a kernel's parameters its compiled code never writes through."""

from __future__ import annotations

import re

from gpuflow.kernels import ptx

_PARAMETER = re.compile(r"[\w$]+_param_(\d+)")
_LOAD = re.compile(r"\bld\.param\S*\s+(\{[^}]*\}|\S+),\s*\[([%\w$]+)[^\]]*\]")


def only_read(kernel: ptx.Function) -> set[int]:
    """By position. A parameter that reaches a store, an atomic or a call in any way is left out."""
    positions = {match[0]: int(match[1]) for match in _PARAMETER.finditer(kernel.header)}
    # Loading a parameter then counts as taking a variable's address, which ``ptx`` can follow.
    escaping = ptx.stored_through(_LOAD.sub(r"mov.b64 \1, \2", kernel.body), positions)
    return {position for name, position in positions.items() if name not in escaping}
