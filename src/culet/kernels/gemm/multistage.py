"""Launches multistage_gemm.cu: the GEMM for many rows on GPUs without wgmma or tcgen05, with no dequantized copy."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from culet.kernels.fused.activations import Activations
from culet.kernels.gemm.fp4 import round_to_fp4
from culet.kernels.gemm.multistage_tiles import MultistageTiles, choose_multistage_tiles, round_tokens
from culet.kernels.gemm.packed_tiles import Problem
from culet.kernels.gemm.spec import Epilogue, GemmOptions, Mma, fused_gemm_reference
from culet.kernels.quant.dequantize import format_constants, weight_arguments
from culet.kernels.quant.layouts import FP8_MAX, Fp8, Matrix
from culet.kernels.quant.packed import CELL_INPUTS, Packed
from culet.kernels.runtime.check import checked_with_fallback, has_failed
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel

_BAND_TILES = 16  # Of tokens. Their x stays in L2, or is at least read in step, while all the weights pass.
_INT8_GROUP = 32
_REFERENCE_TOKENS = 512  # At a time, so that the self-check fits in the memory that a step is given.

_Gemm = Callable[[Gpu | None, Activations, Matrix, GemmOptions, Tensor | None], Tensor]


def round_operand(x: Tensor, mma: Mma) -> Tensor:
    """The values that the tensor cores are given for x, in float32 unless they are x's own."""
    if mma == Mma.BF16:
        return x
    if mma == Mma.FP8:
        scales = x.float().abs().amax(dim=1, keepdim=True).clamp_min(1e-12) * (1 / FP8_MAX)
        return (x / scales).to(torch.float8_e4m3fn).float() * scales
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % _INT8_GROUP))
    if mma == Mma.FP4:
        return round_to_fp4(padded)[:, : x.shape[1]]
    groups = torch.unflatten(padded, 1, (-1, _INT8_GROUP))
    steps = groups.abs().amax(dim=2, keepdim=True).clamp_min(1e-30) * (1 / 127)
    return ((groups / steps).round() * steps).flatten(1)[:, : x.shape[1]]


def operand_arguments(gpu: Gpu, x: Activations, mma: Mma, rows: Tensor | None = None) -> dict[str, Argument]:
    """x as multistage.cuh reads it. Row-major FP8 weights take an `Fp8`, and packed weights bfloat16, rounded here.

    If `rows` lists some of x's, only those are rounded.
    """
    if isinstance(x, Fp8):
        return {"x": x.values, "token_scales": x.scales}
    x = x.contiguous()
    if mma == Mma.BF16:
        return {"x": x}
    (tokens, inputs), stages = x.shape, -(-x.shape[1] // (CELL_INPUTS * mma.stage_cells))
    out = x.new_empty(tokens, stages, mma.stage_bytes, dtype=torch.uint8)
    scales = x.new_empty(tokens, dtype=torch.float32)
    passes = -(-stages // 64)  # Four threads take a stage.
    kernel = Kernel.of("quantize_operand", 32 * -(-stages // (8 * passes)), MMA=mma, INPUTS=inputs)
    gpu.launch(kernel, (tokens if rows is None else rows.numel(),), x=x, rows=rows, out=out, token_scales=scales)
    return {"x": out, "token_scales": scales}


def multistage_kernel(
    gpu: Gpu, name: str, tiles: MultistageTiles, matrix: Matrix, options: GemmOptions, **constants: int
) -> Kernel:
    constants |= tiles.constants | options.constants | format_constants(gpu, matrix)
    stands_in = tiles.mma == Mma.FP4 and gpu.target.real_arch is not None
    return Kernel.of(name, 32 * tiles.warps, tiles.shared_bytes(matrix.format), FP4_STAND_IN=stands_in, **constants)


def failed_mmas(gpu: Gpu | None) -> set[Mma]:
    return {mma for mma, operation in MULTISTAGE_GEMMS.items() if has_failed(gpu, operation)}


def _operation(mma: Mma) -> _Gemm:
    """Each MMA type is an op of its own, so that one can fail the self-check and leave the others in use."""

    def operation(gpu: Gpu | None, x: Activations, matrix: Matrix, options: GemmOptions, out: Tensor | None) -> Tensor:
        return _reference(x, matrix, options, out, mma) if gpu is None else _launch(gpu, x, matrix, options, out, mma)

    operation.__name__ = f"{mma.name.lower()}_mma_gemm"
    return checked_with_fallback("a dequantizing GEMM" if mma == Mma.BF16 else "the bfloat16 GEMM")(operation)


MULTISTAGE_GEMMS = {mma: _operation(mma) for mma in Mma}


def _launch(gpu: Gpu, x: Activations, matrix: Matrix, options: GemmOptions, out: Tensor | None, mma: Mma) -> Tensor:
    assert isinstance(x, Fp8) == (mma == Mma.FP8 and not isinstance(matrix, Packed))
    (rows, inputs), halves, tokens = matrix.shape, 2 if options.epilogue == Epilogue.GATE_UP else 1, x.shape[0]
    problem = Problem(rows // halves, inputs, matrix.format, round_tokens(tokens), halves, options.may_split)
    tiles = choose_multistage_tiles(problem, mma, gpu.target)
    out, token_tiles = options.output(x, matrix, tiles.splits, out), -(-tokens // tiles.tokens)
    jobs = tiles.jobs(problem, tokens)
    sharing = min(tiles.sharing_blocks, jobs * tiles.trips(problem))  # Each needs a trip.
    # A whole wave is shared beside the last part of one, so that a tile has few sums to add up.
    whole_jobs = max(jobs // sharing - 1, 0) * sharing if sharing else jobs
    trips_each, trips_left = divmod((jobs - whole_jobs) * tiles.trips(problem), max(sharing, 1))
    gpu.launch(
        multistage_kernel(gpu, "multistage_gemm", tiles, matrix, options, STREAM_K=sharing > 0),
        (whole_jobs + sharing,),
        handed_sums=out.new_empty(sharing, 16 * tiles.strips, tiles.tokens, dtype=torch.float32),
        splits=tiles.splits,
        band_tiles=-(-token_tiles // -(-token_tiles // _BAND_TILES)),
        whole_jobs=whole_jobs,
        trips_each=trips_each,
        trips_left=trips_left,
        **operand_arguments(gpu, x, mma) | options.arguments(out) | weight_arguments(matrix),
    )
    return out


def _reference(x: Activations, matrix: Matrix, options: GemmOptions, out: Tensor | None, mma: Mma) -> Tensor:
    out = options.output(x, matrix, 1, out)
    for first in range(0, x.shape[0], _REFERENCE_TOKENS):
        some = slice(first, first + _REFERENCE_TOKENS)
        values = x.rows(some) if isinstance(x, Fp8) else round_operand(x[some], mma)
        factor = None if options.factor is None else options.factor[some]
        fused_gemm_reference(values, matrix, replace(options, factor=factor), out[0, some])
    return out
