"""The residual residual, and the add and norms that lie between one branch of a layer and the next."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from culet.kernels.fused.activations import Activations, output_arguments, row_threads
from culet.kernels.quant.layouts import Fp8
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel


@dataclass(frozen=True, slots=True)
class Routed:
    """The experts' side of a feed-forward branch, which is then `dense_norm(dense MLP) + norm(experts)`."""

    sums: Tensor  # [parts, tokens, width]
    norm: Tensor
    dense_norm: Tensor


@dataclass(frozen=True, slots=True)
class Residual:
    """The residual stream, `(hidden + branch_norm(sum of branch)) * scale`, for the next kernel to compute.

    A branch stays a set of raw partial sums until then, whether they come from split-k or from several GPUs.
    """

    hidden: Tensor  # [tokens, width]
    eps: float
    branch: Tensor | None = None  # [parts, tokens, width]
    branch_norm: Tensor | None = None
    scale: float = 1.0
    routed: Routed | None = None

    def plus(self, branch: Tensor, norm: Tensor | None, scale: float = 1.0, routed: Routed | None = None) -> "Residual":
        assert self.branch is None
        return Residual(self.hidden, self.eps, branch, norm, scale, routed)

    def select(self, rows: Tensor) -> "Residual":
        branch = None if self.branch is None else self.branch.index_select(1, rows)
        routed = self.routed and replace(self.routed, sums=self.routed.sums.index_select(1, rows))
        return replace(self, hidden=self.hidden.index_select(0, rows), branch=branch, routed=routed)


@dataclass(frozen=True, slots=True)
class Normed:
    """`norm(residual)`, for a GEMM to compute in its prologue. That GEMM also writes the residual's sum to `hidden`."""

    residual: Residual
    norm: Tensor | None
    hidden: Tensor

    @staticmethod
    def of(residual: Residual, norm: Tensor | None) -> "Normed":
        return Normed(residual, norm, torch.empty_like(residual.hidden))

    @property
    def shape(self) -> torch.Size:
        return self.hidden.shape

    def reference(self) -> Tensor:
        x, summed = add_norm_reference(self.residual, self.norm)
        self.hidden.copy_(summed.hidden)
        return x


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """In float32, over the last axis."""
    x = x.float()
    x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)
    return x if weight is None else x * weight.float()


def add_norm_reference(residual: Residual, norm: Tensor | None) -> tuple[Tensor, Residual]:
    hidden = residual.hidden.float()
    if residual.branch is not None:
        branch = residual.branch.float().sum(dim=0)
        if routed := residual.routed:
            experts = rms_norm(routed.sums.float().sum(dim=0), routed.norm, residual.eps)
            branch = rms_norm(branch, routed.dense_norm, residual.eps) + experts
        hidden = hidden + (
            branch if residual.branch_norm is None else rms_norm(branch, residual.branch_norm, residual.eps)
        )
    hidden = hidden * residual.scale
    x = hidden if norm is None else rms_norm(hidden, norm, residual.eps)
    return x.to(residual.hidden.dtype), Residual(hidden.to(residual.hidden.dtype), residual.eps)


@checked
def add_norm(
    gpu: Gpu | None, residual: Residual, norm: Tensor | None, quantize: bool = False
) -> tuple[Activations, Residual]:
    """The residual under `norm`, and the residual itself with its branch added."""
    if gpu is None:
        normed, residual = add_norm_reference(residual, norm)
        return Fp8.quantize(normed) if quantize else normed, residual
    x, outputs = output_arguments(residual.hidden, residual.hidden.shape[1], quantize)
    return x, _launch(gpu, residual, norm, outputs)


@checked
def add_two_norms(gpu: Gpu | None, residual: Residual, norm: Tensor, other: Tensor) -> tuple[Tensor, Tensor, Residual]:
    """The residual under each of two norms, and the residual itself with its branch added."""
    if gpu is None:
        return add_norm_reference(residual, norm)[0], *add_norm_reference(residual, other)
    (tokens, width), summed = residual.hidden.shape, Normed.of(residual, None)
    (constants, arguments), out = input_arguments(summed), summed.hidden.new_empty(2, tokens, width)
    kernel = Kernel.of("add_two_norms", row_threads(width), INPUTS=width, QUANTIZE=False, **constants)
    arguments |= {"norm": norm, "other_norm": other}
    gpu.launch(kernel, (gpu.target.whole_waves(tokens),), out=out, tokens=tokens, **arguments)
    return out[0], out[1], Residual(summed.hidden, residual.eps)


@checked
def final_norm(gpu: Gpu | None, residual: Residual, norm: Tensor, out: Tensor) -> None:
    """Writes the residual under `norm` to `out`."""
    if gpu is None:
        out.copy_(add_norm_reference(residual, norm)[0])
    else:
        _launch(gpu, residual, norm, {"out": out})


def _launch(gpu: Gpu, residual: Residual, norm: Tensor | None, outputs: dict[str, Argument]) -> Residual:
    tokens, width = residual.hidden.shape
    constants, arguments = input_arguments(normed := Normed.of(residual, norm))
    kernel = Kernel.of("add_norm", row_threads(width), INPUTS=width, QUANTIZE="out_scales" in outputs, **constants)
    is_bulky = tokens <= 4 and width > 4096  # Idle blocks would hold the registers that the next GEMV needs to start.
    gpu.launch(kernel, (tokens if is_bulky else gpu.target.whole_waves(tokens),), tokens=tokens, **arguments, **outputs)
    return Residual(normed.hidden, residual.eps)


def input_arguments(x: Tensor | Normed) -> tuple[dict[str, int], dict[str, Argument]]:
    """The constants and arguments that residual.cuh reads."""
    if isinstance(x, Tensor):
        return {"BRANCHES": 0, "ROUTED": 0, "BRANCH_NORM": 0, "NORM": 0}, {"x": x}
    residual, routed = x.residual, x.residual.routed
    constants = {
        "BRANCHES": 0 if residual.branch is None else len(residual.branch),
        "ROUTED": len(routed.sums) if routed else 0,
        "BRANCH_NORM": residual.branch_norm is not None,
        "NORM": x.norm is not None,
    }
    return constants, {
        "hidden": residual.hidden,
        "branch": residual.branch,
        "branch_norm": residual.branch_norm,
        "routed": routed.sums if routed else None,
        "routed_norm": routed.norm if routed else None,
        "dense_norm": routed.dense_norm if routed else None,
        "norm": x.norm,
        "new_hidden": x.hidden,
        "residual_scale": residual.scale,
        "eps": residual.eps,
    }
