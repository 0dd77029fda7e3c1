"""The soak's requests: every dialect and most features, each with the means to judge its answer."""

import base64
import io
import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"

_WORDS = ["tide", "harbour", "of", "the", "rope", "Brest", "東京", "café", "🌊", "42", "<turn|>", "\r\n", "and", "a"]
_NUM_OPENINGS = 24  # Prompts that start alike, for the prefix cache.
_NUM_FILES = 8  # Of each modality. They come again too, after different text.
_MEDIA_SHARE, _DAMAGED_SHARE, _ADAPTER_SHARE = 0.1, 0.1, 0.5
_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"on": {"type": "boolean"}}}}}
# A drafter samples with the model's noise. Here that decides the token, so drafts pass even on random weights.
_NOISY = {"temperature": 2, "top_k": 0, "top_p": 1}
_BAD_FIELDS = [
    {"temperature": -1},
    {"n": 10**6},
    {"logit_bias": {"9999999": 1}},
    {"seed": 2**70},
    {"guided_regex": "("},
]
_LAST_EVENTS = {RESPONSES: ("response.completed", "response.incomplete"), MESSAGES: ("message_stop",)}


class Offer(NamedTuple):
    """What the server takes beside text for its base model."""

    modalities: Sequence[str]
    adapters: Sequence[str]


@dataclass(frozen=True, slots=True)
class Case:
    path: str
    body: dict[str, Any]
    status: int = 200
    num_tokens: int | None = None  # That the replies must come to.
    pattern: str | None = None  # That a reply must match, unless it was cut short.
    features: tuple[str, ...] = ()  # Its answer counts as a use of each.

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


def draw_case(rng: random.Random, max_words: int, length: int, offer: Offer) -> Case:
    """It asks for a reply of `length` tokens. Media and adapters join the other features in one request."""
    case = _draw_text_case(rng, max_words, length)
    if offer.modalities and case.path == CHAT and case.status == 200 and rng.random() < _MEDIA_SHARE:
        case = _with_file(case, rng.choice(offer.modalities), rng)
    if offer.adapters and rng.random() < _ADAPTER_SHARE:
        case = replace(
            case, body=case.body | {"model": rng.choice(offer.adapters)}, features=(*case.features, "adapter")
        )
    return case


def _with_file(case: Case, modality: str, rng: random.Random) -> Case:
    data = _make_file(modality, rng.randrange(_NUM_FILES))
    if "tools" not in case.body and rng.random() < _DAMAGED_SHARE:  # With tools, it would become a placeholder.
        case, data = replace(case, status=400), data[:20]
    part = {"type": f"{modality}_url", f"{modality}_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}
    content = [{"type": "text", "text": case.body["messages"][0]["content"]}, part]
    body = {"messages": [{"role": "user", "content": content}], "media_io_kwargs": {"video": {"num_frames": 4}}}
    return replace(case, body=case.body | body, features=(*case.features, modality))


@cache
def _make_file(modality: str, seed: int) -> bytes:
    """The largest images are decoded in a child process, as all audio and video are."""
    noise, file = np.random.default_rng(seed), io.BytesIO()
    scene = Image.fromarray(noise.integers(0, 256, (9, 12, 3), np.uint8))
    if modality == "image":
        scene.resize((100 + 300 * seed, 1400 - 20 * seed)).save(file, ("JPEG", "PNG")[seed == 0])
        return file.getvalue()
    with av.open(file, "w", "mp4") as output:
        if modality == "audio":
            frames = [av.AudioFrame.from_ndarray(noise.random((1, 8000 * (1 + seed)), np.float32), "flt", "mono")]
            stream, frames[0].sample_rate = output.add_stream("aac", 22_050, layout="mono"), 22_050
        else:
            stream = output.add_stream("libx264", 10, width=320, height=180)
            frames = [av.VideoFrame.from_image(scene.resize((320, 180)).rotate(angle)) for angle in range(20)]
        for frame in (*frames, None):
            output.mux(stream.encode(frame))
    return file.getvalue()


def _draw_text_case(rng: random.Random, max_words: int, length: int) -> Case:
    opening = random.Random(rng.randrange(_NUM_OPENINGS)).choices(_WORDS, k=mostly_short(rng, max_words // 2))
    text = " ".join(opening + rng.choices(_WORDS, k=mostly_short(rng, max_words // 2)))
    messages = [{"role": "user", "content": text}]
    body: dict[str, Any] = {"stream": rng.random() < 0.6, "temperature": rng.choice([0, 0, 1]), "max_tokens": length}
    body["stream_options"] = {"include_usage": True}
    match rng.choices(["chat", "plain", "bound", "call", "responses", "messages", "bad"], [5, 4, 4, 1, 2, 2, 2])[0]:
        case "chat":
            extras = [{}, _NOISY, {"logprobs": True, "top_logprobs": 3}, {"repetition_penalty": 1.2}, {"top_p": 0.9}]
            body |= {"messages": messages, "ignore_eos": True, "n": rng.choice([1, 1, 1, 3]), **rng.choice(extras)}
            return Case(CHAT, body, num_tokens=length * body["n"])
        case "plain":
            extras = [{}, {"stop": ["e", "the"]}, {"echo": True, "logprobs": 1}, {"min_tokens": length}, {"top_k": 5}]
            return Case(COMPLETIONS, body | {"prompt": text} | rng.choice(extras))
        case "bound":
            form, pattern = _form(rng)
            return Case(
                COMPLETIONS, body | {"prompt": text, "structured_outputs": form}, pattern=pattern, features=("grammar",)
            )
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


def mostly_short(rng: random.Random, most: int) -> int:
    return 1 + int(most * rng.random() ** 3)
