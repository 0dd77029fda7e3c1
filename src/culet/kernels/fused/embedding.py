"""Token embeddings, and Gemma 4's per-layer embeddings."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from culet.kernels.batch import SOFT, TOKEN
from culet.kernels.fused.residual import rms_norm
from culet.kernels.gemm.spec import GemmOptions
from culet.kernels.lora.ops import expand
from culet.kernels.lora.spec import Lora, Update
from culet.kernels.quant.dequantize import format_constants, weight_arguments
from culet.kernels.quant.layouts import Matrix, fill_rows
from culet.kernels.quant.packed import Packed
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import NO_PDL, Gpu, Kernel

_WARPS = 8


@dataclass(frozen=True, slots=True)
class SoftTokens:
    """The embeddings that towers have made, for the rows that `SOFT` marks."""

    values: Tensor  # [at least tokens, width], row for row with the step.
    pad_id: int  # Whose per-layer embeddings they take.


def _per_layer_ids(rows: Tensor, soft: SoftTokens | None) -> Tensor:
    return rows[:, TOKEN] if soft is None else rows[:, TOKEN].masked_fill(rows[:, SOFT] != 0, soft.pad_id)


@dataclass(frozen=True, slots=True)
class GatheredTable:
    """A table that the device cannot reach. Before each step, the host copies the rows of its tokens to `staged`."""

    on_host: Matrix
    staged: Matrix
    rows: Tensor  # To look up in `staged`: the token of each is its own index.

    def gather(self, rows: Tensor, soft: SoftTokens | None) -> None:
        """Waits for the device, which alone knows the latest tokens."""
        ids, table = _per_layer_ids(rows.cpu(), soft), self.on_host
        found = table.rows(ids, rows.device) if isinstance(table, Packed) else table.rows(ids)
        fill_rows(self.staged, 0, found)


def embed_reference(rows: Tensor, table: Matrix, scale: float, dtype: torch.dtype, soft: SoftTokens | None) -> Tensor:
    found = (table.rows(rows[:, TOKEN]).dequantize(torch.float32) * scale).to(dtype)
    return found if soft is None else torch.where(rows[:, SOFT, None] != 0, soft.values[: len(rows)], found)


@checked
def embed(
    gpu: Gpu | None,
    rows: Tensor,
    table: Matrix,
    scale: float,
    dtype: torch.dtype,
    soft: SoftTokens | None = None,
    pdl: bool = NO_PDL,
) -> Tensor:
    """[tokens, width]. Without `pdl` its launch is a full barrier, behind which a step's rows and tables are final."""
    if gpu is None:
        return embed_reference(rows, table, scale, dtype, soft)
    width = table.shape[1]
    out = torch.empty(len(rows), width, dtype=dtype, device=rows.device)
    kernel = Kernel.of("embed", 512, **format_constants(gpu, table))
    arguments = weight_arguments(table) | {"soft_tokens": soft.values if soft else None}
    gpu.launch(kernel, (len(rows),), pdl, rows=rows, out=out, scale=scale, **arguments)
    return out


def adapt_embeddings(
    gpu: Gpu | None, embeddings: Tensor, rows: Tensor, soft: SoftTokens | None, lora: Lora, is_per_layer: bool = False
) -> None:
    """Adds a table's update in place. Its input is one-hot, so the shrink is a column of A."""
    ids = _per_layer_ids(rows, soft) if is_per_layer else rows[:, TOKEN]
    shrunk = lora.weights.a.transpose(1, 2)[lora.adapters.clamp(min=0), ids].float().contiguous()
    if soft and not is_per_layer:
        shrunk = shrunk.masked_fill(rows[:, SOFT, None] != 0, 0)
    expand(gpu, embeddings.flatten(1), GemmOptions(update=Update(lora, shrunk[None])))


def embed_per_layer_reference(
    rows: Tensor,
    table: Matrix,
    table_scale: float,
    projected: Tensor,
    projected_scale: float,
    norm: Tensor,
    eps: float,
    soft: SoftTokens | None,
) -> Tensor:
    shape = len(rows), -1, len(norm)
    looked_up = table.rows(_per_layer_ids(rows, soft)).dequantize(torch.float32).view(shape) * table_scale
    normed = rms_norm(projected.float().view(shape) * projected_scale, norm, eps)
    return ((looked_up + normed) * math.sqrt(0.5)).to(norm.dtype)


@checked
def embed_per_layer(
    gpu: Gpu | None,
    rows: Tensor,
    table: Matrix,
    table_scale: float,
    projected: Tensor,
    projected_scale: float,
    norm: Tensor,
    eps: float,
    soft: SoftTokens | None = None,
) -> Tensor:
    """[tokens, layers, width]: each token's row of `table` mixed with `projected`, its embedding's projection."""
    if gpu is None:
        return embed_per_layer_reference(rows, table, table_scale, projected, projected_scale, norm, eps, soft)
    width = len(norm)
    layers = table.shape[1] // width
    out = torch.empty(len(rows), layers, width, dtype=norm.dtype, device=rows.device)
    gpu.launch(
        Kernel.of("embed_per_layer", 32 * _WARPS, WIDTH=width, **format_constants(gpu, table)),
        (len(rows), -(-layers // _WARPS)),
        rows=rows,
        projected=projected,
        norm=norm,
        out=out,
        table_scale=table_scale,
        projected_scale=projected_scale,
        eps=eps,
        layers=layers,
        pad_id=soft.pad_id if soft else -1,
        **weight_arguments(table),
    )
    return out
