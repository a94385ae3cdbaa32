"""Rewrites a module so that its kernels can be launched over programmatic graph edges.

Such a kernel starts while the one before it still runs, so each begins by waiting for that one's results.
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


@functools.lru_cache(maxsize=64)
def supports_programmatic(module: Module) -> bool:
    """False before sm_90, and for sources that use ``griddepcontrol`` themselves or read textures."""
    return generation(module.arch) >= 90 and not _UNSUPPORTED.search(module.ptx)


def programmatic_cubin(module: Module) -> bytes:
    """The module's cubin with a wait at the entry of every kernel. Symbols stay the same.

    Once past its wait, a kernel lets the next one start. Doing that before the wait gains a twentieth on a
    chain, but fills the SMs with waiting blocks, which slows parallel branches and other items by a third.
    """
    if not supports_programmatic(module):
        raise UsageError(
            "programmatic launch needs sm_90 or later, and no textures or griddepcontrol in the source"
        )
    return cache.cached("programmatic", module.key, lambda: _assemble(module))


def _rewrite(text: str, bounds: Mapping[str, int]) -> str:
    """``bounds`` gives some kernels, by symbol, a block size that their registers must allow."""
    entry = "{\n\tgriddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;\n"
    pieces, done = [], 0
    for symbol, brace in ptx.body_starts(text).items():
        pieces += [text[done:brace], f".maxntid {bounds[symbol]}\n" if symbol in bounds else "", entry]
        done = brace + 1
    # The assembler takes read-only memory to be fixed for a kernel's whole life, and loads it early.
    return _READ_ONLY_LOAD.sub(r"\1", "".join([*pieces, text[done:]]))


def _assemble(module: Module) -> bytes:
    flags, _ = options.parse_options(module.source.options)
    assemble = nvcc.assemble if module.compiler == "nvcc" else nvrtc.assemble
    try:
        output = assemble(_rewrite(module.ptx, {}), module.arch, flags)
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
