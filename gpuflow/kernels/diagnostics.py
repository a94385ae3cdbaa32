"""Turns a compiler's log into one error, located in the user's own file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuflow.errors import Location, SpecError, did_you_mean
from gpuflow.kernels.model import Source
from gpuflow.kernels.ptx import source_name
from gpuflow.kernels.sources import compiled_name
from gpuflow.kernels.unit import GENERATED_FILE, INLINE_FILE

_FRONT_END = re.compile(
    r"(?P<file>\S.*?)\((?P<line>\d+)\): (?:catastrophic |internal )?[Ee]rror[^:]*: (?P<text>.*)"
)
_PREPROCESSOR = re.compile(
    r"(?P<file>\S.*?):(?P<line>\d+):(?:(?P<column>\d+):)? (?:fatal )?error: (?P<text>.*)"
)
_UNPLACED = re.compile(r"(?:^|ptxas.*?|nvcc |: )(?:[Ee]rror|fatal)\s*: (?P<text>.*)")
_HOST_CODE = re.compile(
    r"host (function|variable)|not allowed in JIT mode|(cannot|could not) open source file|"
    r"kernel launch from|namespace scope variable without memory space"
)
_MISSING_HEADER = re.compile(r"(cannot|could not) open source file|: No such file")
_SHOWN_ERRORS = 3


class UnknownKernel(SpecError):
    """A source has no such kernel. The caller knows where the name was written, and adds the location."""

    def __init__(self, message: str, function: str = "") -> None:
        super().__init__(message)
        self.function = function


@dataclass(frozen=True)
class Diagnostic:
    text: str
    file: str = ""
    line: int = 0
    column: int = 0
    #: The line as the compiler quotes it, which may be after macro expansion, and the caret's place in it.
    quoted: str = ""
    caret: int = -1

    @property
    def generated(self) -> bool:
        return Path(self.file).name in (GENERATED_FILE, "__nv_name_map")


def parse(log: str) -> list[Diagnostic]:
    """The errors in a log, without its warnings and notes."""
    lines = log.splitlines()
    errors = []
    for index, line in enumerate(lines):
        if found := _FRONT_END.match(line):
            errors.append(
                Diagnostic(found["text"], found["file"], int(found["line"]), 0, *_quote(lines, index))
            )
        elif found := _PREPROCESSOR.match(line):
            errors.append(
                Diagnostic(found["text"], found["file"], int(found["line"]), int(found["column"] or 0))
            )
        elif line.startswith("At end of source: error"):
            errors.append(_at_end(line, lines[index + 1 : index + 2]))
        elif not line.startswith(" ") and (found := _UNPLACED.search(line)) and "aborted" not in line:
            errors.append(Diagnostic(re.sub(r"\b_Z\w+", lambda name: source_name(name[0]), found["text"])))
    return errors or [Diagnostic(log.strip() or "the compiler failed without a message")]


def _at_end(line: str, following: Sequence[str]) -> Diagnostic:
    """Placed at the bracket that is still open, where the compiler names it."""
    text = f"{line.split(': ', 2)[-1]} before the end of the source"
    if opening := re.match(r"(\S.*?)\((\d+)\): note[^:]*: to match", "".join(following)):
        return Diagnostic(f"{text}, to match one on this line", opening[1], int(opening[2]))
    return Diagnostic(text, GENERATED_FILE)


def _quote(lines: Sequence[str], start: int) -> tuple[str, int]:
    for index in range(start + 1, len(lines)):
        if lines[index].strip() == "^":
            return lines[index - 1], lines[index].index("^")
        if not lines[index].strip() or _FRONT_END.match(lines[index]):
            break
    return "", -1


def blamed_probes(log: str) -> set[int]:
    """The lines of generated code, from 0, that have an error or that instantiate a template with one."""
    file = re.escape(GENERATED_FILE)
    blamed: set[int] = set()
    for report in re.split(r"\n(?=\S.*\): (?:error|warning))", log):
        if _FRONT_END.match(report):
            lines = re.findall(
                rf"{file}\((\d+)\): error|at line (\d+)(?: of \S*{file})?$", report, re.MULTILINE
            )
            blamed.update(int(direct or indirect) - 1 for direct, indirect in lines)
    return blamed


def blamed_function(errors: Sequence[Diagnostic], functions: Sequence[str]) -> tuple[str, str]:
    """The function whose generated code failed, and why. Each has a line, and a second with nvcc."""
    for error in errors:
        if Path(error.file).name == GENERATED_FILE and 0 < error.line <= 2 * len(functions):
            return functions[(error.line - 1) % len(functions)], error.text
        for function in functions:
            if error.quoted.replace(" ", "").endswith("&" + function.replace(" ", "")):
                return function, error.text
    return functions[0], errors[0].text


def shows_host_code(errors: Sequence[Diagnostic]) -> bool:
    """Whether NVRTC stopped at something that only nvcc can read."""
    return any(_HOST_CODE.search(error.text) for error in errors)


def compile_error(errors: Sequence[Diagnostic], source: Source, headers: Mapping[Path, str]) -> SpecError:
    """Located at the first error; a few of the others follow in the message."""
    own = [error for error in errors if not error.generated]
    if not own:
        # Generated code follows the user's, and so is blamed for what that leaves open.
        text = f"the source ends too early or redefines a keyword; check its braces ({errors[0].text})"
        own = [Diagnostic(text, INLINE_FILE, len(source.text.rstrip().split("\n")), 1)]
    location, line = _place(own[0], source, headers)
    message = own[0].text
    if _MISSING_HEADER.search(message):
        message += "; list its folder under 'include', once its library is installed"
    if line.strip():
        message += f"\n    {line.strip()}"
    later = list(dict.fromkeys(f"{_place(one, source, headers)[0]}: {one.text}" for one in own[1:]))
    message += "".join(f"\n{text}" for text in later[: _SHOWN_ERRORS - 1])
    if len(later) >= _SHOWN_ERRORS:
        message += f"\n... and {len(later) - _SHOWN_ERRORS + 1} more"
    return SpecError(message, location)


def _place(error: Diagnostic, source: Source, headers: Mapping[Path, str]) -> tuple[Location | None, str]:
    """Where an error is, and the line that stands there."""
    if not error.file:
        return (Location(str(source.path)) if source.path else source.origin), ""
    path = Path(error.file)
    in_source = path.name == INLINE_FILE or error.file == compiled_name(source)
    lines = (source.text if in_source else headers.get(path.resolve(), "")).split("\n")
    line = lines[error.line - 1] if 0 < error.line <= len(lines) else ""
    column = error.column or _column(error, line)
    if not in_source:
        return Location(error.file, error.line, column), line
    if source.path is not None:
        return Location(str(source.path), error.line, column), line
    origin = source.origin or Location("<code>", 1, 1)
    if not origin.line:
        return origin, line
    return Location(origin.file, origin.line + error.line - 1, max(origin.column, 1) + column - 1), line


def _column(error: Diagnostic, line: str) -> int:
    """Finds the caret's token in the real line, whose spacing and macros the quoted one may have lost."""
    if token := re.match(r"\w+|\S", error.quoted[error.caret :] if error.caret >= 0 else ""):
        pattern = re.compile(rf"\b{token[0]}\b" if re.match(r"\w", token[0]) else re.escape(token[0]))
        if starts := [match.start() for match in pattern.finditer(line)]:
            return starts[min(len(pattern.findall(error.quoted[: error.caret])), len(starts) - 1)] + 1
    return len(line) - len(line.lstrip()) + 1


