"""Launches tma_gemm.cu: Hopper's GEMM for two FP8 or two bfloat16 operands."""

import functools

from torch import Tensor

from culet.kernels.fused.residual import Normed
from culet.kernels.gemm.prefetch import encode_prefetch
from culet.kernels.gemm.spec import Epilogue, GemmInput, GemmOptions, fused_gemm_reference
from culet.kernels.gemm.tma_tiles import Problem, Tiles, choose_tiles, round_tokens
from culet.kernels.lora.spec import Update, update_arguments
from culet.kernels.quant.layouts import Fp8, Matrix
from culet.kernels.runtime.check import checked_with_fallback
from culet.kernels.runtime.gpu import Gpu, Kernel, TensorMap


@checked_with_fallback("a dequantizing GEMM")
def tma_gemm(gpu: Gpu | None, x: GemmInput, matrix: Matrix, options: GemmOptions, out: Tensor | None) -> Tensor:
    if gpu is None:
        return fused_gemm_reference(x, matrix, options, out)
    assert not isinstance(x, Normed)
    values = x.values if isinstance(x, Fp8) else x
    sizes = matrix.shape[0], matrix.shape[1] * values.element_size(), round_tokens(len(values))
    problem = Problem(*sizes, options.epilogue, options.may_split, options.is_crowded, bool(options.update))
    tiles = choose_tiles(problem, gpu.target)
    out = options.output(x, matrix, tiles.splits, out)
    gpu.launch(
        _kernel(problem, tiles, isinstance(x, Fp8), options.activation == "gelu", *_update_sizes(options.update)),
        (gpu.target.num_sms // tiles.cluster * tiles.cluster,),
        weight=TensorMap.of(matrix.values, tiles.rows // problem.halves),
        x=TensorMap.of(values, tiles.tokens // tiles.cluster, tiles.depth),
        weight_scales=matrix.scales if isinstance(matrix, Fp8) else None,
        x_scales=x.scales if isinstance(x, Fp8) else None,
        prefetch=encode_prefetch(options.prefetch, gpu.target),
        **options.arguments(out) | update_arguments(options.update)[1],
    )
    return out


def _update_sizes(update: Update | None) -> tuple[int, int, int, int]:
    """The last four arguments of `_kernel`."""
    if update is None:
        return 0, 1, 0, 0
    weights = update.lora.weights
    return weights.rank, len(weights.parts), len(weights.a), len(update.shrunk)


@functools.cache
def _kernel(
    problem: Problem, tiles: Tiles, fp8: bool, gelu: bool, rank: int, parts: int, slots: int, shrunk_splits: int
) -> Kernel:
    # Ask for few registers beyond the accumulators, so that the next kernel's blocks can start alongside. If an even
    # share is too few, the producers become a whole warpgroup and give up all but 32 registers with setmaxnreg.
    groups = tiles.warpgroups
    needed = -(-tiles.rows // 16) * 8 + (32 if groups == 2 and problem.epilogue != Epilogue.GATE_FACTOR else 48)
    needed += 8 + -(-rank * parts // 32) * 8 if rank else 0  # The shrunk values wait in registers.
    even_share = 64 // (groups + 1) * 8
    taken = ((groups + 1) * even_share - 32) // groups // 8 * 8 if needed > even_share else 0
    return Kernel.of(
        "tma_gemm",
        128 * groups,
        tiles.shared_bytes,
        extra_threads=128 if taken else 64,
        ROW_BYTES=problem.row_bytes,
        FP8=fp8,
        EPILOGUE=problem.epilogue,
        GELU=gelu,
        TOKENS=tiles.tokens,
        ROWS=tiles.rows,
        SPLITS=tiles.splits,
        DEPTH=tiles.depth,
        STAGES=tiles.stages,
        IN_FLIGHT=min(tiles.in_flight, tiles.stages),
        CLUSTER=tiles.cluster,
        REGISTERS=min(needed, even_share),
        TAKEN_REGISTERS=taken,
        RANK=rank,
        PARTS=parts,
        SLOTS=slots,
        SHRUNK_SPLITS=shrunk_splits,
    )
