"""Whether the arena can take one more sequence."""

from collections.abc import Collection, Iterable

from culet.pages.arena import PageArena
from culet.pages.geometry import PAGE_TOKENS
from culet.pages.prefixes import Hit
from culet.pages.table import pages_for, peak_pages
from culet.scheduler.sequence import Sequence
from culet.scheduler.step import MAX_STEPS_IN_FLIGHT, Limits

# A newcomer must leave the others room for this many steps, or its prompt would be computed only to be thrown away.
_HEADROOM_STEPS = 32


class Room:
    """The arena's room, less what the prompts in progress have yet to take. It holds for the admissions of one step."""

    def __init__(self, arena: PageArena, limits: Limits, running: Collection[Sequence], prompts: Iterable[Sequence]):
        self._arena, self._limits, self._running = arena, limits, running
        self._promised = [0] * len(arena.geometry.kinds)
        for sequence in prompts:
            self.promise(sequence)

    def promise(self, sequence: Sequence) -> None:
        table = sequence.table
        held = [table.num_pages(kind) for kind in range(len(self._promised))]
        self._promised = self._with_prompt(len(sequence.tokens), table.capacity_tokens, held)

    def fits(self, sequence: Sequence, hit: Hit, chunk_tokens: int) -> bool:
        """Whether all of its chunks fit, beside what the running sequences will add in the meantime and just after."""
        needed = self._with_prompt(len(sequence.tokens), hit.num_tokens, [len(run) for run in hit.runs])
        num_revived = sum(self._arena.count_idle_slabs(kind, run) for kind, run in enumerate(hit.runs))
        num_steps = (len(sequence.tokens) - hit.num_tokens) // chunk_tokens + _HEADROOM_STEPS
        growth_tokens = num_steps * self._limits.decode_tokens
        # A bound that needs no walk over the sequences settles it, unless the arena is nearly full.
        most_growth = len(self._running) * pages_for(growth_tokens)
        if self._arena.has_room([pages + most_growth for pages in needed], num_revived):
            return True
        return self._arena.has_room(needed, num_revived) and self._arena.has_room(
            [pages + self._growth_pages(kind, growth_tokens) for kind, pages in enumerate(needed)], num_revived
        )

    def _with_prompt(self, num_tokens: int, num_covered_tokens: int, held: list[int]) -> list[int]:
        """The pages promised so far, and the most that a prompt adds to those that it holds."""
        num_uncovered = pages_for(num_tokens) - num_covered_tokens // PAGE_TOKENS
        late_tokens = MAX_STEPS_IN_FLIGHT * self._limits.max_step_tokens
        return [
            promised + max(0, min(num_uncovered, peak_pages(kind, num_tokens, late_tokens) - num_held))
            for promised, kind, num_held in zip(self._promised, self._arena.geometry.kinds, held, strict=True)
        ]

    def _growth_pages(self, kind: int, growth_tokens: int) -> int:
        """How many more pages the running sequences need to decode so many tokens each."""
        page_kind, num_pages = self._arena.geometry.kinds[kind], 0
        late_tokens = MAX_STEPS_IN_FLIGHT * self._limits.decode_tokens
        for sequence in self._running:
            length = len(sequence.tokens)
            held = peak_pages(page_kind, length, late_tokens) if sequence.num_unfed else sequence.table.num_pages(kind)
            peak = peak_pages(page_kind, min(length + growth_tokens, sequence.max_len), late_tokens)
            num_pages += max(0, peak - held)
        return num_pages
