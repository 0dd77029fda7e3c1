"""How the KV arena is cut up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

PAGE_TOKENS = 16
_GAP_BYTES = 512
_LEAST_SPACED_BYTES = 32 * 1024  # For smaller pages, the gap would be a waste.


@dataclass(frozen=True, slots=True)
class PageKind:
    """One page holds `PAGE_TOKENS` positions of every layer of one attention kind."""

    page_bytes: int  # With any gap before the next.
    window: int | None


def with_gaps(page_bytes: Sequence[int]) -> list[int]:
    """Each kind's size, a little larger and in the same ratio to the others, so that slabs keep their pages.

    A layer reads the same part of every page. Back to back, Gemma's sliding pages are five times a large power of two
    apart, and an H100 reads those parts a fifth more slowly, as if they favoured one of its five memory stacks. With
    the gap, they drift from page to page.
    """
    unit = math.gcd(*page_bytes)
    gap_bytes = _GAP_BYTES if unit >= _LEAST_SPACED_BYTES else 0
    return [size // unit * (unit + gap_bytes) for size in page_bytes]


@dataclass(frozen=True, slots=True)
class ArenaGeometry:
    """The arena is a row of slabs, each of which any kind's pages fill exactly.

    A slab holds pages of one kind at a time, so the kinds draw on one budget. Page `p` of a kind starts at byte
    `p * page_bytes`: to the kernels, each kind's view of the arena is a plain array of pages.
    """

    kinds: tuple[PageKind, ...]
    num_slabs: int

    @property
    def slab_bytes(self) -> int:
        return math.lcm(*(kind.page_bytes for kind in self.kinds))

    @property
    def num_bytes(self) -> int:
        return self.num_slabs * self.slab_bytes

    def pages_per_slab(self, kind: int) -> int:
        return self.slab_bytes // self.kinds[kind].page_bytes
