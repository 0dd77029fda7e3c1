"""A conversation as clients send it, and the normalised messages that a chat template is given."""

import itertools
import reprlib
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from culet.errors import InvalidRequestError
from culet.text.interrupts import poll
from culet.text.markers import CLOSE_THOUGHT, OPEN_THOUGHT, THOUGHT_LABEL
from culet.text.media.attachments import Attachment, is_media, read_part
from culet.text.media.options import MediaOptions
from culet.text.tools import Tool

Message = Mapping[str, Any]  # In the form of OpenAI's chat API.

PARAGRAPH_BREAK = "\n\n"  # Between neighbouring texts. Gemma 4's template would trim them and run them together.

_MAX_CALLS = (
    128  # In one normalised message, since Gemma 4's template compares each of its results with each of its calls.
)
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}  # OpenAI's newer and older names.

_Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str | Mapping[str, Any] = "auto"  # In the form of OpenAI's chat API.
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # Overrides `add_generation_prompt`.
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    media_options: MediaOptions = field(default_factory=MediaOptions)

    def attachments(self) -> list[Attachment]:
        """The images, clips and videos, in the order in which a template writes their placeholders."""
        if not isinstance(self.messages, list | tuple) or not any(map(_has_media, self.messages)):
            return []
        contents = [message["content"] for message in normalise_messages(self.messages)]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        found = [part["attachment"] for part in parts if part["type"] != "text"]
        return [each.with_defaults(self.media_options) for each in found]


@dataclass(slots=True)
class _Entry:
    """One checked message."""

    given: Message
    role: str
    parts: list[_Json]
    thought: str = ""
    calls: list[_Json] = field(default_factory=list)  # Each has an id, a name and arguments, as the client gave them.


def normalise_messages(
    messages: Sequence[Message],
    roles_with_parts: Collection[str] = ("user", "tool"),
    is_gemma: bool = True,
    continues_last: bool = False,
) -> list[_Json]:
    """Checks the messages, and puts them in the order in which the model writes a turn: text, calls, their results.

    Only a malformed message is refused. A history that is merely inconsistent is repaired, since its client would
    send it again with every later request. Content is a string unless its role is in `roles_with_parts`.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of one or more messages.", "messages")
    entries = [_read(message, f"messages[{index}]", roles_with_parts) for index, message in enumerate(messages)]
    if is_gemma:
        for entry in entries[:-1] if continues_last else entries:
            if entry.role == "assistant":
                entry.parts = [_text_part(_without_thoughts(part["text"])) for part in entry.parts]
    normalised: list[_Json] = []
    results = _Results()
    turns = list(_merge_turns(entries, is_gemma))
    for turn in turns:
        poll()
        if turn.role == "assistant":
            normalised += _assistant_messages(turn, results, is_last=turn is turns[-1])
        elif turn.role != "tool":
            keeps_parts = turn.role in roles_with_parts and not isinstance(turn.given["content"], str)
            content = _joined_parts(turn.parts) if keeps_parts else _text(turn.parts)
            normalised.append({**turn.given, "role": turn.role, "content": content})
        elif (result := results.take(turn.given)) is not None:
            result["content"] = _content(turn.parts)
        elif (
            normalised and normalised[-1]["role"] == "tool"
        ):  # It answers no call, but the template can show it beside others.
            normalised.append({"role": "tool", "name": results.name_of(turn.given), "content": _content(turn.parts)})
        else:  # The template would drop it.
            label = _text_part(f"[Result of an earlier call of the tool {results.name_of(turn.given)}]")
            normalised.append({"role": "user", "content": _content([label, *turn.parts])})
    return normalised


def _merge_turns(entries: list[_Entry], is_gemma: bool) -> Iterator[_Entry]:
    """Makes one message of the leading system messages and, for Gemma 4, of each run of assistant messages."""
    runs = [list(run) for _, run in itertools.groupby(entries, lambda entry: entry.role)]
    for run, following in itertools.zip_longest(runs, runs[1:]):
        if run is runs[0] and run[0].role == "system":
            yield _merged(run)
        elif is_gemma and run[0].role == "assistant":
            # Text after the last call is part of the calling turn only if results follow.
            ends = [index + 1 for index, entry in enumerate(run) if entry.calls]
            end = ends[-1] if ends and not (following and following[0].role == "tool") else len(run)
            yield from (_merged(part) for part in (run[:end], run[end:]) if part)
        else:
            yield from run


def _merged(run: list[_Entry]) -> _Entry:
    if len(run) == 1:
        return run[0]
    parts = [part for entry in run for part in entry.parts if part["text"]]
    thought = PARAGRAPH_BREAK.join(entry.thought for entry in run if entry.thought)
    return _Entry(run[0].given, run[0].role, parts, thought, [call for entry in run for call in entry.calls])


class _Results:
    """The results that past calls await. One that never comes stays empty."""

    def __init__(self) -> None:
        self._latest: OrderedDict[int, tuple[str, _Json]] = OrderedDict()  # Of the last message with calls.
        self._by_id: dict[str, deque[tuple[int, _Json]]] = {}
        self._names: dict[str, str] = {}
        self._numbers = itertools.count()

    def expect(self, calls: list[_Json]) -> list[_Json]:
        """A result for each call. Their ids are new, since clients repeat ids or leave them out."""
        self._latest.clear()
        self._by_id |= {call["id"]: deque() for call in calls}
        results = []
        for call, number in zip(calls, self._numbers, strict=False):
            results.append({"role": "tool", "tool_call_id": str(number), "name": call["name"], "content": ""})
            self._latest[number] = call["id"], results[-1]
            self._by_id[call["id"]].append((number, results[-1]))
            self._names[call["id"]] = call["name"]
        return results

    def take(self, message: Message) -> _Json | None:
        """The result that a tool message fills: any call's by id, or else one of the latest by name or order."""
        call_id, name = str(message.get("tool_call_id") or ""), message.get("name")
        while call_id and self._by_id.get(call_id):
            number, result = self._by_id[call_id].popleft()
            if not result.get("is_taken"):
                return self._taken(number, result)
        for number, (own_id, result) in itertools.islice(self._latest.items(), _MAX_CALLS):
            if not (call_id and own_id) and (not name or result["name"] == name):
                return self._taken(number, result)
        return None

    def name_of(self, message: Message) -> str:
        call_id = str(message.get("tool_call_id") or "")
        return (call_id and self._names.get(call_id)) or str(message.get("name") or "unknown")

    def _taken(self, number: int, result: _Json) -> _Json:
        self._latest.pop(number, None)
        result["is_taken"] = True
        return result


