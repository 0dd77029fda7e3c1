import itertools

from culet.pages.geometry import ArenaGeometry
from culet.scheduler.step import Limits
from tests.scheduler.rig import FULL_ONLY, MIXED, Rig, make_request


def make_rig(kinds=MIXED, num_slabs=400):
    return Rig(Limits(2048, 8, 64), ArenaGeometry(kinds, num_slabs))


def step_tokens(plan):
    return len(plan.decodes) + sum(len(chunk.token_ids) for chunk in plan.chunks)


def steps_until_done(rig, request_id, before_each=lambda: None):
    for num_steps in range(2000):
        if request_id in rig.endings:
            return num_steps
        before_each()
        rig.step()
    raise AssertionError(f"request {request_id} starves")


def flood(rig, prompt_tokens, max_tokens):
    """Keeps eight short requests in the queue whenever it is called."""
    ids = itertools.count(100)

    def top_up():
        while rig.scheduler.stats()["waiting"] < 8:
            rig.add(make_request(next(ids), prompt_tokens, max_tokens))

    return top_up


def test_prompts_alone_fill_every_step_and_long_ones_go_in_turn():
    rig = make_rig()
    rig.finish(*(make_request(request_id, 640, 1) for request_id in range(3)))
    assert [(step_tokens(plan), len(plan.chunks)) for plan in rig.plans] == [(64, 1)] * 30
    assert list(rig.endings) == [0, 1, 2]


def test_short_prompts_fill_the_steps_beside_a_stream():
    rig = make_rig()
    rig.finish(make_request(0, 4, 50), *(make_request(request_id, 60, 1) for request_id in range(1, 7)))
    assert [step_tokens(plan) for plan in rig.plans[:5]] == [64] * 5


def test_a_stream_gets_a_token_from_every_step_and_a_long_prompt_keeps_those_small():
    rig = make_rig()
    rig.finish(make_request(0, 4, 40), make_request(1, 1000, 1))
    assert [(len(plan.decodes), step_tokens(plan)) for plan in rig.plans[1:41]] == [(1, 16)] * 39 + [(0, 64)]


def test_shorter_requests_pass_long_prompts_in_progress_and_in_the_queue():
    rig = make_rig()
    for request_id in range(3):
        rig.add(make_request(request_id, 2000, 1))
    rig.step()
    rig.add(make_request(3, 200, 1))
    rig.add(make_request(4, 30, 1))
    assert steps_until_done(rig, 4) == 2 and steps_until_done(rig, 3) == 4
    rig.finish()
    assert list(rig.endings) == [4, 3, 0, 1, 2]


def test_a_flood_of_short_requests_leaves_a_long_prompt_its_share():
    rig = make_rig()
    rig.add(make_request(0, 1000, 1))
    assert steps_until_done(rig, 0, flood(rig, 50, 2)) <= 1000 // 8


def test_short_requests_pass_a_long_one_that_waits_for_room_but_not_for_ever():
    rig = make_rig(FULL_ONLY, 130)
    rig.add(make_request(0, 60, 60))
    rig.add(make_request(1, 2040, 1))
    rig.add(make_request(2, 30, 1))
    assert steps_until_done(rig, 2) <= 3
    steps_until_done(rig, 1, flood(rig, 40, 20))
    assert 32 < len(rig.endings) < 80


def test_a_burst_of_long_prompts_is_hashed_over_many_steps_and_keeps_its_order(monkeypatch):
    monkeypatch.setattr("culet.scheduler.scheduler._MAX_HASHED_TOKENS", 300)
    rig = make_rig()
    for request_id in range(8):
        rig.add(make_request(request_id, 200, 1))
    sequences = list(rig.scheduler._waiting.values())
    rig.add(make_request(8, 10, 1))
    rig.step()
    assert [bool(sequence.keys.digests) for sequence in sequences] == [True] * 2 + [False] * 6
    rig.finish()
    assert list(rig.endings) == [8, *range(8)]
