"""Reads EBNF into a tree for each rule."""

import graphlib
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from culet.text.interrupts import poll

_RULE = re.compile(r"(?:^|\r)[ \t]*[\w-]+\s*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\r\n]*)
    | (?P<head>[\w-]++)\s*+::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<any>\.)
    | (?P<mark>[()|*+?]|\{[\d\s,]*+\})
    | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHAR = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_SPAN = re.compile(f"({_CHAR})(?:-({_CHAR}))?", re.DOTALL)
_ONE_CHAR = re.compile(_CHAR, re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_COUNTS = re.compile(r"\{(\d*)(,?)(\d*)\}")
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}

_Tokens = deque[tuple[str, str]]  # The kind and the text of each.


# A node with several parts equals only itself, since lexemes may be cut between them in one place and not in another.
@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    text: str


@dataclass(frozen=True, slots=True)
class CharSet:
    spans: tuple[tuple[str, str], ...]  # The first and the last character of each.
    is_negated: bool


@dataclass(frozen=True, slots=True)
class Reference:
    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Concatenation:
    items: list["Node"]


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    items: list["Node"]


@dataclass(frozen=True, slots=True, eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


Node = Literal | CharSet | Reference | Concatenation | Choice | Repeat


@dataclass(frozen=True, slots=True)
class Rules:
    bodies: dict[str, Node]
    regular: list[str]  # Those that lead to no recursion, each after the ones that it uses.
    num_uses: Counter[str]  # The start counts as a use of `root`.


def is_ebnf(grammar: str) -> bool:
    return _RULE.search(grammar) is not None


def parse(grammar: str) -> Rules:
    """Raises `ValueError`."""
    rules = _read_rules(grammar)
    named = {"root", *(text for tokens in rules.values() for kind, text in tokens if kind == "name")}
    if missing := named - rules.keys():
        raise ValueError(f"it has no rule {min(missing)!r}")
    bodies = {}
    for name, tokens in rules.items():
        bodies[name] = _as_loop(name, _choice(tokens))
        if tokens:
            raise ValueError(f"the rule {name[:40]!r} closes a bracket that it never opened")
    uses = {name: list(_references(body)) for name, body in bodies.items()}
    num_uses = Counter(["root", *(name for names in uses.values() for name in names)])
    return Rules(bodies, _free_of_recursion(uses), num_uses)


def _read_rules(grammar: str) -> dict[str, _Tokens]:
    rules: dict[str, _Tokens] = {}
    body = None
    for match in _TOKEN.finditer(grammar):
        kind = match.lastgroup
        assert kind
        if kind == "head":
            body = rules[match[kind]] = deque()
        elif kind != "blank":
            if kind == "stray" or body is None:
                line = grammar.count("\n", 0, match.start()) + 1
                raise ValueError(f"{match[0][:20]!r} is out of place or never closed, in line {line}")
            body.append((kind, match[kind]))
    return rules


def _as_loop(name: str, body: Node) -> Node:
    """Writes `a ::= x a | y` as `x* y`. The parser would keep an item for each round, and overrun its limit on text."""
    rounds, ends = list[Node](), list[Node]()
    for option in _options(body):
        if isinstance(option, Concatenation) and Reference(name) in (tails := _options(option.items[-1])):
            rounds.append(_concatenation(head := option.items[:-1]))
            if others := [tail for tail in tails if tail != Reference(name)]:
                ends.append(_concatenation([*head, _one_of(others)]))
        else:
            ends.append(option)
    if not rounds or not ends or any(name in _references(each) for each in (*rounds, *ends)):
        return body
    return Concatenation([Repeat(_one_of(rounds), 0, None), _one_of(ends)])


def _options(node: Node) -> list[Node]:
    match node:
        case Choice(items):
            return items
        case Repeat(item, 0, 1):
            return [item, Literal("")]
    return [node]


def _references(node: Node) -> Iterator[str]:
    match node:
        case Reference(name):
            yield name
        case Concatenation(items) | Choice(items):
            for item in items:
                yield from _references(item)
        case Repeat(item):
            yield from _references(item)


def _free_of_recursion(uses: dict[str, list[str]]) -> list[str]:
    sorter, found = graphlib.TopologicalSorter(uses), list[str]()
    with suppress(graphlib.CycleError):  # It still yields every rule that leads to no cycle.
        sorter.prepare()
    while ready := sorter.get_ready():
        found += ready
        sorter.done(*ready)
    return found


def _choice(tokens: _Tokens) -> Node:
    """Takes the tokens before a closing bracket, or all of them."""
    options: list[list[Node]] = [[]]
    while tokens and tokens[0] != ("mark", ")"):
        poll()
        kind, text = tokens.popleft()
        items = options[-1]
        if kind != "mark":
            items.append(_atom(kind, text))
        elif text == "|":
            options.append([])
        elif text == "(":
            items.append(_choice(tokens))
            if not tokens:
                raise ValueError("a bracket is never closed")
            tokens.popleft()
        elif items:
            least, most = _counts(text)
            items[-1] = Literal("") if least == most == 0 else Repeat(items[-1], least, most)
        else:
            raise ValueError(f"{text[:20]!r} has nothing to repeat")
    return _one_of(list(map(_concatenation, options)))


def _concatenation(items: list[Node]) -> Node:
    return Concatenation(items) if len(items) > 1 else items[0] if items else Literal("")


def _one_of(options: list[Node]) -> Node:
    return Choice(options) if len(options) > 1 else options[0]


def _atom(kind: str, text: str) -> Node:
    match kind:
        case "name":
            return Reference(text)
        case "literal":
            return Literal("".join(map(_unescape, _ONE_CHAR.findall(text))))
        case "set" if text != "^":
            ends = _SPAN.findall(text.removeprefix("^"))
            return CharSet(tuple((_unescape(first), _unescape(last or first)) for first, last in ends), text[:1] == "^")
    return CharSet((("\0", "\U0010ffff"),), is_negated=False)


def _counts(mark: str) -> tuple[int, int | None]:
    if mark in _REPEATS:
        return _REPEATS[mark]
    if not (match := _COUNTS.fullmatch("".join(mark.split()))) or not any(match.groups()):
        raise ValueError(f"{mark[:20]!r} is no count")
    least = int(match[1] or 0)
    return least, int(match[3]) if match[3] else None if match[2] else least


def _unescape(char: str) -> str:
    if len(char) > 2:
        return chr(int(char[2:], 16))
    if len(char) == 2 and char[1].isalnum() and char[1] not in _CONTROLS:
        raise ValueError(f"it has the unknown escape {char}")
    return _CONTROLS.get(char[1], char[1]) if len(char) == 2 else char
