"""A mixture of experts. Routing stays on the device, so a step has the same launches whichever experts it needs.

A few tokens take two GEMVs, which pick their own experts. More are first sorted into a list for each expert, go
through two grouped GEMMs, and are merged again.
"""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from culet.config.model import Activation
from culet.kernels.fused.activations import gate_reference, row_threads
from culet.kernels.fused.residual import Residual, rms_norm
from culet.kernels.gemm.dispatch import MAX_EXPERT_GEMV_ROWS, MAX_PIPELINED_LIST_LENGTH, choose_mma
from culet.kernels.gemm.multistage import failed_mmas, multistage_kernel, operand_arguments, round_operand
from culet.kernels.gemm.multistage_tiles import choose_grouped_tiles
from culet.kernels.gemm.packed_tiles import GEMM_PRODUCERS, Problem
from culet.kernels.gemm.prefetch import Prefetch, PrefetchRange, encode_prefetch
from culet.kernels.gemm.spec import GemmOptions, Mma, gemm_reference
from culet.kernels.lora.ops import expand, gather_pairs, shrink
from culet.kernels.lora.spec import NO_ADAPTER, Lora, lora_reference
from culet.kernels.moe.offload import Offloaded, stages_experts
from culet.kernels.moe.tiles import (
    choose_expert_gemv_tiles,
    choose_expert_tiles,
    down_prefetch_bytes,
    expert_gemv_bytes,
    tile_tokens,
)
from culet.kernels.quant.dequantize import format_constants, weight_arguments
from culet.kernels.quant.layouts import Matrix, Rows, as_packed
from culet.kernels.quant.packed import Packed
from culet.kernels.runtime.check import checked, checked_with_fallback, has_failed
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel, Target

MAX_EXPERTS = 128  # As in expert_lists.cuh.
MAX_CHOSEN = 32  # A lane for each.
_ONE_NORM = {"BRANCHES": 0, "ROUTED": 0, "BRANCH_NORM": False, "NORM": True}  # For residual.cuh.

Mmas = tuple[Mma, Mma] | None  # Of gate and up, and of down, if they take the multistage GEMM.
Loras = tuple[Lora | None, Lora | None]  # Of gate and up, and of down. Each adapter has matrices for every held expert.


