"""What goes into the engine and what comes out. Token ids only: text is the business of `culet.text`."""

from dataclasses import dataclass
from typing import Literal

MAX_LOGPROBS = 20

FinishReason = Literal["stop", "length", "error"]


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

    @property
    def is_penalised(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str | None = None  # Cached prefixes are shared only among requests with the same salt.


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """Log-probabilities at one position, from the model's own distribution: before penalties, temperature and cuts."""

    logprob: float  # Of the picked token.
    top: list[tuple[int, float]]  # Token id and logprob, likeliest first.


@dataclass(frozen=True, slots=True)
class Update:
    """What one step added to one request. A stop token is included in `token_ids`."""

    request_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None  # Set when `finish_reason` is "error".
    num_cached_tokens: int | None = None  # Of the prompt, found in the prefix cache. Set on the first update alone.
