"""The mixture of experts that stands beside each dense MLP of Gemma 4 26B-A4B."""

from collections.abc import Callable

import torch
from torch import Tensor

from culet.config.model import ExpertsConfig, ModelConfig
from culet.errors import CheckpointError
from culet.kernels.fused.residual import Residual, Routed, add_two_norms
from culet.kernels.gemm.dispatch import MAX_GEMV_ROWS
from culet.kernels.gemm.linear import gemm, linear, linear_sums, normed_linear, takes_fp8
from culet.kernels.gemm.spec import GemmOptions
from culet.kernels.moe.experts import Experts, route_reference, run_experts, run_multistage_experts
from culet.kernels.quant.layouts import Matrix, Unfused
from culet.kernels.runtime.gpu import Gpu
from culet.model.projections import Projections
from culet.model.step import Step
from culet.weights.source import WeightSource


class Mixture:
    def __init__(self, config: ModelConfig, sizes: ExpertsConfig, weights: WeightSource, layer: str) -> None:
        hidden = config.hidden_size

        def of_every_expert(names: tuple[str, ...], outputs: int, inputs: int) -> Matrix:
            parts = {f"{layer}.experts.{index}.{name}": outputs for index in sizes.held for name in names}
            if isinstance(stack := weights.stack(parts, inputs), Unfused):
                raise CheckpointError(f"All {' and '.join(names)} matrices in {layer}.experts must have one format.")
            return stack

        self.watcher: Callable[[Tensor], None] | None = None  # Is shown each token's experts, outside graphs.
        self._router = weights.matrix(f"{layer}.router.proj", sizes.count, hidden)
        self._router_norm = weights.vector(f"{layer}.router.scale", hidden)
        self._dense_norm = weights.vector(f"{layer}.post_feedforward_layernorm_1", hidden)
        self._output_norm = weights.vector(f"{layer}.post_feedforward_layernorm_2", hidden)
        self.experts = Experts(
            gate_up=of_every_expert(("gate_proj", "up_proj"), sizes.width, hidden),
            down=of_every_expert(("down_proj",), hidden, sizes.width),
            scales=weights.vector(f"{layer}.router.per_expert_scale", sizes.count),
            num_chosen=sizes.num_chosen,
            score_scale=hidden**-0.5,
            activation=config.activation,
            input_norm=weights.vector(f"{layer}.pre_feedforward_layernorm_2", hidden),
            first_held=sizes.held.start,
        )

    def forward(
        self, gpu: Gpu | None, step: Step, residual: Residual, dense: Projections, norm: Tensor
    ) -> tuple[Tensor, Routed, Residual]:
        """The dense MLP's partial sums under `norm`, the experts' side, and the residual with its branch added.

        The router goes first, so that the experts' weights can stream while the dense MLP runs.
        """
        scores, x, residual = self._score_and_gate(gpu, step, residual, dense, norm)
        if self.watcher:
            self.watcher(route_reference(scores, self.experts)[0])
        planned = dense.prefetches(gpu, len(scores))
        loras = step.lora(dense.name, "experts.gate_up_proj"), step.lora(dense.name, "experts.down_proj")
        sums = linear_sums(gpu, x, dense.down, planned.down, step.lora(dense.name, "down"))
        mmas = None if any(loras) else self.experts.choose_mmas(gpu, len(scores))
        run = run_multistage_experts if mmas else run_experts
        routed = run(gpu, step.rows, residual, scores, self.experts, planned.experts, mmas, loras)
        if step.ranks:  # One exchange for both.
            both = torch.stack([sums.sum(dim=0), routed.sum(dim=0)])
            step.ranks.all_reduce(both)
            sums, routed = both[:1], both[1:]
        return sums, Routed(routed, self._output_norm, self._dense_norm), residual

    def _score_and_gate(
        self, gpu: Gpu | None, step: Step, residual: Residual, dense: Projections, norm: Tensor
    ) -> tuple[Tensor, Tensor, Residual]:
        """The router's scores, the input of the dense down, and the residual. In a batch, one launch has both norms."""
        tokens, gate_up = len(residual.hidden), dense.gate_up
        options = GemmOptions(
            activation=dense.activation, prefetch=dense.prefetches(gpu, tokens).gate_up, triggers_late=True
        )
        loras = step.lora(dense.name, "router.proj"), step.lora(dense.name, "gate_up")
        is_batch = gpu is not None and tokens > MAX_GEMV_ROWS
        if is_batch and not (any(loras) or isinstance(gate_up, Unfused) or takes_fp8(gpu, gate_up, tokens)):
            for_router, x, residual = add_two_norms(gpu, residual, self._router_norm, norm)
            return linear(gpu, for_router, self._router), gemm(gpu, x, gate_up, options)[0], residual
        scores, residual = normed_linear(gpu, residual, self._router_norm, self._router, lora=loras[0])
        return scores, normed_linear(gpu, residual, norm, gate_up, options, loras[1])[0], residual
