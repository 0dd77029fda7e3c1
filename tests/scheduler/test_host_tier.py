"""The second tier's policy, on a device whose copies land as early or as late as their stream allows."""

import os
import random

import pytest

from culet.pages.geometry import PAGE_TOKENS, ArenaGeometry, PageKind
from culet.request import Request, Sampling
from culet.scheduler.scheduler import Scheduler
from culet.scheduler.step import Limits, Sampled
from tests.scheduler.rig import FULL_ONLY, MIXED, Rig
from tests.scheduler.simulation import expected_reply, smallest_arena
from tests.scheduler.test_prefixes import LIKE_26B, ask, branch_off, random_kinds, serve, take_turns, text, whole_pages


class TieredRig(Rig):
    """By default, the host pins at once what is asked for, and copies take no time."""

    def __init__(self, limits, geometry, host_slabs, **options):
        super().__init__(limits, geometry, host_slabs=host_slabs, **options)
        self.copies_per_step, self.most_pinned = lambda: 10_000, host_slabs
        self.has_finished = lambda: not self.device.copies

    def plan(self):
        self.device.run_copies(self.copies_per_step())
        self.scheduler.host.observe(min(self.device.num_host_slabs, self.most_pinned), self.has_finished())
        plan = super().plan()
        if moves := self.scheduler.moves_before(plan):
            self.device.move(moves)
        return plan

    def count(self, name):
        return self.scheduler.stats()[f"host_cache_{name}"]


def tiered(kinds=LIKE_26B, num_slabs=40, host_slabs=400):
    return TieredRig(Limits(1024, 8, 64), ArenaGeometry(kinds, num_slabs), host_slabs)


def push_out(rig, count=8):
    for seed in range(count):
        serve(rig, ask(text(f"other {rig.count('saved_bytes')} {seed}", 600)))


def run_random_traffic(seed):
    rng = random.Random(seed)
    limits, kinds = Limits(rng.choice([150, 260]), rng.randint(1, 6), rng.choice([16, 33, 128])), random_kinds(rng)
    geometry = ArenaGeometry(kinds, smallest_arena(kinds, limits).num_slabs + rng.choice([0, 0, 2, 8]))
    rig = TieredRig(limits, geometry, rng.choice([1, 7, 30, 300]), decode_tokens=rng.choice([1, 4]))
    speeds, most_pinned = rng.choice([[0], [0, 0, 1], [0, 3, 1000], [1000]]), rig.most_pinned
    rig.copies_per_step, rig.most_pinned = lambda: rng.choice(speeds), 0
    if seed % 2:  # As on a rank that lags behind the one which is asked.
        rig.has_finished = lambda: rng.random() < 0.5
    requests, texts = [], [text(f"{seed} {index}", 120) for index in range(4)]
    for _ in range(24):
        rig.most_pinned += rng.randint(0, most_pinned)
        requests.append(request := branch_off(rng, texts, limits.max_model_len))
        texts.append(request.prompt + expected_reply(request)[0])
        rig.add(request)
        for _ in range(rng.choice([0, 1, 1, 3, 40])):
            rig.step()
        if rng.random() < 0.2:
            rig.cancel(rng.choice(requests[-2:]).id)
    rig.finish()

    for request in requests:
        (tokens, ending), (expected, _) = rig.reply(request), expected_reply(request)
        assert tokens == (expected[: len(tokens)] if ending == "cancelled" else expected)
    arena, host = rig.scheduler.arena, rig.scheduler.host
    assert sorted([*arena._free_slabs, *arena._idle_pools]) == list(range(geometry.num_slabs))
    assert sorted([*host._spare, *host._kept]) == list(range(host._num_filled))
    images = host._spare | host._kept
    assert all(key in images[slab].keys for on_host in host._host_slabs for key, slab in on_host.items())
    return rig.scheduler.stats()


@pytest.mark.parametrize("batch", range(3 * int(os.environ.get("CULET_FUZZ", 1))))
def test_fuzz_cancelling_preempting_and_evicting_during_copies(batch):
    """The device checks that every read sees this very context and salt, and that no shared page is written."""
    stats = [run_random_traffic(seed) for seed in range(15 * batch, 15 * batch + 15)]
    assert all(any(each[name] for each in stats) for name in ("host_cache_hits", "host_cache_waits", "preemptions"))


