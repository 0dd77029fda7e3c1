"""From the bytes of a request to a typed body, or to an error that names the field."""

import codecs
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from culet.errors import InvalidRequestError

_Body = TypeVar("_Body", bound=msgspec.Struct)

Json = dict[str, Any]
TokenCount = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Unsupported = Mapping[str, tuple[object, ...]]  # Fields that would change the answer, and their values that would not.

_MAX_DEPTH = 64
_PATH_IN_ERROR = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
_MISSING_FIELD = re.compile(r"required field `(\w+)`")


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
        if name in body_type.__struct_fields__ and _is_too_deep(value):
            raise InvalidRequestError(f"{name} is nested more than {_MAX_DEPTH} deep.", name)
        if name in unsupported and value not in unsupported[name]:
            neutral = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in unsupported[name][:1])
            raise InvalidRequestError(f"{name} is not supported; leave it out{neutral}.", name)
    body: _Body = convert(fields, body_type)
    return body


def convert(value: object, value_type: Any, where: str = "") -> Any:
    """Gives a type to the part of a body that is found at `where`."""
    try:
        return msgspec.convert(value, value_type, str_keys=True)
    except msgspec.ValidationError as error:
        problem, *path = _PATH_IN_ERROR.split(str(error))
        param = ".".join(filter(None, [where, *path, *_MISSING_FIELD.findall(problem)])).replace(".[", "[")
        raise InvalidRequestError(f"{param} is not valid: {problem[:200]}.", param) from None


def _is_too_deep(value: object) -> bool:
    level: Iterable[Any] = [value]
    for _ in range(_MAX_DEPTH):
        containers = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not containers:
            return False
        level = (child for container in containers for child in container)
    return True
