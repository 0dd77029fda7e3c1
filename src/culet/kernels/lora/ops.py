"""Launches the two halves of a low-rank update. spec.py describes them."""

import torch
from torch import Tensor

from culet.kernels.fused.activations import Activations, output_arguments, row_threads
from culet.kernels.fused.residual import Normed, Residual, add_norm, input_arguments
from culet.kernels.gemm.spec import Epilogue, GemmOptions, epilogue_reference
from culet.kernels.lora.spec import RANK_UNIT, Lora, Update, shrink_reference, update_arguments
from culet.kernels.quant.layouts import Fp8
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel

MAX_FUSED_ROWS, MAX_FUSED_RANK = 8, 64  # Up to these, a GEMV does the expand.
MAX_FUSED_SLOTS = 32  # Up to this and that rank, the TMA GEMM expands too. Its producer has a lane for each.
_MAX_UNTILED_VALUES = 64 * 48  # Of a shrink. Past this, tokens must share their reads of A.
_TILE_ROWS = 16
_SPLIT_INPUTS = 1024
_PREFETCHING_BLOCKS = 128  # Along the rows. With more, most blocks start late and find their matrices in L2.


def shrink(gpu: Gpu | None, x: Activations, lora: Lora, quantize: bool = False) -> tuple[Activations, Update]:
    """x for the GEMM, which is FP8 if `quantize`, and the update."""
    quantize = quantize and isinstance(x, Tensor)
    x, shrunk = (shrink_rows if _has_few_rows(lora) else shrink_tiles)(gpu, x, lora, quantize)
    return x, Update(lora, shrunk)


def norm_and_shrink(
    gpu: Gpu | None, residual: Residual, norm: Tensor | None, lora: Lora, quantize: bool
) -> tuple[Activations, Update, Residual]:
    """`add_norm` and then `shrink`, which for few rows are one kernel."""
    if not _has_few_rows(lora):
        x, residual = add_norm(gpu, residual, norm, quantize)
        return *shrink(gpu, x, lora), residual
    x, shrunk = shrink_rows(gpu, normed := Normed.of(residual, norm), lora, quantize)
    return x, Update(lora, shrunk), Residual(normed.hidden, residual.eps)


def empty_update(lora: Lora | None) -> Update | None:
    """For the kernel that makes x to fill, if there are few enough rows for row_shrink.cuh."""
    if lora is None or not _has_few_rows(lora):
        return None
    a = lora.weights.a
    return Update(lora, a.new_empty(1, len(lora.adapters), a.shape[1], dtype=torch.float32))


def _has_few_rows(lora: Lora) -> bool:
    tokens = len(lora.adapters)
    return tokens <= MAX_FUSED_ROWS or tokens * max(lora.weights.a.shape[1], 3 * RANK_UNIT) <= _MAX_UNTILED_VALUES


