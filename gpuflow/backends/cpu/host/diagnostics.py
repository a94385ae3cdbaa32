"""Turns the host compiler's log into one located error, which names the feature that the CPU lacks.

The device compiler has accepted the source, so an error here is a limit of the CPU back end.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuflow.errors import GpuflowError, Location, SpecError, UsageError
from gpuflow.kernels.diagnostics import Diagnostic, compile_error
from gpuflow.kernels.model import Module, Source
from gpuflow.kernels.unit import INLINE_FILE

_ERROR = re.compile(r"(?P<file>\S.*?):(?P<line>\d+):(?:\d+:)? (?:fatal )?error: (?P<text>.*)")
_CONTEXT = re.compile(r"(?:\s+inlined from .* at )?(?P<file>\S.*?):(?P<line>\d+):\d+(?:[:,]$|:\s+required )")
_NOTE = re.compile(r"(?P<file>\S.*?):(?P<line>\d+):\d+: note: .*(requested here|called by|inlined by)")
_UNDEFINED = re.compile(r"undefined (?:reference to|symbol:) .*")
_CLASH = re.compile(
    r"redeclared|redefinition|conflicting|conflicts with|ambiguating|reference to .* is ambiguous"
    r"|differ only in their return type|follows non-static declaration|declared 'extern' and later 'static'"
)
_RENAMED = re.compile(r"(_kernel)?_gpuflow\b")
_REFUSED = re.compile(r"gpuflow refuses \[(.*?)\]")
#: What the CPU lacks, by the names that give it away.
_FEATURES = {
    "textures": r"tex(1D|2D|3D|Cubemap)\w*|cudaTexture(?!Object_t)\w+",
    "surfaces": r"surf(1D|2D|3D|Cubemap)\w*",
    "tensor core operations (wmma)": r"wmma|nvcuda",
    "thread block clusters": r"this_cluster|cluster_group|__cluster\w+|clusterDim|clusterIdx",
    "launches from a kernel": r"<<<|cudaLaunchDevice|cudaGraphLaunch",
    "the CUDA runtime in a kernel": r"cuda[A-Z]\w+(?=['(])",
    "asynchronous barriers and pipelines": r"cuda::(barrier|\w*pipeline\w*|memcpy_async)|__mbarrier\w+",
    "libcu++'s PTX instructions": r"cuda::ptx",
    "address space conversions": r"__cvta_\w+|__is(Global|Shared|Constant|Local)",
    "CUB": r"cub(?=::|' has not)",
    "Thrust": r"thrust(?=::|' has not)",
    "cuRAND": r"curand\w*",
}
_REMEDY = "run this pipeline with --backend cuda"


@dataclass(frozen=True)
class Error:
    text: str
    #: Files and lines: its own, then those of the calls and instantiations that led there.
    places: list[tuple[str, int]]

    @property
    def is_clash(self) -> bool:
        """Whether the source and a library both declare some name."""
        return bool(self.places and _CLASH.search(self.text))

    @property
    def subject(self) -> set[str]:
        """The first name that it quotes, if any."""
        quoted = re.search(r"'([^'(\[]*)", self.text)
        return set(re.findall(r"\w+", quoted[1])[-1:]) if quoted else set()


def source_file(source: Source) -> str:
    """The name that the source goes by in the compiler's log."""
    return str(source.path.absolute()) if source.path else INLINE_FILE


def parse(log: str) -> list[Error]:
    errors: list[Error] = []
    context: list[tuple[str, int]] = []
    for line in log.splitlines():
        if found := _ERROR.match(line):
            errors.append(
                Error(_RENAMED.sub("", found["text"]), [(found["file"], int(found["line"])), *context])
            )
            context = []
        elif errors and (found := _NOTE.match(line)):
            errors[-1].places.append((found["file"], int(found["line"])))
        elif found := _CONTEXT.match(line):
            context.append((found["file"], int(found["line"])))
        elif found := _UNDEFINED.search(line):
            errors.append(Error(found[0], []))
    return errors or [Error(log.strip() or "the compiler failed without a message", [])]


def explain(errors: Sequence[Error], module: Module, absent_headers: Sequence[str]) -> GpuflowError:
    placed = [(error, *_place(error, module)) for error in errors]
    for error, diagnostic, line in placed:
        if feature := _feature(error.text, line):
            if not line and "grid" in feature:
                diagnostic = _first_mention("this_grid", module)  # clang does not say where it inlined from
            return _located(f"the CPU back end cannot run {feature}; {_REMEDY}", diagnostic, module)
    error, diagnostic, _ = placed[0]
    if not error.places and not _UNDEFINED.match(error.text):
        return UsageError(
            f"the C++ compiler failed; check CXX, and the space left for temporary files\n{error.text}"
        )
    lacking = f" (it has no {', '.join(f'<{name}>' for name in absent_headers)})" if absent_headers else ""
    message = f"the CPU back end cannot compile this{lacking}: {error.text}; {_REMEDY}"
    return _located(message, diagnostic, module)


def refusal(feature: str, module: Module) -> SpecError:
    """For a feature that no one line is to blame for."""
    return _located(f"the CPU back end cannot run {feature}; {_REMEDY}", Diagnostic(""), module)


def with_real_lines(message: str, source: Source) -> str:
    """A failed assert in inline code gives a line of that code; the user needs the pipeline file's."""
    origin = source.origin
    if origin is None or not origin.line:
        return message
    return re.sub(
        rf"{INLINE_FILE}:(\d+)", lambda at: f"{origin.file}:{origin.line + int(at[1]) - 1}", message
    )


def _feature(text: str, line: str) -> str | None:
    if refused := _REFUSED.search(text):
        return refused[1]
    for feature, pattern in _FEATURES.items():
        if found := re.search(rf"(?<!\w)(?:{pattern})(?!\w)", f"{text}\n{line.replace('<<<', ' <<< ')}"):
            return f"{feature} ('{found[0]}')"
    return None


def _place(error: Error, module: Module) -> tuple[Diagnostic, str]:
    """The first of the error's places that is in the user's own files, and the line there."""
    source = module.source
    for file, number in error.places:
        if file == source_file(source):
            text = source.text
        elif Path(file).resolve() in module.headers:
            text = Path(file).read_text(errors="replace")
        else:
            continue
        line = "".join(text.split("\n")[number - 1 : number])
        return Diagnostic("", file, number), line.partition("//")[0]
    return Diagnostic(""), ""


def _first_mention(name: str, module: Module) -> Diagnostic:
    before, found, _ = module.source.text.partition(name)
    return Diagnostic("", source_file(module.source), before.count("\n") + 1) if found else Diagnostic("")


def _located(message: str, place: Diagnostic, module: Module) -> SpecError:
    headers = {path: path.read_text(errors="replace") for path in module.headers}
    error = compile_error([Diagnostic(message, place.file, place.line)], module.source, headers)
    error.location = error.location or Location("<code>")
    return error
