"""The attention and MLP sublayers that Gemma 4, its drafter and Llama share.

They also hide two matters of speed from the models: what each GEMM prefetches, and who rounds activations to FP8.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from culet.config.model import Activation, LayerConfig, ModelConfig
from culet.kernels.attention.ops import Attention, attend, rotate_and_attend
from culet.kernels.collectives import all_reduce
from culet.kernels.fused.per_layer import PerLayerBlock, block_and_project
from culet.kernels.fused.residual import Residual
from culet.kernels.gemm.linear import adapted_gemm, gated_mlp, normed_linear, takes_fp8
from culet.kernels.gemm.prefetch import Prefetch, PrefetchPages
from culet.kernels.gemm.spec import GemmOptions
from culet.kernels.lora.ops import empty_update
from culet.kernels.quant.layouts import Matrix, Stack
from culet.kernels.runtime.gpu import Gpu
from culet.kernels.sampling.head import Head
from culet.model.step import Step
from culet.weights.source import WeightSource


class LayerPrefetches(NamedTuple):
    """The weights that each GEMM of a layer brings into L2 for later ones."""

    qkv: Prefetch = ()
    out: Prefetch = ()
    gate_up: Prefetch = ()
    down: Prefetch = ()
    adapted_down: Prefetch = ()  # Besides `down`, in a step with LoRA.
    experts: Prefetch = ()
    previous_block: Prefetch = ()  # By the per-layer embedding block of the layer before, unless that is one kernel.
    page_bytes: int = 0  # Of the keys and values that its decodes read, for each thread of `qkv` that prefetches.


@dataclass(slots=True)
class Projections:
    name: str  # As in "layers.3".
    layer: LayerConfig
    activation: Activation
    window: int | None
    qkv: Stack  # Only q in a layer that shares another's KV, and no v where k serves for both.
    out: Matrix
    gate_up: Stack
    down: Matrix
    prefetches: Callable[[Gpu | None, int], LayerPrefetches] = lambda gpu, tokens: LayerPrefetches()

    def to_qkv(
        self,
        gpu: Gpu | None,
        step: Step,
        residual: Residual,
        norm: Tensor,
        block: tuple[PerLayerBlock, Tensor] | None = None,
    ) -> tuple[Tensor, Residual]:
        """q, k and v of the normed residual. The previous layer's `block` comes first, and may fuse with the norm."""
        planned, lora = self.prefetches(gpu, len(residual.hidden)), step.lora(self.name, "qkv")
        (batch, cache), prefetch = step.view_of(self.layer), planned.qkv
        if planned.page_bytes and batch.decodes and not batch.prefixes:
            work = batch.decodes.items, batch.rows, batch.page_table
            prefetch += (PrefetchPages(*work, cache.pages, self.window, planned.page_bytes),)
        if block:
            return block_and_project(gpu, residual, *block, norm, self.qkv, planned.previous_block, prefetch, lora)
        return normed_linear(gpu, residual, norm, self.qkv, GemmOptions(prefetch=prefetch), lora)

    def attend(self, gpu: Gpu | None, step: Step, attention: Attention, x: Tensor, is_rotated: bool = False) -> Tensor:
        """Attention and the output projection, as partial sums. `x` is from `to_qkv`, or else from `rotate`."""
        operation, quantize = attend if is_rotated else rotate_and_attend, takes_fp8(gpu, self.out, len(x))
        (batch, cache), lora = step.view_of(self.layer), step.lora(self.name, "out")
        update = empty_update(lora) if quantize and batch.chunks is None else None
        attended = operation(gpu, x, attention, batch, cache, quantize, update)
        options = GemmOptions(may_split=True, prefetch=self.prefetches(gpu, len(x)).out, update=update)
        return all_reduce(step.ranks, adapted_gemm(gpu, attended, self.out, None if update else lora, options))

    def mlp(self, gpu: Gpu | None, step: Step, residual: Residual, norm: Tensor) -> tuple[Tensor, Residual]:
        """This rank's partial sums of the gated MLP, and the residual with its branch added."""
        planned = self.prefetches(gpu, len(residual.hidden))
        loras = step.lora(self.name, "gate_up"), step.lora(self.name, "down")
        prefetches = planned.gate_up, planned.down + (planned.adapted_down if loras[1] else ())
        return gated_mlp(gpu, residual, norm, self.gate_up, self.down, self.activation, None, prefetches, loras)


def projection_modules(config: ModelConfig, index: int) -> dict[str, tuple[dict[str, int], int]]:
    """For each matrix of a layer: the modules stacked in it with their outputs, and its inputs."""
    layer, attention, mlp = config.layers[index], f"layers.{index}.self_attn", f"layers.{index}.mlp"
    kind, hidden, width = config.kinds[layer.kind], config.hidden_size, layer.mlp_width
    q_width, kv_width = config.num_heads * kind.head_dim, kind.num_kv_heads * kind.head_dim
    halves = "" if not layer.owns_kv else "k" if kind.shares_kv_projection else "kv"
    kv = {f"{attention}.{half}_proj": kv_width for half in halves}
    return {
        "qkv": ({f"{attention}.q_proj": q_width, **kv}, hidden),
        "out": ({f"{attention}.o_proj": hidden}, q_width),
        "gate_up": ({f"{mlp}.gate_proj": width, f"{mlp}.up_proj": width}, hidden),
        "down": ({f"{mlp}.down_proj": hidden}, width),
    }


def load_projections(config: ModelConfig, weights: WeightSource, index: int) -> Projections:
    modules = projection_modules(config, index)

    def matrix(parts: dict[str, int], inputs: int) -> Matrix:
        ((module, outputs),) = parts.items()
        return weights.matrix(module, outputs, inputs)

    return Projections(
        name=f"layers.{index}",
        layer=config.layers[index],
        activation=config.activation,
        window=config.kinds[config.layers[index].kind].window,
        qkv=weights.stack(*modules["qkv"]),
        out=matrix(*modules["out"]),
        gate_up=weights.stack(*modules["gate_up"]),
        down=matrix(*modules["down"]),
    )


def load_head(config: ModelConfig, weights: WeightSource, embeddings: Matrix) -> Head:
    matrix = embeddings if config.tied_head else weights.matrix("lm_head", config.vocab_size, config.hidden_size)
    return Head(matrix, config.logit_cap)
