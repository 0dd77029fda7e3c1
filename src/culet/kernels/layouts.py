"""The forms that a weight matrix takes in memory. Kernels know these, and never a checkpoint's dialect.

Both are row-major [outputs, inputs], which our products and the library's can all read: there is one copy of a weight.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8_MAX = 448.0


@dataclass(frozen=True, slots=True)
class Dense:
    values: Tensor  # [outputs, inputs] bfloat16, or float32 on the CPU

    def widen(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)


@dataclass(frozen=True, slots=True)
class Fp8:
    values: Tensor  # [outputs, inputs] float8_e4m3fn
    scales: Tensor  # [outputs] float32

    def widen(self, dtype: torch.dtype) -> Tensor:
        return (self.values.float() * self.scales[:, None]).to(dtype)

    @staticmethod
    def quantize(matrix: Tensor) -> "Fp8":
        """Scales each row so that its largest entry becomes the largest FP8 value."""
        matrix = matrix.float()
        scales = matrix.abs().amax(dim=1).clamp_min(1e-12) / FP8_MAX
        return Fp8((matrix / scales[:, None]).to(torch.float8_e4m3fn), scales)


Matrix = Dense | Fp8
