"""Token embeddings, and Gemma 4's per-layer embeddings."""

import torch
from torch import Tensor

from culet.kernels.batch import TOKEN
from culet.kernels.residual import rms_norm
from culet.kernels.runtime.gpu import Gpu, Kernel

_WARPS = 8


def embed_twin(rows: Tensor, table: Tensor, scale: float) -> Tensor:
    return (table[rows[:, TOKEN]].float() * scale).to(table.dtype)


def embed(gpu: Gpu | None, rows: Tensor, table: Tensor, scale: float) -> Tensor:
    """[tokens, width]. It must be the first kernel after `begin_step`: see embed.cu."""
    if gpu is None:
        return embed_twin(rows, table, scale)
    width = table.shape[1]
    out = torch.empty(len(rows), width, dtype=table.dtype, device=table.device)
    gpu.launch(Kernel.of("embed", 512), (len(rows),), rows=rows, table=table, out=out, scale=scale, width=width)
    return out


def embed_per_layer_twin(
    rows: Tensor, table: Tensor, table_scale: float, projected: Tensor, projected_scale: float, norm: Tensor, eps: float
) -> Tensor:
    shape = len(rows), -1, len(norm)
    looked_up = table[rows[:, TOKEN]].float().view(shape) * table_scale
    normed = rms_norm(projected.float().view(shape) * projected_scale, norm, eps)
    return ((looked_up + normed) * 0.5**0.5).to(table.dtype)


def embed_per_layer(
    gpu: Gpu | None,
    rows: Tensor,
    table: Tensor,
    table_scale: float,
    projected: Tensor,
    projected_scale: float,
    norm: Tensor,
    eps: float,
) -> Tensor:
    """[tokens, layers, width]: each token's row of `table` mixed with `projected`, its embedding's projection."""
    if gpu is None:
        return embed_per_layer_twin(rows, table, table_scale, projected, projected_scale, norm, eps)
    width = len(norm)
    layers = table.shape[1] // width
    out = torch.empty(len(rows), layers, width, dtype=table.dtype, device=table.device)
    gpu.launch(
        Kernel.of("embed_per_layer", 32 * _WARPS, WIDTH=width),
        (len(rows), -(-layers // _WARPS)),
        rows=rows,
        table=table,
        projected=projected,
        norm=norm,
        out=out,
        table_scale=table_scale,
        projected_scale=projected_scale,
        eps=eps,
        layers=layers,
    )
    return out
