import random
from collections import Counter

import pytest

from culet.pages.arena import PageArena
from culet.pages.geometry import PAGE_TOKENS, ArenaGeometry, PageKind
from culet.pages.table import PageTable, peak_pages

KINDS = (PageKind(page_bytes=3, window=20), PageKind(page_bytes=2, window=None))  # Two and three pages a slab.


@pytest.mark.parametrize("seed", range(10))
def test_the_arena_agrees_with_a_list_of_references(seed):
    rng, geometry = random.Random(seed), ArenaGeometry(KINDS, num_slabs=6)
    arena, references = PageArena(geometry), []
    for _ in range(500):
        pages = set(references)
        slabs = {(kind, page // geometry.pages_per_slab(kind)) for kind, page in pages}
        owned_bytes = Counter(page * KINDS[k].page_bytes + i for k, page in pages for i in range(KINDS[k].page_bytes))
        assert all(count == 1 and 0 <= byte < geometry.num_bytes for byte, count in owned_bytes.items())
        assert arena.num_used_slabs == len(slabs) == len({slab for _, slab in slabs})

        kind = rng.randrange(2)
        num_used = sum(k == kind for k, _ in pages)
        num_spare = sum(k == kind for k, _ in slabs) * geometry.pages_per_slab(kind) - num_used
        num_free = num_spare + (geometry.num_slabs - len(slabs)) * geometry.pages_per_slab(kind)
        assert arena.num_used_pages(kind) == num_used
        assert arena.has_room([num_free * (k == kind) for k in range(2)])
        assert not arena.has_room([(num_free + 1) * (k == kind) for k in range(2)])

        action = rng.random()
        if action < 0.5 and num_free:
            references.append((kind, arena.allocate(kind)))
            assert references[-1] not in pages
            assert arena.num_used_slabs == len(slabs) + (num_spare == 0)
        elif action > 0.9 and references:
            references.append(rng.choice(references))
            arena.retain(*references[-1])
        elif references:
            arena.release(*references.pop(rng.randrange(len(references))))


def test_kinds_compete_for_the_last_slab():
    arena = PageArena(ArenaGeometry(KINDS, num_slabs=1))
    assert arena.has_room([2, 0]) and arena.has_room([0, 3])
    assert not arena.has_room([1, 1])


def test_a_table_grows_wholly_or_not_at_all():
    arena = PageArena(ArenaGeometry(KINDS, num_slabs=2))
    table = PageTable(arena)
    assert table.grow_to(2 * PAGE_TOKENS + 1) is None
    assert arena.num_used_slabs == 0
    assert [grant[:2] for grant in table.grow_to(PAGE_TOKENS + 1)] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert table.grow_to(2 * PAGE_TOKENS) == table.grow_to(1) == []
    table.clear()
    assert arena.num_used_slabs == 0


@pytest.mark.parametrize("window", [1, 15, 16, 17, 40])
def test_a_sliding_kind_keeps_exactly_the_pages_that_the_next_query_sees(window):
    kind = PageKind(1, window)
    arena = PageArena(ArenaGeometry((kind,), num_slabs=peak_pages(kind, 200, 1)))
    table = PageTable(arena)
    for position in range(200):
        assert table.grow_to(position + 1) is not None
        if position >= table.next_slide_tokens:
            table.slide_to(position)
        visible = {key // PAGE_TOKENS for key in range(position + 1) if key > position - window}
        assert arena.num_used_pages(0) == len(visible)