@checked
def shrink_rows(gpu: Gpu | None, x: Activations | Normed, lora: Lora, quantize: bool) -> tuple[Activations, Tensor]:
    if gpu is None:
        x = x.reference() if isinstance(x, Normed) else x
        return Fp8.quantize(x) if quantize and isinstance(x, Tensor) else x, shrink_reference(_exact(x), lora)
    (a, b), tokens = (lora.weights.a, lora.weights.b), len(lora.adapters)
    _, width, inputs = a.shape
    constants, arguments = input_arguments(x.values if isinstance(x, Fp8) else x)
    arguments["x_scales"] = x.scales if isinstance(x, Fp8) else None
    constants |= {"NORMED": isinstance(x, Normed), "FP8_INPUT": isinstance(x, Fp8), "QUANTIZE": quantize}
    if isinstance(x, Normed):
        x, outputs = output_arguments(x.hidden, inputs, quantize)
    elif quantize and isinstance(x, Tensor):
        x, outputs = output_arguments(x, inputs, quantize)
    else:
        outputs = {}
    threads, shrunk = row_threads(inputs), torch.empty(1, tokens, width, dtype=torch.float32, device=a.device)
    # As few rows to a block as leave about one block for each SM, but no more than its registers hold.
    most_rows = 8 if inputs <= 8 * threads else 4 if inputs <= 24 * threads else 2
    rows = min(2 if tokens <= 4 else 4 if tokens <= 16 else 8, most_rows)
    gpu.launch(
        Kernel.of("shrink_rows", threads, INPUTS=inputs, SHRUNK_WIDTH=width, ROWS=rows, **constants),
        (gpu.target.whole_waves(tokens * width // rows),),
        lora.is_settled,
        adapters=lora.adapters,
        a=a,
        b=b,
        shrunk=shrunk,
        tokens=tokens,
        prefetched_bytes=b[0].nbytes if tokens <= MAX_FUSED_ROWS and lora.is_settled else 0,
        **arguments | outputs,
    )
    return x, shrunk


@checked
def shrink_tiles(gpu: Gpu | None, x: Activations, lora: Lora, quantize: bool) -> tuple[Activations, Tensor]:
    if gpu is None:
        return shrink_rows(None, x, lora, quantize)
    (_, width, inputs), tokens = (a := lora.weights.a).shape, x.shape[0]
    shrunk = torch.empty(-(-inputs // _SPLIT_INPUTS), tokens, width, dtype=torch.float32, device=a.device)
    (columns, rows), tiles = _row_tiles(lora, len(shrunk) * width // RANK_UNIT, 2 * gpu.target.num_sms)
    rounded, outputs = output_arguments(x, inputs, True) if quantize and isinstance(x, Tensor) else (x, {})
    sizes = {"INPUTS": inputs, "SHRUNK_WIDTH": width, "SPLIT_INPUTS": _SPLIT_INPUTS}
    gpu.launch(
        Kernel.of("shrink_tiles", 256, 8192, FP8_INPUT=isinstance(x, Fp8), QUANTIZE=quantize, **sizes),
        (columns, rows + quantize * -(-tokens // columns)),
        lora.is_settled,
        x=x.values if isinstance(x, Fp8) else x,
        x_scales=x.scales if isinstance(x, Fp8) else None,
        adapters=lora.adapters,
        a=a,
        shrunk=shrunk,
        tokens=tokens,
        shrinking_rows=rows,
        **tiles | outputs,
    )
    return rounded, shrunk


def expand(gpu: Gpu | None, sums: Tensor, options: GemmOptions) -> Tensor:
    """Adds the update to a GEMM's [tokens, outputs], and applies the epilogue. Without an activation it is in place."""
    finished = expand_sums(gpu, sums, options)
    return finished if options.activation or finished is sums else sums.copy_(finished)


@checked
def expand_sums(gpu: Gpu | None, sums: Tensor, options: GemmOptions) -> Tensor:
    """The reference is never in place, since the self-check could undo its writes only in a sample of the rows."""
    if gpu is None:
        return epilogue_reference(sums.float(), options).to(sums.dtype)
    (tokens, outputs), halves, update = sums.shape, 2 if options.epilogue == Epilogue.GATE_UP else 1, options.update
    assert update
    out = sums.new_empty(tokens, outputs // halves) if options.activation else sums
    assert halves == 2 or all(start % 64 == 0 for start in update.lora.weights.starts), "a warp is within one part"
    (constants, arguments), block_outputs = update_arguments(update), 256 // halves
    kernel = Kernel.of(
        "expand",
        128,
        BLOCK_OUTPUTS=block_outputs,
        SPLITS=len(update.shrunk),
        ALIGNED=out.shape[1] % 8 == 0 and sums.stride(0) % 8 == 0,
        PREFETCHING_BLOCKS=_PREFETCHING_BLOCKS,
        **options.constants | constants,
    )
    grid, tiles = _row_tiles(update.lora, -(-out.shape[1] // block_outputs), 4 * gpu.target.num_sms)
    gpu.launch(kernel, grid, sums=sums, sums_stride=sums.stride(0), **options.arguments(out[None]) | arguments | tiles)
    return out


def gather_pairs(
    gpu: Gpu, x: Tensor, adapters: Tensor, num_places: int, tile_tokens: int, num_held: int, **lists: Tensor
) -> tuple[Tensor, Tensor]:
    """For each place in the experts' lists, its token's row of x and the index of its adapter's expert."""
    (tokens, width), chosen = x.shape, lists["places"].shape[1]
    out, out_adapters = x.new_empty(num_places, width), adapters.new_empty(num_places)
    kernel = Kernel.of("gather_pairs", 256, INPUTS=width, TOKENS=tile_tokens, CHOSEN=chosen, HELD=num_held)
    gpu.launch(
        kernel, (num_places // 8,), x=x, adapters=adapters, out=out, out_adapters=out_adapters, tokens=tokens, **lists
    )
    return out, out_adapters


def _row_tiles(lora: Lora, width: int, wave: int) -> tuple[tuple[int, int], dict[str, Argument]]:
    """The grid, which is `width` blocks wide, and the arguments for row_tile.cuh.

    The mixed tiles take at most one `wave` of blocks, so that all can prefetch while the kernel before still runs.
    """
    tokens = len(lora.adapters)
    tiles, mixed_tiles = -(-tokens // _TILE_ROWS), -(-min(lora.mixed_rows, tokens) // _TILE_ROWS)
    ways = min(len(lora.weights.a) + 1, tokens, _TILE_ROWS, max(wave // (width * max(mixed_tiles, 1)), 1))
    return (width, tiles + mixed_tiles * (ways - 1)), {"mixed_tiles": mixed_tiles, "ways": ways}


def _exact(x: Activations) -> Tensor:
    return x.dequantize(torch.float32) if isinstance(x, Fp8) else x
