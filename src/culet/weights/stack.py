"""Fused matrices, allocated once and filled a part at a time, so that no part is held twice."""

from collections.abc import Mapping

import torch
from torch import Tensor

from culet.errors import CheckpointError
from culet.kernels.layouts import Dense, Fp8, Matrix

_QUANTIZE_ELEMENTS = 1 << 25  # At a time: quantising works on float32 copies.


def empty_stack(
    parts: Mapping[str, int], inputs: int, fp8_parts: set[str], device: torch.device, dtype: torch.dtype
) -> tuple[Matrix, dict[str, Matrix]]:
    """The stack of `parts`, and a view of each one's rows in it."""
    sizes = list(parts.values())
    if not fp8_parts:
        values = torch.empty(sum(sizes), inputs, dtype=dtype, device=device)
        return Dense(values), dict(zip(parts, map(Dense, torch.split(values, sizes)), strict=True))
    if dense_parts := parts.keys() - fp8_parts:
        raise CheckpointError(
            f"{min(fp8_parts)} is FP8 but {min(dense_parts)} is not, and Culet runs them as one matrix; "
            "pass --quantization fp8 to quantise both."
        )
    values = torch.empty(sum(sizes), inputs, dtype=torch.float8_e4m3fn, device=device)
    scales = torch.empty(sum(sizes), dtype=torch.float32, device=device)
    views = map(Fp8, torch.split(values, sizes), torch.split(scales, sizes))
    return Fp8(values, scales), dict(zip(parts, views, strict=True))


def quantize_into(target: Fp8, matrix: Tensor) -> None:
    num_rows = max(_QUANTIZE_ELEMENTS // matrix.shape[1], 1)
    for start in range(0, len(matrix), num_rows):
        rows = slice(start, start + num_rows)
        quantized = Fp8.quantize(matrix[rows])
        target.values[rows].copy_(quantized.values)
        target.scales[rows].copy_(quantized.scales)
