"""The output head: from the final hidden state to logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from culet.kernels.layouts import Matrix
from culet.kernels.linear import multiply_twin
from culet.kernels.product import multiply_logits
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Gpu


@dataclass(frozen=True, slots=True)
class Head:
    matrix: Matrix
    cap: float | None  # Logits are squashed into [-cap, cap].


def compute_logits_twin(hidden: Tensor, head: Head) -> Tensor:
    raw = multiply_twin(hidden, head.matrix)
    return raw if head.cap is None else head.cap * torch.tanh(raw / head.cap)


@checked
def compute_logits(gpu: Gpu | None, hidden: Tensor, head: Head, logits: Tensor) -> None:
    """Fills float32 `logits`."""
    if gpu is None:
        logits.copy_(compute_logits_twin(hidden, head))
    else:
        multiply_logits(gpu, hidden, head.matrix, head.cap, logits)