@dataclass(slots=True)
class Experts:
    """One layer's. Their kernels read only the packed layout, so bfloat16 and FP8 are packed too."""

    gate_up: Matrix  # [experts * 2 * width, hidden]: each expert's gate and then its up.
    down: Matrix  # [experts * hidden, width]
    scales: Tensor  # [experts], of their outputs.
    num_chosen: int  # By each token.
    score_scale: float
    activation: Activation
    input_norm: Tensor
    first_held: int = 0  # A rank's matrices may hold only a run of the experts.
    offloaded: Offloaded | None = None  # With this, the matrices' values are those of the resident slots alone.
    counts: Tensor = field(init=False)  # The lengths of the kernels' lists, which are zero between steps.

    def __post_init__(self) -> None:
        self.gate_up, self.down = as_packed(self.gate_up), as_packed(self.down)
        self.counts = self.scales.new_zeros(MAX_EXPERTS, dtype=torch.int32)

    @property
    def num_held(self) -> int:
        return self.down.shape[0] // len(self.input_norm)

    @property
    def holds_all(self) -> bool:
        return self.num_held == len(self.scales)

    def weights_of(self, index: int) -> tuple[Rows, Rows]:
        """A held expert's gate and up, and its down, wherever they are."""

        def of(matrix: Matrix, host_bytes: slice) -> Rows:
            outputs = matrix.shape[0] // self.num_held
            rows = slice(outputs * index, outputs * (index + 1))
            if (offloaded := self.offloaded) is None:
                return matrix.rows(rows)
            assert isinstance(matrix, Packed)
            slot, resident = int(offloaded.slots[index]), matrix.values.view(offloaded.num_resident, -1)
            values = resident[slot] if slot < len(resident) else offloaded.host[slot - len(resident), host_bytes]
            values = values.view(-1, matrix.values.shape[1]).clone()  # Unpacking would read the host byte by byte.
            return replace(matrix, values=values, scales=matrix.scales[rows]).rows(slice(None))

        split = self.offloaded.gate_up_bytes if self.offloaded else 0
        return of(self.gate_up, slice(split)), of(self.down, slice(split, None))

    def arguments_for(self, matrix: Matrix, is_staged: bool = True) -> dict[str, Argument]:
        """Where a kernel finds the weights of `gate_up` or `down`."""
        slots = self.offloaded.arguments(matrix is self.down, is_staged) if self.offloaded else {}
        return weight_arguments(matrix) | slots

    def are_worth_prefetching(self, tokens: int, target: Target) -> bool:
        """Whether most experts will be read, with DRAM as the limit. Before sm_90, L2 may be too small to keep them."""
        return target.has_pdl and 2 <= tokens * self.num_chosen / len(self.scales) <= 24

    def choose_mmas(self, gpu: Gpu | None, tokens: int) -> Mmas:
        are_short = tokens * self.num_chosen / len(self.scales) <= MAX_PIPELINED_LIST_LENGTH
        if gpu is None or are_short or has_failed(gpu, run_multistage_experts):
            return None
        first, second = (choose_mma(each.format, gpu.target, failed_mmas(gpu)) for each in (self.gate_up, self.down))
        return None if first is None or second is None else (first, second)

    def gemms(self, tokens: int) -> tuple[tuple[Matrix, Problem, GemmOptions], ...]:
        """Gate and up, and then down, each with the shape of one expert."""
        hidden, width = len(self.input_norm), self.down.shape[1]
        gate_up = Problem(width, hidden, self.gate_up.format, tokens, 2, False)
        down = Problem(hidden, width, self.down.format, tokens, 1, False)
        return (self.gate_up, gate_up, GemmOptions(activation=self.activation)), (self.down, down, GemmOptions())


