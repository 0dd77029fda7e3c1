"""Turns prompts and sampling parameters into engine requests, each with a detokenizer for its reply."""

import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from culet.checkpoint.generation import GenerationDefaults
from culet.errors import InvalidRequestError
from culet.request import Adapter, Request
from culet.scheduler.admission import check_request
from culet.scheduler.step import Limits
from culet.text.calls import schemas_of
from culet.text.conversation import Conversation
from culet.text.grammar import Turn
from culet.text.interrupts import poll
from culet.text.media.attachments import Attachment
from culet.text.media.placeholders import Loaded, place_media
from culet.text.params import BadWords, SamplingParams, build_request, encode_bad_words
from culet.text.parser import ReplyParser
from culet.text.reply import ReplyText
from culet.text.token_cache import TokenCache
from culet.text.tokenizer import Tokenizer
from culet.text.tools import read_tool_choice

Prompt = Conversation | str | list[int]

MAX_PROMPT_TOKENS = 1 << 20  # In all the prompts of a job.

_MAX_REPLIES = 2048
# Each of these counts a prompt once for each of its replies.
_MAX_REPEATED_TOKENS = 1 << 23
_MAX_MEDIA_BYTES = 1 << 30
_MAX_GRAMMAR_CHARS = 1 << 25
_MAX_SALT_CHARS = 1024


@dataclass(frozen=True, slots=True)
class Job:
    """`params.n` replies are wanted for each prompt."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    cache_salt: str | None = None
    adds_bos: bool = True  # Applies to prompts that are strings.
    parses_replies: bool = True  # Into thoughts and tool calls. Applies to conversations alone.
    clamps_max_tokens: bool = False  # Cut `max_tokens` to the room left in the context, and do not refuse it.
    media: Sequence[Sequence[Loaded]] = ()  # For each prompt, once its attachments have been loaded.
    prompt_ids: Sequence[Sequence[int]] = ()  # For each prompt, if it was tokenised while its media loaded.
    tenant: int | None = None  # Which of the server's API keys sent it.
    adapter: Adapter | None = None

    @property
    def cache_scope(self) -> str | None:
        """Jobs share cached work only if this is equal. No salt can spell another tenant's."""
        return self.cache_salt if self.tenant is None else json.dumps([self.tenant, self.cache_salt])

    def attachments(self) -> list[list[Attachment]]:
        """The media in each prompt's messages."""
        return [prompt.attachments() if isinstance(prompt, Conversation) else [] for prompt in self.prompts]


class Choice(NamedTuple):
    request: Request
    text: ReplyText | None  # None without a tokenizer.


