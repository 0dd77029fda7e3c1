"""A conversation as clients send it, and the one tidy form of it that a chat template is given."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from culet.errors import InvalidRequestError
from culet.text.media.attachments import PART_MODALITIES, Attachment, read_part
from culet.text.tools import Tool

Message = Mapping[str, Any]  # In the form of OpenAI's chat API.

MAX_CALLS = 128  # In one message. Gemma 4's template pairs each result with each call.
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str | Mapping[str, Any] = "auto"  # In the form of OpenAI's chat API.
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # Overrides `add_generation_prompt`.
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    image_budget: int | None = None  # Tokens for each image. None is the server's.

    def attachments(self) -> list[Attachment]:
        """The images and clips, in the order in which a template writes their placeholders."""
        if not isinstance(self.messages, list | tuple) or not any(map(_has_media, self.messages)):
            return []
        contents = [message["content"] for message in tidy_messages(self.messages, keeps_parts=True)]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        found = [part["attachment"] for part in parts if part["type"] != "text"]
        return [replace(each, budget=each.budget or self.image_budget) for each in found]


def tidy_messages(messages: Sequence[Message], keeps_parts: bool) -> list[dict[str, Any]]:
    """Checks the messages, and puts them in the order in which the model writes a turn: text, calls, their results.

    Content is a string, or a list of parts if it came as one and `keeps_parts` is set.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of one or more messages.", "messages")
    tidy: list[dict[str, Any]] = []
    opening: list[str] = []
    unanswered: list[dict[str, Any]] = []  # The results that the latest calls await.
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        role = _check_role(message, where)
        parts = _parts(message, where)
        texts = [part["text"] for part in parts if part["type"] == "text"]
        media = [part for part in parts if part["type"] != "text"]
        if media and not (keeps_parts and role in ("user", "tool")):
            place = media[0]["attachment"].where
            reason = "only a user or a tool can send it" if keeps_parts else "the chat template takes only text"
            raise InvalidRequestError(f"{place} is {media[0]['type']}, but {reason}.", place)
        is_parts = keeps_parts and isinstance(message.get("content"), list | tuple)
        content = parts if is_parts else "\n".join(texts)
        if role == "system" and not tidy:
            opening += texts
        elif role == "tool":
            text = "\n".join(texts)
            _take_result(unanswered, message, where)["content"] = [_part(text, where), *media] if media else text
        elif role != "assistant":
            tidy.append({**message, "role": role, "content": content})
        else:
            turn = {"role": role, "content": content, **_reasoning(message, where)}
            if not (calls := _calls(message, where)):
                tidy.append(turn)
                continue
            # Given both in one message, Gemma 4's template would put the text after the results and end the turn.
            if "".join(texts).strip():
                tidy.append(turn)
                turn = {"role": role}
            tidy.append(turn | {"content": "", "tool_calls": [call for call, _ in calls]})
            unanswered = [result for _, result in calls]
            if index + 1 < len(messages):  # A call that nothing answers gets an empty result.
                tidy += unanswered
    if opening:
        tidy.insert(0, {"role": "system", "content": "\n\n".join(opening)})
    return tidy


def _check_role(message: Message, where: str) -> str:
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"{where} must be an object with a role and content.", where)
    if (role := message.get("role")) not in _ROLES:
        raise _refusal(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    for name in ("tool_responses", "function_call", "audio", *(() if role == "assistant" else ("tool_calls",))):
        if message.get(name):
            raise InvalidRequestError(f"{where}.{name} is not supported.", f"{where}.{name}")
    # "developer" is OpenAI's newer name for "system", and no model was trained on it.
    return "system" if role == "developer" else str(role)


def _has_media(message: object) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list | tuple) and any(map(_is_media, content))


def _is_media(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in PART_MODALITIES


def _parts(message: Message, where: str) -> list[dict[str, Any]]:
    content = message.get("content")
    if isinstance(content, str):
        return [_part(content, where)]
    if isinstance(content, list | tuple):
        return [_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
    if content is None and message["role"] in ("assistant", "tool"):
        return []
    raise _refusal(f"{where}.content", "a string or a list of parts", content)


def _part(part: object, where: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise _refusal(where, "an object with a type", part)
    if _is_media(part):
        attachment = read_part(part, where)
        return {"type": attachment.modality, "attachment": attachment}
    if (kind := part.get("type")) not in ("text", "refusal"):
        supported = "text, image_url, input_audio and audio_url"
        raise InvalidRequestError(f"{where} has type {reprlib.repr(kind)}; only {supported} are supported.", where)
    if not isinstance(text := part.get(kind), str):
        raise _refusal(f"{where}.{kind}", "a string", text)
    return {"type": "text", "text": text}


def _reasoning(message: Message, where: str) -> dict[str, str]:
    name = "reasoning" if message.get("reasoning") else "reasoning_content"
    if not isinstance(text := message.get(name) or "", str):
        raise _refusal(f"{where}.{name}", "a string", text)
    # The template adds the line break that the model wrote. A second would keep the cached thought from matching.
    return {"reasoning": text.strip(), "reasoning_content": text.strip()} if text.strip() else {}


def _calls(message: Message, where: str) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each call with its result, still empty. Their ids are new, since clients repeat ids or leave them out."""
    calls = message.get("tool_calls") or ()
    if not isinstance(calls, list | tuple) or len(calls) > MAX_CALLS:
        raise _refusal(f"{where}.tool_calls", f"a list of at most {MAX_CALLS} calls", calls)
    pairs = []
    for index, call in enumerate(calls):
        place = f"{where}.tool_calls[{index}].function"
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            raise _refusal(place, "an object with a name", function)
        function = {"name": name, "arguments": _arguments(function.get("arguments"), f"{place}.arguments")}
        result = {"role": "tool", "tool_call_id": str(index), "name": name, "content": "", "given_id": call.get("id")}
        pairs.append(({"id": str(index), "type": "function", "function": function}, result))
    return pairs


def _arguments(given: object, where: str) -> Mapping[str, Any]:
    try:
        arguments = msgspec.json.decode(given.strip() or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = given
    if not isinstance(arguments, Mapping | None):
        raise _refusal(where, "a JSON object, or a string that holds one", given)
    return arguments or {}


def _take_result(unanswered: list[dict[str, Any]], message: Message, where: str) -> dict[str, Any]:
    call_id, name = message.get("tool_call_id"), message.get("name")
    for index, result in enumerate(unanswered):
        is_paired_by_id = call_id and result["given_id"]
        if (result["given_id"] == call_id) if is_paired_by_id else (not name or result["name"] == name):
            return unanswered.pop(index)
    raise _refusal(f"{where}.tool_call_id", "the id of an unanswered call in the last message with calls", call_id)


def _refusal(where: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{where} must be {expected}, not {reprlib.repr(value)}.", where)
