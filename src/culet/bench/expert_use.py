"""How many experts decode steps read. Random weights that sent all tokens to a few would flatter the engine."""

from collections.abc import Mapping
from typing import Protocol

from culet.bench.closed_loop import Stepper
from culet.errors import ConfigError
from culet.request import Request, Update

EXPERTS_FIGURE = "agent_experts_per_layer"

_LEAST_SHARE = 120 / 128
_STRIDE_STEPS = 256  # Each count takes the time of one more step, which the workload's figures include.


class CountingStepper(Stepper, Protocol):
    def count_experts(self) -> float | None: ...


class ExpertCounter:
    """Passes requests and steps through to an engine, and counts the experts of a sample of its decode steps."""

    def __init__(self, engine: CountingStepper) -> None:
        self._engine, self._num_steps = engine, 0
        self._counts: list[float] = []

    def add(self, request: Request) -> None:
        self._engine.add(request)

    def step(self) -> list[Update]:
        updates = self._engine.step()
        self._num_steps += 1
        if self._num_steps >= _STRIDE_STEPS and (count := self._engine.count_experts()) is not None:
            self._counts.append(count)
            self._num_steps = 0
        return updates

    def figures(self) -> dict[str, float]:
        return {EXPERTS_FIGURE: round(sum(self._counts) / len(self._counts), 1)} if self._counts else {}


def check_expert_use(figures: Mapping[str, float], num_experts: int) -> None:
    if figures.get(EXPERTS_FIGURE, num_experts) < (least := _LEAST_SHARE * num_experts):
        raise ConfigError(
            f"The agent workload's decode steps used fewer than {least:g} of a layer's {num_experts} experts, so its "
            f"figures do not count: {figures}."
        )