@pytest.mark.parametrize("kinds", [FULL_ONLY, MIXED, LIKE_26B])
def test_a_conversation_that_was_pushed_out_comes_back_whole_and_only_for_its_salt(kinds):
    rig, prompt = tiered(kinds, 70 if kinds == FULL_ONLY else 30), text(0, 700)
    serve(rig, ask(prompt, salt="a"))
    push_out(rig, 4)
    assert serve(rig, ask(prompt + text(1, 20), salt="b")) == [0]
    assert serve(rig, ask(prompt + text(1, 20), salt="a")) == [whole_pages(700)]
    assert rig.count("hits") == whole_pages(700)


def test_a_shared_prefix_in_use_does_not_cost_a_conversation_its_next_pages():
    rig, system = tiered(num_slabs=18), text(0, 100)
    prompts = [system + text(seed, 600) for seed in (1, 2, 3)]
    assert take_turns(rig, prompts, 4) == 1


def test_nothing_is_pinned_or_copied_while_the_arena_has_room():
    rig = tiered(num_slabs=400)
    push_out(rig, 3)
    assert rig.device.num_host_slabs == rig.count("saved_bytes") == 0


def test_evictions_find_their_slabs_copied_already():
    rig = tiered(MIXED, 80)
    push_out(rig, 10)
    assert rig.count("saved_bytes") > 40 * rig.scheduler.arena.geometry.slab_bytes and rig.count("waits") == 0


def test_a_stream_goes_on_while_a_prefix_loads():
    rig, prompt = tiered(), text(0, 700)
    serve(rig, ask(prompt))
    push_out(rig)
    rig.add(stream := ask(text(1, 5), 100))
    for _ in range(8):
        rig.step()
    rig.copies_per_step, num_waits = lambda: 0, rig.count("waits")
    rig.add(resumed := ask(prompt + text(2, 5)))
    for _ in range(10):
        rig.step()
    assert rig.scheduler.host.is_loading and len(rig.tokens[stream.id]) >= 16 and not rig.tokens[resumed.id]
    rig.copies_per_step = lambda: 10_000
    rig.finish()
    assert rig.reply(resumed) == expected_reply(resumed) and rig.cached[resumed.id] == whole_pages(700)
    assert rig.count("waits") == num_waits


def test_a_prefix_that_is_quicker_to_compute_than_to_load_is_computed():
    rig, prompt = tiered((PageKind(1, 32), PageKind(40, None)), 45), text(0, 20)
    assert rig.scheduler.arena.geometry.slab_bytes < 4 * 41
    slow = tiered((PageKind(13, 32), PageKind(12, None)), 9)  # Its smallest copy is over six tokens' pages.
    for each, expected in ((rig, PAGE_TOKENS), (slow, 0)):
        serve(each, ask(prompt))
        push_out(each, 3)
        assert serve(each, ask(prompt)) == [expected]


def test_a_full_host_swaps_two_conversations_that_each_fill_the_arena():
    rig = tiered(FULL_ONLY, 66, host_slabs=76)
    assert take_turns(rig, [text(seed, 900) for seed in range(2)], 5) == 1


def test_hits_fall_gradually_once_both_tiers_are_full():
    shares = [take_turns(tiered(LIKE_26B, 40, 120), [text(seed, 200) for seed in range(n)], 5) for n in (8, 24)]
    assert shares[0] == 1 and 0.25 < shares[1] < 1


def test_without_pinned_memory_it_serves_as_one_tier():
    rig, prompt = tiered(), text(0, 700)
    rig.most_pinned = 0
    serve(rig, ask(prompt))
    push_out(rig)
    assert serve(rig, ask(prompt)) == [0] and rig.device.num_copied == 0


def test_windows_that_nobody_continues_do_not_cost_a_long_rotation_its_hits():
    """31B with 9 and 10 GiB, where three of five histories fit. Each follow-up is dropped, as when a user retries."""
    kinds = PageKind(10, 1024), PageKind(1, None)
    scheduler, found = Scheduler(Limits(32768, 2, 2048), ArenaGeometry(kinds, 737), True, 819), []
    rng = random.Random(0)
    histories = [rng.choices(range(20_000), k=29_528) for _ in range(5)]
    for index, history in enumerate(histories * 5):
        follow_up = rng.choices(range(20_000), k=492) if index >= len(histories) else []
        scheduler.add(Request(index, history + follow_up, Sampling(), 1))
        before = scheduler.stats()["prefix_cache_hits"]
        while scheduler.busy or scheduler.host.is_moving or scheduler.host.is_behind:
            scheduler.host.observe(819, True)
            scheduler.moves_before(plan := scheduler.plan())
            if plan:
                scheduler.collect([Sampled([5], None)] * len(plan.sampled_slots))
        found.append(scheduler.stats()["prefix_cache_hits"] - before > 29_000)
    assert found[10:] == [False, False, True, True, True] * 3
