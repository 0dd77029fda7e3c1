"""Runs a step's matchers on a few threads, and waits for them only as long as the forward pass hides it.

Most masks take tens of microseconds, but some take milliseconds, such as those near a string's `maxLength`. So they
are not computed as one batch, which would end with its slowest. A request whose mask is late sits the step out.
"""

import collections
import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from llguidance import LLExecutor, LLMatcher

from culet.engine.guide import Guide
from culet.kernels.attention_work import Ints

_NUM_THREADS = 16  # More than a step starts, since late matchers keep theirs.
_THREADS_PER_STEP = 6
_SHARE_OF_STEP = 0.4  # That may be spent waiting. The rest is for collecting, for sampling and for the next launch.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.0015, 0.02


@dataclass(slots=True, eq=False)
class Match:
    """One guide's work for one step. Until it is over, its thread alone may touch the matcher."""

    guide: Guide
    matcher: LLMatcher
    token_ids: list[int]  # To consume first.
    drafts: list[int]  # Cut short at the first that the grammar forbids.
    masks: Ints  # The step's.
    first_mask: int  # Its place in them, where the masks after each draft follow.
    is_over: bool = False


class Matching:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "culet-masks")
        self._running: list[Future[None]] = []
        self._open: dict[Guide, Match] = {}
        self._step_times_s = collections.deque([0.0], maxlen=4)
        self._last_start_s = 0.0

    def start(self, wanted: list[tuple[Guide, list[int]]], masks: Ints) -> int:
        """Starts on each guide that is not at work already, with its drafts. Returns how many `masks` they take."""
        now_s = time.perf_counter()
        self._step_times_s.append(now_s - self._last_start_s)
        self._last_start_s = now_s
        queue, num_masks = collections.deque[Match](), 0
        for guide, drafts in wanted:
            if guide.compiled and guide not in self._open:
                checkable = guide.compiled.checkable(drafts)
                match = Match(guide, guide.compiled.matcher, guide.take_unconsumed(), checkable, masks, num_masks)
                self._open[guide], num_masks = match, num_masks + 1 + len(checkable)
                queue.append(match)
        self._running += [self._threads.submit(self._drain, queue) for _ in range(min(len(queue), _THREADS_PER_STEP))]
        return num_masks

    def finish(self, needed: list[Guide], others_wait: bool) -> list[Match]:
        """The matches of this step and of earlier ones that are over in good time. The `needed` guides' always are."""
        patience_s = _SHARE_OF_STEP * min(self._step_times_s) if others_wait else _LONGEST_WAIT_S
        self._wait(max(min(patience_s, _LONGEST_WAIT_S), _SHORTEST_WAIT_S))
        while not all(self._open[guide].is_over for guide in needed):
            self._wait(_SHORTEST_WAIT_S)
        return [self._open.pop(match.guide) for match in list(self._open.values()) if match.is_over]

    def forget(self, guide: Guide) -> None:
        self._open.pop(guide, None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _wait(self, timeout_s: float) -> None:
        done, running = wait(self._running, timeout_s)
        self._running = list(running)
        for future in done:
            future.result()

    @functools.cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(1)  # Given one matcher at a time, it works on the caller's thread.

    def _drain(self, queue: collections.deque[Match]) -> None:
        while queue:
            try:
                match = queue.popleft()
            except IndexError:  # Another thread took the last.
                return
            self._run(match)

    def _run(self, match: Match) -> None:
        """llguidance releases the GIL for the masks."""
        matcher, masks, drafts = match.matcher, match.masks, match.drafts
        matcher.consume_tokens(match.token_ids)
        if drafts:
            del drafts[matcher.validate_tokens(drafts) :]
        address, mask_bytes = masks.ctypes.data, masks.strides[0]
        if drafts:
            work = [(matcher, match.first_mask, drafts)]
            self._executor.unsafe_compute_mask_ptr_with_draft_token(work, address, mask_bytes, len(masks))
        else:
            matcher.unsafe_compute_mask_ptr(address + match.first_mask * mask_bytes, mask_bytes)
        match.is_over = True
