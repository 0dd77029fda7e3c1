"""The output head: from the final hidden state to logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from culet.kernels import product, warpgroup_product
from culet.kernels.layouts import Dense, Matrix
from culet.kernels.linear import is_unwidened, multiply_twin
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Gpu

_MIN_UNWIDENED_ROWS = 65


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
    matrix, tokens = head.matrix, len(hidden)
    if gpu is None:
        logits.copy_(compute_logits_twin(hidden, head))
    elif tokens >= _MIN_UNWIDENED_ROWS and is_unwidened(matrix, tokens, gpu) and isinstance(matrix, Dense):
        warpgroup_product.multiply_logits(gpu, hidden, matrix, head.cap, logits)
    else:
        product.multiply_logits(gpu, hidden, matrix, head.cap, logits)
