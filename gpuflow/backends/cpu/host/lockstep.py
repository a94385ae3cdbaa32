"""Older reductions count on a warp's lanes all reading, and then all writing, in ``v[i] += v[i + 16]``.

Only the compiler knows which stores go to volatile memory. So in a source that has any, each store through a
subscript or a pointer is wrapped in ``in_step``, which does nothing to the others.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from gpuflow.backends.cpu.host.declarations import Declaration
from gpuflow.backends.cpu.host.tokens import OURS, Tokens

_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")
_CONTROL = ("if", "while", "for")
_NO_OPERANDS = (*_CONTROL, "else", "do", "switch", "return", "case", "auto", "constexpr")
_TYPE_KEYS = ("struct", "class", "union", "enum")
#: An lvalue, spelt with ``w`` for each word and an opening bracket for all that it holds.
_TARGET = re.compile(r"(\*[*&(+-]*)?[w(]([\[(]|(\.|->|::)w|\+\+|--)*")


def keep_warps_in_step(
    tokens: Tokens, declarations: Sequence[Declaration], functions: Sequence[Declaration]
) -> None:
    places = [index for one in declarations for index in range(one.start, one.end)]
    if not any(tokens[at].text == "volatile" and "asm" not in tokens[at - 1].text for at in places):
        return
    # No reference can be bound to a bit field, or to a member of a packed struct.
    unbound = {tokens[at - 1].text for at in places if tokens[at].text == ":"}
    packed = any(tokens[at].text in ("packed", "__packed__") for at in places)
    for function in functions:
        for start in _starts(tokens, function):
            operator = tokens.find(start, *_ASSIGNMENTS, ";", ",")
            if tokens[operator].text not in _ASSIGNMENTS or not (form := _form(tokens, start, operator)):
                continue
            of_member = not form.startswith("*") and ("." in form or "->" in form)
            if of_member and (packed or tokens[operator - 1].text in unbound):
                continue
            tokens[start].output = f"{OURS}in_step({start}, {tokens[start].output}"
            tokens[operator].output = f") {tokens[operator].output}"


def _starts(tokens: Tokens, function: Declaration) -> Iterator[int]:
    """Where a statement, or the right side of an assignment, begins."""
    for index in range(function.body or 0, function.end - 1):
        token = tokens[index]
        if token.text in (";", "else", "do", ":", "{", *_ASSIGNMENTS):
            yield index + 1
        before = tokens[index - 1].text, tokens[index - 2].text
        ends_block = token.text == "{" and not set(before) & set(_TYPE_KEYS)
        ends_condition = token.text == "(" and before[0] in (*_CONTROL, "constexpr")
        if (ends_block or ends_condition) and token.last < function.end - 1:
            yield token.last + 1


def _form(tokens: Tokens, start: int, end: int) -> str:
    """The spelling of a target in memory. Empty for a plain variable, and for a declaration."""
    parts = list(tokens.level(start, end))
    form = "".join("w" if tokens[index].is_word else tokens[index].text for index in parts)
    declares = form.startswith("w(") and tokens[start + 2].text in ("*", "&")  # float (*rows)[4] = ...
    if declares or tokens[start].text in _NO_OPERANDS or not _TARGET.fullmatch(form):
        return ""
    return form if re.search(r"[*\[]|->", form) or form.startswith("(") else ""
