"""A mixture of experts. Routing stays on the device, so a step has the same launches whichever experts it needs."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from culet.config.model import Activation
from culet.kernels.activations import gate_twin, row_threads
from culet.kernels.expert_tiles import FETCH_THREADS, choose_expert_tiles, tile_tokens
from culet.kernels.formats import format_constants, weight_arguments
from culet.kernels.layouts import Matrix
from culet.kernels.linear import multiply_twin
from culet.kernels.residual import Stream, rms_norm
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel

MAX_EXPERTS = 128  # As in expert_lists.cuh.
MAX_CHOSEN = 32  # A lane for each.


@dataclass(slots=True)
class Experts:
    """One layer's, and the norms under which they join its dense MLP."""

    gate_up: Matrix  # [experts * 2 * width, hidden]: each expert's gate and then its up.
    down: Matrix  # [experts * hidden, width]
    scales: Tensor  # [experts], of their outputs.
    num_chosen: int  # By each token.
    score_scale: float
    activation: Activation
    input_norm: Tensor
    output_norm: Tensor
    dense_norm: Tensor
    counts: Tensor = field(init=False)  # The lengths of the kernels' lists, which are zero between steps.

    def __post_init__(self) -> None:
        self.counts = self.scales.new_zeros(MAX_EXPERTS, dtype=torch.int32)


def route_twin(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares of its output, both [tokens, chosen]."""
    best, chosen = (each[:, : experts.num_chosen] for each in scores.sort(descending=True, stable=True))
    return chosen, (best.float() * experts.score_scale).softmax(dim=1) * experts.scales.float()[chosen]


def expert_twin(x: Tensor, experts: Experts, index: int) -> Tensor:
    hidden, width = x.shape[1], experts.down.shape[1]
    gate, up = multiply_twin(x, experts.gate_up.rows(slice(2 * width * index, 2 * width * (index + 1)))).chunk(2, dim=1)
    gated = gate_twin(gate, up, experts.activation).to(x.dtype)
    return multiply_twin(gated, experts.down.rows(slice(hidden * index, hidden * (index + 1)))).to(x.dtype)


def merge_twin(routed: Tensor, shares: Tensor, dense: Tensor, experts: Experts, eps: float) -> Tensor:
    mixed = (routed.float() * shares[..., None]).sum(dim=1)
    sides = rms_norm(dense.float().sum(dim=0), experts.dense_norm, eps), rms_norm(mixed, experts.output_norm, eps)
    return (sides[0] + sides[1]).to(dense.dtype)


def add_experts_twin(stream: Stream, scores: Tensor, dense: Tensor, experts: Experts) -> Tensor:
    x = rms_norm(stream.hidden, experts.input_norm, stream.eps).to(stream.hidden.dtype)
    chosen, shares = route_twin(scores, experts)
    routed = x.new_empty(*chosen.shape, x.shape[1])
    for index in set(chosen.flatten().tolist()):
        tokens, ranks = torch.where(chosen == index)
        routed[tokens, ranks] = expert_twin(x[tokens], experts, index)
    return merge_twin(routed, shares, dense, experts, stream.eps)[None]


@checked
def add_experts(
    gpu: Gpu | None, rows: Tensor, stream: Stream, scores: Tensor, dense: Tensor, experts: Experts
) -> Tensor:
    """A branch, [1, tokens, hidden], from the dense MLP's partial sums and the experts with the best `scores`.

    The stream must have no branch still to add. Padding rows of the result hold anything.
    """
    assert stream.branch is None
    if gpu is None:
        return add_experts_twin(stream, scores, dense, experts)
    x, shares, lists = _route(gpu, rows, stream, scores, experts)
    num_experts, num_pairs = len(experts.scales), shares.numel()
    size = tile_tokens(num_pairs / num_experts, gpu.target)
    num_places = size * min(num_pairs, num_pairs // size + num_experts)  # The last tile of any list may be part full.
    gated, routed = x.new_empty(num_places, experts.down.shape[1]), x.new_empty(num_places, x.shape[1])
    _multiply(gpu, x, experts, experts.gate_up, size, gated, lists)
    _multiply(gpu, gated, experts, experts.down, size, routed, lists)

    out = torch.empty_like(x)
    gpu.launch(
        _row_kernel("merge_experts", x, experts, BRANCHES=len(dense), BRANCH_NORM=True),
        (gpu.target.whole_waves(len(x)),),
        dense=dense,
        dense_norm=experts.dense_norm,
        routed=routed,
        routed_norm=experts.output_norm,
        shares=shares,
        places=lists["places"],
        counts=experts.counts,
        out=out,
        eps=stream.eps,
        tokens=len(x),
    )
    return out[None]


def _route(
    gpu: Gpu, rows: Tensor, stream: Stream, scores: Tensor, experts: Experts
) -> tuple[Tensor, Tensor, dict[str, Argument]]:
    """The experts' input, their shares, and the arguments that hold the lists of expert_lists.cuh."""
    (tokens, num_experts), x = scores.shape, torch.empty_like(stream.hidden)
    shares = x.new_empty(tokens, experts.num_chosen, dtype=torch.float32)
    lists: dict[str, Argument] = {
        "counts": experts.counts,
        "members": experts.counts.new_empty(num_experts, tokens),
        "places": experts.counts.new_empty(shares.shape),
        "tokens": tokens,
    }
    gpu.launch(
        replace(_row_kernel("route", x, experts, EXPERTS=num_experts, BRANCHES=0, BRANCH_NORM=False), extra_threads=32),
        (gpu.target.whole_waves(tokens),),
        rows=rows,
        hidden=stream.hidden,
        norm=experts.input_norm,
        scores=scores,
        expert_scales=experts.scales,
        x=x,
        shares=shares,
        score_scale=experts.score_scale,
        eps=stream.eps,
        **lists,
    )
    return x, shares, lists


def _multiply(
    gpu: Gpu, x: Tensor, experts: Experts, matrix: Matrix, size: int, out: Tensor, lists: dict[str, Argument]
) -> None:
    tiles = choose_expert_tiles(size, matrix.format, gpu.target)
    kernel = Kernel.of(
        "expert_product",
        32 * tiles.warps,
        tiles.shared_bytes(matrix.format),
        INPUTS=x.shape[1],
        OUTPUTS=out.shape[1],
        CHOSEN=experts.num_chosen,
        GATED=matrix is experts.gate_up,
        GELU=experts.activation == "gelu",
        TOKENS=tiles.tokens,
        SLICE_BYTES=tiles.slice_bytes,
        STAGES=tiles.stages,
        WARPGROUPS=tiles.warpgroups,
        EARLY_JOBS=tiles.early_jobs,
        READ_ONCE=size <= 64,  # Larger tiles are chosen where most lists fill several.
        **format_constants(matrix),
    )
    kernel = replace(kernel, extra_threads=FETCH_THREADS)
    gpu.launch(kernel, (gpu.target.num_sms,), x=x, out=out, **weight_arguments(matrix), **lists)


def _row_kernel(name: str, x: Tensor, experts: Experts, **constants: int) -> Kernel:
    """One whose blocks each take a token, with residual.cuh and row_output.cuh."""
    width = x.shape[1]
    constants |= {"INPUTS": width, "CHOSEN": experts.num_chosen, "NORM": True, "QUANTIZE": False}
    return Kernel.of(name, row_threads(width), **constants)
