"""A request's progress, as far as the host knows it."""

from culet.pages.table import PageTable
from culet.request import FinishReason, Request, Update
from culet.scheduler.step import Sampled

_NOT_FINITE = "The model's logits were not finite (NaN or infinity). Its weights may be damaged."


class Sequence:
    __slots__ = (
        "ended",
        "max_len",
        "num_unfed",
        "pending_samples",
        "pending_steps",
        "request",
        "slot",
        "table",
        "tokens",
    )

    def __init__(self, request: Request, table: PageTable, max_model_len: int) -> None:
        self.request = request
        self.table = table
        self.tokens = list(request.prompt)  # The prompt, then the output of collected steps.
        self.max_len = min(len(request.prompt) + request.max_tokens, max_model_len)
        self.ended = False  # Finished or cancelled. Steps in flight may still use its slot and pages.
        self.slot = 0  # Meaningless while it waits.
        self.num_unfed = 0  # How many of `tokens` are still to be sent in chunks. Zero once it decodes.
        self.pending_steps = 0  # Planned and not yet collected.
        self.pending_samples = 0  # Those of them that yield tokens.

    def accept(self, sampled: Sampled) -> Update:
        """Append a step's yield, cut short at a stop token or at the length limit."""
        request = self.request
        token_ids, logprobs = sampled
        if not token_ids:
            return Update(request.id, [], None, "error", _NOT_FINITE)
        finish_reason: FinishReason | None = None
        room = self.max_len - len(self.tokens)
        if len(token_ids) >= room:
            token_ids, finish_reason = token_ids[:room], "length"
        if not request.stop_token_ids.isdisjoint(token_ids):
            stop = next(i for i, token_id in enumerate(token_ids) if token_id in request.stop_token_ids)
            token_ids, finish_reason = token_ids[: stop + 1], "stop"
        self.tokens += token_ids
        return Update(request.id, token_ids, logprobs and logprobs[: len(token_ids)], finish_reason)
