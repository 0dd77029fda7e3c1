"""A hit gives what a miss gives, through the real engine: a tiny Gemma in float32, well past its window of 24."""

import random
from collections import defaultdict
from contextlib import closing

import pytest

from culet.config.engine import EngineConfig
from culet.engine.engine import Engine
from culet.request import Request, Sampling

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
PLAIN = Sampling(logprobs=0)
PENALISED = Sampling(logprobs=0, repetition_penalty=5.0)


def text(seed, length):
    return random.Random(seed).choices(range(512), k=length)


def load(folder, **flags):
    flags = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64} | flags
    return closing(Engine(EngineConfig(folder, device="cpu", **flags)))


def serve(engine, *requests):
    """Each request's updates."""
    updates = defaultdict(list)
    for request in requests:
        engine.add(request)
    while engine.busy:
        for update in engine.step():
            updates[update.request_id].append(update)
    return [updates[request.id] for request in requests]


def tokens_of(updates):
    return [token_id for update in updates for token_id in update.token_ids]


def logprobs_of(updates):
    return [entry.logprob for update in updates for entry in update.logprobs]


def converse(engine):
    """A turn; then, together, its sequel, one that parts from it, the same under a salt, and two with a new prefix."""
    first = text(0, 75)
    (opening,) = serve(engine, Request(0, first, PLAIN, 24))
    return [
        opening,
        *serve(
            engine,
            Request(1, text(1, 40) + text(2, 3), PLAIN, 6),
            Request(2, first + tokens_of(opening) + text(3, 2), PLAIN, 12),
            Request(3, first[:70] + text(4, 5), PENALISED, 12),
            Request(4, text(1, 40) + text(5, 9), PLAIN, 6),
            Request(5, first[:35], PLAIN, 2, cache_salt="other"),
        ),
    ]


@pytest.mark.parametrize(("drafts", "cache_dtype"), [(None, "auto"), (None, "fp8"), ("ngram", "auto"), ("mtp", "fp8")])
def test_a_hit_gives_what_a_miss_gives(narrow_folder, narrow_drafter_folder, drafts, cache_dtype):
    mtp = {"method": "mtp", "model": str(narrow_drafter_folder), "num_speculative_tokens": 2}
    flags = {"speculative_config": {None: None, "ngram": NGRAM, "mtp": mtp}[drafts], "kv_cache_dtype": cache_dtype}
    with load(narrow_folder, enable_prefix_caching=False, **flags) as engine:
        misses = converse(engine)
    with load(narrow_folder, **flags) as engine:
        hits = converse(engine)
        assert engine.stats()["prefix_cache_hits"] == 96 + 64 + 32
    assert [updates[0].num_cached_tokens for updates in misses] == [0] * 6
    assert [updates[0].num_cached_tokens for updates in hits] == [0, 0, 96, 64, 32, 0]
    # The count of rows moves the last bit of a key, which FP8 now and then rounds to a neighbour.
    tolerance = 0.05 if cache_dtype == "fp8" else 1e-4
    for hit, miss in zip(hits, misses, strict=True):
        assert tokens_of(hit) == tokens_of(miss)
        assert logprobs_of(hit) == pytest.approx(logprobs_of(miss), abs=tolerance)


@pytest.mark.parametrize(("speculation", "sampling"), [(NGRAM, PLAIN), (None, PENALISED)])
def test_the_history_holds_the_reused_tokens_where_it_is_read(narrow_folder, speculation, sampling):
    prompt = text(0, 40)
    with load(narrow_folder, speculative_config=speculation, max_num_seqs=1) as engine:
        serve(engine, Request(0, prompt, PLAIN, 1), Request(1, text(1, 40), PLAIN, 1))
        ((update,),) = serve(engine, Request(2, prompt, sampling, 1))
        assert update.num_cached_tokens == 32
        assert engine._executor._runner.tables.history[0, :40].tolist() == prompt
