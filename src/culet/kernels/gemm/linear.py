"""The linear layers of a model, with the norms and activations that fuse into them."""

from dataclasses import replace

import torch
from torch import Tensor

from culet.config.model import Activation
from culet.kernels.fused.activations import Activations, gate, quantize_rows
from culet.kernels.fused.residual import Normed, Residual, add_norm
from culet.kernels.gemm.dispatch import MAX_GEMV_ROWS, GemmKernel, GemmPlan, choose_gemm
from culet.kernels.gemm.fp4 import fp4_gemm
from culet.kernels.gemm.multistage import MULTISTAGE_GEMMS, failed_mmas
from culet.kernels.gemm.packed import packed_gemm, packed_gemv
from culet.kernels.gemm.prefetch import Prefetch, PrefetchRange
from culet.kernels.gemm.skinny import hides_shrink, skinny_gemm
from culet.kernels.gemm.spec import GemmInput, GemmOptions, Mma, fused_gemm_reference, gemm_reference
from culet.kernels.gemm.tma import tma_gemm
from culet.kernels.lora.ops import MAX_FUSED_RANK, MAX_FUSED_ROWS, MAX_FUSED_SLOTS, expand, norm_and_shrink, shrink
from culet.kernels.lora.spec import Lora
from culet.kernels.quant.dequantize import dequantize
from culet.kernels.quant.layouts import Dense, Fp8, Matrix, Stack, Unfused
from culet.kernels.quant.packed import STRIP_ROWS, Packed
from culet.kernels.runtime.check import CheckedGpu, checked, has_failed
from culet.kernels.runtime.gpu import Gpu

_PLAIN = GemmOptions()
_PIECE_WEIGHTS, _PIECE_ROWS = 1 << 24, 128  # 32 MB, in whole tiles. That fits where other layers have activations.
_FUSED_KERNELS = {
    GemmKernel.PACKED_GEMV: packed_gemv,
    GemmKernel.PACKED_GEMM: packed_gemm,
    GemmKernel.SKINNY: skinny_gemm,
}


def plan_gemm(gpu: Gpu, matrix: Matrix, tokens: int, options: GemmOptions = _PLAIN) -> GemmPlan:
    """`choose_gemm`, less the kernels that failed their check. cuBLAS may refuse FP4, so that needs a check."""
    excluded: set[GemmKernel | Mma] = {*failed_mmas(gpu)}
    if has_failed(gpu, tma_gemm):
        excluded.add(GemmKernel.TMA)
    if has_failed(gpu, fp4_gemm) or not isinstance(gpu, CheckedGpu):
        excluded.add(GemmKernel.FP4)
    plan = choose_gemm(matrix.format, tokens, *matrix.shape, gpu.target, options.is_head, excluded, options.may_split)
    return plan._replace(fuses_norm=False) if matrix.format.is_reordered else plan  # x is gathered after its norm.


def takes_fp8(gpu: Gpu | None, stack: Stack, tokens: int) -> bool:
    """Whether the GEMM wants FP8 activations, to which the kernel that makes them can round at no cost."""
    return gpu is not None and not isinstance(stack, Unfused) and plan_gemm(gpu, stack, tokens).takes_fp8


