"""Checks what a pipeline file hands to the compiler, so that it can neither inject code nor run programs."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpuflow.errors import SpecError, suggest

_IDENTIFIER = r"[A-Za-z_]\w*"
_FUNCTION = re.compile(rf"(::)?{_IDENTIFIER}(::{_IDENTIFIER})* *(<[\w :,<>*+\-/()]*>)?", re.ASCII)
_COMMENT = re.compile(r"//|/\*")
_BOOLEAN = "true|false"
_NUMBERS = r"\d+(,\d+)*"
_ASSEMBLER_FLAG = (
    r"-O[0-3]|-v|--verbose|-dl[cs]m=(ca|cg|cs|cv|wb|wt)|--?warn-(on-)?(spills|lmem-usage|double-usage)"
    r"|--?maxrregcount=\d+|--allow-expensive-optimizations=(true|false)|--register-usage-level=\d+"
)
#: Flags that both compilers know, and the values that each takes.
_VALUES = {
    "use_fast_math": None,
    "extra-device-vectorization": None,
    "restrict": None,
    "disable-warnings": None,
    "expt-relaxed-constexpr": None,
    "extended-lambda": None,
    "generate-line-info": None,
    "ftz": _BOOLEAN,
    "fmad": _BOOLEAN,
    "prec-div": _BOOLEAN,
    "prec-sqrt": _BOOLEAN,
    "maxrregcount": r"\d+",
    "optimize": "[0-3]",
    "std": r"c\+\+(17|20)",
    "diag-suppress": _NUMBERS,
    "diag-error": _NUMBERS,
    "ptxas-options": f"({_ASSEMBLER_FLAG})(,({_ASSEMBLER_FLAG}))*",
    "define-macro": r".+",
    "undefine-macro": _IDENTIFIER,
}
_EXAMPLES = {"std": "c++17 or c++20", "ptxas-options": "tuning flags such as -O2 or -dlcm=cg"}
_ALIASES = {
    "w": "disable-warnings", "lineinfo": "generate-line-info", "Xptxas": "ptxas-options",
    "expt-extended-lambda": "extended-lambda", "use-fast-math": "use_fast_math",
}  # fmt: skip
_JOINED = {"D": "define-macro", "U": "undefine-macro", "O": "optimize"}
#: Always in force, or about host code only.
_WITHOUT_EFFECT = ("expt-relaxed-constexpr", "extended-lambda", "generate-line-info", "optimize")
_REMEDIES = {
    r"-I|--?include-path|-isystem": "list header folders under 'include'",
    r"--?(arch|gpu-architecture|gencode|generate-code|code)\b": "the target is the GPU in use, or --arch",
}


def check_function(function: str) -> None:
    """Accepts a name with namespaces and template arguments, and nothing else."""
    if not _FUNCTION.fullmatch(function) or _COMMENT.search(function) or not _one_name(function):
        raise SpecError(
            f"{function!r} is not a kernel name; write it like 'scale' or 'ns::reduce<float, 256>'"
        )


def _one_name(function: str) -> bool:
    """Whether brackets pair up, and the first ``<`` closes at the very end."""
    opened: list[str] = []
    for index, character in enumerate(function):
        if character == "(" or (character == "<" and "(" not in opened):
            opened.append(character)
        elif character == ")" or (character == ">" and "(" not in opened):
            if not opened or opened.pop() + character not in ("()", "<>"):
                return False
            if not opened and index != len(function) - 1:
                return False
    return not opened


def define_line(name: str, value: str) -> str:
    if not re.fullmatch(_IDENTIFIER, name, re.ASCII):
        raise SpecError(f"{name!r} is not a macro name; use letters, digits and underscores")
    outside_quotes = re.sub(r'"[^"\\]*"|\'[^\'\\]\'', "", value)
    if not value.isprintable() or re.search(r"""[;{}#\\"']|//|/\*|\*/|<%|%>|%:|_Pragma""", outside_quotes):
        raise SpecError(
            f"macro {name} has the value {value!r}; expected a number, a type, a quoted text or an "
            "expression on one line. Put other C++ in the source"
        )
    return f"#define {name} {value}\n"


def parse_options(options: Sequence[str]) -> tuple[tuple[str, ...], str]:
    """The flags in the spelling that both compilers take, and ``-D`` and ``-U`` as preprocessor lines."""
    flags: dict[str, str] = {"std": "--std=c++17"}
    macros = ""
    words = iter([word for option in options for word in option.split()])
    for word in words:
        name, value = _split(word)
        pattern = _VALUES[name]
        if pattern and not value:
            value = next(words, "")
        if not re.fullmatch(pattern or "", value, re.ASCII):
            expected = _EXAMPLES.get(name) or {None: "no value", _BOOLEAN: "true or false"}.get(pattern)
            raise SpecError(f"option --{name} takes {expected or 'a number or name'}, got {value!r}")
        if name == "define-macro":
            macro, equals, body = value.partition("=")
            macros += define_line(macro, body if equals else "1")
        elif name == "undefine-macro":
            macros += f"#undef {value}\n"
        elif name == "ptxas-options":
            flags.update({part: f"--{name}={part}" for part in value.split(",")})
        elif name not in _WITHOUT_EFFECT:
            flags[name] = f"--{name}={value}" if pattern else f"--{name}"
    return tuple(flags.values()), macros


def _split(word: str) -> tuple[str, str]:
    name, _, value = word.lstrip("-").partition("=")
    name = _ALIASES.get(name, name)
    if word.startswith("-") and name in _VALUES:
        return name, value
    if word.startswith("-") and word[1:2] in _JOINED:
        return _JOINED[word[1]], word[2:]
    for pattern, remedy in _REMEDIES.items():
        if re.match(pattern, word):
            raise SpecError(f"compiler option {word!r} is not allowed; {remedy}")
    allowed = [f"--{flag}" for flag in _VALUES if flag not in _WITHOUT_EFFECT]
    raise SpecError(
        f"compiler option {word!r} is not allowed, only those that tune device code{suggest(word, allowed)}"
    )


def assembler_flags(flags: Sequence[str]) -> list[str]:
    """What the compilers pass on to ptxas, given the flags from ``parse_options``."""
    passed = []
    for flag in flags:
        name, _, value = flag.partition("=")
        if name == "--ptxas-options":
            passed.append(value)
        elif name in ("--fmad", "--maxrregcount"):
            passed.append(flag)
    return passed