def _assistant_messages(turn: _Entry, results: _Results, is_last: bool) -> Iterator[_Json]:
    text = _text(turn.parts)
    thought = {"reasoning": turn.thought, "reasoning_content": turn.thought} if turn.thought else {}
    if not turn.calls:
        yield {"role": "assistant", "content": text, **thought}
        return
    # Given text and calls in one message, Gemma 4's template would put the text after the results and end the turn.
    # The thought goes with the calls, as `preserve_thinking` keeps no others.
    if text.strip():
        yield {"role": "assistant", "content": text}
    awaited = results.expect(turn.calls)
    calls = [
        {
            "id": result["tool_call_id"],
            "type": "function",
            "function": {key: call[key] for key in ("name", "arguments")},
        }
        for call, result in zip(turn.calls, awaited, strict=True)
    ]
    for start in range(0, len(calls), _MAX_CALLS):
        end = start + _MAX_CALLS
        yield {"role": "assistant", "content": "", "tool_calls": calls[start:end], **({} if start else thought)}
        if not is_last or end < len(calls):
            yield from awaited[start:end]


def _without_thoughts(text: str) -> str:
    """As Gemma 4's template would, but only after a thought's label. The template cuts at a quoted marker too."""
    first, *pieces = text.split(OPEN_THOUGHT + THOUGHT_LABEL)
    return first + "".join(piece.partition(CLOSE_THOUGHT)[2] for piece in pieces)


def _text(parts: Sequence[_Json]) -> str:
    return PARAGRAPH_BREAK.join(part["text"] for part in parts)


def _joined_parts(parts: list[_Json]) -> list[_Json]:
    runs = itertools.groupby(parts, lambda part: part["type"] == "text")
    return [part for is_text, run in runs for part in ([_text_part(_text(list(run)))] if is_text else run)]


