"""Writes a conversation as a prompt's text, in which only the chat template can spell a special token.

A client's text is quoted before the template sees it: a `BREAK` goes after each character that could begin a special
token, so none forms however the template joins strings. The tokenizer finds the special tokens, then unquotes the rest.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from culet.errors import InvalidRequestError
from culet.text.conversation import Conversation, Message, normalise_messages
from culet.text.interrupts import poll
from culet.text.markers import CLOSE_THOUGHT, OPEN_THOUGHT, QUOTE, THINK
from culet.text.template import ChatTemplate
from culet.text.tools import declare_tools

# Two of Unicode's noncharacters. Quoting escapes a client's own, so it cannot forge the marks either.
BREAK, _ESCAPE = "\ufdd0", "\ufdd1"
_ESCAPED_ESCAPE, _ESCAPED_BREAK, _END_MARK, _TEXT_MARK = (_ESCAPE + digit for digit in "0123")

_BULK_CHARS = 1 << 22  # A template may drop some text, such as old thoughts, but hardly this much.
_MAX_DEPTH = 100
_MAX_ARGUMENT_VALUES = 1 << 18  # More would fit in no context, and decoding them holds the GIL.

_Json = dict[str, Any]


class PromptWriter:
    """Safe to share between threads."""

    def __init__(self, template: ChatTemplate, special_tokens: Iterable[str], is_gemma: bool) -> None:
        self._template = template
        self._first_chars = {token[0] for token in special_tokens}
        self._is_gemma = is_gemma
        self._roles_with_parts = self._probe_parts()
        self._takes_written_arguments = is_gemma and self._probe_written_arguments()

    def write(
        self, conversation: Conversation, defaults: Mapping[str, Any], check_length: Callable[[str], object] | None
    ) -> str:
        """`check_length` is shown the text of a bulky conversation first, and raises if it is not worth rendering."""
        continues = conversation.continue_final_message
        messages = normalise_messages(conversation.messages, self._roles_with_parts, self._is_gemma, continues)
        tools = declare_tools(conversation.tools)
        if not self._is_gemma and (tools or any("tool_calls" in message for message in messages)):
            param = "tools" if tools else "messages"
            raise InvalidRequestError(f"Only Gemma 4 models can use tools; leave them out of {param}.", param)
        variables = {**defaults, **conversation.template_variables}
        try:
            if check_length and sum(map(len, _texts_in((messages, variables)))) > _BULK_CHARS:
                check_length("".join(_texts_in((messages, variables))))
            messages = [self._quote_message(message) for message in messages]
            tools, variables = self._quote((tools, variables))
        except RecursionError:
            raise InvalidRequestError("messages or chat_template_kwargs is nested too deeply.", "messages") from None
        if self._is_gemma:
            self._unquote_thinking_switch(messages[0])
            _mark_texts_before_thoughts(messages)
        if not continues:
            return _put_thoughts_first(
                self._template.render(messages, tools, conversation.add_generation_prompt, variables)
            )
        # The prompt is cut at a mark, which also keeps the template from trimming the spaces before it.
        last = messages[-1]
        if isinstance(last["content"], str):
            last["content"] += _END_MARK
        elif all(part["type"] == "text" for part in last["content"]):
            last["content"] = "".join(part["text"] for part in last["content"]) + _END_MARK
        text, found, _ = self._template.render(messages, tools, False, variables).partition(_END_MARK)
        if not found or last["role"] == "tool" or "tool_calls" in last:
            raise InvalidRequestError("continue_final_message needs a last message of text.", "continue_final_message")
        return _put_thoughts_first(text)

    def _quote(self, value: Any, depth: int = 0) -> Any:
        """Returns a copy."""
        poll()
        if isinstance(value, str):
            value = value.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(BREAK, _ESCAPED_BREAK)
            for char in self._first_chars:  # `translate` would hold the GIL a hundred times as long.
                value = value.replace(char, char + BREAK)
            return value
        if isinstance(value, int | float):
            return value
        if depth > _MAX_DEPTH:
            raise RecursionError
        if isinstance(value, list | tuple):
            return [self._quote(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {self._quote(key): self._quote(item, depth + 1) for key, item in value.items()}
        return value

    def _quote_message(self, message: _Json) -> _Json:
        quoted: _Json = self._quote({key: value for key, value in message.items() if key != "tool_calls"})
        for call in message.get("tool_calls") or ():
            arguments = self._quote_arguments(call["function"]["arguments"])
            if self._takes_written_arguments:
                arguments = _written(arguments)
            function = {"name": self._quote(call["function"]["name"]), "arguments": arguments}
            quoted.setdefault("tool_calls", []).append(call | {"function": function})
        return quoted

    def _quote_arguments(self, given: object) -> Any:
        """Always an object. What is not one is kept under a key that tells the model what went wrong."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            arguments = _decoded(_decoded(given))  # Some clients encode them twice.
            if isinstance(arguments, Mapping | None):
                return self._quote(arguments or {})
        return {"invalid_arguments": self._quote(given)}

    def _unquote_thinking_switch(self, first: _Json) -> None:
        """The model card turns thinking on with this token at the start of the system prompt."""
        if first["role"] == "system" and first["content"]:
            holder, key = (first, "content") if isinstance(first["content"], str) else (first["content"][0], "text")
            if holder[key].lstrip().startswith(quoted := self._quote(THINK)):
                holder[key] = holder[key].replace(quoted, THINK, 1)

    def _probe_parts(self) -> tuple[str, ...]:
        """The roles whose content the template walks as a list of parts. Others fail on one, or print its repr."""
        parts, asking = [{"type": "text", "text": "probe"}], {"role": "user", "content": "probe"}
        if not self._renders_alike([asking | {"content": parts}], [asking]):
            return ()
        system = {"role": "system", "content": "probe"}
        has_system_parts = self._renders_alike([system | {"content": parts}, asking], [system, asking])
        return ("user", "tool", "system") if has_system_parts else ("user", "tool")

    def _probe_written_arguments(self) -> bool:
        def history(arguments: _Json) -> list[Message]:
            call = {"id": "0", "type": "function", "function": {"name": "f", "arguments": arguments}}
            return [{"role": "user", "content": "probe"}, {"role": "assistant", "content": "", "tool_calls": [call]}]

        arguments: _Json = {
            "b": [None, True, False, -1, 1e-7, " \"'\n\\<é", [], {}],
            "C": {"b": 1, "C": 2, "a": 3},
            "a": "",
        }
        rendered = self._try_render(history(arguments))
        return rendered is not None and rendered == self._try_render(history(_written(arguments)))

    def _renders_alike(self, first: list[Any], second: list[Any]) -> bool:
        """But for spaces, since Gemma 4's template puts one after each part of a system message."""
        one, other = self._try_render(first), self._try_render(second)
        return one is not None and other is not None and one.replace(" ", "") == other.replace(" ", "")

    def _try_render(self, messages: list[Message]) -> str | None:
        with contextlib.suppress(InvalidRequestError):
            return self._template.render(messages, (), False, {})
        return None


