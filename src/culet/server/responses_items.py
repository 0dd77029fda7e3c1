"""The `input` of a request to the Responses API, as the messages of a chat."""

import base64
from typing import Any, Literal

import msgspec

from culet.errors import InvalidRequestError
from culet.server.body import Json, convert
from culet.server.parts import with_media
from culet.text.media.attachments import Field

_SEAL = "culet:"  # Begins the `encrypted_content` that this server wrote, which is plain Base64.


class _Part(msgspec.Struct):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image", "input_audio"
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    input_audio: Json | None = None


class _Message(msgspec.Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    status: str | None = None


class _Reasoning(msgspec.Struct, tag="reasoning"):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _Call(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None = None


class _CustomCall(_Call, tag="custom_tool_call"):
    input: str | None = None


class _Output(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: str | list[_Part]


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


class _HostedCall(msgspec.Struct, tag="web_search_call"):
    """Left by another server. It holds no result."""


Item = _Message | _Reasoning | _Call | _CustomCall | _Output | _CustomOutput | _HostedCall


def read_items(given: str | list[Json]) -> list[Item]:
    if isinstance(given, str):
        return [_Message("user", given)]
    typed = [item | {"type": item.get("type") or "message"} for item in given]
    items: list[Item] = convert(typed, list[Item], "input")
    return items


def is_unfinished(item: Item) -> bool:
    """Whether the model is to go on with it, if it comes last."""
    return isinstance(item, _Message) and item.role == "assistant" and item.status != "completed"


def seal(thought: str) -> str:
    """The form in which a client that keeps no state on the server hands a thought back."""
    return _SEAL + base64.b64encode(thought.encode()).decode()


def _unseal(sealed: str | None) -> str:
    try:
        return base64.b64decode(sealed.removeprefix(_SEAL)).decode() if sealed and sealed.startswith(_SEAL) else ""
    except ValueError:
        return ""


def as_messages(items: list[Item], instructions: str | None) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    call_ids = set()

    def turn() -> Json:
        """The items that the model wrote in a row make one message."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        match item:
            case _Message(role="assistant"):
                turn()["content"] += _pieces(item.content, f"input[{index}].content")
            case _Message():
                content = with_media(_pieces(item.content, f"input[{index}].content"))
                messages.append({"role": item.role, "content": content})
            case _Reasoning():
                turn()["reasoning"].append(
                    _text(item.content) or _unseal(item.encrypted_content) or _text(item.summary)
                )
            case _Call():
                arguments = {"input": item.input or ""} if isinstance(item, _CustomCall) else item.arguments
                function = chat_function(flat_tool_name(item.name, item.namespace), arguments=arguments)
                turn()["tool_calls"].append({"id": item.call_id, **function})
                call_ids.add(item.call_id)
            case _Output() if item.call_id not in call_ids:
                where = f"input[{index}].call_id"
                raise InvalidRequestError(f"{where} answers no earlier call; send the calls back too.", where)
            case _Output():
                content = with_media(_pieces(item.output, f"input[{index}].output"))
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
    for message in messages:
        if message["role"] == "assistant":
            message |= {name: with_media(message[name]) for name in ("content", "reasoning")}
    return messages


def chat_function(name: str, **fields: Any) -> Json:
    return {"type": "function", "function": {"name": name, **fields}}


def flat_tool_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _pieces(content: str | list[_Part], where: str) -> list[str | Json]:
    if isinstance(content, str):
        return [content]
    return [_piece(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _piece(part: _Part, where: str) -> str | Json:
    if part.type == "input_audio":
        return {"type": "input_audio", "input_audio": part.input_audio, "field": Field(where)}
    if part.type != "input_image":
        return _text([part])
    if part.image_url is None:
        raise InvalidRequestError(f"{where} needs an image_url; this server stores no files.", where)
    return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}, "field": Field(where)}


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(part.text or part.refusal or "" for part in content or ())
