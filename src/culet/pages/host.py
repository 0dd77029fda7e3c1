"""The prefix cache's second tier: which slabs go to host memory, which come back, and when a step must wait for that.

Slabs move whole, so the host needs no allocator and each copy is large. Those that are next to be evicted are copied
ahead of time, beside the steps, and evicting them is then free. A slab that comes back is cached like any other, so its
request takes an ordinary hit.

The device runs all copies in order on one stream of their own, so a slab on either side can be used again as soon as
the last copy from it is queued. Steps run beside that stream, and wait for it only if they use a slab that it does.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from culet.pages.arena import PageArena
from culet.pages.geometry import PAGE_TOKENS
from culet.pages.prefixes import Hit, longest_prefix
from culet.pages.table import first_visible_page

# Computing a token takes at least as long as copying this many times its keys and values. That is about the ratio for
# E4B in FP8 on an H100, and larger models and smaller GPUs compute more slowly beside their links.
_COPIES_PER_COMPUTATION = 4
_STEPS_AHEAD = 3  # How many of the longest steps can find room in slabs that the host already has.
_AHEAD_DIVISOR = 4  # Those are held twice, so they take at most one in this many of the host's.
_LEAST_BATCH_BYTES = 16 << 20  # About a millisecond, for which a step's own small copies may have to queue.


class Copy(NamedTuple):
    slab: int
    host_slab: int
    to_host: bool


class Moves(NamedTuple):
    """What the device is to queue before its next step, in this order."""

    awaited: list[Copy]
    waits: bool  # Whether later steps wait for all the copies so far.
    background: list[Copy]
    num_host_slabs: int  # How many the host should have ready soon.


class _Image(NamedTuple):
    """What a slab of the host's holds."""

    kind: int
    keys: list[bytes | None]  # For each page.
    clock: int  # As `IdleSlabs` counts, at its last use.


