"""Runs the matchers of a step, and lets none of them hold it up for long.

Most run as one batch on llguidance's threads, straight into the step's masks. One that is slow there runs alone from
then on, and the step does not wait for it: its request sits out until the mask is ready, and loses nothing but time.
"""

import functools
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher

from culet.engine.guide import Guide
from culet.kernels.attention_work import Ints

_SLOW_S = 0.003  # About one forward pass, behind which a mask is hidden.
_PATIENCE_S = 0.01  # For the batch, and for anything when no other request is waiting.
_GRACE_S = 0.0003  # For those that run alone.
_PROBATION_MASKS = 8  # Quick ones in a row, to rejoin the batch.
_NUM_LONE_THREADS = 4
_MAX_BATCH_THREADS = 8
_UNWRITTEN = 0x5AC3A55C  # In a mask's last word. It only decides who is blamed, so a chance match does no harm.


@dataclass(slots=True, eq=False)
class Match:
    """One guide's work for one step. Until it is over, its thread alone may touch the matcher."""

    guide: Guide
    matcher: LLMatcher
    drafts: list[int]  # Cut short at the first that the grammar forbids.
    first_mask: int = 0  # Its place in `masks`, where the masks after each draft follow.
    masks: Ints | None = None
    was_quick: bool = False  # Known only if it ran alone.

    def catch_up(self) -> None:
        self.matcher.consume_tokens(self.guide.unconsumed)
        self.guide.unconsumed = []
        if self.drafts:
            del self.drafts[self.matcher.validate_tokens(self.drafts) :]

    @property
    def is_unfinished(self) -> bool:
        return self.masks is not None and self.masks[self.first_mask + len(self.drafts), -1] == _UNWRITTEN


class Matching:
    def __init__(self) -> None:
        self._batch_threads = ThreadPoolExecutor(2, "culet-masks")  # The second serves while a late batch runs on.
        self._lone_threads = ThreadPoolExecutor(_NUM_LONE_THREADS, "culet-slow-masks")
        self._apart: dict[Guide, tuple[Match, Future[None]]] = {}  # Work that no step is bound to wait for.
        self._probation: dict[Guide, int] = {}

    def run(self, wanted: list[tuple[Guide, list[int]]], masks: Ints) -> list[Match] | None:
        """Starts on each guide with its drafts, and returns the matches whose masks are at the start of `masks`.

        The others are for `gather`. None means that the batch is late, and that `masks` is still its to write to.
        """
        batch, num_masks = [], 0
        for guide, drafts in wanted:
            assert guide.compiled
            if guide in self._apart:
                continue
            if guide in self._probation:
                match = Match(guide, guide.compiled.matcher, [], masks=np.empty_like(masks[:1]))
                self._apart[guide] = match, self._lone_threads.submit(self._run_alone, match)
            else:
                batch.append(Match(guide, guide.compiled.matcher, guide.compiled.checkable(drafts), num_masks))
                num_masks += 1 + len(drafts)
        if not batch:
            return []
        future = self._batch_threads.submit(self._run_batch, batch, masks)
        if not wait([future], _SLOW_S).done:
            self._probation |= {match.guide: _PROBATION_MASKS for match in batch if match.is_unfinished}
            if not wait([future], _PATIENCE_S - _SLOW_S).done:
                self._apart |= {match.guide: (match, future) for match in batch}
                return None
        future.result()
        return batch

    def gather(self, needed: list[Guide], others_wait: bool) -> list[Match]:
        """The matches that ran apart and are over, with their guides' `next_mask` set. The `needed` ones are."""
        if not self._apart:
            return []
        wait([self._apart[guide][1] for guide in needed if guide in self._apart])
        wait([future for _, future in self._apart.values()], _GRACE_S if others_wait else _PATIENCE_S)
        over = [(match, future) for match, future in self._apart.values() if future.done()]
        for match, future in over:
            future.result()
            assert match.masks is not None
            match.guide.next_mask = match.masks[match.first_mask]
            del self._apart[match.guide]
            if left := self._probation.pop(match.guide, 0):
                left = left - 1 if match.was_quick else _PROBATION_MASKS
                self._probation |= {match.guide: left} if left else {}
        return [match for match, _ in over]

    def forget(self, guide: Guide) -> None:
        self._apart.pop(guide, None)
        self._probation.pop(guide, None)

    def close(self) -> None:
        for threads in self._batch_threads, self._lone_threads:
            threads.shutdown(wait=False, cancel_futures=True)

    @functools.cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(min(max((os.cpu_count() or 1) // 2, 2), _MAX_BATCH_THREADS))

    def _run_batch(self, batch: list[Match], masks: Ints) -> None:
        for match in batch:
            match.catch_up()
            masks[match.first_mask + len(match.drafts), -1], match.masks = _UNWRITTEN, masks
        target = masks.ctypes.data, masks[0].nbytes, len(masks)
        if plain := [(match.matcher, match.first_mask) for match in batch if not match.drafts]:
            self._executor.unsafe_compute_mask_ptr(plain, *target)
        if drafted := [(match.matcher, match.first_mask, match.drafts) for match in batch if match.drafts]:
            self._executor.unsafe_compute_mask_ptr_with_draft_token(drafted, *target)

    def _run_alone(self, match: Match) -> None:
        assert match.masks is not None
        start_s = time.thread_time()
        match.catch_up()
        match.matcher.unsafe_compute_mask_ptr(match.masks.ctypes.data, match.masks.nbytes)
        match.was_quick = time.thread_time() - start_s < _SLOW_S / 3
