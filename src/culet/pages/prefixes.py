"""Prefix caching: the hash of each page, what the cache holds of a prompt, and what is worth keeping."""

import copy
import functools
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from culet.pages.arena import PageArena
from culet.pages.geometry import PAGE_TOKENS, PageKind
from culet.pages.table import first_visible_page
from culet.request import Adapter, MediaItem, pack_ids

_VISIT_STRIDE_PAGES = 8
_MAX_VISITS = 2**17  # Those of 16 million tokens, which is several times what a GPU holds.
_PAGE_BYTES = 4 * PAGE_TOKENS  # Of its token ids.
_BLOCK_PAGES = 64
_REMEMBERED_BLOCKS = 2048  # Two million tokens, in 20 MB.


class PageKeys:
    """The keys of a sequence's whole pages. Each stands for a salt, an adapter and every token to its page's end.

    A page's key is the SHA-256 of the key before it and its own tokens. Both have a fixed length, so the images and
    clips that start in the page can follow them without ambiguity.
    """

    __slots__ = ("_media", "_root", "digests")

    def __init__(self, salt: str | None, media: tuple[MediaItem, ...] = (), adapter: Adapter | None = None) -> None:
        # By another function, so that no salt can spell out the input of a page's key.
        self._root = bytes(32) if salt is None else hashlib.blake2s(salt.encode(errors="surrogatepass")).digest()
        if adapter:
            self._root = hashlib.blake2s(self._root, key=adapter.digest).digest()
        self.digests: list[bytes] = []
        self._media: dict[int, bytes] = {}  # By page.
        for item in media:
            page, name = item.start // PAGE_TOKENS, repr((item.modality, item.start, item.shape, item.digest))
            self._media[page] = self._media.get(page, b"") + name.encode()

    def prefix(self, num_tokens: int) -> "PageKeys":
        """A copy, for another sequence that starts with the same `num_tokens`."""
        keys = copy.copy(self)
        keys.digests = self.digests[: num_tokens // PAGE_TOKENS]
        return keys

    def extend(self, tokens: Sequence[int], num_tokens: int) -> None:
        """Add the keys of any further pages that the first `num_tokens` fill."""
        digests, num_pages = self.digests, num_tokens // PAGE_TOKENS
        while (first := len(digests)) < num_pages:
            end = min(first - first % _BLOCK_PAGES + _BLOCK_PAGES, num_pages)
            data = pack_ids(tokens[first * PAGE_TOKENS : end * PAGE_TOKENS]).tobytes()
            media = tuple(self._media.get(page, b"") for page in range(first, end)) if self._media else ()
            chain = _remembered_chain if end - first == _BLOCK_PAGES else _chain
            digests += chain(digests[-1] if digests else self._root, data, media)


def _chain(digest: bytes, data: bytes, media: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """The keys of the pages whose token ids are `data`, after the page whose key is `digest`."""
    digests, sha256 = [], hashlib.sha256
    for start, named in itertools.zip_longest(range(0, len(data), _PAGE_BYTES), media):
        digests.append(digest := sha256(digest + data[start : start + _PAGE_BYTES] + (named or b"")).digest())
    return tuple(digests)


# A follow-up's history is not hashed again. `digest` stands for the salt, so salts share no entry.
_remembered_chain = functools.lru_cache(_REMEMBERED_BLOCKS)(_chain)


class Hit(NamedTuple):
    """A prefix that need not be computed."""

    num_pages: int
    runs: list[list[int]]  # For each kind, the pages that the next query reads.
    num_matched: int = 0  # Pages that the full layers have, which is more where the sliding ones fall short.
    host_slabs: tuple[int, ...] = ()  # Where the pages are that `runs` lacks, if they have yet to be loaded.

    @property
    def num_tokens(self) -> int:
        return self.num_pages * PAGE_TOKENS


def longest_prefix(
    kinds: Sequence[PageKind], tiers: Sequence[Sequence[Mapping[bytes, int]]], keys: list[bytes], num_known: int = 0
) -> tuple[int, int]:
    """The most pages for which the full layers have every page and the sliding ones their last window; `num_matched`.

    `tiers` has the places to look for each kind's pages. The full layers are known to have the first `num_known`.
    """

    def first_gap(kind: int, start: int, stop: int) -> int:
        missing: Iterator[bytes] = iter(keys[start:stop])
        for tier in tiers[kind]:
            missing = itertools.filterfalse(tier.__contains__, missing)
        return keys.index(key, start) if (key := next(missing, None)) else stop

    num_matched = len(keys)
    for index, kind in enumerate(kinds):
        if kind.window is None:
            num_matched = first_gap(index, num_known, num_matched)
    num_pages, sliding = num_matched, [(index, kind) for index, kind in enumerate(kinds) if kind.window is not None]
    while True:
        # Every shorter prefix that ends past a gap in this window has the gap in its own.
        gaps = (
            first_gap(index, first_visible_page(kind, num_pages * PAGE_TOKENS), num_pages) for index, kind in sliding
        )
        if (gap := min(gaps, default=num_pages)) == num_pages:
            return num_pages, num_matched
        num_pages = gap


class Prefixes:
    def __init__(self, arena: PageArena) -> None:
        self._arena = arena
        self.miss = Hit(0, [[] for _ in arena.geometry.kinds])
        self._visits: OrderedDict[bytes, int] = OrderedDict()  # A sample of keys, cached or not, and their last use.

    def find(self, keys: list[bytes]) -> Hit:
        kinds = self._arena.geometry.kinds
        tiers = [(self._arena.cached(kind),) for kind in range(len(kinds))]
        num_pages, num_matched = longest_prefix(kinds, tiers, keys)
        runs = [
            list(map(cached.__getitem__, keys[first_visible_page(kind, num_pages * PAGE_TOKENS) : num_pages]))
            for kind, (cached,) in zip(kinds, tiers, strict=True)
        ]
        return Hit(num_pages, runs, num_matched)

    def record_visit(self, keys: list[bytes]) -> None:
        """Call it just before their pages are released."""
        visits, clock = self._visits, self._arena.idle.clock
        for key in keys[::_VISIT_STRIDE_PAGES]:
            visits[key] = clock
            visits.move_to_end(key)
        while len(visits) > _MAX_VISITS:
            visits.popitem(last=False)

    def is_overdue(self, keys: list[bytes], hit: Hit, horizon: int) -> bool:
        """Whether these keys were seen past their hit, but before `horizon`, the last use of what they would evict.

        Such a conversation returns less often than all that it would displace, so keeping it would gain nothing. When
        too many take turns, that would evict each just before its turn. This is the rule of LIRS (Jiang and Zhang).
        """
        sampled = keys[::_VISIT_STRIDE_PAGES][-(-hit.num_pages // _VISIT_STRIDE_PAGES) :]
        last_visit = next((self._visits[key] for key in reversed(sampled) if key in self._visits), None)
        return last_visit is not None and last_visit < horizon
