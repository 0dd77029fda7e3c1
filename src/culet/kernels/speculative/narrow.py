"""The GEMMs of a narrow drafter, as E2B's and E4B's is, for a few rows.

Its matrices are so small that only the latency of each launch counts. So a block loads all its weights into registers
before its PDL wait, a warp does a whole norm, and the MLP is one launch.
"""

import torch
from torch import Tensor

from culet.config.model import Activation
from culet.kernels.fused.residual import Residual
from culet.kernels.gemm import linear
from culet.kernels.quant.layouts import Dense, Matrix, Stack
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel

WIDTH = 256  # As in narrow.cuh.
MAX_ROWS = 32  # Every few rows read all the weights again, from L2.
_WARPS = 8


def suits(q: Stack, gate_up: Stack, down: Matrix) -> bool:
    """Whether a layer of these matrices can take the kernels."""
    are_dense = all(isinstance(matrix, Dense) for matrix in (q, gate_up, down))
    return are_dense and down.shape[0] == WIDTH and down.shape[1] % (8 * _WARPS) == 0


@checked
def narrow_linear(gpu: Gpu | None, residual: Residual, norm: Tensor, matrix: Stack) -> tuple[Tensor, Residual]:
    """As `normed_linear`."""
    if gpu is None:
        return linear.normed_linear(None, residual, norm, matrix)
    assert isinstance(matrix, Dense)
    outputs = matrix.shape[0]
    out = residual.hidden.new_empty(len(residual.hidden), outputs)
    arguments: dict[str, Argument] = {"weight": matrix.values, "outputs": outputs, "out": out}
    return out, _launch(gpu, "narrow_linear", -(-outputs // (16 * _WARPS)), residual, norm, {}, arguments)


@checked
def narrow_mlp(
    gpu: Gpu | None, residual: Residual, norm: Tensor, gate_up: Stack, down: Matrix, activation: Activation
) -> tuple[Tensor, Residual]:
    """As `gated_mlp`."""
    if gpu is None:
        return linear.gated_mlp(None, residual, norm, gate_up, down, activation)
    assert isinstance(gate_up, Dense) and isinstance(down, Dense)
    units = down.shape[1]
    sums = residual.hidden.new_empty(units // (8 * _WARPS), *residual.hidden.shape)
    arguments: dict[str, Argument] = {"weight": gate_up.values, "down": down.values, "outputs": units, "out": sums}
    return sums, _launch(gpu, "narrow_mlp", len(sums), residual, norm, {"GELU": activation == "gelu"}, arguments)


def _launch(
    gpu: Gpu,
    name: str,
    blocks: int,
    residual: Residual,
    norm: Tensor,
    constants: dict[str, int],
    arguments: dict[str, Argument],
) -> Residual:
    """Returns the residual with its branch added."""
    assert residual.branch is not None and not residual.routed
    tokens, hidden = len(residual.hidden), torch.empty_like(residual.hidden, memory_format=torch.contiguous_format)
    # A block takes as few tokens as one wave allows, since it must add up each one's branches.
    size = next((size for size in (1, 2, 4) if blocks * -(-tokens // size) <= gpu.target.num_sms), 8)
    branches = {"BRANCHES": len(residual.branch), "BRANCH_NORM": residual.branch_norm is not None}
    gpu.launch(
        Kernel.of(name, 32 * _WARPS, TOKENS=size, **branches | constants),
        (blocks, -(-tokens // size)),
        hidden=residual.hidden,
        hidden_stride=residual.hidden.stride(0),
        branch=residual.branch,
        branch_norm=residual.branch_norm,
        norm=norm,
        new_hidden=hidden,
        residual_scale=residual.scale,
        eps=residual.eps,
        tokens=tokens,
        **arguments,
    )
    return Residual(hidden, residual.eps)
