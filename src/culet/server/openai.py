"""What OpenAI's chat and completions dialects have in common: sampling fields, envelopes, usage and errors."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from culet.server.body import Unsupported
from culet.server.service import Event, Job
from culet.text.params import SamplingParams
from culet.text.reply import Delta
from culet.text.tokenizer import Tokenizer

Json = dict[str, Any]

UNSUPPORTED: Unsupported = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
    # vLLM's additions.
    "length_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structured_outputs": ({},),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
}

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def sampling_params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            max_tokens=max_tokens,
            logprobs=logprobs,
            stop=self.stop or None,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
        )


class Exchange(ABC):
    """One HTTP request in one dialect: the job that it asks for, and the shape of the answer."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, job: Job, tokenizer: Tokenizer, default_model: str) -> None:
        self.job = job
        self.model = body.model or default_model
        self.is_streamed = body.stream
        self._streams_usage = body.stream_options.include_usage
        self._tokenizer = tokenizer
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.model,
        }

    @abstractmethod
    def _whole_choice(self, index: int, reply: Delta) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, index: int, delta: Delta) -> Json: ...

    def whole(self, replies: list[Delta], num_prompt_tokens: int) -> Json:
        choices = [self._whole_choice(index, reply) for index, reply in enumerate(replies)]
        usage = _usage(num_prompt_tokens, sum(len(reply.token_ids) for reply in replies))
        return {**self._envelope, "choices": choices, "usage": usage}

    def chunks(self, events: list[Event]) -> bytes:
        return b"".join(
            _server_sent({**self._envelope, "choices": [self._chunk_choice(index, delta)]})
            for index, delta in events
            if delta.text or delta.logprobs or delta.finish_reason
        )

    def closing(self, num_prompt_tokens: int, num_reply_tokens: int) -> bytes:
        usage = {**self._envelope, "choices": [], "usage": _usage(num_prompt_tokens, num_reply_tokens)}
        return (_server_sent(usage) if self._streams_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, message: str) -> bytes:
        """Ends a stream whose status has already been sent."""
        return _server_sent(error_body(500, message)) + b"data: [DONE]\n\n"


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def finite_logprob(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def _usage(num_prompt_tokens: int, num_reply_tokens: int) -> Json:
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_reply_tokens,
        "total_tokens": num_prompt_tokens + num_reply_tokens,
    }


def _server_sent(value: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)
