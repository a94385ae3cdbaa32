"""Turns preprocessed CUDA into C++: drops what the kernels do not need, and spells out what no macro can."""

from __future__ import annotations

import re

from gpuflow.backends.cpu.host.declarations import ATTRIBUTES, DEVICE_WORDS, Declaration, reachable, split
from gpuflow.backends.cpu.host.tokens import OURS, Tokens
from gpuflow.backends.cpu.host.turns import give_turns

#: Left out. __restrict__ would let the compiler keep a value across a barrier, while others write it.
_MARKS = DEVICE_WORDS | {"__host__", "__noinline__", "__forceinline__", "__restrict__", "__restrict"}


class Rewrite:
    """One source on its way to the compiler. What ``root_file`` declares is kept, with all that it needs."""

    def __init__(self, tokens: Tokens, root_file: str) -> None:
        self._tokens = tokens
        everything = list(split(tokens, 0, len(tokens) - 1))
        roots = [one for one in everything if tokens[one.start].file == root_file]
        self._roots = roots
        kept = reachable(tokens, everything, roots)
        self._kept = [one for one in everything if one in kept and one not in roots]
        give_turns(tokens, self._kept)
        self._dynamic_shared: set[str] = set()
        for declaration in everything:
            if declaration in kept:
                self._translate(declaration)
            for part in (declaration, *declaration.methods):
                if part not in kept:
                    tokens.erase(part.start, part.end)

    def text(self) -> str:
        return self._tokens.render()

    def rename(self, names: set[str]) -> bool:
        """Moves the source's own ``gamma`` or ``uint64_t`` out of the C library's way. True if any was."""
        own = names & {name for one in self._kept for name in one.names} - {"operator"}
        renamed = False
        for index, token in enumerate(self._tokens):
            if token.text in own and token.output and self._tokens[index - 2].text != "std":
                before = token.output
                token.output = re.sub(rf"\b{token.text}\b", f"{token.text}_gpuflow", before)
                renamed |= token.output != before
        return renamed

    def rename_kernels(self) -> bool:
        """Sets a kernel called ``time`` or ``exp`` apart from the function of that name. True if any was."""
        kernels = [one for one in self._kept if "__global__" in one.head]
        names = {name for one in kernels for name in one.names}
        places = [
            token
            for one in (*kernels, *self._roots)
            for token in self._tokens[one.specifiers : one.parameters or one.end]
            if token.text in names and token.output == token.text
        ]
        for token in places:
            token.output += "_kernel_gpuflow"
        return bool(places)

    def drop_bystander(self, file: str, line: int) -> set[str]:
        """Drops a host type or constant, which only a name in common may have kept, and gives its names.

        Functions and templates stay, since without one of them another might silently be chosen.
        """
        for one in self._at(file, line):
            if not (one.is_template or one.head & DEVICE_WORDS or (one.is_function and one.body)):
                self._tokens.erase(one.start, one.end)
                self._kept.remove(one)
                return one.names
        return set()

    def names_at(self, file: str, line: int) -> set[str]:
        return {name for one in self._at(file, line) for name in one.names}

    def _at(self, file: str, line: int) -> list[Declaration]:
        return [
            one
            for one in self._kept
            if any(token.line == line and token.file == file for token in self._tokens[one.start : one.end])
        ]

    def _translate(self, declaration: Declaration) -> None:
        tokens = self._tokens
        for index in range(declaration.start, declaration.end):
            token = tokens[index]
            if token.text in _MARKS and tokens[index - 1].text not in ("(", ","):
                token.output = ""
            if token.text == "__shared__":
                self._share(index, declaration)
            elif token.text in ("asm", "__asm", "__asm__"):
                self._refuse_assembly(index)
        if declaration.head & DEVICE_WORDS - {"__shared__"} and "typedef" not in declaration.head:
            self._mark(declaration)

    def _mark(self, declaration: Declaration) -> None:
        """An inline function that nothing calls is passed over, with whatever would be refused in it.

        A variable that is marked as used is not taken for a constant, though only the host writes it.
        """
        tokens, index = self._tokens, declaration.specifiers
        while tokens[index].text in ("extern", "[") or tokens[index].text.startswith('"'):
            index = tokens[index].last + 1
        if declaration.is_function and not declaration.head & {"inline", "__inline", "__inline__"}:
            tokens[index].output = f"inline {tokens[index].output}"
        elif declaration.is_template and not declaration.is_function:
            tokens[index].output = f"__attribute__((__used__)) {tokens[index].output}"

    def _refuse_assembly(self, start: int) -> None:
        tokens = self._tokens
        opening = tokens.find(start, "(")
        code = tokens[opening + 1 : tokens.find(opening + 1, ":", "::")]
        tokens.erase(start, tokens[opening].last + 1)
        is_empty = not any(part.text.strip('" ') for part in code)
        tokens[start].output = "__threadfence_block()" if is_empty else f"{OURS}inline_ptx()"

    def _share(self, mark: int, declaration: Declaration) -> None:
        """``__shared__ T a[4];`` becomes ``static thread_local T (&a)[4] = StaticShared{};``."""
        tokens = self._tokens
        start, end = mark, tokens.find(mark, ";")
        while start > declaration.start and tokens[start - 1].text not in (";", "{", "}", ":"):
            start -= 1
        storage = [token for token in tokens[start:end] if token.text in ("extern", "static")]
        is_dynamic = any(token.text == "extern" for token in storage)
        for token in storage:
            token.output = ""
        if start == declaration.start and is_dynamic:
            # At namespace scope the declaration may be repeated, and the definition that it becomes may not.
            scope = next((at for at in range(start, -1, -1) if tokens[at].last > end), -1)
            if (key := f"{scope} {sorted(declaration.names)}") in self._dynamic_shared:
                tokens.erase(start, end)
                return
            self._dynamic_shared.add(key)
        index, name = mark, mark
        while index <= end:
            token = tokens[index]
            if token.text in (",", ";"):
                tokens[name].output = f"(&{tokens[name].text})"
                token.output = f" = {OURS}{'Dynamic' if is_dynamic else 'Static'}Shared{{}}{token.text}"
            elif token.text in ATTRIBUTES:
                # Shared memory is aligned for anything, and a reference takes no such attribute.
                tokens.erase(index, tokens[index + 1].last + 1)
            elif token.text == "(" and tokens[index + 1].text == "*":
                name = max(inner for inner in tokens.level(index + 1, token.last) if tokens[inner].is_word)
            elif token.is_word:
                name = index
            index = tokens.skip(index)
        for index in range(start, mark):
            if tokens[index].text in ATTRIBUTES:
                tokens.erase(index, tokens[index + 1].last + 1)
        first = tokens[mark if tokens[start].text == "[" else start]
        first.output = f"static thread_local {first.output}"
