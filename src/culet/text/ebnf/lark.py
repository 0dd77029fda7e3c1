"""Writes EBNF's rules in Lark, where a name in capitals is a lexeme."""

import itertools
import json
import re

from culet.text.ebnf.lexemes import find_lexemes
from culet.text.ebnf.syntax import CharSet, Choice, Concatenation, Literal, Node, Reference, Repeat, Rules, parse
from culet.text.schema.cache import cached_as_json


@cached_as_json
def ebnf_to_lark(grammar: str) -> str:
    """Raises `ValueError`. Faults that Lark shares, such as a reversed range, are left for llguidance to find."""
    return _Writer(parse(grammar)).write()


class _Writer:
    def __init__(self, rules: Rules) -> None:
        self._bodies, self._lexemes = rules.bodies, find_lexemes(rules)
        self._names: dict[str, str] = {}
        self._unnamed: dict[str, str] = {}  # By their text, the lexemes that are only part of a rule.
        for index, name in enumerate(rules.bodies):
            unique = f"r{index}_{re.sub(r'[^A-Za-z0-9]', '_', name[:40])}"
            self._names[name] = unique.upper() if name in self._lexemes.whole_rules else unique.lower()

    def write(self) -> str:
        lines = [f"start: {self._names['root']}"]
        for name, body in self._bodies.items():
            text = self._whole(body) if name in self._lexemes.whole_rules else self._parsed(body)
            lines.append(f"{self._names[name]}: {text}")
        return "\n".join([*lines, *(f"{name}: {text}" for text, name in self._unnamed.items())])

    def _whole(self, node: Node) -> str:
        match node:
            case Literal(text):
                return json.dumps(text)
            case CharSet(spans, is_negated):  # By code points, since a regex gives a meaning to `&&`, `--` and more.
                written = (f"\\x{{{ord(first):x}}}-\\x{{{ord(last):x}}}" for first, last in spans)
                return f"/[{'^' * is_negated}{''.join(written)}]/"
            case Reference(name):
                return self._names[name]
            case Concatenation(items):
                return " ".join(_grouped(item, self._whole(item), Choice) for item in items)
            case Choice(items):
                return " | ".join(map(self._whole, items))
            case Repeat(item):
                return _grouped(item, self._whole(item), Choice, Concatenation, Repeat) + _mark(node)

    def _parsed(self, node: Node) -> str:
        is_whole = self._lexemes.is_whole
        if is_whole(node):
            return self._lexeme(node)
        match node:
            case Literal(text):
                return " ".join(json.dumps(text[run]) for run in self._runs(node, len(text)))
            case Concatenation(items):
                runs = (items[run] for run in self._runs(node, len(items)))
                return " ".join(
                    self._lexeme(Concatenation(run)) if run[1:] else _grouped(run[0], self._parsed(run[0]), Choice)
                    for run in runs
                )
            case Choice(items):  # Whole options make one lexeme, since the parser takes at most 2,000.
                joined = [self._lexeme(Choice(whole))] if (whole := list(filter(is_whole, items))) else []
                return " | ".join([*joined, *map(self._parsed, itertools.filterfalse(is_whole, items))])
            case Repeat(item):
                return _grouped(item, self._parsed(item), Choice, Concatenation, Repeat, Literal) + _mark(node)
        return self._whole(node)

    def _lexeme(self, node: Node) -> str:
        text = self._whole(node)
        return text if isinstance(node, Reference) else self._unnamed.setdefault(text, f"L{len(self._unnamed)}")

    def _runs(self, node: Node, length: int) -> list[slice]:
        ends = (index for index in range(1, length) if self._lexemes.ends_at(node, index))
        return [slice(start, end) for start, end in itertools.pairwise([0, *ends, length])]


def _grouped(node: Node, text: str, *loose: type) -> str:
    return f"({text})" if isinstance(node, loose) else text


def _mark(node: Repeat) -> str:
    return f"{{{node.least},{'' if node.most is None else node.most}}}"
