"""What goes into the engine and what comes out. Token ids only: text is the business of `culet.text`."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from culet.config.media import Modality
from culet.errors import InvalidRequestError

MAX_LOGPROBS = 20
MAX_BIASED_TOKENS = 1280  # In one request's `logit_bias` and `held_back_ids` together.
MAX_ALLOWED_TOKENS = 1024
MAX_BAD_WORD_TOKENS = 2048  # In all of one request's `bad_words`.

FinishReason = Literal["stop", "length", "error"]


def pack_ids(token_ids: Iterable[int] | bytes = ()) -> "array[int]":
    """Four bytes each. Every pass over a list of a long history's integer objects would delay its first token."""
    return array("I", token_ids)


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one request picks its tokens, with every default already filled in."""

    temperature: float = 0.0  # Zero is greedy.
    top_k: int = 0  # Zero keeps every token.
    top_p: float = 1.0
    seed: int = 0  # In [0, 2**64). A draw depends on the seed and the position, never on the batch.
    logprobs: int | None = None  # How many alternatives to report beside the picked token's logprob.
    presence_penalty: float = 0.0  # Taken from the logit of each token that the reply already holds.
    frequency_penalty: float = 0.0  # Likewise, once for each time that it does.
    repetition_penalty: float = 1.0  # Divides the logit of a token seen so far, or multiplies one below zero.
    min_p: float = 0.0  # Drops the tokens that are less likely than this share of the likeliest.
    logit_bias: tuple[tuple[int, float], ...] = ()  # Token id and what is added to its logit. No id comes twice.
    min_tokens: int = 0
    held_back_ids: tuple[int, ...] = ()  # Not picked before `min_tokens`, unless a grammar leaves no other.
    prompt_logprobs: int | None = None  # As `logprobs`, for the prompt's tokens.
    allowed_ids: tuple[int, ...] = ()  # If there are any, no other is picked, unless a grammar leaves none of them.
    bad_words: tuple[tuple[int, ...], ...] = ()  # The last token of each is banned where the reply ends in the rest.

    @property
    def adjusts_logits(self) -> bool:
        is_penalised = (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)
        return is_penalised or bool(self.logit_bias or self.held_back_ids or self.allowed_ids or self.bad_words)

    @property
    def num_listed_tokens(self) -> int:
        """What the host's work of sending these settings to the device grows with."""
        return 2 * len(self.logit_bias) + len(self.allowed_ids) + sum(map(len, self.bad_words))


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the answer must look like. When it is complete, only the model's stop tokens can follow."""

    source: str  # In llguidance's own format.
    param: str  # The field to blame if llguidance cannot use it.


@dataclass(frozen=True, slots=True)
class Thinking:
    """The reply may start with a thought, which no grammar binds."""

    open_id: int
    close_id: int
    is_open: bool  # The prompt ends inside the thought.
    budget: int | None = None  # After this many tokens of thought, the next is `close_id`.


# An image of more pixels than this, for each that it will have, is resized before it is sent to the engine.
MAX_STORED_PIXELS = 2


@dataclass(frozen=True, slots=True)
class MediaItem:
    """An image, a clip or a video's frame, ready for its tower, whose tokens stand in for a run of placeholders."""

    modality: Modality
    start: int  # The position of its first placeholder, just after the opening marker.
    length: int  # How many placeholders.
    digest: bytes  # A cryptographic hash of whatever decides `shape` and `data`. Cached pages are found by it.
    # An image is [height, width, 3] uint8, with sides that are multiples of `ImageConfig.token_side`. A clip is
    # [frames, AudioConfig.frame_width] float32, with no frames of padding.
    shape: tuple[int, ...]
    data: bytes
    stored_size: tuple[int, int] | None = None  # The height and width of `data`, if the engine is to resize it.

    @property
    def stop(self) -> int:
        return self.start + self.length


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter."""

    path: str  # Its folder, which the engine reads if it does not hold the adapter.
    digest: bytes  # A cryptographic hash of its files. The adapter and its cached pages are found by it.


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt: Sequence[int]  # A list, or what `pack_ids` returns.
    sampling: Sampling
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    thinking: Thinking | None = None  # Only with a grammar or a budget.
    cache_salt: str | None = None  # Cached prefixes are shared only among requests with the same salt.
    media: tuple[MediaItem, ...] = ()  # In the prompt's order.
    # The same for all the replies that one caller asked for at once. They queue, and are charged, as one.
    group: int | None = None
    priority: int = 0  # Lower starts sooner and is preempted later. It is the same throughout a group.
    adapter: Adapter | None = None
    only_loads: bool = False  # It ends without a token, once its adapter has been read and found sound.

    def sibling(self, request_id: int, seed: int) -> "Request":
        """Another reply to the same prompt. It shares this one's prompt, media and grammar, without a copy."""
        return replace(self, id=request_id, sampling=replace(self.sampling, seed=seed))


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """Log-probabilities at one position, from the model's own distribution: before penalties, temperature and cuts."""

    logprob: float  # Of the picked token.
    top: list[tuple[int, float]]  # Token id and logprob, likeliest first.
    rank: int  # Of the picked token, from 1. Here as in `top`, the lower id wins a tie.


class Update(NamedTuple):
    """What one step added to one request. A stop token is included in `token_ids`.

    There is one for each token, and a tuple is far quicker to make and to send than a frozen dataclass.
    """

    request_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None  # Set when `finish_reason` is "error".
    num_cached_tokens: int | None = None  # Of the prompt, found in the prefix cache. Set on the first update alone.
    faulty_param: str | None = None  # With `error`, if the request is to blame and not the engine: the field at fault.
    # In the first update, if asked for: one for each token of the prompt but its first, which nothing predicts.
    prompt_logprobs: list[TokenLogprobs] | None = None
    prefill_s: float | None = None  # In the first update after the request took a slot: the time since then.

    @staticmethod
    def refusal(request_id: int, error: InvalidRequestError) -> "Update":
        return Update(request_id, [], None, "error", str(error), faulty_param=error.param)