def unquote(text: str) -> str:
    return text.replace(BREAK, "").replace(_ESCAPED_BREAK, BREAK).replace(_ESCAPED_ESCAPE, _ESCAPE)


def _texts_in(value: Iterable[object]) -> Iterator[str]:
    poll()
    for item in itertools.chain(value, value.values()) if isinstance(value, dict) else value:
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list | tuple):
            yield from _texts_in(item)


def _decoded(value: object) -> object:
    if isinstance(value, str) and value.count(",") + value.count("[") <= _MAX_ARGUMENT_VALUES:
        return msgspec.json.decode(value.strip() or "{}")
    return value


def _mark_texts_before_thoughts(messages: list[_Json]) -> None:
    """The model writes thought, text, calls. The template is given the text first, then the thought with the calls."""
    for message, following in itertools.pairwise(messages):
        if message["role"] == following["role"] == "assistant" and following.keys() >= {"tool_calls", "reasoning"}:
            message["content"] = f"{_TEXT_MARK}{message['content'].strip()}{_TEXT_MARK}"


def _put_thoughts_first(rendered: str) -> str:
    """Moves each marked text behind the thought that follows it, where the template kept that thought."""
    pieces = rendered.split(_TEXT_MARK)
    for index in range(2, len(pieces), 2):
        if pieces[index].startswith(OPEN_THOUGHT):
            thought, closer, pieces[index] = pieces[index].partition(CLOSE_THOUGHT)
            pieces[index - 1] = thought + closer + pieces[index - 1]
    return "".join(pieces)


@dataclass(frozen=True, slots=True)
class _Verbatim:
    """To a template it is neither a string nor a sequence, so it is printed as a number would be."""

    text: str

    def __str__(self) -> str:
        return self.text


def _written(arguments: _Json) -> _Json:
    """Arguments that Gemma 4's template prints in one step, where it would call a macro for each of their values."""
    if not arguments:
        return {}
    first_key = min(map(str, arguments), key=str.lower)
    return {first_key: _Verbatim(_write_value(arguments)[len(first_key) + 2 : -1])}


def _write_value(value: object) -> str:
    poll()
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_write_value, value))}]"
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: str(key).lower())
        return "{" + ",".join(f"{key}:{_write_value(value[key])}" for key in keys) + "}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
