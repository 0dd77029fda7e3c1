"""The residual stream, and the add and norms that lie between one branch of a layer and the next."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from culet.kernels.activations import Activations, output_arguments, row_threads
from culet.kernels.layouts import Fp8
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel


@dataclass(frozen=True, slots=True)
class Stream:
    """`(hidden + branch_norm(sum of branch)) * scale`, not yet computed: the kernel that next reads it does that.

    A branch stays a set of raw partial sums until then, whether they come from one GPU's blocks or from several GPUs.
    """

    hidden: Tensor  # [tokens, width]
    eps: float
    branch: Tensor | None = None  # [parts, tokens, width]
    branch_norm: Tensor | None = None
    scale: float = 1.0

    def plus(self, branch: Tensor, norm: Tensor | None, scale: float = 1.0) -> "Stream":
        assert self.branch is None
        return Stream(self.hidden, self.eps, branch, norm, scale)

    def select(self, rows: Tensor) -> "Stream":
        branch = None if self.branch is None else self.branch.index_select(1, rows)
        return replace(self, hidden=self.hidden.index_select(0, rows), branch=branch)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """In float32, over the last axis."""
    x = x.float()
    x = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)
    return x if weight is None else x * weight.float()


def add_norm_twin(stream: Stream, norm: Tensor | None) -> tuple[Tensor, Stream]:
    hidden = stream.hidden.float()
    if stream.branch is not None:
        branch = stream.branch.float().sum(dim=0)
        hidden = hidden + (branch if stream.branch_norm is None else rms_norm(branch, stream.branch_norm, stream.eps))
    hidden = hidden * stream.scale
    x = hidden if norm is None else rms_norm(hidden, norm, stream.eps)
    return x.to(stream.hidden.dtype), Stream(hidden.to(stream.hidden.dtype), stream.eps)


@checked
def add_norm(
    gpu: Gpu | None, stream: Stream, norm: Tensor | None, quantize: bool = False
) -> tuple[Activations, Stream]:
    """The stream under `norm`, and the stream itself with its branch added."""
    if gpu is None:
        normed, stream = add_norm_twin(stream, norm)
        return Fp8.quantize(normed) if quantize else normed, stream
    x, outputs = output_arguments(stream.hidden, stream.hidden.shape[1], quantize)
    return x, _launch(gpu, stream, norm, outputs)


@checked
def final_norm(gpu: Gpu | None, stream: Stream, norm: Tensor, out: Tensor) -> None:
    """Writes the stream under `norm` to `out`."""
    if gpu is None:
        out.copy_(add_norm_twin(stream, norm)[0])
    else:
        _launch(gpu, stream, norm, {"out": out})


def _launch(gpu: Gpu, stream: Stream, norm: Tensor | None, outputs: dict[str, Argument]) -> Stream:
    tokens, width = stream.hidden.shape
    constants, arguments, settled = stream_arguments(stream, norm)
    kernel = Kernel.of("add_norm", row_threads(width), INPUTS=width, QUANTIZE="out_scales" in outputs, **constants)
    gpu.launch(kernel, (gpu.target.whole_waves(tokens),), tokens=tokens, **arguments, **outputs)
    return settled


def stream_arguments(stream: Stream, norm: Tensor | None) -> tuple[dict[str, int], dict[str, Argument], Stream]:
    """The constants and arguments that residual.cuh reads, and the stream that it will have written."""
    settled = Stream(torch.empty_like(stream.hidden), stream.eps)
    constants = {
        "BRANCHES": 0 if stream.branch is None else len(stream.branch),
        "BRANCH_NORM": stream.branch_norm is not None,
        "NORM": norm is not None,
    }
    arguments: dict[str, Argument] = {
        "hidden": stream.hidden,
        "branch": stream.branch,
        "branch_norm": stream.branch_norm,
        "norm": norm,
        "new_hidden": settled.hidden,
        "stream_scale": stream.scale,
        "eps": stream.eps,
    }
    return constants, arguments, settled
