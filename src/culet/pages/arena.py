"""Reference-counted pages of every kind, cut from one supply of slabs.

A page that has been cached under a key stays after its last reference, until its room is needed. Cached pages count
as room, so the cache never keeps a request waiting.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from culet.pages.geometry import ArenaGeometry

_SPECULATIVE_SHARE = 1 / 8
_PACKING_SHARE = 3 / 4  # With more of the slabs in use than this, room matters more than an orderly cache.


class IdleSlabs:
    """Slabs that no sequence uses and that hold cached pages.

    Those that a later request is expected to want leave in order of last use. The others are kept on speculation: they
    leave first, down to a small share, in which the most recent of them still get their chance.

    A second tier marks the wanted ones in their order of leaving, as it copies them.
    """

    def __init__(self) -> None:
        self.clock = 0  # Counts the slabs that have been added.
        self._wanted: OrderedDict[int, int] = OrderedDict()  # With the clock at which each was added.
        self._marked: OrderedDict[int, int] = OrderedDict()  # Wanted too, and older than all of those.
        self._speculative: OrderedDict[int, int] = OrderedDict()

    @property
    def horizon(self) -> int:
        """The clock at the last use of the wanted slab that is next to leave."""
        return next(iter((self._marked or self._wanted).values()), 0)

    @property
    def num_marked(self) -> int:
        return len(self._marked)

    @property
    def has_unmarked(self) -> bool:
        return bool(self._wanted)

    def mark_next(self) -> tuple[int, int]:
        """Returns the slab and its clock."""
        slab, clock = self._wanted.popitem(last=False)
        self._marked[slab] = clock
        return slab, clock

    def add(self, slab: int, wanted: bool) -> None:
        self.clock += 1
        (self._wanted if wanted else self._speculative)[slab] = self.clock

    def remove(self, slab: int) -> None:
        del (self._wanted if slab in self._wanted else self._marked if slab in self._marked else self._speculative)[
            slab
        ]

    def pop(self) -> tuple[int, int | None]:
        """The next to leave, and its clock if it was wanted."""
        num_speculative = len(self._speculative)
        if num_speculative > _SPECULATIVE_SHARE * (num_speculative + len(self._marked) + len(self._wanted)):
            return self._speculative.popitem(last=False)[0], None
        return (self._marked or self._wanted).popitem(last=False)


class _KindPool:
    """The slabs that one kind holds at present."""

    __slots__ = ("keys", "kind", "num_spare_pages", "open_slabs", "pages", "pages_per_slab", "references")

    def __init__(self, kind: int, pages_per_slab: int) -> None:
        self.kind, self.pages_per_slab = kind, pages_per_slab
        self.references: dict[int, int] = {}  # Of the pages in use.
        # Partly used slabs and their other pages. A plain dict would scan deleted entries to find its first.
        self.open_slabs: OrderedDict[int, list[int]] = OrderedDict()
        self.num_spare_pages = 0  # In the open slabs together.
        self.pages: dict[bytes, int] = {}  # The cached ones, by key.
        self.keys: dict[int, bytes] = {}  # The reverse.

    def pages_of(self, slab: int) -> range:
        return range(slab * self.pages_per_slab, (slab + 1) * self.pages_per_slab)

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            if key := self.keys.pop(page, None):
                del self.pages[key]


class PageArena:
    """A slab is in use, idle with cached pages, or free. Every operation takes constant time for each page."""

    def __init__(self, geometry: ArenaGeometry) -> None:
        self.geometry = geometry
        self.idle = IdleSlabs()
        self.pages_per_slab = [geometry.pages_per_slab(kind) for kind in range(len(geometry.kinds))]
        self._pools = [_KindPool(kind, count) for kind, count in enumerate(self.pages_per_slab)]
        self._free_slabs = list(reversed(range(geometry.num_slabs)))
        self._idle_pools: dict[int, _KindPool] = {}  # Whose pages each idle slab holds.
        self._wanted_slabs: set[int] = set()  # In use, and to be wanted once idle.
        # Told of a wanted slab's kind, number and clock before it loses its pages, or just the one whose key is given.
        self.before_eviction: Callable[[int, int, int, bytes | None], None] = lambda kind, slab, clock, key: None

    @property
    def num_used_slabs(self) -> int:
        return self.geometry.num_slabs - len(self._free_slabs) - len(self._idle_pools)

    @property
    def num_free_slabs(self) -> int:
        return len(self._free_slabs)

    def cached(self, kind: int) -> dict[bytes, int]:
        """Pages by key, in use or not. For reading only."""
        return self._pools[kind].pages

    def kind_of(self, idle_slab: int) -> int:
        return self._idle_pools[idle_slab].kind

    def keys_in(self, kind: int, slab: int) -> list[bytes | None]:
        """For each of its pages; None for one that is not cached."""
        pool = self._pools[kind]
        return list(map(pool.keys.get, pool.pages_of(slab)))

    def count_idle_slabs(self, kind: int, pages: Iterable[int]) -> int:
        """How many slabs would come into use if these cached pages were retained."""
        pages_per_slab = self._pools[kind].pages_per_slab
        return len(self._idle_pools.keys() & {page // pages_per_slab for page in pages})

    def has_room(self, pages_by_kind: Sequence[int], num_slabs: int = 0) -> bool:
        """Whether all of these pages could be allocated together, with so many slabs left over."""
        for pool, num_pages in zip(self._pools, pages_by_kind, strict=True):
            if num_pages > pool.num_spare_pages:
                num_slabs += -((pool.num_spare_pages - num_pages) // pool.pages_per_slab)
        return num_slabs <= len(self._free_slabs) + len(self._idle_pools)

    def allocate(self, num_pages: int, after: Sequence[int | None]) -> list[list[int]] | None:
        """So many pages of each kind, with one reference each, to follow the pages `after`; None if not all fit.

        While there is room, a slab is filled by one run of pages. Those grow old together, so evicting a slab, which
        is the only way for one kind to make room for another, takes nothing from a second sequence.
        """
        most_slabs = sum(-(-num_pages // pool.pages_per_slab) for pool in self._pools)
        packs = self.num_used_slabs + most_slabs > _PACKING_SHARE * self.geometry.num_slabs
        if packs and not self.has_room([num_pages] * len(self._pools)):
            return None
        return [self._allocate_run(pool, num_pages, page, packs) for pool, page in zip(self._pools, after, strict=True)]

    def retain(self, kind: int, pages: Sequence[int]) -> None:
        """Add a reference to distinct pages that are in use or cached."""
        pool = self._pools[kind]
        references, pages_per_slab = pool.references, pool.pages_per_slab
        used = references.keys() & pages
        for page in used:
            references[page] += 1
        unused = [page for page in pages if page not in used] if used else pages
        references.update(dict.fromkeys(unused, 1))
        for slab, count in Counter([page // pages_per_slab for page in unused]).items():
            if self._idle_pools.pop(slab, None):
                self.idle.remove(slab)
                if count == pages_per_slab:  # As for most of a long prefix's pages.
                    continue
                self._open(pool, slab)
            pool.num_spare_pages -= count
            pool.open_slabs[slab] = [page for page in pool.open_slabs[slab] if page not in references]
            if not pool.open_slabs[slab]:
                del pool.open_slabs[slab]

    def release(self, kind: int, pages: Iterable[int], wanted: bool) -> None:
        """Drop a reference to each. `wanted` says whether a later request is expected to look for them."""
        pool = self._pools[kind]
        references, pages_per_slab = pool.references, pool.pages_per_slab
        for page in pages:
            slab = page // pages_per_slab
            if wanted:
                self._wanted_slabs.add(slab)
            if remaining := references.pop(page) - 1:
                references[page] = remaining
                continue
            spare_pages = pool.open_slabs.setdefault(slab, [])
            spare_pages.append(page)
            pool.num_spare_pages += 1
            if len(spare_pages) == pages_per_slab:
                self._close(pool, slab)

    def cache(self, kind: int, pages: list[int], keys: list[bytes]) -> None:
        """Add pages in use to the prefix cache, in place of any older copies. They must never be written again."""
        pool = self._pools[kind]
        for key in filter(pool.pages.__contains__, keys):
            del pool.keys[older := pool.pages[key]]
            slab = older // pool.pages_per_slab
            if slab in self._idle_pools and pool.keys.keys().isdisjoint(pool.pages_of(slab)):
                del self._idle_pools[slab]
                self.idle.remove(slab)
                self._free_slabs.append(slab)
        pool.pages.update(zip(keys, pages, strict=True))
        pool.keys.update(zip(pages, keys, strict=True))

    def claim_slab(self) -> int:
        """A free slab, or else an evicted one. It counts as in use until it is given to `adopt`."""
        if self._free_slabs:
            return self._free_slabs.pop()
        slab, clock = self.idle.pop()
        pool = self._idle_pools.pop(slab)
        if clock is not None:
            self.before_eviction(pool.kind, slab, clock, None)
        pool.forget(pool.pages_of(slab))
        return slab

    def adopt(self, kind: int, slab: int, keys: list[bytes | None]) -> None:
        """Cache the pages of a claimed slab, but for those that are cached already."""
        pool = self._pools[kind]
        for page, key in zip(pool.pages_of(slab), keys, strict=True):
            if key and key not in pool.pages:
                pool.pages[key], pool.keys[page] = page, key
        self._shelve(pool, slab, wanted=True)

    def _allocate_run(self, pool: _KindPool, num_pages: int, page: int | None, packs: bool) -> list[int]:
        run: list[int] = []
        while len(run) < num_pages:
            if page is not None and (page + 1) % pool.pages_per_slab and self._is_blank(pool, page + 1):
                page += 1
            elif packs and pool.open_slabs:
                slab, spare_pages = next(iter(pool.open_slabs.items()))
                # A full layer's spare page is often the first that a conversation has after a prefix that is in use.
                is_wanted = slab in self._wanted_slabs or self.geometry.kinds[pool.kind].window is None
                if (key := pool.keys.get(page := spare_pages[-1])) and is_wanted:
                    self.before_eviction(pool.kind, slab, self.idle.clock, key)
                pool.forget([page])
            else:
                slab = self.claim_slab()
                if num_pages - len(run) >= pool.pages_per_slab:  # As for most of a long prompt's pages.
                    for page in pool.pages_of(slab):
                        pool.references[page] = 1
                        run.append(page)
                    continue
                self._open(pool, slab)
                page = slab * pool.pages_per_slab
            self._take(pool, page)
            run.append(page)
        return run

    @staticmethod
    def _is_blank(pool: _KindPool, page: int) -> bool:
        return page not in pool.references and page not in pool.keys

    @staticmethod
    def _open(pool: _KindPool, slab: int) -> None:
        pool.open_slabs[slab] = list(reversed(pool.pages_of(slab)))
        pool.num_spare_pages += pool.pages_per_slab

    @staticmethod
    def _take(pool: _KindPool, page: int) -> None:
        slab = page // pool.pages_per_slab
        spare_pages = pool.open_slabs[slab]
        spare_pages.remove(page)
        if not spare_pages:
            del pool.open_slabs[slab]
        pool.num_spare_pages -= 1
        pool.references[page] = 1

    def _close(self, pool: _KindPool, slab: int) -> None:
        pool.num_spare_pages -= pool.pages_per_slab
        del pool.open_slabs[slab]
        self._shelve(pool, slab, slab in self._wanted_slabs)
        self._wanted_slabs.discard(slab)

    def _shelve(self, pool: _KindPool, slab: int, wanted: bool) -> None:
        if pool.keys.keys().isdisjoint(pool.pages_of(slab)):
            self._free_slabs.append(slab)
        else:
            self._idle_pools[slab] = pool
            self.idle.add(slab, wanted)