def _content(parts: list[_Json]) -> str | list[_Json]:
    """Of a result, whose media the template puts after all of its text."""
    text = _text([part for part in parts if part["type"] == "text"])
    media = [part for part in parts if part["type"] != "text"]
    return [_text_part(text), *media] if media else text


def _read(message: Message, where: str, roles_with_parts: Collection[str]) -> _Entry:
    poll()
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"{where} must be an object with a role and content.", where)
    if (given_role := message.get("role")) not in _ROLES:
        raise _refusal(f"{where}.role", f"one of {', '.join(_ROLES)}", given_role)
    role = _ROLE_ALIASES.get(str(given_role), str(given_role))
    for name in ("tool_responses", *(() if role == "assistant" else ("tool_calls", "function_call", "audio"))):
        if message.get(name):
            raise InvalidRequestError(f"{where}.{name} is not supported.", f"{where}.{name}")
    parts = _parts(message.get("content"), role, f"{where}.content")
    if role in ("system", "assistant"):  # The model has seen media from users and tools only.
        parts = [part if part["type"] == "text" else _text_part(f"[{part['type']} omitted]") for part in parts]
    elif role not in roles_with_parts and (media := next((part for part in parts if part["type"] != "text"), None)):
        place = media["attachment"].where
        raise InvalidRequestError(f"{place} is {media['type']}, but the chat template takes only text.", place)
    if role != "assistant":
        return _Entry(message, role, parts)
    if not parts and isinstance(refusal := message.get("refusal"), str):
        parts.append(_text_part(refusal))
    if message.get("audio"):
        parts.append(_text_part("[audio omitted]"))
    return _Entry(message, role, parts, _thought(message, where), _calls(message, where))


def _has_media(message: object) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list | tuple) and any(map(is_media, content))


def _parts(content: object, role: str, where: str) -> list[_Json]:
    if isinstance(content, str):
        return [_text_part(content)]
    if isinstance(content, list | tuple):
        return [_part(part, f"{where}[{index}]") for index, part in enumerate(content)]
    if content is None and role in ("assistant", "tool"):
        return []
    raise _refusal(where, "a string or a list of parts", content)


def _part(part: object, where: str) -> _Json:
    poll()
    if isinstance(part, str):
        return _text_part(part)
    if not isinstance(part, Mapping):
        raise _refusal(where, "an object with a type", part)
    if is_media(part):
        attachment = read_part(part, where)
        return {"type": attachment.modality, "attachment": attachment}
    if (kind := part.get("type")) not in ("text", "refusal"):
        supported = "text, image_url, input_audio, audio_url and video_url"
        raise InvalidRequestError(f"{where} has type {reprlib.repr(kind)}; only {supported} are supported.", where)
    if not isinstance(text := part.get(kind), str):
        raise _refusal(f"{where}.{kind}", "a string", text)
    return _text_part(text)


def _text_part(text: str) -> _Json:
    return {"type": "text", "text": text}


def _thought(message: Message, where: str) -> str:
    name = "reasoning" if message.get("reasoning") else "reasoning_content"
    if not isinstance(text := message.get(name) or "", str):
        raise _refusal(f"{where}.{name}", "a string", text)
    # The template adds the line break that the model wrote. A second would keep the cached thought from matching.
    return text.strip()


def _calls(message: Message, where: str) -> list[_Json]:
    if not isinstance(given := message.get("tool_calls") or [], list | tuple):
        raise _refusal(f"{where}.tool_calls", "a list of calls", given)
    calls = [_call(call, f"{where}.tool_calls[{index}].function") for index, call in enumerate(given)]
    if legacy := message.get("function_call"):
        calls.append(_call({"function": legacy}, f"{where}.function_call"))
    return calls


def _call(call: Any, where: str) -> _Json:
    poll()
    function = (call.get("function") or call.get("custom")) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise _refusal(where, "an object with a name", function)
    arguments = function.get("arguments") if call.get("function") else {"input": function.get("input")}
    return {"id": str(call.get("id") or ""), "name": name, "arguments": arguments}


def _refusal(where: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{where} must be {expected}, not {reprlib.repr(value)}.", where)
