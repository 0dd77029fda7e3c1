"""Keep a fixed number of requests in an engine, and time them."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from culet.errors import EngineError
from culet.request import Request, Update


class Stepper(Protocol):
    """As much of an engine as the loop needs."""

    def add(self, request: Request) -> None: ...

    def step(self) -> list[Update]: ...


class Steady(NamedTuple):
    """Rates over the steps in which every request of the run was decoding."""

    tokens_per_s: float
    tokens_per_step: float  # For each request.


class Timing(NamedTuple):
    tokens_per_s: float  # Output tokens over the whole run.
    ttft_ms: float  # The median, from a request's submission to its first token.
    steady: Steady | None  # None if the requests never all decoded together.
    cached_share: float  # Of the prompts' tokens.


class _Mark(NamedTuple):
    time_s: float
    num_tokens: int
    num_updates: int


def closed_loop(
    engine: Stepper, requests: Sequence[Request], concurrency: int, clock: Callable[[], float] = time.perf_counter
) -> Timing:
    """Serve the requests in order, submitting the next one as soon as fewer than `concurrency` are unfinished."""
    unsent = deque(requests)
    sent_at_s: dict[int, float] = {}  # Of those still without a token.
    ttfts_s: list[float] = []
    marks: list[_Mark] = []
    num_live = num_tokens = num_updates = num_cached_tokens = 0
    start_s = clock()
    while unsent or num_live:
        while unsent and num_live < concurrency:
            request = unsent.popleft()
            sent_at_s[request.id] = clock()
            engine.add(request)
            num_live += 1
        updates = engine.step()
        now_s = clock()
        for update in updates:
            if update.error:
                raise EngineError(update.error)
            if update.request_id in sent_at_s:
                ttfts_s.append(now_s - sent_at_s.pop(update.request_id))
                num_cached_tokens += update.num_cached_tokens or 0
            num_tokens += len(update.token_ids)
            num_live -= update.finish_reason is not None
        num_updates += len(updates)
        if updates and len(ttfts_s) == num_live == len(requests):
            marks.append(_Mark(now_s, num_tokens, num_updates))
    duration_s = clock() - start_s
    assert num_tokens == sum(request.max_tokens for request in requests)
    cached_share = num_cached_tokens / sum(len(request.prompt) for request in requests)
    return Timing(num_tokens / duration_s, statistics.median_high(ttfts_s) * 1e3, _steady(marks), cached_share)


def _steady(marks: list[_Mark]) -> Steady | None:
    if len(marks) < 2:
        return None
    first, last = marks[0], marks[-1]
    num_tokens = last.num_tokens - first.num_tokens
    return Steady(num_tokens / (last.time_s - first.time_s), num_tokens / (last.num_updates - first.num_updates))
