"""OpenAI's plain-text dialect: POST /v1/completions."""

from typing import Any

from culet.errors import InvalidRequestError
from culet.request import TokenLogprobs
from culet.server.body import Unsupported, decode_body
from culet.server.openai import UNSUPPORTED, Body, Exchange, Json, finite_logprob
from culet.server.service import Job, Prompt
from culet.text.reply import Delta
from culet.text.tokenizer import Tokenizer

_MAX_PROMPTS = 2048

_UNSUPPORTED: Unsupported = {**UNSUPPORTED, "suffix": ("",), "prompt_embeds": (), "add_special_tokens": (True,)}


class _CompletionsBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: int = 16
    logprobs: int | None = None


class CompletionsExchange(Exchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, data: bytes, tokenizer: Tokenizer, default_model: str) -> None:
        body = decode_body(data, _CompletionsBody, _UNSUPPORTED)
        job = Job(_split_prompts(body.prompt), body.sampling_params(body.max_tokens, body.logprobs))
        super().__init__(body, job, tokenizer, default_model)
        self._text_offsets = [0] * len(job.prompts)

    def _chunk_choice(self, index: int, delta: Delta) -> Json:
        logprobs = self._logprobs(index, delta)
        return {"index": index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _whole_choice(self, index: int, reply: Delta) -> Json:
        return self._chunk_choice(index, reply)

    def _logprobs(self, index: int, delta: Delta) -> Json | None:
        if delta.logprobs is None:
            return None
        tokens = [self._tokenizer.token_text(token_id) for token_id in delta.token_ids]
        offsets = []
        for token in tokens:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [finite_logprob(scores.logprob) for scores in delta.logprobs],
            "top_logprobs": [self._top(*scored) for scored in zip(delta.token_ids, delta.logprobs, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, picked_id: int, scores: TokenLogprobs) -> dict[str, float]:
        """This dialect always lists the picked token. Of tokens that read alike, the likeliest keeps the entry."""
        top: dict[str, float] = {}
        for token_id, logprob in [*scores.top, (picked_id, scores.logprob)]:
            top.setdefault(self._tokenizer.token_text(token_id), finite_logprob(logprob))
        return top


def _split_prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise InvalidRequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    if len(prompt) > _MAX_PROMPTS:
        raise InvalidRequestError(f"prompt holds {len(prompt)} prompts; send at most {_MAX_PROMPTS}.", "prompt")
    return prompt
