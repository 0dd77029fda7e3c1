"""Launches skinny_gemm.cu: the GEMM for few rows and row-major weights."""

import torch
from torch import Tensor

from culet.kernels.fused.residual import Normed, input_arguments
from culet.kernels.gemm.prefetch import encode_prefetch
from culet.kernels.gemm.skinny_tiles import Problem, Tiles, choose_tiles
from culet.kernels.gemm.spec import GemmInput, GemmOptions, fused_gemm_reference
from culet.kernels.lora.spec import Lora, Update, update_arguments
from culet.kernels.quant.dequantize import weight_arguments
from culet.kernels.quant.layouts import Fp8, Matrix
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Gpu, Kernel

_TOKEN_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)  # With builds of their own. A head may have more rows.
_SHRINKERS, _MAX_CONSUMERS = 128, 512  # Threads, for lora/block_update.cuh.


@checked
def skinny_gemm(gpu: Gpu | None, x: GemmInput, matrix: Matrix, options: GemmOptions, out: Tensor | None) -> Tensor:
    if gpu is None:
        return fused_gemm_reference(x, matrix, options, out)
    assert not isinstance(x, Fp8)
    problem, lora = _problem(x.shape[0], isinstance(x, Normed), matrix, options), options.lora
    tiles, (constants, arguments) = choose_tiles(problem, gpu.target), input_arguments(x)
    rank, update = update_arguments(Update(lora, torch.empty(0)) if lora else options.update)
    shrinkers = _SHRINKERS if lora else 0
    out = options.output(x, matrix, tiles.splits, out)
    kernel = Kernel.of(
        "skinny_gemm",
        tiles.threads,
        _shared_bytes(problem, tiles, lora),
        extra_threads=32 * tiles.producer_warps + shrinkers,
        FP8=problem.is_fp8,
        INPUTS=problem.inputs,
        TOKENS=tiles.tokens,
        NORMED=problem.normed,
        ROWS=tiles.rows,
        WARPS_K=tiles.warps_k,
        SLICE_BYTES=tiles.slice_bytes,
        STAGES=tiles.stages,
        SPLITS=tiles.splits,
        PASS_ROWS=tiles.pass_rows,
        GEMV=tiles.is_gemv,
        BULK=tiles.bulk,
        WGMMA=tiles.wgmma,
        SHRINKERS=shrinkers,
        SHRUNK_WIDTH=lora.weights.a.shape[1] if lora else 0,
        **options.constants | constants | rank,
    )
    blocks = -(-x.shape[0] // tiles.tokens) * -(-problem.weight_rows // tiles.rows) * tiles.splits
    gpu.launch(
        kernel,
        (gpu.target.whole_waves(blocks),),
        a=lora.weights.a if lora else None,
        in_flight=tiles.in_flight,
        late_trigger=tiles.late_trigger or options.triggers_late,
        prefetch=encode_prefetch(options.prefetch, gpu.target),
        **options.arguments(out) | weight_arguments(matrix) | arguments | update,
    )
    return out


def hides_shrink(gpu: Gpu, is_normed: bool, matrix: Matrix, options: GemmOptions, lora: Lora) -> bool:
    """Whether it can take `options.lora`. Each block reads A, so it needs twice as many bytes of weights."""
    if len(lora.adapters) > 1:
        return False
    problem = _problem(1, is_normed, matrix, options)
    tiles, a = choose_tiles(problem, gpu.target), lora.weights.a
    fits = tiles.threads <= _MAX_CONSUMERS and _shared_bytes(problem, tiles, lora) <= gpu.target.dynamic_shared_bytes
    return fits and lora.is_settled and 2 * a[0].nbytes <= tiles.rows * problem.row_bytes


def _problem(tokens: int, is_normed: bool, matrix: Matrix, options: GemmOptions) -> Problem:
    size = next((size for size in _TOKEN_SIZES if size >= tokens), _TOKEN_SIZES[-1])
    return Problem(*matrix.shape, isinstance(matrix, Fp8), size, options.epilogue, is_normed, options.may_split)


def _shared_bytes(problem: Problem, tiles: Tiles, lora: Lora | None) -> int:
    """With `struct BlockUpdate`."""
    return tiles.shared_bytes(problem) + (-(-(lora.weights.a.shape[1] + tiles.rows + 6) // 4) * 16 if lora else 0)
