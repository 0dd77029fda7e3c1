"""The per-layer embedding block, which ends each layer of E2B and E4B."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from culet.config.model import Activation
from culet.kernels.fused.activations import Activations, output_arguments
from culet.kernels.fused.residual import Residual, add_norm
from culet.kernels.gemm.dispatch import MAX_NORMED_ROWS
from culet.kernels.gemm.linear import adapted_gemm, gated_mlp, normed_linear, takes_fp8
from culet.kernels.gemm.prefetch import Prefetch
from culet.kernels.gemm.spec import GemmOptions
from culet.kernels.lora.spec import Lora
from culet.kernels.quant.layouts import Dense, Matrix, Stack, Unfused
from culet.kernels.runtime.check import checked_with_fallback, has_failed
from culet.kernels.runtime.gpu import WIDE_CLUSTER, Gpu, Kernel

_UNITS = 16 * WIDE_CLUSTER
_MAX_WIDTH = 2560  # A block holds its part of the gate in registers.
_CLUSTER_TOKENS = (1, 2, 4, 6, 8, 10, 14, 20, 28)


@dataclass(frozen=True, slots=True)
class PerLayerBlock:
    """Turns a residual into `(residual + post_norm(projection(activation(gate(residual)) * embedding))) * scale`."""

    gate: Matrix
    projection: Matrix
    post_norm: Tensor
    activation: Activation
    scale: float
    loras: tuple[Lora | None, Lora | None] = None, None  # In one step, of the gate and the projection.

    def fuses_in_cluster(self, gpu: Gpu, tokens: int, following: Stack) -> bool:
        """Whether one cluster kernel runs the whole block, and the input norm of the `following` GEMM."""
        (units, width), is_dense = self.gate.shape, type(self.gate) is type(self.projection) is Dense
        if not is_dense or any(self.loras) or isinstance(following, Unfused) or has_failed(gpu, block_and_norm):
            return False
        # GEMMs that fuse their own norms are as fast and keep DRAM busier.
        if tokens <= MAX_NORMED_ROWS:
            return False
        has_shape = units == _UNITS and width % (32 * WIDE_CLUSTER) == 0 and width <= _MAX_WIDTH
        return has_shape and tokens <= _CLUSTER_TOKENS[-1] * gpu.target.num_wide_clusters


def add_block(
    gpu: Gpu | None, residual: Residual, block: PerLayerBlock, embedding: Tensor, prefetch: Prefetch = ()
) -> Residual:
    sums, residual = gated_mlp(
        gpu,
        residual,
        None,
        block.gate,
        block.projection,
        block.activation,
        embedding,
        ((), prefetch),
        loras=block.loras,
    )
    return residual.plus(sums, block.post_norm, block.scale)


def block_and_project(
    gpu: Gpu | None,
    residual: Residual,
    block: PerLayerBlock,
    embedding: Tensor,
    norm: Tensor,
    stack: Stack,
    early: Prefetch = (),
    prefetch: Prefetch = (),
    lora: Lora | None = None,
) -> tuple[Tensor, Residual]:
    """`add_block` and then the next layer's `normed_linear`. `early` is prefetched by the block, unless fused."""
    options = GemmOptions(prefetch=prefetch)
    if (
        gpu is None
        or isinstance(stack, Unfused)
        or residual.routed
        or not block.fuses_in_cluster(gpu, len(embedding), stack)
    ):
        return normed_linear(gpu, add_block(gpu, residual, block, embedding, early), norm, stack, options, lora)
    x, residual = block_and_norm(gpu, residual, block, embedding, norm, takes_fp8(gpu, stack, len(embedding)))
    return adapted_gemm(gpu, x, stack, lora, replace(options, is_crowded=True))[0], residual


@checked_with_fallback("a run of smaller kernels")
def block_and_norm(
    gpu: Gpu | None, residual: Residual, block: PerLayerBlock, embedding: Tensor, norm: Tensor, quantize: bool
) -> tuple[Activations, Residual]:
    """`add_block` and then `add_norm`, in one kernel."""
    if gpu is None:
        return add_norm(None, add_block(None, residual, block, embedding), norm, quantize)
    assert (
        residual.branch is not None and residual.branch_norm is not None and residual.scale == 1 and not residual.routed
    )
    (tokens, width), settled = residual.hidden.shape, Residual(torch.empty_like(residual.hidden), residual.eps)
    size = _cluster_tokens(tokens, gpu.target.num_wide_clusters)
    x, outputs = output_arguments(residual.hidden, width, quantize)
    kernel = Kernel.of(
        "per_layer_block",
        32 * WIDE_CLUSTER,
        _shared_bytes(width, size),
        CLUSTER=WIDE_CLUSTER,
        REGISTERS=128,
        INPUTS=width,
        TOKENS=size,
        BRANCHES=len(residual.branch),
        GELU=block.activation == "gelu",
        QUANTIZE=quantize,
    )
    gpu.launch(
        kernel,
        (-(-tokens // size) * WIDE_CLUSTER,),
        hidden=residual.hidden,
        branch=residual.branch,
        branch_norm=residual.branch_norm,
        gate=block.gate.values,
        embedding=embedding,
        embedding_stride=embedding.stride(0),
        projection=block.projection.values,
        post_norm=block.post_norm,
        norm=norm,
        new_hidden=settled.hidden,
        layer_scale=block.scale,
        eps=residual.eps,
        tokens=tokens,
        **outputs,
    )
    return x, settled


def _cluster_tokens(tokens: int, num_clusters: int) -> int:
    return next(size for size in _CLUSTER_TOKENS if size >= min(tokens, 4) and size * num_clusters >= tokens)


def _shared_bytes(width: int, tokens: int) -> int:
    """The size of `struct Shared`, which the kernel checks."""
    columns = width // WIDE_CLUSTER
    token_bytes = 2 * (2 * (columns | 32) + columns + 8 + _UNITS + 32) + (64 + 24) * WIDE_CLUSTER
    return 2 * columns * (_UNITS + 3) + tokens * token_bytes + 224
