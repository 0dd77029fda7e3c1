"""What the scheduler asks of a device for one step, and what it hears back. Plain values, fit to send to a rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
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
    has_priorities: bool = False  # Otherwise a request's priority must be zero.
    mean_decode_tokens: int | None = None  # With all slots in use, if lower. Fewer decodes share the same drafts.
    max_adapters: int = 0  # LoRA's, in one step.
    overlaps_full_steps: bool = True  # Otherwise one prompt's chunks in flight add up to one step, which saves memory.

    @property
    def late_tokens(self) -> int:
        """The most of a prompt in flight. Its window's pages are freed only as the steps are collected."""
        return self.max_step_tokens * (MAX_STEPS_IN_FLIGHT if self.overlaps_full_steps else 1)

    @property
    def slot_rows(self) -> int:
        """The rows that a step has room for, for each slot."""
        return self.mean_decode_tokens or self.decode_tokens

    @property
    def max_outputs(self) -> int:
        return self.max_num_seqs * self.slot_rows

    @property
    def max_step_drafts(self) -> int:
        return self.max_outputs - self.max_num_seqs


class Admission(NamedTuple):
    """A request takes a slot, afresh or after a preemption."""

    slot: int
    sampling: Sampling
    prompt_length: int = 0  # Where the reply starts, for the penalties that count only its tokens.
    request_id: int = 0
    adapter_slot: int | None = None


class PageGrant(NamedTuple):
    """Positions `index * PAGE_TOKENS` onward of a slot live in `page`. The device remembers it."""

    kind: int
    slot: int
    page_index: int
    page: int


class PageRun(NamedTuple):
    """As a `PageGrant` for each of `pages` in turn. A long cached prefix has thousands."""

    kind: int
    slot: int
    first_index: int
    pages: list[int]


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
    """A ragged batch. Its rows are each decode's last token and drafts, and then each chunk's tokens.

    Its output rows, the ones that are sampled, are all those of the decodes and the last of each chunk that samples.
    """

    admissions: list[Admission]
    grants: list[PageGrant]
    decodes: list[int]  # Slots that continue from the last token and the length that the device holds for them.
    chunks: list[Chunk]
    row_offsets: list[int]  # The first row of each decode and each chunk, and then the number of rows.
    max_drafts: int  # Of any one decode. The device makes the drafts, and verifies them in the same step.
    # An upper bound on the position of each decode's first row: it counts the drafts in flight as accepted.
    positions: list[int]
    # By admitted slot, the packed tokens before its first chunk: those whose pages came from the cache.
    reused: dict[int, bytes]
    reused_pages: tuple[PageRun, ...] = ()  # Those pages. They come before the slots' `grants`.

    @staticmethod
    def of(
        admissions: list[Admission],
        grants: list[PageGrant],
        decodes: list[int],
        chunks: list[Chunk],
        draft_lengths: list[int],
        positions: list[int],
        reused: dict[int, bytes],
        reused_pages: tuple[PageRun, ...] = (),
    ) -> "StepPlan":
        """`draft_lengths` has one entry for each decode."""
        sizes = [1 + length for length in draft_lengths] + [len(chunk.token_ids) for chunk in chunks]
        offsets, max_drafts = [0, *accumulate(sizes)], max(draft_lengths, default=0)
        return StepPlan(admissions, grants, decodes, chunks, offsets, max_drafts, positions, reused, reused_pages)

    @property
    def num_rows(self) -> int:
        return self.row_offsets[-1]

    @property
    def num_decode_rows(self) -> int:
        return self.row_offsets[len(self.decodes)]

    @property
    def draft_lengths(self) -> list[int]:
        return [end - first - 1 for first, end in pairwise(self.row_offsets[: len(self.decodes) + 1])]

    @property
    def is_ragged(self) -> bool:
        """Whether its decodes differ in their counts of drafts."""
        return self.num_decode_rows < len(self.decodes) * (1 + self.max_drafts)

    @property
    def placed_chunks(self) -> Iterator[tuple[Chunk, int]]:
        """Each chunk with its first row."""
        return zip(self.chunks, self.row_offsets[len(self.decodes) :], strict=False)

    @property
    def output_offsets(self) -> list[int]:
        """The first output row of each of the `sampled_slots`, and then the number of output rows."""
        first, num_sampling = self.num_decode_rows, sum(chunk.samples for chunk in self.chunks)
        return [*self.row_offsets[: len(self.decodes)], *range(first, first + num_sampling + 1)]

    @property
    def sampled_slots(self) -> list[int]:
        """The slots that this step picks tokens for, in the order of its results."""
        return self.decodes + [chunk.slot for chunk in self.chunks if chunk.samples]


class Sampled(NamedTuple):
    """One slot's yield from one step. No token at all means that its logits were not finite, unless it sat out."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    sat_out: bool = False  # A decode whose grammar's mask came too late. The device has left the slot as it was.
