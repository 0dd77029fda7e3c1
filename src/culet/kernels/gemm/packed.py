"""Launches packed_gemv.cu and packed_gemm.cu, which dequantize packed weights in registers."""

from torch import Tensor

from culet.kernels.fused.residual import Normed, input_arguments
from culet.kernels.gemm.packed_tiles import (
    GEMM_PRODUCERS,
    MAX_SPLIT_TOKENS,
    Problem,
    choose_gemm_tiles,
    choose_gemv_tiles,
    crowded_bytes,
    stages_in_flight,
)
from culet.kernels.gemm.prefetch import encode_page_prefetch, encode_prefetch
from culet.kernels.gemm.spec import Epilogue, GemmInput, GemmOptions, fused_gemm_reference
from culet.kernels.gemm.tma_tiles import TOKEN_SIZES
from culet.kernels.lora.spec import update_arguments
from culet.kernels.quant.dequantize import format_constants, weight_arguments
from culet.kernels.quant.layouts import Fp8, Matrix
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Gpu, Kernel, TensorMap
from culet.pages.geometry import PAGE_TOKENS

_TOKEN_SIZES = sorted((1, 2, 4, 8, 96, *TOKEN_SIZES))  # With tiles of their own.
_BAND_TOKENS = 2048  # Their x stays in L2 while all the weights pass.


@checked
def packed_gemv(gpu: Gpu | None, x: GemmInput, matrix: Matrix, options: GemmOptions, out: Tensor | None) -> Tensor:
    if gpu is None:
        return fused_gemm_reference(x, matrix, options, out)
    assert not isinstance(x, Fp8)
    problem, (constants, arguments) = _problem(x, matrix, options), input_arguments(x)
    tiles, (rank, update) = choose_gemv_tiles(problem, gpu.target), update_arguments(options.update)
    out = options.output(x, matrix, tiles.splits, out)
    kernel = Kernel.of(
        "packed_gemv",
        32 * tiles.warps,
        tiles.shared_bytes(matrix.format, problem.tokens, problem.tokens),
        extra_threads=tiles.producers,
        TOKENS=problem.tokens,
        NORMED=isinstance(x, Normed),
        **tiles.constants | options.constants | format_constants(gpu, matrix) | constants | rank,
    )
    gpu.launch(
        kernel,
        (gpu.target.whole_waves(tiles.row_blocks * tiles.splits),),
        row_blocks=tiles.row_blocks,
        in_flight=tiles.in_flight,
        late_trigger=options.triggers_late,
        prefetch=encode_prefetch(options.prefetch, gpu.target),
        **options.arguments(out) | weight_arguments(matrix) | arguments | update,
    )
    return out


@checked
def packed_gemm(gpu: Gpu | None, x: GemmInput, matrix: Matrix, options: GemmOptions, out: Tensor | None) -> Tensor:
    if gpu is None:
        return fused_gemm_reference(x, matrix, options, out)
    assert isinstance(x, Tensor)
    problem = _problem(x, matrix, options)._replace(is_crowded=options.is_crowded)
    tiles = choose_gemm_tiles(problem, gpu.target)
    out = options.output(x, matrix, tiles.splits, out)
    constants = tiles.constants | options.constants | format_constants(gpu, matrix) | {"PAGE_TOKENS": PAGE_TOKENS}
    shared_bytes = max(tiles.shared_bytes(matrix.format), crowded_bytes(gpu.target) if options.is_crowded else 0)
    kernel = Kernel.of("packed_gemm", 32 * tiles.warps, shared_bytes, GEMM_PRODUCERS, **constants)
    blocks = gpu.target.num_sms
    if tiles.sharers > 1:  # Such a block can take only one job, and a head may have more tokens than any tiles are for.
        blocks = max(blocks, tiles.num_jobs(problem._replace(tokens=len(x))))
    gpu.launch(
        kernel,
        (blocks, -(-len(x) // _BAND_TOKENS)),
        x=x,
        x_map=TensorMap.of(x, tiles.tokens, tiles.x_cells) if tiles.x_by_tma else None,
        stages=tiles.stages,
        x_stages=tiles.x_stages,
        splits=tiles.splits,
        band_tokens=_BAND_TOKENS,
        slices=problem.num_slices(tiles.splits),
        in_flight=stages_in_flight(tiles.strips * matrix.format.block_bytes),
        prefetch=encode_prefetch(options.prefetch, gpu.target),
        pages=encode_page_prefetch(options.prefetch, blocks * GEMM_PRODUCERS // 2),
        **options.arguments(out) | weight_arguments(matrix),
    )
    return out


def _problem(x: GemmInput, matrix: Matrix, options: GemmOptions) -> Problem:
    (rows, inputs), halves = matrix.shape, 2 if options.epilogue == Epilogue.GATE_UP else 1
    size = next((size for size in _TOKEN_SIZES if size >= x.shape[0]), _TOKEN_SIZES[-1])
    return Problem(rows // halves, inputs, matrix.format, size, halves, options.may_split and size <= MAX_SPLIT_TOKENS)