class JobBuilder:
    """Safe to share between threads."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        limits: Limits,
        vocab_size: int,
        seed: int | None,
        caches_prefixes: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._token_cache = TokenCache(tokenizer.backend.encode) if tokenizer and caches_prefixes else None
        self._defaults = defaults
        self._limits = limits
        self._vocab_size = vocab_size
        self._request_ids = itertools.count()
        self._rng = random.Random(seed)  # None takes the system's entropy.

    def build(self, job: Job) -> list[Choice]:
        """The first prompt's choices, then the next one's. Refuses the whole job if any prompt is at fault."""
        if (num_replies := len(job.prompts) * job.params.n) > _MAX_REPLIES:
            raise InvalidRequestError(
                f"prompt and n ask for {num_replies} replies; the most is {_MAX_REPLIES}.", "prompt"
            )
        if job.cache_salt is not None and not (
            isinstance(job.cache_salt, str) and 0 < len(job.cache_salt) <= _MAX_SALT_CHARS
        ):
            raise InvalidRequestError(f"cache_salt must be 1 to {_MAX_SALT_CHARS} characters.", "cache_salt")
        if job.params.stop_strings:
            self._require_tokenizer("stop")
        if job.params.structured_outputs:
            self._require_tokenizer("structured_outputs")
        if (num_bytes := job.params.n * sum(each.num_bytes for own in job.media for each in own)) > _MAX_MEDIA_BYTES:
            raise InvalidRequestError(
                f"n times the size of the decoded media is {num_bytes} bytes; the most is {_MAX_MEDIA_BYTES}.", "n"
            )
        each = zip(job.prompts, job.prompt_ids or self.encode(job), job.media or [()] * len(job.prompts), strict=True)
        rng, words = random.Random(0), job.params.bad_words
        bad_words = encode_bad_words(words, self._require_tokenizer("bad_words")) if words else ()
        choices = [choice for parts in each for choice in self._choices(*parts, job, rng, bad_words)]
        if (num_tokens := sum(len(choice.request.prompt) for choice in choices)) > _MAX_REPEATED_TOKENS:
            raise InvalidRequestError(
                f"n times the prompts' length is {num_tokens} tokens; the most is {_MAX_REPEATED_TOKENS}.", "n"
            )
        if job.params.seed not in (None, -1):
            return choices
        # Drawn last, so that a build which is interrupted and repeated leaves a seeded server's draws as they were.
        offset = self._rng.getrandbits(64)
        return [Choice(_advance_seed(request, offset), text) for request, text in choices]

    def encode(self, job: Job) -> list[Sequence[int]]:
        """Each prompt's tokens, with one placeholder for each attachment."""
        encoded, num_tokens = [], 0
        for prompt in job.prompts:
            encoded.append(self._encode(prompt, job))
            if (num_tokens := num_tokens + len(encoded[-1])) > MAX_PROMPT_TOKENS and len(encoded) > 1:
                raise InvalidRequestError(
                    f"The prompts come to more than {MAX_PROMPT_TOKENS} tokens; send fewer at once.", "prompt"
                )
        return encoded

    def _choices(
        self,
        prompt: Prompt,
        encoded: Sequence[int],
        media: Sequence[Loaded],
        job: Job,
        rng: random.Random,
        bad_words: BadWords,
    ) -> list[Choice]:
        poll()
        prompt_ids, items = place_media(encoded, media)
        params, max_model_len = job.params, self._limits.max_model_len
        if params.truncate_prompt_tokens:
            prompt_ids = self._truncate(prompt, prompt_ids, job, has_media=bool(items))
        if job.clamps_max_tokens and len(prompt_ids) + (params.max_tokens or 0) > max_model_len:
            room = max(max_model_len - len(prompt_ids), 1)
            params = replace(params, max_tokens=room, min_tokens=min(params.min_tokens, room))
        if (form := params.structured_outputs) and self._defaults.disable_any_whitespace:
            params = replace(params, structured_outputs=replace(form, disable_any_whitespace=True))
        turn = self._turn(prompt, prompt_ids, params)
        first = build_request(0, prompt_ids, params, self._defaults, max_model_len, rng, turn, bad_words)
        first = replace(first, cache_salt=job.cache_scope, media=items, adapter=job.adapter)
        check_request(first, self._limits, self._vocab_size)
        if first.grammar and len(first.grammar.source) * len(job.prompts) * params.n > _MAX_GRAMMAR_CHARS:
            param = first.grammar.param
            raise InvalidRequestError(f"{param} is too large for so many replies; ask for fewer at once.", param)
        schemas = None
        if isinstance(prompt, Conversation) and job.parses_replies:
            is_calling = turn and turn.tools and turn.tools.mode != "none"
            schemas = schemas_of(prompt.tools) if is_calling else {}
        choices, has_form = [], params.structured_outputs is not None
        for index in range(params.n):
            request = replace(_advance_seed(first, index), id=next(self._request_ids))
            parser = ReplyParser(schemas, turn.in_thought, has_form) if turn and schemas is not None else None
            choices.append(Choice(request, ReplyText(self._tokenizer, params, parser) if self._tokenizer else None))
        return choices

    def _encode(self, prompt: Prompt, job: Job) -> Sequence[int]:
        max_tokens = MAX_PROMPT_TOKENS if job.params.truncate_prompt_tokens else self._limits.max_model_len
        encode_runs = partial(self._token_cache.encode, job.cache_scope) if self._token_cache else None
        match prompt:
            case Conversation():
                return self._require_tokenizer("messages").encode_packed(prompt, True, max_tokens, encode_runs)
            case str():
                return self._require_tokenizer("prompt").encode_packed(prompt, job.adds_bos, max_tokens, encode_runs)
        return prompt

    def _truncate(self, prompt: Prompt, token_ids: Sequence[int], job: Job, has_media: bool) -> Sequence[int]:
        """A BOS that the caller did not give is kept, and counts."""
        params, context = job.params, self._limits.max_model_len
        if (num_kept := int(params.truncate_prompt_tokens or 0)) == -1:
            num_kept = context - (params.max_tokens if params.max_tokens and params.max_tokens < context else 1)
        if len(token_ids) <= num_kept:
            return token_ids
        if has_media:
            raise InvalidRequestError(
                f"truncate_prompt_tokens cannot cut a prompt with media, and this one has {len(token_ids)} tokens.",
                "truncate_prompt_tokens",
            )
        if params.truncation_side == "right":
            return token_ids[:num_kept]
        has_added_bos = job.adds_bos and not isinstance(prompt, list)
        bos = self._require_tokenizer("prompt").encode_prompt("") if has_added_bos else []
        return [*bos, *token_ids[len(token_ids) - num_kept + len(bos) :]]

    def _turn(self, prompt: Prompt, prompt_ids: Sequence[int], params: SamplingParams) -> Turn | None:
        """Whether the model thinks is read from the prompt, so that no default can differ from the template's."""
        if self._tokenizer is None:
            return None
        may_think = self._tokenizer.invites_thought(prompt_ids) or params.thinking_token_budget not in (None, -1)
        may_think &= not (params.structured_outputs and self._defaults.enable_in_reasoning)
        tools = (
            read_tool_choice(prompt.tools, prompt.tool_choice, prompt.parallel_tool_calls)
            if isinstance(prompt, Conversation)
            else None
        )
        if isinstance(prompt, Conversation) and prompt.continue_final_message and params.structured_outputs:
            raise params.structured_outputs.refusal("it binds an answer from its start, so none can be continued")
        return Turn(self._tokenizer, may_think, self._tokenizer.ends_in_thought(prompt_ids), tools)

    def _require_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(f"Text in {param} needs the tokenizer, but skip_tokenizer_init is set.", param)
        return self._tokenizer


def _advance_seed(request: Request, offset: int) -> Request:
    return replace(request, sampling=replace(request.sampling, seed=(request.sampling.seed + offset) % 2**64))
