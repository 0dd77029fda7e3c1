"""The engine's workloads on any OpenAI-compatible server, as streamed completions of token ids."""

import itertools
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from culet.bench.client import Ask, Endpoint, Reply, run_load
from culet.bench.closed_loop import Steady, Timing
from culet.bench.workloads import Figures, Workload
from culet.errors import EngineError
from culet.request import Request


def measure_peer(
    endpoint: Endpoint, workload: Workload, vocab_size: int, banned_ids: Sequence[int], adapters: Sequence[str]
) -> Figures:
    """Requests name the `adapters` in turn, from the first in each run.

    The prompts are unseeded, since the server may still hold those of an earlier run.
    """
    extras = {"ignore_eos": True, **({"logit_bias": dict.fromkeys(banned_ids, -100)} if banned_ids else {})}
    # llama.cpp hangs up after a stream without saying that it will, which would fail the next request.
    endpoint = replace(endpoint, route="completions", reuses_connections=False)
    turns = [extras | {"model": model} for model in adapters or [endpoint.model]]
    serve = partial(_serve, endpoint, turns, workload.name)
    figures = workload.measure_by(serve, serve, vocab_size, random.Random())
    figures.pop(f"{workload.name}_tokens_per_step", None)  # A client sees chunks, and one may hold several steps.
    return figures


def _serve(
    endpoint: Endpoint, turns: Sequence[Mapping[str, object]], name: str, requests: Sequence[Request], concurrency: int
) -> Timing:
    asks = [Ask(each.prompt, each.max_tokens, extras) for each, extras in zip(requests, itertools.cycle(turns))]
    outcome = run_load(endpoint, asks, concurrency)
    outcome.check_no_errors(name)
    replies = outcome.replies
    asked = sum(len(request.prompt) for request in requests), sum(request.max_tokens for request in requests)
    done = sum(reply.prompt_tokens for reply in replies), sum(reply.completion_tokens for reply in replies)
    if done != asked:
        raise EngineError(
            f"The server read {done[0]} of the {asked[0]} prompt tokens of {name}, and wrote {done[1]} of {asked[1]}. "
            "It must honour ignore_eos, and have a context that holds each request."
        )
    ttft_s = statistics.median_high(reply.first_token_s - reply.sent_s for reply in replies)
    # All prompts begin with BOS, which a cache that matches single tokens finds.
    num_cached = sum(reply.cached_tokens for reply in replies if reply.cached_tokens > 1)
    return Timing(done[1] / outcome.duration_s, 1000 * ttft_s, steady_rate(replies), num_cached / asked[0])


def steady_rate(replies: Sequence[Reply]) -> Steady | None:
    """Over the time in which all were decoding. A reply's tokens after the first count evenly for its later chunks."""
    start_s, stop_s = max(reply.first_token_s for reply in replies), min(reply.last_token_s for reply in replies)
    if stop_s <= start_s:
        return None
    counts = [sum(start_s < time_s <= stop_s for time_s in reply.chunks_s) for reply in replies]
    num_tokens = sum(
        count * (reply.completion_tokens - 1) / (len(reply.chunks_s) - 1)
        for count, reply in zip(counts, replies, strict=True)
    )
    return Steady(num_tokens / (stop_s - start_s), num_tokens / sum(counts))
