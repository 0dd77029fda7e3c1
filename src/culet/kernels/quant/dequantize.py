"""Hands a matrix of any layout to a kernel that includes packed.cuh."""

import functools
import itertools

import torch
from torch import Tensor

from culet.kernels.quant.codebooks import codebook
from culet.kernels.quant.layouts import Dense, Matrix
from culet.kernels.quant.packed import CELL_INPUTS, SCALE_DTYPES, STRIP_ROWS, Format, Packed
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel, Words

_WARPS = 4
_SCALE_TYPES = (None, *SCALE_DTYPES, "exponent", "nibble", "odd nibble")  # As `ScaleType` in packed.cuh.


def format_constants(gpu: Gpu, matrix: Matrix) -> dict[str, int]:
    of_matrix = {"PACKED": isinstance(matrix, Packed), "INPUTS": matrix.shape[1]}
    return of_matrix | _constants_of(matrix.format) | {"BULK": gpu.target.has_bulk_copies}


@functools.cache
def _constants_of(form: Format) -> dict[str, int]:
    minimums_at, factors_at, header_bytes = itertools.accumulate(form.header_sizes)
    scale_type, minimum_type = (
        ("odd nibble" if part.is_odd else "nibble") if part.dtype and part.in_nibbles else part.dtype
        for part in form.header[:2]
    )
    entries = b""
    if form.code.codebook_entries:  # Doubled, so that they are whole.
        entries = (2 * codebook(form.code.name, torch.device("cpu"))).to(torch.uint8).numpy().tobytes()
    return {
        "CODE": form.code,
        "CODE_BITS": form.code.bits,
        "CODEBOOK": Words(entries),
        "GROUP": form.group,
        "ZERO": form.zero,
        "SCALE_TYPE": _SCALE_TYPES.index("exponent" if scale_type == torch.uint8 else scale_type),
        "MINIMUM_TYPE": _SCALE_TYPES.index(minimum_type),
        "FACTORS": form.has_factors,
        "BLOCK_INPUTS": form.block_inputs,
        "MINIMUMS_AT": minimums_at,
        "FACTORS_AT": factors_at,
        "HEADER_BYTES": header_bytes,
    }


def weight_arguments(matrix: Matrix) -> dict[str, Argument]:
    assert not isinstance(matrix, Packed) or matrix.order is None, "no kernel gathers its inputs"
    return {"weight": matrix.values, "weight_scales": None if isinstance(matrix, Dense) else matrix.scales}


def dequantize(gpu: Gpu, matrix: Matrix) -> Tensor:
    """The matrix in row-major bfloat16. Unless that is its layout, the result is scratch that lives for one GEMM."""
    if isinstance(matrix, Dense):
        return matrix.values
    outputs, inputs = matrix.shape
    out = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=matrix.values.device)
    kernel = Kernel.of("dequantize", 32 * _WARPS, **format_constants(gpu, matrix))
    grid = -(-inputs // (CELL_INPUTS * _WARPS)), -(-outputs // STRIP_ROWS)
    gpu.launch(kernel, grid, out=out, outputs=outputs, **weight_arguments(matrix))
    return out
