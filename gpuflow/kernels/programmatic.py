"""Rewrites a module so that its kernels can be launched over programmatic graph edges.

Such a kernel starts while the one before it still runs, so it waits before it touches memory.
Bytes of ``__constant__`` variables and launch parameters are not covered by the wait: whatever fills a
variable needs an ordinary edge.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from gpuflow import cache
from gpuflow.errors import UsageError
from gpuflow.kernels import nvcc, nvrtc, options, ptx
from gpuflow.kernels.limits import generation, threads_for
from gpuflow.kernels.model import Module
from gpuflow.kernels.unit import CompilerFailure

#: Textures, like read-only loads, go through a cache that is only known to be fresh when a kernel starts;
#: unlike them, they have no coherent form.
_UNSUPPORTED = re.compile(r"(?<![\w$.%])(griddepcontrol|tex|tld4|suld|ldu)\.")
_READ_ONLY_LOAD = re.compile(r"(?<![\w$.%])(ld(?:\.[\w:]+)*?)\.nc\b")
_WAIT = ("griddepcontrol.wait", "griddepcontrol.launch_dependents")
#: One line that may come before the wait. Floating point may not: the assembler decides what it fuses by
#: what shares a basic block, so a wait in between could change a result.
_BEFORE_THE_WAIT = re.compile(
    r"""[ \t]* (?:
        | //.* | \.loc\b[^;\n]* | \.(?:reg|local|shared)\b[^;\n]*;
        | (?: ld\.param\b\S*
            | (?:mov|cvta?|add|sub|mul|mad|div|rem|min|max|neg|sh[lr]|and|or|xor|not|setp|selp)
              (?:\.(?:[sub]\d+|pred|lo|hi|wide|to|global|local|shared|eq|ne|[lg][te]))+
          ) [ \t] (?!.*%(?:clock|globaltimer|pm\d)) [^;\n]*;
        | (?P<guard>@!?%\w+) [ \t]+ bra\b[^;\n]*;
    ) [ \t]* \n""",
    re.VERBOSE,
)


@functools.lru_cache(maxsize=64)
def supports_programmatic(module: Module) -> bool:
    """False before sm_90, and for sources that use ``griddepcontrol`` themselves or read textures."""
    return generation(module.arch) >= 90 and not _UNSUPPORTED.search(module.ptx)


def programmatic_cubin(module: Module) -> bytes:
    """The module's cubin with a wait in every kernel. Symbols stay the same.

    Once past its wait, a kernel lets the next one start. Doing that before the wait gains a tenth on a
    chain, but fills the SMs with waiting blocks, which slows parallel branches and other items by a third.
    """
    if not supports_programmatic(module):
        raise UsageError(
            "programmatic launch needs sm_90 or later, and no textures or griddepcontrol in the source"
        )
    text = _rewrite(module.ptx, {})
    return cache.cached("programmatic", cache.digest(module.key, text), lambda: _assemble(module, text))


def _waiting_opening(text: str, position: int) -> tuple[str, int]:
    """The first lines of a kernel's body with the wait after them, and the position at which they end.

    Fetching parameters and working out indexes then overlap the kernel before. A thread that branches away
    earlier waits first: a kernel that ended without waiting would release the next one too soon.
    """
    lines: list[str] = []
    while line := _BEFORE_THE_WAIT.match(text, position):
        if line["guard"]:
            lines += (f"\t{line['guard']} {instruction};\n" for instruction in _WAIT)
        lines.append(line[0])
        position = line.end()
    lines += (f"\t{instruction};\n" for instruction in _WAIT)
    return "".join(lines), position


def _rewrite(text: str, bounds: Mapping[str, int]) -> str:
    """``bounds`` gives some kernels, by symbol, a block size that their registers must allow."""
    pieces, done = [], 0
    for symbol, brace in ptx.body_starts(text).items():
        pieces += [text[done:brace], f".maxntid {bounds[symbol]}\n" if symbol in bounds else "", "{"]
        opening, done = _waiting_opening(text, brace + 1)
        pieces.append(opening)
    # The assembler takes read-only memory to be fixed for a kernel's whole life, and loads it early.
    return _READ_ONLY_LOAD.sub(r"\1", "".join([*pieces, text[done:]]))


def _assemble(module: Module, text: str) -> bytes:
    flags, _ = options.parse_options(module.source.options)
    assemble = nvcc.assemble if module.compiler == "nvcc" else nvrtc.assemble
    try:
        output = assemble(text, module.arch, flags)
        # The rewrite can cost registers, and every launch that fits the plain cubin must still fit.
        bounds = {
            kernel.symbol: kernel.max_threads
            for kernel in module.kernels.values()
            if threads_for(output.resources(kernel.symbol)[0]) < kernel.max_threads
        }
        if bounds:
            output = assemble(_rewrite(module.ptx, bounds), module.arch, flags)
    except CompilerFailure as failure:
        raise UsageError(f"cannot assemble the kernels for programmatic launch: {failure.log}") from None
    return output.cubin
