"""The pages of one sequence."""

import sys
from collections import deque

from culet.pages.arena import PageArena
from culet.pages.geometry import PAGE_TOKENS, PageKind


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


def peak_pages(kind: PageKind, num_tokens: int, max_unconfirmed_tokens: int) -> int:
    """The most pages that a table holds on its way to `num_tokens`, if it slides at most so many tokens late."""
    if kind.window is None:
        return pages_for(num_tokens)
    # A window that starts inside a page straddles one more.
    return min(pages_for(num_tokens), pages_for(kind.window + max_unconfirmed_tokens) + 1)


class PageTable:
    """For each kind, a run of pages that ends at `capacity_tokens`. A sliding kind's run loses pages at its start.

    Most steps need neither `grow_to` nor `slide_to`. The two public thresholds let a hot loop skip the calls.
    """

    __slots__ = ("_arena", "_runs", "capacity_tokens", "next_slide_tokens")

    def __init__(self, arena: PageArena) -> None:
        self._arena = arena
        self._runs: list[deque[int]] = [deque() for _ in arena.geometry.kinds]
        self.capacity_tokens = 0
        self.next_slide_tokens = 0  # Below this length, `slide_to` frees nothing.

    def num_pages(self, kind: int) -> int:
        return len(self._runs[kind])

    def grow_to(self, num_tokens: int) -> list[tuple[int, int, int]] | None:
        """Cover this many positions. Returns each new (kind, page index, page), or None if not all of them fit."""
        page_indices = range(self.capacity_tokens // PAGE_TOKENS, pages_for(num_tokens))
        if not self._arena.has_room([len(page_indices)] * len(self._runs)):
            return None
        added = []
        for kind, run in enumerate(self._runs):
            for page_index in page_indices:
                page = self._arena.allocate(kind)
                run.append(page)
                added.append((kind, page_index, page))
        self.capacity_tokens += len(page_indices) * PAGE_TOKENS
        return added

    def slide_to(self, num_confirmed_tokens: int) -> None:
        """Release the pages that no query at this position or a later one can see."""
        self.next_slide_tokens = sys.maxsize
        for kind, run in enumerate(self._runs):
            window = self._arena.geometry.kinds[kind].window
            if window is None:
                continue
            first_held = self.capacity_tokens // PAGE_TOKENS - len(run)
            first_visible = max(0, num_confirmed_tokens - window + 1) // PAGE_TOKENS
            for _ in range(first_held, first_visible):
                self._arena.release(kind, run.popleft())
            self.next_slide_tokens = min(self.next_slide_tokens, (first_visible + 1) * PAGE_TOKENS + window - 1)

    def clear(self) -> None:
        for kind, run in enumerate(self._runs):
            while run:
                self._arena.release(kind, run.pop())
        self.capacity_tokens = self.next_slide_tokens = 0
