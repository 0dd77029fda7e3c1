"""Reference-counted pages of every kind, cut from one supply of slabs."""

from collections import OrderedDict
from collections.abc import Sequence

from culet.pages.geometry import ArenaGeometry


class _KindPool:
    """The slabs that one kind holds at present."""

    __slots__ = ("num_spare_pages", "open_slabs", "pages_per_slab", "references")

    def __init__(self, pages_per_slab: int) -> None:
        self.pages_per_slab = pages_per_slab
        self.references: dict[int, int] = {}  # Of the pages in use.
        # Partly used slabs and their free pages. A plain dict would scan deleted entries to find its first.
        self.open_slabs: OrderedDict[int, list[int]] = OrderedDict()
        self.num_spare_pages = 0  # In the open slabs together.


class PageArena:
    """Hands out pages in constant time. A kind takes a slab only when all of its own are full."""

    def __init__(self, geometry: ArenaGeometry) -> None:
        self.geometry = geometry
        self._pools = [_KindPool(geometry.pages_per_slab(kind)) for kind in range(len(geometry.kinds))]
        self._free_slabs = list(reversed(range(geometry.num_slabs)))

    @property
    def num_used_slabs(self) -> int:
        return self.geometry.num_slabs - len(self._free_slabs)

    def num_used_pages(self, kind: int) -> int:
        return len(self._pools[kind].references)

    def has_room(self, pages_by_kind: Sequence[int]) -> bool:
        """Whether all of these pages could be allocated together."""
        num_slabs = 0
        for pool, num_pages in zip(self._pools, pages_by_kind, strict=True):
            if num_pages > pool.num_spare_pages:
                num_slabs += -((pool.num_spare_pages - num_pages) // pool.pages_per_slab)
        return num_slabs <= len(self._free_slabs)

    def allocate(self, kind: int) -> int:
        """Return a page with one reference. Ask `has_room` first."""
        pool = self._pools[kind]
        if not pool.open_slabs:
            slab = self._free_slabs.pop()
            first_page = slab * pool.pages_per_slab
            pool.open_slabs[slab] = list(reversed(range(first_page, first_page + pool.pages_per_slab)))
            pool.num_spare_pages += pool.pages_per_slab
        slab = next(iter(pool.open_slabs))
        spare_pages = pool.open_slabs[slab]
        page = spare_pages.pop()
        if not spare_pages:
            del pool.open_slabs[slab]
        pool.num_spare_pages -= 1
        pool.references[page] = 1
        return page

    def retain(self, kind: int, page: int) -> None:
        """Add a reference to a page that is in use."""
        self._pools[kind].references[page] += 1

    def release(self, kind: int, page: int) -> None:
        """Drop a reference. The last one frees the page, and a slab's last page frees the slab for any kind."""
        pool = self._pools[kind]
        if remaining := pool.references.pop(page) - 1:
            pool.references[page] = remaining
            return
        slab = page // pool.pages_per_slab
        spare_pages = pool.open_slabs.setdefault(slab, [])
        spare_pages.append(page)
        pool.num_spare_pages += 1
        if len(spare_pages) == pool.pages_per_slab:
            del pool.open_slabs[slab]
            pool.num_spare_pages -= pool.pages_per_slab
            self._free_slabs.append(slab)