def route_reference(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares of its output, both [tokens, chosen]."""
    best, chosen = (each[:, : experts.num_chosen] for each in scores.sort(descending=True, stable=True))
    return chosen, (best.float() * experts.score_scale).softmax(dim=1) * experts.scales.float()[chosen]


def expert_reference(x: Tensor, experts: Experts, index: int, mmas: Mmas = None, loras: Loras = (None, None)) -> Tensor:
    first, second = mmas or (Mma.BF16, Mma.BF16)
    (gate_up_weights, down_weights), width = experts.weights_of(index), experts.down.shape[1]
    gate_up = gemm_reference(round_operand(x, first), gate_up_weights) + lora_reference(x, loras[0])
    gated = gate_reference(gate_up[:, :width], gate_up[:, width:], experts.activation).to(x.dtype)
    return (gemm_reference(round_operand(gated, second), down_weights) + lora_reference(gated, loras[1])).to(x.dtype)


def run_experts_reference(
    residual: Residual, scores: Tensor, experts: Experts, mmas: Mmas = None, loras: Loras = (None, None)
) -> Tensor:
    x = rms_norm(residual.hidden, experts.input_norm, residual.eps).to(residual.hidden.dtype)
    chosen, shares = route_reference(scores, experts)
    routed, chosen = x.new_zeros(*chosen.shape, x.shape[1]), chosen - experts.first_held
    for index in set(chosen.flatten().tolist()).intersection(range(experts.num_held)):
        tokens, ranks = torch.where(chosen == index)
        gate_up, down = (each and _of_expert(each, tokens, index, experts.num_held) for each in loras)
        routed[tokens, ranks] = expert_reference(x[tokens], experts, index, mmas, (gate_up, down))
    return (routed.float() * shares[..., None]).sum(dim=1).to(x.dtype)[None]


def _of_expert(lora: Lora, tokens: Tensor, index: int, num_held: int) -> Lora:
    adapters = lora.adapters[tokens]
    return Lora(lora.weights, torch.where(adapters < 0, NO_ADAPTER, adapters * num_held + index))


@checked
def run_experts(
    gpu: Gpu | None,
    rows: Tensor,
    residual: Residual,
    scores: Tensor,
    experts: Experts,
    prefetch: Prefetch = (),
    mmas: Mmas = None,
    loras: Loras = (None, None),
) -> Tensor:
    """Partial sums, [parts, tokens, hidden], of the held experts among those with the best `scores`.

    The residual must have no branch still to add. Padding rows of the result hold anything.
    """
    assert residual.branch is None
    if gpu is None:
        return run_experts_reference(residual, scores, experts, mmas, loras)
    routing: dict[str, Argument] = {
        "rows": rows,
        "hidden": residual.hidden,
        "norm": experts.input_norm,
        "eps": residual.eps,
        "scores": scores,
        "score_scale": experts.score_scale,
        "expert_scales": experts.scales,
        "tokens": len(scores),
    }
    if len(scores) <= MAX_EXPERT_GEMV_ROWS and experts.holds_all and not any(loras):
        return _run_gemvs(gpu, residual.hidden, experts, routing, prefetch)
    return _run_grouped(gpu, residual.hidden, experts, routing, prefetch, mmas, loras)


@checked_with_fallback("the experts' GEMM for fewer tokens")
def run_multistage_experts(gpu: Gpu | None, *arguments: Any, **options: Any) -> Tensor:
    """`run_experts` with `mmas`. As an op of its own, it can fail the self-check and leave the graphs in use."""
    sums: Tensor = inspect.unwrap(run_experts)(gpu, *arguments, **options)
    return sums


def _run_gemvs(gpu: Gpu, like: Tensor, experts: Experts, routing: dict[str, Argument], prefetch: Prefetch) -> Tensor:
    tokens, chosen, x, down = len(like), experts.num_chosen, like, experts.down.values
    is_staged, down_bytes = stages_experts(tokens, gpu.target), down.nbytes // len(experts.scales)
    if experts.offloaded:
        picking = {name: routing[name] for name in ("rows", "scores", "score_scale", "tokens")}
        experts.offloaded.fetch(gpu, len(experts.scales), chosen, is_staged, **picking)
    prefetches_down = tokens == 1 and not experts.offloaded
    for matrix, problem, options in experts.gemms(tokens):
        tiles, is_gated = choose_expert_gemv_tiles(problem, chosen, gpu.target), problem.halves == 2
        x_rows, blocks = 1 if is_gated else chosen // tiles.splits, tiles.row_blocks * tiles.splits
        out = like.new_empty(*((tokens, chosen) if is_gated else (tiles.splits, tokens)), problem.outputs)
        kernel = Kernel.of(
            "expert_gemv",
            32 * tiles.warps,
            expert_gemv_bytes(tiles, matrix.format, x_rows, gpu.target),
            extra_threads=tiles.producers,
            TOKENS=1,
            OUTPUTS=problem.outputs,
            EXPERTS=len(experts.scales),
            CHOSEN=chosen,
            OFFLOADED=experts.offloaded is not None,
            **tiles.constants | options.constants | format_constants(gpu, matrix) | _ONE_NORM,
        )
        gpu.launch(
            kernel,
            (max(blocks, gpu.target.whole_waves(blocks * tokens) // tokens), tokens),
            x=x,
            out=out,
            in_flight=tiles.in_flight,
            row_blocks=tiles.row_blocks,
            prefetch=encode_prefetch(() if is_gated else prefetch, gpu.target),
            down=down,
            down_bytes=down_bytes,
            down_prefetch_bytes=down_prefetch_bytes(down_bytes, chosen, gpu.target) if prefetches_down else 0,
            is_staged=is_staged,
            **experts.arguments_for(matrix, is_staged) | routing,
        )
        x = out
    return x


def _run_grouped(
    gpu: Gpu, like: Tensor, experts: Experts, routing: dict[str, Argument], prefetch: Prefetch, mmas: Mmas, loras: Loras
) -> Tensor:
    """expert_lists.cuh describes the lists."""
    (tokens, width), x, num_experts = like.shape, torch.empty_like(like), len(experts.scales)
    shares = like.new_empty(tokens, experts.num_chosen, dtype=torch.float32)
    members, places = experts.counts.new_empty(num_experts, tokens), experts.counts.new_empty(shares.shape)
    lists = {"counts": experts.counts, "places": places}
    row_constants = _ONE_NORM | {"INPUTS": width, "CHOSEN": experts.num_chosen, "QUANTIZE": False}
    sizes = {"EXPERTS": num_experts, "FIRST_HELD": experts.first_held, "HELD": experts.num_held}
    route = Kernel.of("route", row_threads(width), 0, 32, **row_constants, **sizes)  # The extra warp chooses.
    grid = (gpu.target.whole_waves(tokens),)
    gpu.launch(route, grid, x=x, shares=shares, members=members, **lists, **routing)
    if experts.offloaded:
        experts.offloaded.fetch(gpu, num_experts, experts.num_chosen, counts=experts.counts)

    num_pairs = shares.numel()
    size = tile_tokens(num_pairs / num_experts, gpu.target, mmas is not None)
    num_places = size * min(num_pairs, num_pairs // size + experts.num_held)  # Any list's last tile may be part full.
    # Blocks that run out of jobs keep DRAM busy with the down weights.
    down = (PrefetchRange(experts.down, 0, 300_000),) if experts.are_worth_prefetching(tokens, gpu.target) else ()
    if loras[0]:
        assert mmas is None
        x, of_places = gather_pairs(
            gpu, x, loras[0].adapters, num_places, size, experts.num_held, members=members, **lists
        )
    for (matrix, problem, options), following, lora in zip(experts.gemms(size), (down, prefetch), loras, strict=True):
        if lora:  # The GEMM gives plain sums, and the expand has its epilogue.
            _, update = shrink(gpu, x, Lora(lora.weights, of_places, is_settled=matrix is experts.down))
            finish, options = replace(options, update=update), GemmOptions()
            problem = problem._replace(outputs=problem.halves * problem.outputs, halves=1)
        out = like.new_empty(1, num_places, problem.outputs)
        constants = {"CHOSEN": experts.num_chosen, "OFFLOADED": experts.offloaded is not None}
        arguments = options.arguments(out) | experts.arguments_for(matrix)
        arguments.update(tokens=tokens, members=members)
        if mmas:
            is_down = problem.halves == 1
            large = choose_grouped_tiles(problem, mmas[is_down], gpu.target)
            arguments |= operand_arguments(gpu, x, large.mma, places if is_down else None)
            kernel = multistage_kernel(gpu, "multistage_experts", large, matrix, options, **constants)
            gpu.launch(kernel, (large.row_tiles(problem), num_places // size), **lists, **arguments)
        else:
            tiles = choose_expert_tiles(problem, gpu.target)
            kernel = Kernel.of(
                "grouped_gemm",
                32 * tiles.warps,
                tiles.shared_bytes(matrix.format),
                extra_threads=GEMM_PRODUCERS,
                READ_ONCE=size <= 64,  # Larger tiles are chosen where most lists fill several.
                **constants | tiles.constants | options.constants | format_constants(gpu, matrix),
            )
            arguments.update(stages=tiles.stages, x_stages=tiles.x_stages)
            arguments["prefetch"] = encode_prefetch(following, gpu.target)
            gpu.launch(kernel, (gpu.target.num_sms,), x=x, **lists, **arguments)
        x = expand(gpu, out[0], finish) if lora else out[0]

    merge = Kernel.of("merge_experts", row_threads(width), HOLDS_ALL=experts.holds_all, **row_constants)
    merged = like.new_empty(1, tokens, width)
    gpu.launch(merge, grid, routed=x, shares=shares, out=merged, tokens=tokens, **lists)
    return merged
