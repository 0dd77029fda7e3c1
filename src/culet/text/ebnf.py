"""From EBNF as llama.cpp writes it to llguidance's Lark.

llguidance's own converter garbles Unicode escapes and some names, and its time grows with the square of the rules.
"""

import graphlib
import json
import re
from contextlib import suppress

_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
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

_Tokens = list[tuple[str, str]]  # The kind and the text of each.


def is_ebnf(grammar: str) -> bool:
    return _RULE.search(grammar) is not None


def ebnf_to_lark(grammar: str) -> str:
    """Raises `ValueError`. Faults that Lark shares, such as a missing bracket, are left for llguidance to find."""
    rules = _read_rules(grammar)
    uses = {name: {text for kind, text in body if kind == "name"} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"it has no rule {min(missing)!r}")
    # Lark takes a name in capitals for a lexeme, whose masks cost far less than those of a rule.
    lexemes, names = _free_of_recursion(uses), {}
    for index, name in enumerate(rules):
        unique = f"r{index}_{re.sub(r'[^A-Za-z0-9]', '_', name[:40])}"
        names[name] = unique.upper() if name in lexemes else unique.lower()
    lines = [f"{names[name]}: {_write(body, names)}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(grammar: str) -> dict[str, _Tokens]:
    rules: dict[str, _Tokens] = {}
    body = None
    for match in _TOKEN.finditer(grammar):
        kind = match.lastgroup
        assert kind
        if kind == "head":
            body = rules[match[kind]] = []
        elif kind != "blank":
            if kind == "stray" or body is None:
                line = grammar.count("\n", 0, match.start()) + 1
                raise ValueError(f"{match[0][:20]!r} is out of place or never closed, in line {line}")
            body.append((kind, match[kind]))
    return rules


def _free_of_recursion(uses: dict[str, set[str]]) -> set[str]:
    sorter, found = graphlib.TopologicalSorter(uses), set[str]()
    with suppress(graphlib.CycleError):  # It still yields every rule that leads to no cycle.
        sorter.prepare()
    while ready := sorter.get_ready():
        found.update(ready)
        sorter.done(*ready)
    return found


def _write(body: _Tokens, names: dict[str, str]) -> str:
    words = ["("]
    for kind, text in [*body, ("mark", ")")]:
        match kind:
            case "name":
                text = names[text]
            case "literal":
                text = json.dumps("".join(map(_unescape, _ONE_CHAR.findall(text))))
            case "set":
                text = _write_set(text)
            case "any":
                text = "/(?s:.)/"
            case _ if text in ("|", ")") and words[-1] in ("(", "|"):
                words.append('""')
            case _:
                text = "".join(text.split())
        words.append(text)
    return " ".join(words[1:-1])


def _write_set(text: str) -> str:
    """By code points, since a regex gives a meaning to `&&`, `--` and much else."""
    spans = _SPAN.findall(text.removeprefix("^"))
    written = ("-".join(f"\\x{{{ord(_unescape(end)):x}}}" for end in span if end) for span in spans)
    return f"/[{'^' * text.startswith('^')}{''.join(written)}]/"


def _unescape(char: str) -> str:
    if len(char) > 2:
        return chr(int(char[2:], 16))
    if len(char) == 2 and char[1].isalnum() and char[1] not in _CONTROLS:
        raise ValueError(f"it has the unknown escape {char}")
    return _CONTROLS.get(char[1], char[1]) if len(char) == 2 else char
