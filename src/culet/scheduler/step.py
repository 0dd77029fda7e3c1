"""What the scheduler asks of a device for one step, and what it hears back. Plain values, fit to send to a rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

from culet.request import MediaItem, Sampling, TokenLogprobs

MAX_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True, slots=True)
class Limits:
    max_model_len: int
    max_num_seqs: int  # Slots are numbered from zero up to this.
    max_step_tokens: int  # Decodes and prompt tokens together.
    decode_tokens: int = 1  # The most rows of one decode: its last token and its drafts.
    whole_images: bool = False  # An image's tokens see each other, so no chunk may end among them.


class Admission(NamedTuple):
    """A request takes a slot, afresh or after a preemption."""

    slot: int
    sampling: Sampling
    prompt_length: int = 0  # Where the reply starts, for the penalties that count only its tokens.
    request_id: int = 0


class PageGrant(NamedTuple):
    """Positions `index * PAGE_TOKENS` onward of a slot live in `page`. The device remembers it."""

    kind: int
    slot: int
    page_index: int
    page: int


class Chunk(NamedTuple):
    """Tokens that the host knows: part of a prompt, or of what a preempted request has to recompute."""

    slot: int
    start: int  # The position of the first token.
    token_ids: list[int]
    samples: bool  # Whether the last token's logits pick the next one.
    media: tuple[MediaItem, ...] = ()  # Those that have tokens in it.

    def overlap(self, item: MediaItem) -> range:
        """The positions that it has of an item."""
        return range(max(self.start, item.start), min(self.start + len(self.token_ids), item.stop))


@dataclass(frozen=True, slots=True)
class StepPlan:
    admissions: list[Admission]
    grants: list[PageGrant]
    decodes: list[int]  # Slots that continue from the last token and the length that the device holds for them.
    chunks: list[Chunk]
    num_drafts: int = 0  # That the device makes for each decode, and checks in the same step.
    # By admitted slot, the tokens before its first chunk: those whose pages came from the cache.
    reused: dict[int, list[int]] = field(default_factory=dict)

    @property
    def sampled_slots(self) -> list[int]:
        """The slots that this step picks tokens for, in the order of its results."""
        return self.decodes + [chunk.slot for chunk in self.chunks if chunk.samples]


class Sampled(NamedTuple):
    """One slot's yield from one step. No token at all means that its logits were not finite, unless it sat out."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    sat_out: bool = False  # A decode whose grammar's mask came too late. The device has left the slot as it was.
