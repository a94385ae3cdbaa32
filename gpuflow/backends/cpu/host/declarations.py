"""Divides a source into declarations, and finds those that the requested kernels can reach.

This is no C++ parser. It relies on the device compiler having accepted the source, and goes by names alone,
so it may keep a declaration that is not needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuflow.backends.cpu.host.tokens import Tokens

DEVICE_WORDS = frozenset({"__global__", "__device__", "__constant__", "__shared__", "__managed__"})
ATTRIBUTES = frozenset({"__attribute__", "alignas", "__declspec"})
_NOT_FUNCTIONS = ATTRIBUTES | {
    "decltype",
    "noexcept",
    "requires",
    "explicit",
    "typeof",
    "__typeof__",
    "sizeof",
}
_CLASS_KEYS = frozenset({"struct", "class", "union"})
_ALWAYS_USABLE = DEVICE_WORDS | {"constexpr", "consteval", "default", "delete", "virtual", "override"}
_KEYWORDS = frozenset({"final", "const", "volatile", "int", "float", "double", "char", "void", "unsigned"})
_AFTER_A_NAME = ATTRIBUTES | {";", ",", "=", "[", "{", ":", "final"}
#: Functions that the language calls without their being named.
_CALLED_IMPLICITLY = frozenset({"operator", "begin", "end", "get"})


@dataclass(eq=False)
class Declaration:
    start: int
    end: int = 0
    #: The index after any ``template <...>``.
    specifiers: int = 0
    #: The index of a function's parameter list, and of the brace that opens its body or a class's.
    parameters: int | None = None
    body: int | None = None
    #: The words outside brackets and initialisers.
    head: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    #: Of a class, with those of the classes inside it.
    methods: list[Declaration] = field(default_factory=list)

    @property
    def is_function(self) -> bool:
        return self.parameters is not None and "typedef" not in self.head

    @property
    def is_template(self) -> bool:
        return self.specifiers > self.start


def split(tokens: Tokens, start: int, end: int) -> Iterator[Declaration]:
    """The declarations in a range, and in the namespaces and ``extern "C"`` blocks inside it."""
    while start < end:
        first, second = tokens[start].text, tokens[start + 1].text
        opens_scope = "namespace" in (first, second) and first != "using"
        opens_scope |= first == "extern" and second.startswith('"') and tokens[start + 2].text == "{"
        if opens_scope and tokens[brace := tokens.find(start, "{", ";")].text == "{":
            yield from split(tokens, brace + 1, tokens[brace].last)
            start = tokens[brace].last + 1
        elif first in ("public", "private", "protected", ":", ";"):
            start += 1
        else:
            declaration = _read(tokens, start, end)
            yield declaration
            start = declaration.end


def _read(tokens: Tokens, start: int, end: int) -> Declaration:
    found = Declaration(start)
    index = start
    while tokens[index].text == "template" and tokens[index + 1].text == "<":
        index = tokens.skip(index + 1)
    found.specifiers = index
    after_colon = False
    while index < end and tokens[index].text != ";":
        token, previous = tokens[index], tokens[index - 1]
        if token.text == "operator" and found.parameters is None:
            found.names = {"operator"}
            found.parameters = index = tokens.find(index + 2, "(", ";")
            continue
        if token.text == "=":
            found.head |= {tokens[index + 1].text} & {"default", "delete"}
            index = tokens.find(index + 1, ",", ";")
            continue
        if token.text == "(" and found.parameters is None and previous.text not in _NOT_FUNCTIONS:
            _read_parentheses(tokens, index, found)
        elif token.text == "{" and found.is_function:
            if not after_colon or previous.text in (")", "}", "."):
                found.body = index
                index = token.last
                break
        elif token.text == "{":
            _read_braces(tokens, index, found)
            after_colon = False
        elif token.text == ":":
            after_colon = True
        elif token.is_word:
            found.head.add(token.text)
            following = tokens[tokens.skip(index + 1) if tokens[index + 1].text == "<" else index + 1].text
            if following in _AFTER_A_NAME and not after_colon and not found.is_function:
                found.names.add(token.text)
        index = tokens.skip(index)
    found.end = min(index + 1, end)
    found.names -= _KEYWORDS | _CLASS_KEYS | DEVICE_WORDS | {"enum", "typedef", "static", "inline"}
    return found


def _read_parentheses(tokens: Tokens, index: int, found: Declaration) -> None:
    """Either a function's parameters, or a declarator such as ``(*name)``."""
    last = tokens[index].last
    if tokens[index + 1].text in ("*", "&") or tokens[last + 1].text in ("(", "["):
        found.names |= tokens.words(index, last)
    elif tokens[index - 1].text != ")":
        found.parameters = index
        name = found.specifiers
        while (following := tokens.skip(name)) < index:
            name = name if tokens[following].text == "<" and tokens.skip(following) == index else following
            if name != following:
                break
        found.names = {tokens[name].text}


def _read_braces(tokens: Tokens, index: int, found: Declaration) -> None:
    if "enum" in found.head:
        found.names |= {
            tokens[inner].text
            for inner in tokens.level(index + 1, tokens[index].last)
            if tokens[inner - 1].text in ("{", ",")
        }
    elif found.head & _CLASS_KEYS and found.body is None:
        found.body = index
        for member in split(tokens, index + 1, tokens[index].last):
            if not member.is_function or (member.body is None and "static_assert" in member.head):
                found.methods += member.methods
                continue
            if member.names & found.names or member.head & {"virtual", "override"}:
                member.names.add("operator")
            found.methods.append(member)


def usable_on_device(tokens: Tokens, declaration: Declaration) -> bool:
    head = declaration.head
    if "static_assert" in head or "template" in head:  # the second is an explicit instantiation
        return False
    if declaration.is_function:
        # Without a body it may be a constant, as in ``const int n(4)``, or a deduction guide.
        after = tokens[tokens[declaration.parameters or 0].last + 1].text
        constant = after in (";", ",") and "const" in head
        guide = after == "->" and declaration.body is None and "auto" not in head
        return constant or guide or bool(head & _ALWAYS_USABLE)
    type_words = _CLASS_KEYS | {"enum", "typedef", "using", "namespace", "concept"}
    return bool(head & (_ALWAYS_USABLE | type_words | {"const"}))


def reachable(tokens: Tokens, declarations: list[Declaration], roots: list[Declaration]) -> set[Declaration]:
    """The device code, types and constants that ``roots`` lead to. Methods count one by one."""
    waiting: dict[str, list[Declaration]] = defaultdict(list)
    named = set(_CALLED_IMPLICITLY)
    kept: set[Declaration] = set()
    pending = list(roots)

    def offer(declaration: Declaration) -> None:
        if not usable_on_device(tokens, declaration):
            return
        if declaration.names & named or {"using", "namespace"} <= declaration.head:
            pending.append(declaration)
        for name in declaration.names:
            waiting[name].append(declaration)

    for declaration in declarations:
        offer(declaration)
    while pending:
        declaration = pending.pop()
        if declaration in kept:
            continue
        kept.add(declaration)
        for name in _mentioned(tokens, declaration) - named:
            named.add(name)
            pending += waiting.pop(name, ())
        for method in declaration.methods:
            offer(method)
    return kept


def _mentioned(tokens: Tokens, declaration: Declaration) -> set[str]:
    words, start = set(), declaration.start
    for method in declaration.methods:
        words |= tokens.words(start, method.start)
        start = method.end
    return words | tokens.words(start, declaration.end)
