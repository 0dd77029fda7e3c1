"""A request's progress, as far as the host knows it."""

from array import array
from dataclasses import dataclass, field

from culet.pages.geometry import PAGE_TOKENS
from culet.pages.prefixes import PageKeys
from culet.pages.table import PageTable
from culet.request import FinishReason, Request, Update
from culet.scheduler.step import Sampled

NOT_FINITE = "The model's logits were not finite (NaN or infinity). Its weights may be damaged."


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    table: PageTable
    keys: PageKeys
    tokens: "array[int]"  # The prompt, then the output of collected steps.
    max_len: int
    caches_pages: bool
    takes_hits: bool
    arrival: int  # Rises with each request. A group's later members have that of its first.

    leader: "Sequence | None" = None  # A prompt in progress that it waits for, while others may pass.
    num_awaited_pages: int | None = None  # That the leader is to cache. None waits for all of it to be fed.
    times_passed: int = 0  # While it waited for room.
    has_loaded: bool = False  # Its prefix is on its way back from host memory, or has come.

    is_running: bool = False
    is_evicted: bool = False  # It gets no more steps, and gives its slot to another group once the last is collected.
    ended: bool = False  # Finished or cancelled. Steps in flight may still use its slot and pages.
    slot: int = 0  # Meaningless while it waits.
    adapter_slot: int | None = None  # Likewise.
    is_long: bool = False  # When it was admitted, it needed more than one step.
    is_overdue: bool = False  # As `Prefixes.is_overdue` found it then.
    num_reused: int = 0  # The tokens that it then took from the cache.
    num_cached_tokens: int | None = None  # Likewise, the first time.
    reused_runs: list[list[int]] = field(default_factory=list)  # The pages that it took, of each kind.
    num_unfed: int = 0  # How many of `tokens` are still to be sent in chunks. Zero once it decodes.
    next_confirm_tokens: int = 0  # Below this length, `confirm` has nothing to do.
    next_position: int = 0  # Of its next decode, if every draft in flight is accepted.
    pending_steps: int = 0  # Planned and not yet collected.
    pending_samples: int = 0  # Those of them that yield tokens.

    @property
    def is_held_back(self) -> bool:
        if self.leader is None or not self.leader.is_running:
            return False
        if self.num_awaited_pages is None:
            return self.leader.num_unfed > 0
        return self.leader.table.num_cached_pages < self.num_awaited_pages

    @property
    def is_scored(self) -> bool:
        """Whether its request asks for prompt logprobs."""
        return self.request.sampling.prompt_logprobs is not None

    @property
    def num_fed(self) -> int:
        return len(self.tokens) - self.num_unfed

    def reusable_keys(self) -> list[bytes]:
        """Of the pages that it could take from the cache. The last token is always computed, for its logits."""
        if not self.takes_hits:
            return []
        self.keys.extend(self.tokens, len(self.tokens))
        return self.keys.digests[: (len(self.tokens) - 1) // PAGE_TOKENS]

    def confirm(self, num_tokens: int) -> None:
        """A collected step has shown that so many positions are in the cache for good."""
        table = self.table
        if self.caches_pages and num_tokens // PAGE_TOKENS > table.num_cached_pages:
            self.keys.extend(self.tokens, num_tokens)
            table.cache(self.keys.digests, num_tokens // PAGE_TOKENS)
        if num_tokens >= table.next_slide_tokens:
            table.slide_to(num_tokens)
        self.next_confirm_tokens = min(table.next_slide_tokens, (num_tokens // PAGE_TOKENS + 1) * PAGE_TOKENS)

    def accept(self, sampled: Sampled) -> Update:
        """Append a step's yield, cut short at a stop token or at the length limit."""
        request = self.request
        token_ids, logprobs, _ = sampled
        num_cached_tokens = self.num_cached_tokens if len(self.tokens) == len(request.prompt) else None
        if not token_ids:
            return Update(request.id, [], None, "error", NOT_FINITE, num_cached_tokens)
        finish_reason: FinishReason | None = None
        room = self.max_len - len(self.tokens)
        if len(token_ids) >= room:
            token_ids, finish_reason = token_ids[:room], "length"
        if not request.stop_token_ids.isdisjoint(token_ids):
            stop = next(i for i, token_id in enumerate(token_ids) if token_id in request.stop_token_ids)
            token_ids, finish_reason = token_ids[: stop + 1], "stop"
        self.tokens.fromlist(token_ids)
        return Update(
            request.id, token_ids, logprobs and logprobs[: len(token_ids)], finish_reason, None, num_cached_tokens
        )