def gemm(
    gpu: Gpu | None, x: GemmInput, matrix: Matrix, options: GemmOptions = _PLAIN, out: Tensor | None = None
) -> Tensor:
    """`epilogue(x @ matrix^T)` as [splits, tokens, outputs]. There is one split unless the options allow more."""
    if isinstance(matrix, Packed) and matrix.order is not None:
        assert isinstance(x, Tensor)
        x, matrix = x.index_select(1, matrix.order), replace(matrix, order=None)
    if gpu is None:
        return fused_gemm_reference(x, matrix, options, out)
    plan = plan_gemm(gpu, matrix, x.shape[0], options)
    if options.update and not _fuses_update(plan, x.shape[0], options):
        sums = gemm(gpu, x, matrix, replace(options, activation=None, factor=None, logit_cap=None, update=None), out)
        finished = expand(gpu, sums[0], options)
        return finished[None] if options.activation else sums
    x = quantize_rows(gpu, x) if plan.takes_fp8 and isinstance(x, Tensor) else x
    # An x in FP8 may outlive the check that fails the GEMM that it was made for.
    if plan.kernel == GemmKernel.TMA or (isinstance(x, Fp8) and gpu.target.has_wgmma):
        return tma_gemm(gpu, x, matrix, options, out)
    if plan.kernel == GemmKernel.MULTISTAGE or isinstance(x, Fp8):
        assert not isinstance(x, Normed)
        return MULTISTAGE_GEMMS[Mma.FP8 if isinstance(x, Fp8) else plan.mma](gpu, x, matrix, options, out)
    if kernel := _FUSED_KERNELS.get(plan.kernel):
        return kernel(gpu, x, matrix, options, out)
    assert isinstance(x, Tensor)
    sums = fp4_gemm(gpu, x, matrix) if plan.kernel == GemmKernel.FP4 else cublas_gemm(gpu, x, matrix, out)
    if out is not None and sums is not out:
        sums = out.copy_(sums)
    return _activate(gpu, sums, options)[None]


def adapted_gemm(
    gpu: Gpu | None,
    x: Activations,
    matrix: Matrix,
    lora: Lora | None,
    options: GemmOptions = _PLAIN,
    out: Tensor | None = None,
) -> Tensor:
    """`gemm`, with each row's adapter if there is a `lora`."""
    if lora and isinstance(x, Tensor) and _fuses_lora(gpu, False, matrix, options, lora):
        options = replace(options, lora=lora)
    elif lora:
        x, update = shrink(gpu, x, lora, not options.is_head and takes_fp8(gpu, matrix, x.shape[0]))
        options = replace(options, update=update)
    return gemm(gpu, x, matrix, options, out)


def linear(gpu: Gpu | None, x: Tensor, matrix: Matrix, lora: Lora | None = None) -> Tensor:
    return adapted_gemm(gpu, x, matrix, lora)[0]


def linear_sums(
    gpu: Gpu | None, x: Activations, matrix: Matrix, prefetch: Prefetch = (), lora: Lora | None = None
) -> Tensor:
    """`x @ matrix^T` as partial sums, [splits, tokens, outputs], to be added to a `Residual`."""
    return adapted_gemm(gpu, x, matrix, lora, GemmOptions(may_split=True, prefetch=prefetch))


def normed_linear(
    gpu: Gpu | None,
    residual: Residual,
    norm: Tensor | None,
    stack: Stack,
    options: GemmOptions = _PLAIN,
    lora: Lora | None = None,
) -> tuple[Tensor, Residual]:
    """`epilogue(norm(residual) @ stack^T)`, and the residual with its branch added."""
    tokens, parts = len(residual.hidden), stack.parts if isinstance(stack, Unfused) else (stack,)
    x: GemmInput
    if lora and _fuses_lora(gpu, True, stack, options, lora):
        options, lora = replace(options, lora=lora), None
    if lora:
        x, update, residual = norm_and_shrink(gpu, residual, norm, lora, takes_fp8(gpu, stack, tokens))
        options = replace(options, update=update)
    elif gpu is not None and all(plan_gemm(gpu, part, tokens).fuses_norm for part in parts):
        x = Normed.of(residual, norm)
        residual = Residual(x.hidden, residual.eps)
    else:
        x, residual = add_norm(gpu, residual, norm, takes_fp8(gpu, stack, tokens))
    if not isinstance(stack, Unfused):
        return gemm(gpu, x, stack, options)[0], residual
    widths = [part.shape[0] for part in parts]
    out = residual.hidden.new_empty(tokens, sum(widths))
    prefetches = [*((PrefetchRange(part, 0, 100_000),) for part in parts[1:]), options.prefetch]
    for part, prefetch, columns in zip(parts, prefetches, torch.split(out, widths, dim=1), strict=True):
        gemm(gpu, x, part, GemmOptions(prefetch=prefetch), columns)
    return (expand if lora else _activate)(gpu, out, options), residual


