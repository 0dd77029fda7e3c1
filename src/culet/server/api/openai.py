"""What OpenAI's dialects have in common: envelopes, usage and errors."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from culet.errors import PROMPT_TOO_LONG
from culet.server.api.exchange import Exchange, new_id
from culet.server.api.fields import Body
from culet.server.body import Json
from culet.server.generation import Event, Generation, Usage
from culet.text.jobs import Job
from culet.text.reply import Delta
from culet.text.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_DONE = b"data: [DONE]\n\n"


class ChoicesExchange(Exchange):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _accept(self, body: Body, job: Job, tokenizer: Tokenizer, default_model: str) -> None:
        self.job = job
        self.model = body.model or default_model
        self.is_streamed = body.stream
        self._options = body.stream_options
        self._tokenizer = tokenizer
        self._envelope: Json = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.model,
        }
        if body.stream and self._options.include_usage:
            self._envelope["usage"] = None  # Null until the last chunk.

    def identify(self, request_id: str) -> None:
        self._envelope["id"] = self.id_prefix + request_id

    @abstractmethod
    def _whole_choice(self, generation: Generation, index: int, reply: Delta) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, generation: Generation, index: int, delta: Delta) -> Json | None:
        """None if there is nothing to show yet."""

    def whole(self, generation: Generation, replies: Sequence[Delta]) -> Json:
        choices = (self._whole_choice(generation, *each) for each in enumerate(replies))  # Made as it is encoded.
        return {
            **self._envelope,
            "choices": choices,
            "usage": self._usage(generation),
            "timings": self._timings(generation),
        }

    def chunks(self, generation: Generation, events: list[Event]) -> bytes:
        envelope = self._chunk_envelope(generation)
        chunks = [
            {**envelope, "choices": [choice]} for event in events if (choice := self._chunk_choice(generation, *event))
        ]
        if not generation.is_over:
            return b"".join(map(server_sent, chunks))
        if self._options.include_usage:
            chunks.append({**envelope, "choices": [], "usage": self._usage(generation)})
        chunks[-1]["timings"] = self._timings(generation)
        return b"".join(map(server_sent, chunks)) + _DONE

    def failure(self, status: int, message: str) -> bytes:
        return server_sent(error_body(status, message)) + _DONE

    def _chunk_envelope(self, generation: Generation) -> Json:
        if self._options.continuous_usage_stats and self._options.include_usage:
            return {**self._envelope, "usage": self._usage(generation)}
        return self._envelope

    def _count(self, generation: Generation) -> Usage:
        return generation.usage

    def _usage(self, generation: Generation) -> Json:
        usage = self._count(generation)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.reply_tokens,
            "total_tokens": usage.prompt_tokens + usage.reply_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.thought_tokens},
        }

    def _timings(self, generation: Generation) -> Json:
        """As llama.cpp reports them. The first token comes from prefill, so the decode rate leaves it out."""
        usage = generation.usage
        num_prefilled = usage.prompt_tokens - usage.cached_tokens
        num_decoded = usage.reply_tokens - len(generation.replies)
        timings: Json = {"cache_n": usage.cached_tokens, "prompt_n": num_prefilled, "predicted_n": usage.reply_tokens}
        for stage, num_tokens, seconds in (
            ("prompt", num_prefilled, generation.first_token_at - generation.started_at),
            ("predicted", num_decoded, generation.last_token_at - generation.first_token_at),
        ):
            timings[f"{stage}_ms"] = 1000 * seconds
            timings[f"{stage}_per_token_ms"] = 1000 * seconds / max(num_tokens, 1)
            timings[f"{stage}_per_second"] = num_tokens / seconds if seconds else 0.0
        return timings


def token_id_label(token_id: int) -> str:
    """Stands for a token's text in logprobs, under `return_tokens_as_token_ids`."""
    return f"token_id:{token_id}"


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    if message.startswith(PROMPT_TOO_LONG):
        code = "context_length_exceeded"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def finite_logprob(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def server_sent(value: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)