def unknown_kernel(
    function: str, reason: str, source: Source, code: str, compiled: Sequence[str]
) -> UnknownKernel:
    """``compiled`` names the kernels in the PTX; only ``code`` shows templates that nothing instantiates."""
    where = source.path.name if source.path else "the code"
    templates = _kernel_templates(code)
    known = [name for name in compiled if name.rpartition("::")[2] not in templates]
    known = list(dict.fromkeys([*known, *templates]))
    name, bracket, _ = (part.strip() for part in function.removeprefix("::").partition("<"))
    leaf = name.rpartition("::")[2]
    if leaf in templates and not bracket:
        message = f"kernel '{name}' is a template; give its arguments, as in '{name}<{templates[leaf]}>'"
    elif leaf in templates:
        message = f"'{function}' does not fit the template {leaf}<{templates[leaf]}> in {where}: {reason}"
    elif compiled.count(name) > 1:
        message = f"kernel '{name}' has {compiled.count(name)} overloads in {where}; give each its own name"
    elif bracket and name in known:
        message = f"kernel '{name}' is not a template; write it without <...>"
    elif name in known:
        message = (
            f"'{name}' in {where} names both a kernel and something else, such as one of CUDA's own "
            f"functions; rename the kernel ({reason})"
        )
    elif not known:
        message = f"no kernel '{function}': {where} defines no __global__ function"
    else:
        elsewhere = [one for one in known if one.rpartition("::")[2] == leaf]
        hint = f"; did you mean '{elsewhere[0]}'?" if elsewhere else did_you_mean(name, known)
        listed = ", ".join(f"{one}<{templates[one]}>" if one in templates else one for one in known)
        message = f"no kernel '{function}' in {where}, which has {listed}{hint}"
    return UnknownKernel(message, function)


def _kernel_templates(code: str) -> dict[str, str]:
    """The parameter list of each kernel template, by its name without namespaces."""
    plain = re.sub(
        r"__(launch_bounds|cluster_dims|maxnreg|attribute)__\s*\((?:[^()]|\([^()]*\))*\)", "", code
    )
    pattern = r"\btemplate\s*<([^;{}]+?)>[\w\s]*\b__global__[\w\s]*?\b(\w+)\s*\("
    return {name: " ".join(parameters.split()) for parameters, name in re.findall(pattern, plain)}