def gated_mlp(
    gpu: Gpu | None,
    residual: Residual,
    norm: Tensor | None,
    first: Stack,
    second: Matrix,
    activation: Activation,
    factor: Tensor | None = None,
    prefetches: tuple[Prefetch, Prefetch] = ((), ()),
    loras: tuple[Lora | None, Lora | None] = (None, None),
) -> tuple[Tensor, Residual]:
    """Partial sums of `second(activation(first(norm(residual))) * factor)`, and the residual with its branch added.

    Without a factor, `first` is a gate stacked on an up projection, which gives the factor.
    With few rows and no other plan, it then prefetches `second`.
    """
    options = GemmOptions(activation=activation, factor=factor, prefetch=prefetches[0])
    if factor is None and len(residual.hidden) <= MAX_GEMV_ROWS:
        options = replace(options, prefetch=options.prefetch or (PrefetchRange(second),))
    x, residual = normed_linear(gpu, residual, norm, first, options, loras[0])
    return linear_sums(gpu, x, second, prefetches[1], loras[1]), residual


@checked
def cublas_gemm(gpu: Gpu | None, x: Tensor, matrix: Matrix, out: Tensor | None) -> Tensor:
    if gpu is None:
        return gemm_reference(x, matrix).to(x.dtype)
    if isinstance(matrix, Dense) or not gpu.target.has_only_mma_sync:
        return torch.mm(x, dequantize(gpu, matrix).T, out=out)
    # The multistage GEMM has failed its check, and the memory plan has no room for a whole copy.
    outputs, inputs = matrix.shape
    out = x.new_empty(len(x), outputs) if out is None else out
    step = max(_PIECE_WEIGHTS // inputs // _PIECE_ROWS, 1) * _PIECE_ROWS
    stored_rows = STRIP_ROWS if isinstance(matrix, Packed) else 1  # In a row of its values.
    for first in range(0, outputs, step):
        values = matrix.values[first // stored_rows : (first + step) // stored_rows]
        piece = replace(matrix, values=values, scales=matrix.scales[first : first + step])
        torch.mm(x, dequantize(gpu, piece).T, out=out[:, first : first + step])
    return out


def _fuses_lora(gpu: Gpu | None, is_normed: bool, stack: Stack, options: GemmOptions, lora: Lora) -> bool:
    """Whether the GEMM does both halves of the update."""
    if gpu is None or isinstance(stack, Unfused) or options.is_head:
        return False
    is_skinny = plan_gemm(gpu, stack, len(lora.adapters), options).kernel == GemmKernel.SKINNY
    return is_skinny and hides_shrink(gpu, is_normed, stack, options, lora)


def _fuses_update(plan: GemmPlan, tokens: int, options: GemmOptions) -> bool:
    assert options.update
    weights = options.update.lora.weights
    is_gemv = plan.kernel in (GemmKernel.SKINNY, GemmKernel.PACKED_GEMV) and tokens <= MAX_FUSED_ROWS
    is_tma = plan.kernel == GemmKernel.TMA and len(weights.a) <= MAX_FUSED_SLOTS
    return (is_gemv or is_tma) and weights.rank <= MAX_FUSED_RANK and not options.is_head


def _activate(gpu: Gpu | None, sums: Tensor, options: GemmOptions) -> Tensor:
    """The epilogue as a kernel of its own."""
    if options.activation is None:
        return sums
    x, factor = sums.chunk(2, dim=1) if options.factor is None else (sums, options.factor)
    return gate(gpu, x, factor, options.activation)
