"""A request's tools, checked and rewritten in the few words of JSON Schema that Gemma 4's template can show."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import msgspec

from culet.errors import InvalidRequestError

Tool = Mapping[str, Any]  # In the form of OpenAI's chat API: {"type": "function", "function": {"name": ...}}.

_MAX_SCHEMA_BYTES = 2 << 20  # Of all the tools together, counting a definition at each use.
_MAX_SCHEMA_DEPTH = 32
_MAX_NESTED_REFS = 8
_NAME = re.compile(r"[\w.:/@-]{1,256}")
_UNIONS = ("anyOf", "oneOf")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

_Schema = dict[str, Any]


def declare_tools(tools: Sequence[Tool]) -> list[Tool]:
    if not isinstance(tools, list | tuple):
        raise InvalidRequestError("tools must be a list.", "tools")
    declared: dict[str, Tool] = {}
    inliner = _Inliner()
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type") not in (None, "function"):
            raise InvalidRequestError(f'{where} must be {{"type": "function", "function": {{...}}}}.', where)
        name, description, schema = function.get("name"), function.get("description"), function.get("parameters")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidRequestError(f"{where} needs a name of 1 to 256 letters, digits and _.:/@-.", where)
        if name in declared:
            raise InvalidRequestError(f"{where} repeats the name {name!r}.", where)
        if not isinstance(description, str | None) or not isinstance(schema, dict | None):
            raise InvalidRequestError(f"{where} needs a string as its description and an object as its schema.", where)
        parameters = _simplify(inliner.inline(schema, where)) | {"type": "object"} if schema else {}
        # The template shows no description of the parameters as a whole, which is where a union of them is spelled.
        if schema and any(key in schema for key in _UNIONS):
            description = f"{description or ''} {parameters.get('description', '')}".strip()
        function = {"name": name, "description": description or "", "parameters": parameters}
        declared[name] = {"type": "function", "function": function}
    return list(declared.values())


def schemas_by_name(declared: Sequence[Tool]) -> dict[str, _Schema]:
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in declared}


class _Inliner:
    """Replaces each `$ref` and `allOf` with what it means, within one budget of size."""

    def __init__(self) -> None:
        self._num_bytes = 0

    def inline(self, root: _Schema, where: str) -> _Schema:
        self._root, self._where = root, where
        return self._walk(self._charged(root), ("#",), 0)

    def _walk(self, schema: object, refs: tuple[str, ...], depth: int) -> _Schema:
        if not isinstance(schema, dict):
            return {}
        if depth > _MAX_SCHEMA_DEPTH:
            raise self._refusal(f"is nested more than {_MAX_SCHEMA_DEPTH} deep")
        own = {key: value for key, value in schema.items() if key not in ("$ref", "$defs", "definitions", "allOf")}
        if isinstance(properties := own.pop("properties", None), dict):
            own["properties"] = {name: self._walk(each, refs, depth + 1) for name, each in properties.items()}
        for key in ("items", "additionalProperties", "prefixItems", *_UNIONS):
            if isinstance(value := own.get(key), list):
                own[key] = [self._walk(each, refs, depth + 1) for each in value]
            elif isinstance(value, dict):
                own[key] = self._walk(value, refs, depth + 1)
        bases = [self._walk(each, refs, depth + 1) for each in _as_list(schema.get("allOf"))]
        if isinstance(ref := schema.get("$ref"), str):
            if ref in refs or len(refs) > _MAX_NESTED_REFS:
                bases.append({"type": "object"})
            else:
                bases.append(self._walk(self._charged(self._find(ref)), (*refs, ref), depth + 1))
        return _merged([*bases, own])

    def _find(self, ref: str) -> object:
        """None for a reference that leads nowhere or to another document, which is never fetched."""
        target: object = self._root if ref.startswith("#/") else None
        for step in unquote(ref).split("/")[1:]:
            if isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
                target = target[int(step)]
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target

    def _charged(self, schema: object) -> object:
        try:
            self._num_bytes += len(msgspec.json.encode(schema))
        except (TypeError, ValueError, RecursionError):
            raise self._refusal("is not JSON") from None
        if self._num_bytes > _MAX_SCHEMA_BYTES:
            raise self._refusal(f"takes the tools past {_MAX_SCHEMA_BYTES} bytes, with references written out")
        return schema

    def _refusal(self, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f"The schema of {self._where} {reason}.", self._where)


def _simplify(schema: _Schema) -> _Schema:
    """Gives a schema one type. What the template would pass over in silence is added to the description."""
    schema, notes = dict(schema), []
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if options := [option for key in _UNIONS for option in _as_list(schema.pop(key, None))]:
        others = [option for option in options if option.get("type") != "null"]
        if len(others) < len(options):
            schema["nullable"] = True
        if len(others) == 1:
            return _simplify(_merged([others[0], schema]))
        if all("const" in option or "enum" in option for option in others):
            schema["enum"] = [each for option in others for each in _as_list(option.get("enum", [option.get("const")]))]
        else:
            notes.append(f"Any of: {_json(others)}")
            schema.setdefault("type", [kind for option in others for kind in _types(option)])
    kinds, values = _types(schema), _as_list(schema.pop("enum", None))
    if "null" in kinds or None in values:
        schema["nullable"] = True
    schema["type"] = "|".join(kind for kind in kinds if kind != "null") or ("null" if kinds else "any")
    if values := [value for value in values if value is not None]:
        schema["enum"] = values
    shown = {"string": ("enum",), "array": ("items",), "object": ("properties", "required")}.get(schema["type"], ())
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    for key in ("enum", "items", "prefixItems", "properties", "required", "additionalProperties"):
        if key not in shown and (value := schema.pop(key, None)) and isinstance(value, dict | list):
            notes.append(f"{key}: {_json(value)}")
    if schema["type"] == "object":
        schema["properties"] = {name: _simplify(each) for name, each in schema.get("properties", {}).items()}
        schema["required"] = [name for name in _as_list(schema.get("required")) if isinstance(name, str)]
        if not schema["required"]:
            del schema["required"]
    if isinstance(items := schema.pop("items", None), dict) and items:
        schema["items"] = _simplify(items)
    if notes:
        schema["description"] = " ".join([str(schema.get("description") or ""), *notes]).strip()
    return schema


def _types(schema: _Schema) -> list[str]:
    """The types that a schema names, or failing that implies."""
    named = schema.get("type")
    kinds = [kind.lower() for kind in ([named] if isinstance(named, str) else _as_list(named)) if isinstance(kind, str)]
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    implied = [_JSON_TYPES.get(type(value), "null") for value in values]
    implied += [kind for key, kind in (("properties", "object"), ("items", "array")) if key in schema]
    return list(dict.fromkeys(kinds or implied))


def _merged(schemas: list[_Schema]) -> _Schema:
    """Later schemas win, but properties and requirements add up."""
    merged = {key: value for schema in schemas for key, value in schema.items()}
    if "properties" in merged:
        merged["properties"] = {name: each for schema in schemas for name, each in schema.get("properties", {}).items()}
    if "required" in merged:
        merged["required"] = [name for schema in schemas for name in _as_list(schema.get("required"))]
    return merged


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
