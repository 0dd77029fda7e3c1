"""What a load on a server came to."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from culet.bench.client import Outcome, Reply

PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}

Spread = dict[str, float]  # The mean and each percentile. Empty without samples.


@dataclass(frozen=True, slots=True)
class Summary:
    requests: int  # Those that succeeded.
    errors: int
    duration_s: float
    prompt_tokens: int
    completion_tokens: int
    requests_per_s: float
    prompt_tokens_per_s: float
    completion_tokens_per_s: float
    ttft_ms: Spread
    tpot_ms: Spread
    latency_ms: Spread
    error_messages: dict[str, int]  # The commonest first.


def ttfts_ms(replies: Sequence[Reply]) -> list[float]:
    return [(reply.first_token_s - reply.sent_s) * 1e3 for reply in replies]


def tpots_ms(replies: Sequence[Reply]) -> list[float]:
    """For each reply of several tokens, the mean time of those after the first."""
    return [
        (reply.last_token_s - reply.first_token_s) * 1e3 / (reply.completion_tokens - 1)
        for reply in replies
        if reply.completion_tokens > 1
    ]


def summarise(outcome: Outcome) -> Summary:
    duration_s, replies, errors = outcome
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    return Summary(
        requests=len(replies),
        errors=len(errors),
        duration_s=round(duration_s, 3),
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        requests_per_s=round(len(replies) / duration_s, 3),
        prompt_tokens_per_s=round(prompt_tokens / duration_s, 1),
        completion_tokens_per_s=round(completion_tokens / duration_s, 1),
        ttft_ms=_spread(ttfts_ms(replies)),
        tpot_ms=_spread(tpots_ms(replies)),
        latency_ms=_spread([(reply.last_token_s - reply.sent_s) * 1e3 for reply in replies]),
        error_messages=dict(Counter(errors).most_common()),
    )


def _spread(values: list[float]) -> Spread:
    if not values:
        return {}
    ordered = sorted(values)
    figures = {"mean": statistics.fmean(values)} | {name: _percentile(ordered, p) for name, p in PERCENTILES.items()}
    return {name: round(value, 3) for name, value in figures.items()}


def _percentile(ordered: list[float], percent: int) -> float:
    """Interpolates between neighbours, as NumPy does for other benchmarks."""
    rank = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(rank)], ordered[math.ceil(rank)]
    return below + (above - below) * (rank % 1)
