"""The host's part in guided replies: their grammars are compiled before they are scheduled, and masked in each step."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from culet.config.engine import EngineConfig
from culet.engine.grammars import Compiled, Compiler, refusal
from culet.engine.guide import Guide
from culet.engine.matching import Match, Matching
from culet.errors import InvalidRequestError
from culet.executor.masks import Masks
from culet.kernels.adjustments import UNMASKED, WITHHELD
from culet.request import Request, Update
from culet.scheduler.step import StepPlan

_IDLE_WAIT_S = 0.002


class _Rows(NamedTuple):
    """A guided request's output rows in one step."""

    guide: Guide
    first: int
    drafts: list[int]
    is_decode: bool  # Only a decode can sit a step out. A chunk is sent once.


class Guidance:
    def __init__(self, config: EngineConfig) -> None:
        self.compiler = Compiler(config)
        self._matching = Matching()
        self._compiling: dict[int, tuple[Request, Future[Compiled]]] = {}
        self._guides: dict[int, Guide] = {}

    @property
    def num_compiling(self) -> int:
        return len(self._compiling)

    def add(self, request: Request, vocab_size: int) -> bool:
        """Returns whether the request can be scheduled now. If not, it comes out of `take_compiled`."""
        if request.grammar:
            self._compiling[request.id] = request, self.compiler.submit(request.grammar)
        elif request.thinking:
            self._guides[request.id] = Guide(request, None, vocab_size)
        return request.grammar is None

    def take_compiled(self, vocab_size: int, is_idle: bool) -> tuple[list[Request], list[Update]]:
        """The requests that are now ready, and the errors of those that never will be."""
        if is_idle:
            wait([future for _, future in self._compiling.values()], _IDLE_WAIT_S, FIRST_COMPLETED)
        ready, refusals = [], []
        for request, future in [entry for entry in self._compiling.values() if entry[1].done()]:
            del self._compiling[request.id]
            try:
                self._guides[request.id] = Guide(request, future.result(), vocab_size)
                ready.append(request)
            except InvalidRequestError as error:
                refusals.append(Update.refusal(request.id, error))
            except OSError as error:  # Such as no memory for the process of its trial.
                refusals.append(Update(request.id, [], None, "error", f"The grammar could not be compiled: {error}"))
        return ready, refusals

    def forget(self, request_id: int) -> None:
        if compiling := self._compiling.pop(request_id, None):
            compiling[1].cancel()
        if guide := self._guides.pop(request_id, None):
            self._matching.forget(guide)

    def binds(self, plan: StepPlan, request_ids: list[int], num_tokens: int) -> bool:
        """Whether the step needs masks, if it and the one in flight yield up to so many tokens for each request."""
        if not self._guides:
            return False
        guides = (self._guides.get(request_ids[slot]) for slot in plan.sampled_slots)
        return any(guide and guide.may_bind(num_tokens) for guide in guides)

    def observe(self, updates: list[Update]) -> None:
        for update in updates if self._guides else ():
            if update.finish_reason:
                self.forget(update.request_id)
            elif guide := self._guides.get(update.request_id):
                guide.push(update.token_ids)

    def mask(
        self, plan: StepPlan, request_ids: list[int], drafts: list[list[int]], new_masks: Callable[[int], Masks]
    ) -> tuple[Masks, list[Update]]:
        """The step's masks, and the refusals of the grammars that failed. Every earlier step has been observed."""
        guided = self._guided_rows(plan, request_ids, drafts)
        masks = new_masks(sum(1 + len(rows.drafts) for rows in guided))
        unknown, bits = [rows for rows in guided if rows.guide.needs_matcher], masks.bits.numpy()
        num_taken = self._matching.start([(rows.guide, rows.drafts) for rows in unknown], bits)
        needed = [rows.guide for rows in unknown if not rows.is_decode]
        over = self._matching.finish(needed, num_requests=len(plan.decodes) + len(plan.chunks))
        for match in over:
            if match.masks is not bits:  # It was late, and the drafts that it saw are gone.
                match.guide.next_mask = match.masks[match.first_mask]
        _write(masks, guided, {match.guide: match for match in over if match.masks is bits}, num_taken)
        return masks, [
            Update.refusal(match.guide.request.id, refusal(grammar, match.matcher))
            for match in over
            if match.matcher.is_error() and (grammar := match.guide.request.grammar)
        ]

    def close(self) -> None:
        self.compiler.close()
        self._matching.close()

    def _guided_rows(self, plan: StepPlan, request_ids: list[int], drafts: list[list[int]]) -> list[_Rows]:
        guided, first = [], 0
        for index, slot in enumerate(plan.sampled_slots):
            is_decode = index < len(plan.decodes)
            own_drafts = drafts[index] if is_decode and drafts else []
            if guide := self._guides.get(request_ids[slot]):
                guided.append(_Rows(guide, first, own_drafts, is_decode))
            first += 1 + len(own_drafts)
        return guided


def _write(masks: Masks, guided: list[_Rows], matches: dict[Guide, Match], end: int) -> None:
    """Points each row at its mask. The `matches` have written theirs before `end`, and the others are added there."""
    indices, bits = masks.indices.tolist(), masks.bits.numpy()
    last_copied = None
    for guide, first, drafts, _ in guided:
        own: list[int] = []
        if match := matches.get(guide):
            own += range(match.first_mask, match.first_mask + 1 + len(match.drafts))
        elif not guide.needs_matcher:
            for mask in guide.known_masks(drafts):
                if mask is not None and mask is not last_copied:  # Most thoughts share one.
                    bits[end], end, last_copied = mask, end + 1, mask
                own.append(UNMASKED if mask is None else end - 1)
        indices[first : first + 1 + len(drafts)] = own + [WITHHELD] * (1 + len(drafts) - len(own))
    masks.indices.numpy()[:] = indices
