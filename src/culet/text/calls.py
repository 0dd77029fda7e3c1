"""Reads one tool call, `call:NAME{key:value}`, and the drifts from that form which leave its meaning certain."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

# Stands for the quote token in a call's text. Decoded text holds no lone surrogate, so a string that spells the
# token's name letter by letter cannot end itself.
DELIMITER = "\ud800"

_MAX_DEPTH = 48  # A call must fit within a request's depth when the client sends it back.
_LABEL = re.compile(r"\A(?:call)?\s*+:")
_NAME = re.compile(r"[^\s{(\ud800]+")
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""\ud800[^\ud800]*+\ud800|"(?:[^"\\\ud800]|\\.)*+"|'[^'\\\ud800]*+'""")
_BARE_KEY = re.compile(r"""(?!["'])[^:=,{}\ud800]+""")
_BARE_VALUE = re.compile(r"""(?!["'])[^,{}\[\]()\ud800]+""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LITERALS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}

Schema = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        return msgspec.json.encode(self.arguments).decode()


def read_call(text: str, schemas: Mapping[str, Schema], is_closed: bool) -> ToolCall | None:
    """None if the meaning is in doubt. `is_closed` says that the closing token followed, which excuses a last brace."""
    reader = _Reader(_LABEL.sub("", text.strip()), is_closed)
    try:
        return reader.call(schemas)
    except ValueError:
        return None


class _Reader:
    """Recursive descent that never goes back. Raises `ValueError` where the text fits no form."""

    def __init__(self, text: str, is_closed: bool) -> None:
        self._text = text
        self._is_closed = is_closed
        self._at = 0

    def call(self, schemas: Mapping[str, Schema]) -> ToolCall:
        name = self._require(_NAME)
        if self._take("{"):
            arguments = self._object(schemas.get(name, {}), "}", 0)
        elif self._take("("):
            arguments = self._object(schemas.get(name, {}), ")", 0)
        else:
            raise ValueError("no arguments")
        if not self._is_at_end():
            raise ValueError("text after the arguments")
        return ToolCall(name, arguments)

    def _object(self, schema: Schema, closer: str, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while not self._take(closer):
            key = self._string()
            if key is None:
                key = self._require(_BARE_KEY).rstrip()
            if not (self._take(":") or self._take("=")):
                raise ValueError("a key without a value")
            members[key] = self._value(schema.get("properties", {}).get(key, {}), depth + 1)
            if depth == 0 and self._is_closed and self._is_at_end():
                break
            self._pass_comma(closer)
        return members

    def _value(self, schema: Schema, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        if self._take("{"):
            return self._object(schema, "}", depth)
        if self._take("["):
            items = []
            while not self._take("]"):
                items.append(self._value(schema.get("items", {}), depth + 1))
                self._pass_comma("]")
            return items
        if (string := self._string()) is not None:
            return string
        return _bare_value(self._require(_BARE_VALUE).rstrip(), schema)

    def _string(self) -> str | None:
        quoted = self._match(_STRING)
        if quoted is None:
            return None
        if quoted[0] == '"' and "\\" in quoted:
            return msgspec.json.decode(quoted, type=str)
        return quoted[1:-1]

    def _pass_comma(self, closer: str) -> None:
        if not self._take(",") and not self._text.startswith(closer, self._at):
            raise ValueError("no comma")

    def _take(self, char: str) -> bool:
        is_next = not self._is_at_end() and self._text[self._at] == char
        self._at += is_next
        return is_next

    def _require(self, pattern: re.Pattern[str]) -> str:
        if (found := self._match(pattern)) is None:
            raise ValueError(f"no {pattern.pattern}")
        return found

    def _match(self, pattern: re.Pattern[str]) -> str | None:
        if self._is_at_end() or not (match := pattern.match(self._text, self._at)):
            return None
        self._at = match.end()
        return match[0]

    def _is_at_end(self) -> bool:
        """Passes any whitespace first."""
        space = _SPACE.match(self._text, self._at)
        assert space is not None
        self._at = space.end()
        return self._at == len(self._text)


def _bare_value(word: str, schema: Schema) -> Any:
    if (":" in word or "=" in word) and len(word.split()) > 1:
        raise ValueError("perhaps two members without a comma")
    if word != "null" and schema.get("type") == "string" and (word != "None" or word in schema.get("enum", ())):
        return word
    if word in _LITERALS:
        return _LITERALS[word]
    if not (number := _NUMBER.fullmatch(word)):
        return word
    if not any(number.groups()):
        return int(word)
    if not math.isfinite(value := float(word)):
        raise ValueError("a number beyond JSON")
    return value
