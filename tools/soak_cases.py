"""The soak's requests: every dialect and most features, each with the means to judge its answer."""

import json
import random
import re
from dataclasses import dataclass
from typing import Any

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"

_WORDS = ["tide", "harbour", "of", "the", "rope", "Brest", "東京", "café", "🌊", "42", "<turn|>", "\r\n", "and", "a"]
_NUM_OPENINGS = 24  # Prompts that start alike, for the prefix cache.
_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"on": {"type": "boolean"}}}}}
_BAD_FIELDS = [
    {"temperature": -1},
    {"n": 10**6},
    {"logit_bias": {"9999999": 1}},
    {"seed": 2**70},
    {"guided_regex": "("},
]
_LAST_EVENTS = {RESPONSES: ("response.completed", "response.incomplete"), MESSAGES: ("message_stop",)}


@dataclass(frozen=True, slots=True)
class Case:
    path: str
    body: dict[str, Any]
    status: int = 200
    num_tokens: int | None = None  # That the replies must come to.
    pattern: str | None = None  # That a reply must match, unless it was cut short.

    def fault(self, status: int, data: bytes) -> str | None:
        if status != self.status:
            return f"status {status}: {data[:200]!r}"
        if status != 200:
            return None if json.loads(data)["error"]["message"] else "an error without a message"
        lines = (
            [line[6:] for line in data.split(b"\n") if line.startswith(b"data: ")] if self.body["stream"] else [data]
        )
        if self.path in _LAST_EVENTS:
            last = json.loads(lines[-1])
            is_whole = (
                last["type"] in _LAST_EVENTS[self.path] if self.body["stream"] else last["usage"]["output_tokens"]
            )
            return None if is_whole else f"it ended with {lines[-1][:200]!r}"
        if self.body["stream"] and lines.pop() != b"[DONE]":
            return "the stream has no end"
        if not (usage := json.loads(lines[-1]).get("usage")):
            return f"it ended with {lines[-1][:200]!r}"
        if self.num_tokens not in (None, usage["completion_tokens"]):
            return f"{usage['completion_tokens']} tokens in place of {self.num_tokens}"
        if self.pattern:
            choices = [choice for line in lines for choice in json.loads(line)["choices"]]
            text = "".join(choice["text"] for choice in choices)
            if choices[-1]["finish_reason"] == "stop" and not re.fullmatch(self.pattern, text):
                return f"{text!r} does not match {self.pattern}"
        return None


def draw_case(rng: random.Random, max_words: int, max_tokens: int) -> Case:
    opening = random.Random(rng.randrange(_NUM_OPENINGS)).choices(_WORDS, k=_length(rng, max_words // 2))
    text = " ".join(opening + rng.choices(_WORDS, k=_length(rng, max_words // 2)))
    length, messages = _length(rng, max_tokens), [{"role": "user", "content": text}]
    body: dict[str, Any] = {"stream": rng.random() < 0.6, "temperature": rng.choice([0, 0, 1]), "max_tokens": length}
    body["stream_options"] = {"include_usage": True}
    match rng.choices(["chat", "plain", "bound", "call", "responses", "messages", "bad"], [5, 4, 4, 1, 2, 2, 2])[0]:
        case "chat":
            extras = [{}, {}, {"logprobs": True, "top_logprobs": 3}, {"repetition_penalty": 1.2}, {"top_p": 0.9}]
            body |= {"messages": messages, "ignore_eos": True, "n": rng.choice([1, 1, 1, 3]), **rng.choice(extras)}
            return Case(CHAT, body, num_tokens=length * body["n"])
        case "plain":
            extras = [{}, {"stop": ["e", "the"]}, {"echo": True, "logprobs": 1}, {"min_tokens": length}, {"top_k": 5}]
            return Case(COMPLETIONS, body | {"prompt": text} | rng.choice(extras))
        case "bound":
            form, pattern = _form(rng)
            return Case(COMPLETIONS, body | {"prompt": text, "structured_outputs": form}, pattern=pattern)
        case "call":
            extras = [{"tool_choice": "required"}, {"reasoning_effort": "low", "thinking_token_budget": 4}]
            return Case(CHAT, body | {"messages": messages, "tools": [_TOOL]} | rng.choice(extras))
        case "responses":
            return Case(RESPONSES, body | {"input": text, "max_output_tokens": length})
        case "messages":
            return Case(MESSAGES, body | {"messages": messages})
    return Case(CHAT, body | {"messages": messages} | rng.choice(_BAD_FIELDS), status=400)


def _form(rng: random.Random) -> tuple[dict[str, Any], str]:
    """There are more of these than the engine remembers, so it keeps compiling."""
    key = f"k{rng.randrange(12)}"
    schema = {"properties": {key: {"type": "boolean"}}, "required": [key], "additionalProperties": False}
    return rng.choice(
        [
            ({"json": schema | {"type": "object"}}, rf'\{{\s*"{key}"\s*:\s*(true|false)\s*\}}'),
            ({"regex": f"[a-z ]{{1,40}}|{key}"}, f"[a-z ]{{1,40}}|{key}"),
            ({"choice": [key, "no"]}, f"{key}|no"),
        ]
    )


def _length(rng: random.Random, most: int) -> int:
    """Mostly short."""
    return 1 + int(most * rng.random() ** 3)
