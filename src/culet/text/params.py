"""What a caller may ask of one reply, and how that becomes the engine's request."""

import copy
import math
import random
import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from culet.checkpoint.generation import GenerationDefaults
from culet.errors import InvalidRequestError
from culet.request import MAX_ALLOWED_TOKENS, MAX_BAD_WORD_TOKENS, MAX_BIASED_TOKENS, MAX_LOGPROBS, Request, Sampling
from culet.text.grammar import StructuredOutputsParams, Turn, build_grammar, build_thinking
from culet.text.tokenizer import Tokenizer

BadWords = tuple[tuple[int, ...], ...]

MAX_STOP_CHARS = 1024

_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1
_MAX_TEMPERATURE = 100
_GREEDY_BELOW = 1e-5  # Dividing logits by less could overflow float32.
_MIN_TOP_P = 1e-6  # Below the likeliest token's share of any vocabulary, yet far from rounding to zero in float32.
_MAX_LOGIT_BIASES = 1024
_MAX_BIAS = 100
_MAX_STOP_TOKENS = 1024
_MAX_BAD_WORDS = 1024


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """How to generate a reply, with vLLM's names and meanings."""

    n: int = 1  # How many replies. With a seed, each takes the next.
    temperature: float | None = None  # None takes the checkpoint's default, as for top-k, -p, min-p and the penalties.
    top_k: int | None = None  # 0 or -1 keeps every token.
    top_p: float | None = None
    min_p: float | None = None
    logit_bias: Mapping[int, float] | None = None  # By token id. Values are clamped to [-100, 100].
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None  # None or -1 draws one.
    max_tokens: int | None = 16  # None takes the checkpoint's default, or the room left in the context.
    min_tokens: int = 0  # No stop token is picked before the reply has this many.
    logprobs: int | None = None  # How many alternatives to report for each token.
    prompt_logprobs: int | None = None  # Likewise for the prompt's.
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True  # For `LLM` alone: without it a result has token ids and no text.
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # None or -1 sets no limit.
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None  # Each is banned as it tokenizes, with and without a space before it.
    truncate_prompt_tokens: int | None = None  # How many to keep. -1 keeps those that fit beside `max_tokens`.
    truncation_side: Literal["left", "right"] | None = None  # The end to cut. None is the left.
    priority: int = 0  # Lower is sooner.
    spaces_between_special_tokens: bool = True  # No effect: as with vLLM's fast detokenizer, none are ever added.

    def __post_init__(self) -> None:
        if self.temperature is not None and not (
            _is_number(self.temperature) and 0 <= self.temperature <= _MAX_TEMPERATURE
        ):
            raise _refusal("temperature", f"a number from 0 to {_MAX_TEMPERATURE}", self.temperature)
        if self.top_p is not None and not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise _refusal("top_p", "a number above 0 and at most 1", self.top_p)
        if self.min_p is not None and not (_is_number(self.min_p) and 0 <= self.min_p <= 1):
            raise _refusal("min_p", "a number from 0 to 1", self.min_p)
        if self.logit_bias is not None and not (
            isinstance(self.logit_bias, Mapping)
            and len(self.logit_bias) <= _MAX_LOGIT_BIASES
            and all(_is_integer(token_id, 0, _INT32_MAX) for token_id in self.logit_bias)
            and all(_is_number(bias) and -math.inf <= bias <= math.inf for bias in self.logit_bias.values())
        ):
            raise _refusal("logit_bias", f"a map from up to {_MAX_LOGIT_BIASES} token ids to numbers", self.logit_bias)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise _refusal("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
        for name in ("presence_penalty", "frequency_penalty"):
            if (value := getattr(self, name)) is not None and not (_is_number(value) and -2 <= value <= 2):
                raise _refusal(name, "a number from -2 to 2", value)
        if (value := self.repetition_penalty) is not None and not (
            _is_number(value) and 0 < value <= sys.float_info.max
        ):
            raise _refusal("repetition_penalty", "a number above 0", self.repetition_penalty)
        for name, lowest, highest in (
            ("top_k", -1, _INT64_MAX),
            ("seed", -(2**63), 2**64 - 1),
            ("max_tokens", 1, _INT32_MAX),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
            ("thinking_token_budget", -1, _INT32_MAX),
            ("truncate_prompt_tokens", -1, _INT64_MAX),
        ):
            value = getattr(self, name)
            if value is not None and not _is_integer(value, lowest, highest):
                raise _refusal(name, f"an integer from {lowest} to {highest}", value)
        if not _is_integer(self.n, 1, _INT32_MAX):
            raise _refusal("n", f"an integer from 1 to {_INT32_MAX}", self.n)
        if not _is_integer(self.min_tokens, 0, most := self.max_tokens or _INT32_MAX):
            raise _refusal("min_tokens", f"an integer from 0 to max_tokens ({most})", self.min_tokens)
        if not _is_integer(self.priority, -_INT32_MAX - 1, _INT32_MAX):
            raise _refusal("priority", f"an integer from {-_INT32_MAX - 1} to {_INT32_MAX}", self.priority)
        if self.truncate_prompt_tokens == 0:
            raise _refusal("truncate_prompt_tokens", "-1 or at least 1", 0)
        if self.truncation_side not in (None, "left", "right"):
            raise _refusal("truncation_side", '"left" or "right"', self.truncation_side)
        for name in (
            "include_stop_str_in_output",
            "ignore_eos",
            "skip_special_tokens",
            "detokenize",
            "spaces_between_special_tokens",
        ):
            if not isinstance(getattr(self, name), bool):
                raise _refusal(name, "true or false", getattr(self, name))
        if self.stop_token_ids is not None and not _are_token_ids(self.stop_token_ids, 0, _MAX_STOP_TOKENS):
            raise _refusal("stop_token_ids", f"a list of up to {_MAX_STOP_TOKENS} token ids", self.stop_token_ids)
        if (ids := self.allowed_token_ids) is not None and not _are_token_ids(ids, 1, MAX_ALLOWED_TOKENS):
            raise _refusal("allowed_token_ids", f"a list of 1 to {MAX_ALLOWED_TOKENS} token ids", ids)
        if (words := self.bad_words) is not None and not (
            isinstance(words, list | tuple) and len(words) <= _MAX_BAD_WORDS and _are_short_strings(words)
        ):
            raise _refusal("bad_words", f"up to {_MAX_BAD_WORDS} strings of 1 to {MAX_STOP_CHARS} characters", words)
        if not (isinstance(self.stop, str | list | tuple | None) and _are_short_strings(self.stop_strings)):
            raise _refusal("stop", f"strings of 1 to {MAX_STOP_CHARS} characters", self.stop)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def build_request(
    request_id: int,
    prompt_ids: Sequence[int],
    params: SamplingParams,
    defaults: GenerationDefaults,
    max_model_len: int,
    rng: random.Random,
    turn: Turn | None = None,
    bad_words: BadWords = (),
) -> Request:
    """Fills in every default. Whether the request fits the engine is for `check_request` to say.

    Without a `turn`, the reply has neither thoughts nor tool calls to constrain. A grammar is only written here. The
    engine compiles it, and if that fails, the request's first update has `faulty_param` set.
    """
    # At least one, so that a prompt which fills the context is refused for its own length.
    room = max(1, max_model_len - len(prompt_ids))
    max_tokens = int(params.max_tokens or min(max(defaults.max_tokens or room, params.min_tokens), room))
    grammar = build_grammar(params.structured_outputs, turn)
    stop_token_ids = frozenset(map(int, params.stop_token_ids or ()))
    if grammar or not params.ignore_eos:  # Nothing but a stop token can follow a grammar's end.
        stop_token_ids |= defaults.stop_token_ids
    biases = {int(token): float(min(max(b, -_MAX_BIAS), _MAX_BIAS)) for token, b in (params.logit_bias or {}).items()}
    biases |= dict.fromkeys(turn.banned_ids if turn else (), -math.inf)
    held_back_ids = tuple(sorted(stop_token_ids)) if params.min_tokens else ()
    if len(held_back_ids) > (most := MAX_BIASED_TOKENS - len(biases)):
        raise _refusal("stop_token_ids", f"at most {most} ids when min_tokens is set", params.stop_token_ids)
    allowed_ids = tuple(map(int, params.allowed_token_ids or ()))
    if allowed_ids and set(bad_words).issuperset(zip(allowed_ids)):
        raise InvalidRequestError("bad_words bans every one of allowed_token_ids; leave at least one.", "bad_words")

    def chosen(name: str) -> float:
        return float(getattr(defaults if getattr(params, name) is None else params, name))

    sampling = Sampling(
        temperature=0.0 if chosen("temperature") < _GREEDY_BELOW else chosen("temperature"),
        top_k=min(max(int(chosen("top_k")), 0), _INT32_MAX),
        top_p=max(chosen("top_p"), _MIN_TOP_P),
        seed=rng.getrandbits(64) if params.seed is None or params.seed == -1 else int(params.seed) % 2**64,
        logprobs=None if params.logprobs is None else int(params.logprobs),
        presence_penalty=chosen("presence_penalty"),
        frequency_penalty=chosen("frequency_penalty"),
        repetition_penalty=chosen("repetition_penalty"),
        min_p=chosen("min_p"),
        logit_bias=tuple(biases.items()),
        min_tokens=int(params.min_tokens),
        held_back_ids=held_back_ids,
        prompt_logprobs=None if params.prompt_logprobs is None else int(params.prompt_logprobs),
        allowed_ids=allowed_ids,
        bad_words=bad_words,
    )
    budget = None if params.thinking_token_budget in (None, -1) else int(params.thinking_token_budget or 0)
    thinking = build_thinking(turn, budget, max_tokens) if turn and (grammar or budget is not None) else None
    priority = int(params.priority)
    return Request(request_id, prompt_ids, sampling, max_tokens, stop_token_ids, grammar, thinking, priority=priority)


def encode_bad_words(words: Sequence[str], tokenizer: Tokenizer) -> BadWords:
    """A word has other tokens after a space, so both forms are banned. White space alone is taken as it is."""
    encoded: set[tuple[int, ...]] = set()
    num_tokens = 0
    for word in words:
        for form in (bare, f" {bare}") if (bare := word.lstrip()) else (word,):
            if (token_ids := tuple(tokenizer.encode_prompt(form, adds_bos=False))) and token_ids not in encoded:
                encoded.add(token_ids)
                num_tokens += len(token_ids)
        if num_tokens > MAX_BAD_WORD_TOKENS:
            raise _refusal("bad_words", f"at most {MAX_BAD_WORD_TOKENS} tokens, with and without spaces", words)
    return tuple(sorted(encoded))


def _are_token_ids(value: object, fewest: int, most: int) -> bool:
    return (
        isinstance(value, list | tuple)
        and fewest <= len(value) <= most
        and all(_is_integer(token_id, 0, _INT32_MAX) for token_id in value)
    )


def _are_short_strings(texts: Sequence[object]) -> bool:
    return all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_CHARS for text in texts)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_integer(value: object, lowest: int, highest: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and lowest <= int(value) <= highest


def _refusal(name: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {reprlib.repr(value)}.", name)
