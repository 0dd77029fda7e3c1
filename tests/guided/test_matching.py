"""The threads that compute masks, with stand-ins for llguidance's matchers."""

import threading
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from culet.engine import matching


@pytest.fixture
def pool():
    with closing(matching.Matching()) as pool:
        yield pool


def guide_that(compute, consume=len):
    matcher = SimpleNamespace(consume_tokens=consume, unsafe_compute_mask_ptr=lambda *_: compute())
    return Mock(compiled=SimpleNamespace(matcher=matcher), take_unconsumed=list)


def start(pool, guides, drafts=()):
    masks = np.zeros((len(guides) * (1 + len(drafts)), 1), np.int32)
    return pool.start([(guide, list(drafts)) for guide in guides], masks)


def test_stuck_matchers_do_not_use_up_the_threads(pool):
    release, done = threading.Event(), []
    stuck = [guide_that(lambda: release.wait(30)) for _ in range(2 * matching._THREADS_PER_STEP)]
    quick = guide_that(lambda: done.append(release.is_set()))
    start(pool, [*stuck, quick])
    assert [match.guide for match in pool.finish([quick], num_requests=len(stuck) + 1)] == [quick]
    release.set()
    assert done == [False]


def test_a_forgotten_guide_takes_no_thread(pool, monkeypatch):
    monkeypatch.setattr(matching, "_MAX_THREADS", 1)
    release, done = threading.Event(), []
    forgotten, last = guide_that(lambda: done.append("forgotten")), guide_that(lambda: done.append("last"))
    start(pool, [guide_that(lambda: release.wait(30)), forgotten, last])
    pool.forget(forgotten)
    release.set()
    pool.finish([last], num_requests=2)
    assert done == ["last"]


def test_a_matcher_that_is_slow_with_the_gil_is_shown_no_drafts(pool):
    slow = guide_that(list, consume=lambda _: time.sleep(2 * matching._SLOW_ADVANCE_S))
    assert start(pool, [slow], drafts=[7, 8, 9]) == 1
    assert [match.drafts for match in pool.finish([slow], num_requests=1)] == [[]]


def test_the_interpreter_waits_for_a_mask_before_it_ends(pool, monkeypatch):
    monkeypatch.setattr(matching, "_bells_by_thread", {})  # Other tests' engines keep their threads.
    has_begun, done = threading.Event(), []
    start(pool, [guide_that(lambda: (has_begun.set(), time.sleep(0.05), done.append(True)))])
    assert has_begun.wait(30)
    matching._end_threads()
    assert done
