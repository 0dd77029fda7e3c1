"""Requests with more LoRA adapters than the device has slots for."""

import random
from dataclasses import replace

import pytest

from culet.pages.geometry import ArenaGeometry
from culet.request import Adapter
from culet.scheduler.step import Limits
from tests.scheduler.rig import MIXED, Rig, make_request


def adapted(request_id, name, max_tokens):
    return replace(make_request(request_id, 5, max_tokens), adapter=name and Adapter("", name.encode()))


def test_no_slot_changes_its_adapter_under_a_request():
    rng, rig = random.Random(0), Rig(Limits(512, 6, 16, max_adapters=2), ArenaGeometry(MIXED, 5))
    requests = [adapted(index, rng.choice([None, *"abcd"]), rng.randint(1, 40)) for index in range(80)]
    rig.finish(*requests)
    assert rig.scheduler.stats()["preemptions"] and set(rig.endings.values()) == {"length"}
    placed, admitted = {None: None}, {}
    for plan in rig.plans:
        for admission in plan.admissions:
            admitted[admission.slot] = admission
            placed[admission.adapter_slot] = requests[admission.request_id].adapter
        for slot in *plan.decodes, *(chunk.slot for chunk in plan.chunks):
            assert placed[admitted[slot].adapter_slot] == requests[admitted[slot].request_id].adapter
    assert placed.keys() == {None, 0, 1}


def admission_order(rig):
    return [admission.request_id for plan in rig.plans for admission in plan.admissions]


def test_a_turn_serves_those_who_were_queued_and_no_latecomer():
    rig = Rig(Limits(512, 32, 256, max_adapters=1), ArenaGeometry(MIXED, 200))
    for index, name in enumerate("ab" * 20):
        rig.add(adapted(index, name, 9))
    rig.step()
    rig.finish(adapted(40, "a", 9), adapted(41, None, 9))
    assert admission_order(rig) == [*range(0, 40, 2), 41, *range(1, 40, 2), 40]


def test_a_latecomer_joins_a_turn_if_no_adapter_waits():
    rig = Rig(Limits(512, 4, 16, max_adapters=1), ArenaGeometry(MIXED, 100))
    rig.add(adapted(0, "a", 50))
    rig.step()
    rig.finish(adapted(1, "a", 2))
    assert list(rig.endings) == [1, 0]


@pytest.mark.parametrize("group", [None, 7])
def test_a_waiting_adapter_is_passed_by_one_batch_at_most(group):
    rig = Rig(Limits(512, 4, 16, max_adapters=1), ArenaGeometry(MIXED, 100))
    many = [replace(adapted(index, "a", 3 + index % 5), group=group) for index in range(2, 60)]
    rig.finish(adapted(0, "a", 3), adapted(1, "b", 3), *many)
    assert admission_order(rig)[:6] == [0, 2, 3, 4, 5, 1]


def test_a_cancelled_adapter_keeps_nobody_waiting_behind_a_group():
    rig = Rig(Limits(512, 4, 64, max_adapters=1), ArenaGeometry(MIXED, 100))
    for index in range(4):
        rig.add(replace(adapted(index, "a", 50), group=7))
    rig.step()
    rig.add(adapted(4, "b", 2))
    rig.step()
    rig.cancel(4)
    rig.finish(adapted(5, "a", 2))
    assert next(index for index, reason in rig.endings.items() if reason == "length") == 5
