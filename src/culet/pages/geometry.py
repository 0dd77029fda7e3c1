"""How the KV arena is cut up."""

import math
from dataclasses import dataclass

PAGE_TOKENS = 16


@dataclass(frozen=True, slots=True)
class PageKind:
    """One page holds `PAGE_TOKENS` positions of every layer of one attention kind."""

    page_bytes: int
    window: int | None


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
