"""What the towers have in common."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from culet.weights.towers import TowerWeights


@dataclass(frozen=True, slots=True)
class Clipped:
    """A linear module, which in E2B and E4B clamps its input and its output."""

    weight: Tensor
    input_bounds: tuple[float, float] | None
    output_bounds: tuple[float, float] | None

    @staticmethod
    def load(weights: TowerWeights, module: str, outputs: int, inputs: int, clips: bool) -> "Clipped":
        def bounds(side: str) -> tuple[float, float] | None:
            return (weights.bound(f"{module}.{side}_min"), weights.bound(f"{module}.{side}_max")) if clips else None

        return Clipped(weights.matrix(f"{module}.linear", outputs, inputs), bounds("input"), bounds("output"))

    def __call__(self, x: Tensor) -> Tensor:
        y = functional.linear(x.clamp(*self.input_bounds) if self.input_bounds else x, self.weight)
        return y.clamp_(*self.output_bounds) if self.output_bounds else y


def normed(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def token_places(num_tokens: int, num_columns: Tensor) -> Tensor:
    """[tokens, 2]: the column and the row of each token of an image."""
    index = torch.arange(num_tokens, device=num_columns.device)
    return torch.stack([index % num_columns, index // num_columns], dim=1)
