"""The fields of a multipart form, from a body that has already been read within the server's limits."""

from email.parser import BytesHeaderParser, HeaderParser

from culet.errors import InvalidRequestError
from culet.server.body import Json

_MAX_FIELDS = 64
_MAX_TEXT_BYTES = 1 << 14  # Of a field's headers, and of any value but the file.


def parse_form(data: bytes, content_type: str, file_field: str) -> Json:
    """Values are text, in a list under a name that ends in [], and bytes for `file_field`. An empty one is absent."""
    header = HeaderParser().parsestr(f"Content-Type: {content_type}")
    boundary = header.get_boundary() or ""
    if header.get_content_type() != "multipart/form-data" or not boundary or not boundary.isascii():
        raise InvalidRequestError(f"The body must be multipart/form-data, with the audio as {file_field}.", file_field)
    *parts, end = (b"\r\n" + data).split(b"\r\n--" + boundary.encode(), _MAX_FIELDS + 1)
    if not parts or not end.startswith(b"--"):
        raise InvalidRequestError(f"The form is cut short, or has more than {_MAX_FIELDS} fields.")
    fields: Json = {}
    for part in parts[1:]:
        head, _, value = part.partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head[:_MAX_TEXT_BYTES].lstrip())
        name = str(headers.get_param("name", "", header="Content-Disposition"))[:100]
        if name != file_field and len(value) > _MAX_TEXT_BYTES:
            raise InvalidRequestError(f"Only {file_field} may have more than {_MAX_TEXT_BYTES} bytes.", file_field)
        if value and name.endswith("[]"):
            fields.setdefault(name, []).append(value.decode(errors="replace"))
        elif value:
            fields[name] = value if name == file_field else value.decode(errors="replace")
    return fields