class HostTier:
    """Call `observe` before each step is planned, and `take_moves` after."""

    def __init__(self, arena: PageArena, max_slabs: int, step_tokens: int) -> None:
        self._arena, self._geometry, self._max_slabs = arena, arena.geometry, max_slabs
        arena.before_eviction = self._save
        self._slab_bytes = self._geometry.slab_bytes
        self._token_bytes = sum(kind.page_bytes for kind in self._geometry.kinds) / PAGE_TOKENS
        self._most_ahead = 1 + self._slabs_for(_STEPS_AHEAD * step_tokens)
        self._num_requested = self._num_ready = self._num_filled = 0  # Of the host's slabs, which fill in order.
        self._host_slabs: list[dict[bytes, int]] = [{} for _ in self._geometry.kinds]  # By key.
        # Each in the order in which they leave. The spare ones have been loaded, so the device has them too.
        self._spare: OrderedDict[int, _Image] = OrderedDict()
        self._kept: OrderedDict[int, _Image] = OrderedDict()
        self._unsent: list[Copy] = []
        # The device's slabs in copies that the next step could still overtake.
        self._moving: set[int] = set()
        self._loading: set[int] = set()
        self._has_settled = False
        self._num_saved = self._num_loaded = self._num_hit_tokens = self._num_waits = 0

    @property
    def is_moving(self) -> bool:
        return bool(self._moving)

    @property
    def is_loading(self) -> bool:
        return bool(self._loading)

    @property
    def is_behind(self) -> bool:
        """Whether there are slabs to copy ahead of their eviction."""
        idle, num_ahead = self._arena.idle, min(self._most_ahead, self._num_ready // _AHEAD_DIVISOR)
        return self._arena.num_free_slabs + idle.num_marked < num_ahead and idle.has_unmarked

    def horizon(self, num_pages: int) -> int:
        """As `IdleSlabs.horizon`, for both tiers: the latest use of all that keeping so long a prefix would displace.

        That is taken as twice its size, since the oldest slabs are often windows of turns that nobody continued.
        """
        if not self._num_ready:
            return self._arena.idle.horizon
        if self._num_filled < self._num_ready or not self._kept:
            return 0
        num_bytes = 2 * sum(
            (num_pages - first_visible_page(kind, num_pages * PAGE_TOKENS)) * kind.page_bytes
            for kind in self._geometry.kinds
        )
        return max(image.clock for image in itertools.islice(self._kept.values(), 1 + num_bytes // self._slab_bytes))

    def observe(self, num_ready: int, has_finished: bool) -> None:
        """How many slabs the host has ready, and whether all the copies so far have finished."""
        self._num_ready = num_ready
        if has_finished and self._moving:
            self._has_settled = True
            self._moving, self._loading = set(), set()

    def find(self, keys: list[bytes], hit: Hit) -> Hit | None:
        """A longer prefix than the device's own `hit`, if loading what it lacks is faster than computing that."""
        if hit.num_pages == len(keys) or not self._num_filled:
            return None
        kinds = self._geometry.kinds
        tiers = [(self._arena.cached(kind), self._host_slabs[kind]) for kind in range(len(kinds))]
        num_pages, _ = longest_prefix(kinds, tiers, keys, num_known=hit.num_matched)
        if num_pages <= hit.num_pages:
            return None
        runs, host_slabs = [], dict[int, None]()
        for kind, (cached, on_host) in zip(kinds, tiers, strict=True):
            visible = keys[first_visible_page(kind, num_pages * PAGE_TOKENS) : num_pages]
            runs.append([cached[key] for key in visible if key in cached])
            host_slabs |= {on_host[key]: None for key in visible if key not in cached}
        if len(host_slabs) > self._slabs_for(_COPIES_PER_COMPUTATION * (num_pages - hit.num_pages) * PAGE_TOKENS):
            return None
        return Hit(num_pages, runs, host_slabs=tuple(host_slabs))

    def load(self, found: Hit, num_gained_tokens: int) -> None:
        """Brings back what `find` has just found. The arena must have room for it."""
        arena, slabs = self._arena, []
        # Making room must take nothing of this prefix, from either tier.
        images = [(self._spare if each in self._spare else self._kept).pop(each) for each in found.host_slabs]
        for kind, run in enumerate(found.runs):
            arena.retain(kind, run)
        for host_slab, image in zip(found.host_slabs, images, strict=True):
            slabs.append(arena.claim_slab())
            self._queue(Copy(slabs[-1], host_slab, to_host=False))
            self._spare[host_slab] = image  # So a full host can swap one conversation for another.
        for slab, image in zip(slabs, images, strict=True):
            arena.adopt(image.kind, slab, image.keys)
        for kind, run in enumerate(found.runs):
            arena.release(kind, run, wanted=True)
        self._loading.update(slabs)
        self._num_loaded += len(slabs)
        self._num_hit_tokens += num_gained_tokens

    def take_moves(self, written: Iterable[int], read: Iterable[int], num_rows: int) -> Moves | None:
        """For a step of so many rows, which is given new pages in the slabs `written` and cached ones in `read`."""
        awaited: list[Copy] = []
        # Copies that have finished here may not have on another rank, so those are waited for too.
        waits, self._has_settled = self._has_settled, False
        is_clear = waits or not self._moving
        resumes = bool(self._loading) and not self._loading.isdisjoint(read)
        if resumes or (self._moving and not self._moving.isdisjoint(written)):
            awaited, self._unsent, self._moving, self._loading = self._unsent, [], set(), set()
            waits, is_clear = True, not resumes  # A first token is waiting, so the next step makes up for the load.
            self._num_waits += 1
        # One batch at a time. It is seen to end two steps later, so it keeps up with what two steps can evict.
        most = max(1, _LEAST_BATCH_BYTES // self._slab_bytes, self._slabs_for(2 * num_rows))
        while is_clear and len(self._unsent) < most and self.is_behind:
            slab, clock = self._arena.idle.mark_next()
            self._save(self._arena.kind_of(slab), slab, clock)
        background, self._unsent = self._unsent, []
        before, self._num_requested = self._num_requested, max(self._num_requested, self._slabs_to_request())
        if waits or background or self._num_requested > before:
            return Moves(awaited, waits, background, self._num_requested)
        return None

    def stats(self) -> dict[str, int]:
        slab_bytes = self._slab_bytes
        return {
            "host_cache_max_bytes": self._max_slabs * slab_bytes,
            "host_cache_bytes": self._num_ready * slab_bytes,
            "host_cache_saved_bytes": self._num_saved * slab_bytes,
            "host_cache_loaded_bytes": self._num_loaded * slab_bytes,
            "host_cache_hits": self._num_hit_tokens,
            "host_cache_waits": self._num_waits,
        }

    def _slabs_for(self, num_tokens: int) -> int:
        return int(num_tokens * self._token_bytes) // self._slab_bytes

    def _slabs_to_request(self) -> int:
        """Pinning takes time, so it leads the copies. An arena that never fills up takes none of the host's memory."""
        num_free = self._arena.num_free_slabs
        lead = min(max(_AHEAD_DIVISOR * self._most_ahead - num_free, 0), self._geometry.num_slabs - num_free)
        return min(self._num_filled + lead, self._max_slabs)

    def _save(self, kind: int, slab: int, clock: int, leaving: bytes | None = None) -> None:
        """Copies a slab, unless the host has the page whose key is `leaving`, or without one, all of its pages."""
        keys, on_host = self._arena.keys_in(kind, slab), self._host_slabs[kind]
        copies = set(map(on_host.get, [leaving] if leaving else filter(None, keys)))
        if None not in copies:
            for each in copies:
                if each is not None and (image := self._spare.pop(each, None) or self._kept.pop(each, None)):
                    self._kept[each] = _Image(kind, image.keys, clock)
        elif (host_slab := self._vacate()) is not None:
            self._kept[host_slab] = _Image(kind, keys, clock)
            on_host.update(dict.fromkeys(filter(None, keys), host_slab))
            self._queue(Copy(slab, host_slab, to_host=True))
            self._num_saved += 1

    def _vacate(self) -> int | None:
        if self._num_filled < self._num_ready:
            self._num_filled += 1
            return self._num_filled - 1
        if not (self._spare or self._kept):
            return None
        host_slab, image = (self._spare or self._kept).popitem(last=False)
        on_host = self._host_slabs[image.kind]
        for key in image.keys:
            if key and on_host.get(key) == host_slab:  # Otherwise a later copy has it.
                del on_host[key]
        return host_slab

    def _queue(self, copy: Copy) -> None:
        self._unsent.append(copy)
        self._moving.add(copy.slab)
