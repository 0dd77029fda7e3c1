"""From the bytes of a request to a typed body, or to an error that names the field."""

import codecs
import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from culet.errors import InvalidRequestError

_Body = TypeVar("_Body", bound=msgspec.Struct)

Unsupported = Mapping[str, tuple[object, ...]]  # Fields that would change the answer, and their values that would not.

_FIELD_IN_ERROR = re.compile(r"at `\$\.([^`]+)`$|required field `(\w+)`$")


def decode_body(data: bytes, body_type: type[_Body], unsupported: Unsupported) -> _Body:
    """A null counts as absent. Fields that are neither in `body_type` nor in `unsupported` are ignored."""
    try:
        document = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InvalidRequestError("The request body must be a JSON object.")
    fields = {name: value for name, value in document.items() if value is not None}
    for name, value in fields.items():
        if name in unsupported and value not in unsupported[name]:
            neutral = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in unsupported[name][:1])
            raise InvalidRequestError(f"{name} is not supported; leave it out{neutral}.", name)
    try:
        return msgspec.convert(fields, body_type)
    except msgspec.ValidationError as error:
        match = _FIELD_IN_ERROR.search(str(error))
        raise InvalidRequestError(f"{error}.", (match[1] or match[2]) if match else None) from None
