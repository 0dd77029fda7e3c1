"""Gemma 4's tool calls as Lark rules, with arguments that follow each tool's JSON schema.

    <|tool_call>call:NAME{key:<|"|>text<|"|>,n:[1,true,null]}<tool_call|>

That is not JSON, so llguidance's own compiler serves only for numbers. Keys come in the order in which the template
shows them to the model. A keyword that is not handled here binds nothing, since agents send every kind of schema.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from llguidance import regex_to_lark

from culet.errors import InvalidRequestError

Schema = Mapping[str, Any]

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": _NUMBER_KEYWORDS,
}
_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_MAX_RULES = 50_000  # Combinations of `anyOf` and `allOf` can multiply.

_COMMON_RULES = r"""
any: string | NUMBER | "true" | "false" | "null" | "[" (any ("," any)*)? "]" | any_object
any_object: "{" (key ":" any ("," key ":" any)*)? "}"
key: KEY | string
string: quote TEXT? quote
TEXT: /(?s:.+)/
KEY: /[\p{L}\p{N}_$@][\p{L}\p{N}_$@.\-]*/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
"""
_BARE_KEY = re.compile(r"[\w$@][\w$@.\-]*")


class CallMarkers(NamedTuple):
    open_id: int
    close_id: int
    quote_id: int


def call_rules(schemas: Mapping[str, Schema | None], markers: CallMarkers) -> str:
    """Defines `call`, which is one call of any of the tools, and `TEXT`."""
    rules: list[str] = []
    calls = []
    for name, schema in schemas.items():
        try:
            arguments = _Arguments(schema or {}, rules).rule() if schema else '"{" "}"'
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            reason = (
                "it is nested too deeply, or is only a reference to itself"
                if isinstance(error, RecursionError)
                else str(error)[:200]
            )
            raise InvalidRequestError(
                f"The parameters of the tool {name!r} are no schema: {reason}.", "tools"
            ) from None
        calls.append(f"{json.dumps(f'call:{name}')} {arguments}")
    call = f"call: <[{markers.open_id}]> ({' | '.join(calls)}) <[{markers.close_id}]>"
    return "\n".join([call, f"quote: <[{markers.quote_id}]>", *rules, _COMMON_RULES])


class _Arguments:
    """Adds the rules for one tool's parameters."""

    def __init__(self, root: Schema, rules: list[str]) -> None:
        self._root, self._rules = root, rules
        self._names: dict[str, str] = {}  # By schema, which lets one refer to itself.

    def rule(self) -> str:
        return self._value({**self._root, "type": "object"})

    def _value(self, schema: Schema | bool) -> str:
        if isinstance(schema, bool):
            return "any"
        key = json.dumps(schema)
        if key not in self._names:
            index, name = len(self._rules), self._add("")
            self._names[key] = name
            self._rules[index] += self._alternatives(schema)
        return self._names[key]

    def _add(self, body: str, prefix: str = "r") -> str:
        if len(self._rules) == _MAX_RULES:
            raise ValueError(f"it takes over {_MAX_RULES} rules")
        name = f"{prefix}{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _alternatives(self, schema: Schema) -> str:
        if "$ref" in schema:
            return self._value(self._followed(schema))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if parts := schema.get(keyword):
                rest = {key: value for key, value in schema.items() if key != keyword}
                if keyword == "allOf":
                    return self._value(_merged(*map(self._followed, parts), rest))
                return " | ".join(self._value(_merged(rest, self._followed(part))) for part in parts)
        nullable = ' | "null"' if schema.get("nullable") is True else ""
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            return self._one_of(values) + nullable
        types = schema.get("type") or [name for name, keys in _KEYWORDS_BY_TYPE.items() if schema.keys() & keys]
        listed = [types] if isinstance(types, str) else types
        return (" | ".join(self._typed(name.lower(), schema) for name in listed) or "any") + nullable

    def _followed(self, schema: Schema | bool) -> Schema:
        if isinstance(schema, bool):
            return {}
        rest = {key: value for key, value in schema.items() if key != "$ref"}
        return _merged(self._followed(self._referred(schema["$ref"])), rest) if "$ref" in schema else schema

    def _referred(self, reference: str) -> Schema:
        if not reference.startswith("#"):
            return {}  # Nothing is ever fetched.
        target: Any = self._root
        for part in unquote(reference).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if isinstance(target, Mapping) and key not in target:
                raise LookupError(f"{reference} refers to nothing")
            target = target[int(key) if isinstance(target, list) else key]
        return {} if isinstance(target, bool) else dict(target)

    def _one_of(self, values: list[Any]) -> str:
        options = [_literal(value) for value in values if not isinstance(value, str) or not value]
        if texts := [json.dumps(value) for value in values if isinstance(value, str) and value]:
            options.append(f"quote {self._add(' | '.join(texts), 'T')} quote")
        return " | ".join(options)

    def _typed(self, name: str, schema: Schema) -> str:
        match name:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return self._string(schema)
            case "integer" | "number":
                limits = {key: schema[key] for key in _NUMBER_KEYWORDS if type(schema.get(key)) in (int, float)}
                options = {"type": name, **limits, "x-guidance": {"whitespace_flexible": False}}
                return self._add(f"%json {json.dumps(options)}")
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null"'
        return "any"

    def _string(self, schema: Schema) -> str:
        shortest, longest, pattern = int(schema.get("minLength") or 0), schema.get("maxLength"), schema.get("pattern")
        limits = []
        if shortest or longest is not None:
            limits.append(f"/(?s:.{{{shortest},{'' if longest is None else int(longest)}}})/")
        if pattern and not _LOOKAROUND_OR_BACKREFERENCE.search(pattern):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "(?s:.*)"
            # Each of a pattern's alternatives may have anchors of its own.
            bare = re.sub(r"(\\.|\[(?:\\.|[^\]\\])*\])|[$^]", lambda match: match[1] or "", pattern)
            limits.append(f"/{before}({regex_to_lark(bare, 'dw')}){after}/")
        return f"quote {self._add(' & '.join(limits), 'T')} quote" if limits else "string"

    def _array(self, schema: Schema) -> str:
        items, leading = schema.get("items", True), schema.get("prefixItems") or []
        if isinstance(items, list):
            items, leading = schema.get("additionalItems", True), items
        fewest, most = int(schema.get("minItems") or 0), len(leading) if items is False else schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        firsts = [self._value(item) for item in leading[:most] or [items]]
        body = ""
        if most is None or most > len(firsts):
            counts = f"{max(fewest - len(firsts), 0)},{'' if most is None else int(most) - len(firsts)}"
            body = f'("," {self._value(items)}){{{counts}}}'
        for index in reversed(range(len(firsts))):
            comma = '"," ' if index else ""
            body = self._add(f"{comma}{firsts[index]} {body}") + ("" if index < fewest else "?")
        return f'"[" {body} "]"'

    def _object(self, schema: Schema) -> str:
        required = set(schema["required"]) if isinstance(schema.get("required"), list) else set()
        properties = dict.fromkeys(required, True) | dict(schema.get("properties") or {})
        # A schema that lists its keys and says nothing of others hardly means to invite them.
        others = schema.get("additionalProperties", "properties" not in schema)
        # `first` matches the members from some key on, and `later` does so after a comma.
        first = later = ""
        if others is not False:
            name = self._add(f"KEY & ~({' | '.join(map(json.dumps, properties))})", "T") if properties else "key"
            other = f'{name} ":" {self._value(others)}'
            later = self._add(f'("," {other})*')
            first = self._add(f"({other} {later})?")
        for key in sorted(properties, key=lambda key: (key.lower(), key), reverse=True):
            if properties[key] is False:
                continue
            member = f'{_key(key)} ":" {self._value(properties[key])}'
            if key in required:
                first, later = self._add(f"{member} {later}"), self._add(f'"," {member} {later}')
            else:
                first = self._add(f"{member} {later} | {first}" if first else f"({member} {later})?")
                later = self._add(f'("," {member})? {later}')
        return f'"{{" {first} "}}"'


def _merged(*schemas: Schema) -> Schema:
    """Keys and their schemas add up. Of any other keyword, the last counts."""
    merged: dict[str, Any] = {}
    for schema in schemas:
        for keyword, value in schema.items():
            if keyword == "properties" and keyword in merged:
                value = {**merged[keyword], **value}
            elif keyword == "required" and keyword in merged:
                value = sorted({*merged[keyword], *value})
            merged[keyword] = value
    return merged


def _key(key: str) -> str:
    return json.dumps(key) if _BARE_KEY.fullmatch(key) else f"({_literal(key)})"


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return f"quote {json.dumps(value) if value else ''} quote"
    if isinstance(value, list):
        return '"[" ' + ' "," '.join(map(_literal, value)) + ' "]"'
    if isinstance(value, Mapping):
        return '"{" ' + ' "," '.join(f'{_key(key)} ":" {_literal(value[key])}' for key in sorted(value)) + ' "}"'
    return json.dumps(json.dumps(value))
