"""Splits a Gemma 4 reply into thought, answer and tool calls as it arrives, in time proportional to its length."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from culet.text import markers
from culet.text.calls import DELIMITER, Schema, ToolCall, read_call
from culet.text.tools import declare_tools, schemas_by_name


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Thought:
    text: str


Part = Text | Thought | ToolCall


class ReplyParser:
    """Takes text and markers in order and adds to `parts`, which its owner may empty. No part is ever taken back.

    A call is therefore held until it ends: only then is it known to be a call, and not text that resembles one.
    """

    def __init__(self, schemas: Mapping[str, Schema] | None, in_thought: bool, has_form: bool = False) -> None:
        """`schemas` holds each tool's parameters. If it is empty nothing is a call, and if it is None anything is.

        The whitespace between a thought and its answer is dropped, unless the answer `has_form`, which wrote it.
        """
        self.parts: list[Part] = []
        self.is_in_thought = in_thought
        self.feed: Callable[[str], None] = self._feed_thought_start if in_thought else self._feed_answer_start
        self._schemas = schemas or {}
        self._reads_calls = schemas is None or bool(schemas)
        self._call_starts = tuple(f"{markers.CALL_LABEL}{name}{{" for name in self._schemas)
        self._held = ""  # Text that may yet prove to be a label.
        self._spaces: list[str] = []  # Whitespace that counts only if an answer follows.
        self._has_form = has_form
        self._keeps_spaces = not in_thought
        self._has_answer = False
        self._prompted_thought: list[str] | None = [] if in_thought else None
        self._call: list[str] | None = None
        self._is_call_opened = False
        self._is_in_string = False
        if not in_thought and not self._reads_calls:
            self.feed = self._feed_answer

    def mark(self, marker: str) -> None:
        if self._call is not None:
            if marker == markers.QUOTE:
                self._is_in_string = not self._is_in_string
                self._call.append(DELIMITER)
            elif self._is_in_string:
                self._call.append(marker)
            else:
                self._end_call(is_whole=True, is_closed=marker == markers.CLOSE_CALL)
                self.mark(marker)
        elif marker == markers.QUOTE:
            self.feed('"')
        elif marker == markers.OPEN_THOUGHT:
            self._enter(self._feed_label, is_thought=True)
        elif marker == markers.OPEN_CALL and self._reads_calls:
            self._open_call([], is_opened=True)
        elif marker != markers.CLOSE_CALL and self.is_in_thought:
            self._enter(self._feed_answer_start)

    def finish(self, is_turn_over: bool) -> None:
        """`is_turn_over` is false if the reply was cut short."""
        if self._call is not None:
            self._end_call(is_whole=is_turn_over, is_closed=False)
        elif is_turn_over and self._prompted_thought:
            # The prompt opened a thought, and the model answered as if it had not. Most clients show only answers.
            self.parts.append(Text("".join(self._prompted_thought)))
        self._release_held()
        if self._spaces and not self._has_answer:
            self._begin_answer("")

    def _enter(self, feed: Callable[[str], None], is_thought: bool = False) -> None:
        self._release_held()
        self._spaces.clear()
        self._keeps_spaces = self._has_answer or self._has_form
        self._prompted_thought = None
        self.feed, self.is_in_thought = feed, is_thought

    def _release_held(self) -> None:
        held, self._held = self._held, ""
        if held and not self.is_in_thought:
            self._begin_answer(held)

    def _feed_label(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if markers.THOUGHT_LABEL.startswith(text):
            self._held = text
        else:
            self.feed = self._feed_thought_start
            self.feed(text.removeprefix(markers.THOUGHT_LABEL))

    def _feed_thought_start(self, text: str) -> None:
        if text := text.lstrip():
            self.feed = self._feed_thought
            self.feed(text)

    def _feed_thought(self, text: str) -> None:
        if text:
            self.parts.append(Thought(text))
            if self._prompted_thought is not None:
                self._prompted_thought.append(text)

    def _feed_answer_start(self, text: str) -> None:
        """Waits to see whether this is a call that lacks its opening token."""
        text, self._held = self._held + text, ""
        words = text.lstrip()
        if self._keeps_spaces:
            self._spaces.append(text[: len(text) - len(words)])
        if words.startswith(self._call_starts):
            self._open_call([words], is_opened=False)
        elif any(start.startswith(words) for start in self._call_starts):
            self._held = words
        elif words:
            self._begin_answer(words)

    def _begin_answer(self, words: str) -> None:
        self.feed = self._feed_answer
        self.feed("".join(self._spaces) + words)
        self._spaces.clear()

    def _feed_answer(self, text: str) -> None:
        if text:
            self._has_answer = True
            self.parts.append(Text(text))

    def _open_call(self, pieces: list[str], is_opened: bool) -> None:
        self._enter(pieces.append)
        self._call, self._is_call_opened, self._is_in_string = pieces, is_opened, False

    def _end_call(self, is_whole: bool, is_closed: bool) -> None:
        text, self._call = "".join(self._call or ()), None
        is_meant = is_closed or (is_whole and self._is_call_opened)
        if is_meant and (call := read_call(text, self._schemas, is_closed)):
            self.parts.append(call)
        else:
            self._feed_answer(text.replace(DELIMITER, '"'))
        self._enter(self._feed_answer_start)


def parse_reply(
    pieces: Iterable[str], tools: Sequence[Mapping[str, Any]] | None = None, in_thought: bool = False
) -> dict[str, Any]:
    """Parses raw model text, with its special tokens spelled out, as the server would.

    `tools` is the request's list in OpenAI's form, and `in_thought` says that the prompt ended inside a thought.
    Returns `content` and `reasoning`, each a string or None, and `tool_calls`, each with a `name` and `arguments`.
    """
    parser = ReplyParser(None if tools is None else schemas_by_name(declare_tools(tools)), in_thought)
    is_turn_over = False
    for text, marker in _split_markers(pieces):
        parser.feed(text)
        if is_turn_over := marker in markers.ENDS_OF_TURN:
            break
        if marker:
            parser.mark(marker)
    parser.finish(is_turn_over)
    return {
        "content": joined(parser.parts, Text) or None,
        "reasoning": joined(parser.parts, Thought) or None,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in calls_among(parser.parts)],
    }


def joined(parts: Iterable[Part], kind: type[Text] | type[Thought]) -> str:
    return "".join([part.text for part in parts if isinstance(part, kind)])


def calls_among(parts: Iterable[Part]) -> list[ToolCall]:
    return [part for part in parts if isinstance(part, ToolCall)]


_SPELLINGS = (*markers.MARKERS, *markers.ENDS_OF_TURN)
_MARKER = re.compile(f"({'|'.join(map(re.escape, _SPELLINGS))})")
_MARKER_STARTS = frozenset(marker[:end] for marker in _SPELLINGS for end in range(1, len(marker)))


def _split_markers(pieces: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Runs of text, each with the marker that follows it. The server has no need of this, since it sees token ids."""
    held = ""
    for piece in pieces:
        *found, rest = _MARKER.split(held + piece)
        yield from zip(found[::2], found[1::2], strict=True)
        last_start = rest[rest.rfind("<") :]
        held = last_start if last_start in _MARKER_STARTS else ""
        yield rest[: len(rest) - len(held)], None
    yield held, None
