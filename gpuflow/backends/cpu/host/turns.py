"""A block's threads take turns on one core. These edits serve code that expects them to run at once."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpuflow.backends.cpu.host.declarations import Declaration
from gpuflow.backends.cpu.host.lockstep import keep_warps_in_step
from gpuflow.backends.cpu.host.tokens import OURS, Tokens

_SEES_OTHER_THREADS = re.compile(r"atomic\w+|volatile|load|exchange|compare_exchange_\w+|__ldc[gv]")


def give_turns(tokens: Tokens, declarations: Sequence[Declaration]) -> None:
    functions = [
        function
        for declaration in declarations
        for function in (declaration, *declaration.methods)
        if function.is_function and function.body and not function.head & {"constexpr", "consteval"}
    ]
    volatile = {name for declaration in declarations for name in _volatile_names(tokens, declaration)}
    for function in _watchers(tokens, functions, volatile):
        _yield_in_loops(tokens, function)
    keep_warps_in_step(tokens, declarations, functions)


def _volatile_names(tokens: Tokens, declaration: Declaration) -> set[str]:
    marks = (at for at in range(declaration.start, declaration.end) if tokens[at].text == "volatile")
    lasts = (tokens[tokens.find(mark, "[", "=", ",", ";", "(") - 1] for mark in marks)
    return {last.text for last in lasts if last.is_word} - {"volatile"}


def _watchers(tokens: Tokens, functions: Sequence[Declaration], volatile: set[str]) -> list[Declaration]:
    """The functions that may look at what another thread has written, or that call one which may."""
    words = {
        function: {
            tokens[index].text
            for index in range(function.start, function.end)
            # A call that is a statement of its own has no result to wait for.
            if tokens[index - 1].text not in (";", "{", "}") or tokens[index + 1].text != "("
        }
        for function in functions
    }
    signs = volatile | set(filter(_SEES_OTHER_THREADS.fullmatch, set().union(*words.values())))
    watchers: list[Declaration] = []
    while found := [function for function in words if words[function] & signs]:
        for function in found:
            del words[function]
            signs |= function.names
        watchers += found
    return watchers


def _yield_in_loops(tokens: Tokens, function: Declaration) -> None:
    for index in range(function.start, function.end - 1):
        opening = tokens[index + 1]
        if tokens[index].text == "while":
            declares = tokens[tokens.find(index + 2, "=")].text == "=" and tokens[index + 3].text != "="
            if not declares:
                opening.output += f"{OURS}spin(), "
        elif tokens[index].text == "for" and tokens[opening.last - 1].text == ";":
            tokens[opening.last].output = f"{OURS}spin())"
