"""JSON schemas of the kind that extraction jobs use, for a model that may have random weights.

Such a model would never close a free string or end a number, and would close a list at once. So every value is
bounded, which keeps a reply moving through keys, choices and strings, and the list is longer than any reply.
"""

from typing import Any

Schema = dict[str, Any]

_MIN_RECORDS = 24


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _string(max_chars: int) -> Schema:
    return {"type": "string", "maxLength": max_chars}


def _integer(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def _choice(words: str) -> Schema:
    return {"type": "string", "enum": words.split()}


def _records(**fields: Schema) -> Schema:
    return _object(records={"type": "array", "items": _object(**fields), "minItems": _MIN_RECORDS})


SCHEMAS = {
    "orders": _records(
        order_id=_integer(1, 999_999),
        customer=_string(40),
        status=_choice("pending paid shipped delivered refunded"),
        placed_on={"type": "string", "format": "date"},
        items={"type": "array", "items": _object(product=_string(60), quantity=_integer(1, 99)), "maxItems": 3},
        is_gift={"type": "boolean"},
    ),
    "tickets": _records(
        title=_string(80),
        priority=_choice("low normal high urgent"),
        summary=_string(240),
        labels={"type": "array", "items": _choice("billing login outage feature docs"), "maxItems": 3},
        assignee={"anyOf": [_string(30), {"type": "null"}]},
    ),
    "contacts": _records(
        name=_string(40),
        age=_integer(0, 120),
        phone={"type": "string", "pattern": r"^\+[0-9]{1,3} [0-9]{3} [0-9]{4,7}$"},
        address=_object(street=_string(60), city=_string(30), country=_choice("US GB DE FR JP IN BR")),
        notes=_string(160),
    ),
}
