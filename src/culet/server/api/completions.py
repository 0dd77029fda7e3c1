"""OpenAI's plain-text dialect: POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from culet.errors import InvalidRequestError
from culet.request import TokenLogprobs
from culet.server.api.fields import Body
from culet.server.api.openai import ChoicesExchange, finite_logprob, token_id_label
from culet.server.body import Json
from culet.server.generation import Generation, Usage
from culet.text.interrupts import poll
from culet.text.jobs import Job, Prompt
from culet.text.logprobs import prompt_by_token
from culet.text.reply import Delta
from culet.text.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_Row = tuple[str, float | None, dict[str, float] | None, int]


class CompletionsBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionsExchange(ChoicesExchange):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: Json, tokenizer: Tokenizer, default_model: str) -> None:
        self._body = body = CompletionsBody.decode(fields)
        max_tokens = _DEFAULT_MAX_TOKENS if body.token_limit is None else body.token_limit
        # The engine always yields a token. For a caller who wants the prompt's scores alone, it is left out.
        self._is_echo_alone = body.echo and max_tokens == 0
        params = body.params(max_tokens=1 if self._is_echo_alone else max_tokens, logprobs=body.logprobs)
        self._echoes_text = body.echo and not body.return_token_ids  # As in vLLM, the prompt's ids take its place.
        if self._echoes_text and body.logprobs is not None:
            params = replace(params, prompt_logprobs=max(body.logprobs, params.prompt_logprobs or 0))
        job = Job(_split_prompts(body.prompt), params, body.cache_salt, adds_bos=body.add_special_tokens)
        self._accept(body, job, tokenizer, default_model)
        self.echoes_prompt, self.ranks_prompt = body.echo or body.return_token_ids, "prompt_logprobs" in body.sampling
        self._label = token_id_label if body.return_tokens_as_token_ids else tokenizer.token_text
        self._text_offsets: dict[int, int] = {}  # For each choice that has begun.

    def _whole_choice(self, generation: Generation, index: int, reply: Delta) -> Json:
        choice = self._choice(index, prompt_ids := generation.requests[index].prompt, reply)
        if self.ranks_prompt:
            choice["prompt_logprobs"] = prompt_by_token(prompt_ids, reply.prompt_logprobs, self._tokenizer)
        return choice

    def _chunk_choice(self, generation: Generation, index: int, delta: Delta) -> Json | None:
        choice = self._choice(index, generation.requests[index].prompt, delta)
        return (
            choice if choice["text"] or delta.logprobs or delta.finish_reason or self._body.return_token_ids else None
        )

    def _count(self, generation: Generation) -> Usage:
        return generation.usage._replace(reply_tokens=0) if self._is_echo_alone else generation.usage

    def _choice(self, index: int, prompt_ids: Sequence[int], delta: Delta) -> Json:
        if self._is_echo_alone:
            delta = Delta([], [], [], "length", delta.prompt_logprobs)
        echo = ""
        rows: list[_Row] = []
        if is_first := index not in self._text_offsets:
            echo, rows = self._echo(index, prompt_ids, delta) if self._echoes_text else ("", [])
            self._text_offsets[index] = len(echo)
        logprobs = None
        if self._body.logprobs is not None:
            rows += self._rows(index, delta.token_ids, delta.logprobs or [])
            logprobs = {name: [row[column] for row in rows] for column, name in enumerate(_COLUMNS)}
        choice = {"index": index, "text": echo + delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if self._body.return_token_ids:
            return choice | {"prompt_token_ids": list(prompt_ids) if is_first else None, "token_ids": delta.token_ids}
        return choice

    def _echo(self, index: int, prompt_ids: Sequence[int], first: Delta) -> tuple[str, list[_Row]]:
        prompt = self.job.prompts[index // self.job.params.n]
        text = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt_ids)
        if isinstance(prompt, str) and self.job.params.truncate_prompt_tokens:
            added_ids = self._tokenizer.encode_prompt("", self.job.adds_bos)
            text = self._tokenizer.decode(prompt_ids[len(added_ids) :])
        if self._body.logprobs is None:
            return text, []
        opening = self._tokenizer.token_bytes(prompt_ids[0])
        is_in_text = text.encode().startswith(opening)  # An added BOS is not.
        self._text_offsets[index] = _num_characters(opening) if is_in_text else 0
        return text, [
            (self._label(prompt_ids[0]), None, None, 0),
            *self._rows(index, prompt_ids[1:], first.prompt_logprobs or []),
        ]

    def _rows(self, index: int, token_ids: Sequence[int], logprobs: list[TokenLogprobs]) -> list[_Row]:
        rows: list[_Row] = []
        for token_id, scores in zip(token_ids, logprobs, strict=True):
            poll()
            token = self._label(token_id)
            rows.append((token, finite_logprob(scores.logprob), self._top(token_id, scores), self._text_offsets[index]))
            self._text_offsets[index] += _num_characters(self._tokenizer.token_bytes(token_id))
        return rows

    def _top(self, picked_id: int, scores: TokenLogprobs) -> dict[str, float]:
        """This dialect always lists the picked token. Of tokens with the same text, the likeliest is kept."""
        top: dict[str, float] = {}
        for token_id, logprob in [*scores.top[: self._body.logprobs], (picked_id, scores.logprob)]:
            top.setdefault(self._label(token_id), finite_logprob(logprob))
        return top


def _num_characters(utf8: bytes) -> int:
    """Counts the characters that start in these bytes, since a token may hold only part of one."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def _split_prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise InvalidRequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    return prompt
