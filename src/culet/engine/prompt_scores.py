"""The host's part in prompt logprobs: which rows of a step to score, and the scores until the first update."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from culet.executor.scoring import PendingScores, ScoredRun
from culet.request import Request, TokenLogprobs, Update
from culet.scheduler.sequence import NOT_FINITE
from culet.scheduler.step import StepPlan


@dataclass(slots=True)
class _Scores:
    prompt: Sequence[int]
    num_logprobs: int
    num_launched: int = 0  # Positions. A preempted request computes them again, and they are scored only once.
    entries: list[TokenLogprobs | None] = field(default_factory=list)


class PromptScores:
    def __init__(self) -> None:
        self._open: dict[int, _Scores] = {}

    @property
    def are_wanted(self) -> bool:
        return bool(self._open)

    def add(self, request: Request) -> None:
        if request.sampling.prompt_logprobs is not None:
            self._open[request.id] = _Scores(request.prompt, request.sampling.prompt_logprobs)

    def forget(self, request_id: int) -> None:
        self._open.pop(request_id, None)

    def runs(self, plan: StepPlan, request_ids: list[int]) -> list[ScoredRun]:
        """What the step must score. `request_ids` is by slot."""
        runs = []
        for (slot, start, token_ids, *_), first_row in plan.placed_chunks if self._open else ():
            if scores := self._open.get(request_ids[slot]):
                first = scores.num_launched
                assert start <= first, "a scored prompt is computed from its start"
                if next_ids := list(scores.prompt[first + 1 : start + len(token_ids) + 1]):
                    runs.append(ScoredRun(request_ids[slot], first_row + first - start, next_ids, scores.num_logprobs))
                    scores.num_launched += len(next_ids)
        return runs

    def attach(self, pending: PendingScores | None, updates: list[Update]) -> list[Update]:
        """Takes in a collected step's scores, and gives each first update its prompt's."""
        for request_id, entries in pending.read() if pending else ():
            if scores := self._open.get(request_id):
                scores.entries += entries
        return [self._with_scores(update) for update in updates]

    def _with_scores(self, update: Update) -> Update:
        scores = self._open.pop(update.request_id, None)
        if scores is None:
            return update
        if None in scores.entries:
            return Update(update.request_id, [], None, "error", NOT_FINITE)
        return update._replace(prompt_logprobs=[entry for entry in scores.entries if entry])
