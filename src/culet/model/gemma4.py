"""Gemma 4's text model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from culet.config.model import LayerConfig, ModelConfig
from culet.kernels.attention.ops import Attention, rotate
from culet.kernels.collectives import all_reduce
from culet.kernels.fused.embedding import GatheredTable, SoftTokens, adapt_embeddings, embed, embed_per_layer
from culet.kernels.fused.per_layer import PerLayerBlock, add_block
from culet.kernels.fused.residual import Residual, final_norm
from culet.kernels.gemm.linear import linear
from culet.kernels.moe.experts import Experts
from culet.kernels.quant.layouts import Matrix
from culet.kernels.runtime.gpu import Gpu
from culet.model.mixture import Mixture
from culet.model.prefetch import add_prefetches
from culet.model.projections import Projections, load_head, load_projections
from culet.model.step import Step
from culet.weights.source import WeightSource

PER_LAYER_TABLE = "embed_tokens_per_layer"


@dataclass(frozen=True, slots=True)
class Layer:
    config: LayerConfig
    attention: Attention
    projections: Projections
    input_norm: Tensor
    post_attention_norm: Tensor
    pre_feedforward_norm: Tensor
    post_feedforward_norm: Tensor
    mixture: Mixture | None
    scalar: float  # `layer_scalar`, unless a per-layer embedding block follows, which then applies it.
    per_layer_block: PerLayerBlock | None


class PerLayerEmbeddings:
    def __init__(self, config: ModelConfig, weights: WeightSource, table: Matrix | GatheredTable | None) -> None:
        width = len(config.layers) * config.per_layer_width
        self._config = config
        self._table = table or weights.table(PER_LAYER_TABLE, config.per_layer_vocab_size, width)
        self._projection = weights.matrix("per_layer_model_projection", width, config.hidden_size)
        self._norm = weights.vector("per_layer_projection_norm", config.per_layer_width)
        self._table_scale = rounded_root(config.per_layer_width, self._norm.dtype)

    def forward(self, gpu: Gpu | None, step: Step, embeddings: Tensor) -> Tensor:
        """[tokens, layers, per_layer_width]"""
        projected = linear(gpu, embeddings, self._projection, step.lora("per_layer_model_projection"))
        rows, soft, table = step.rows, step.soft, self._table
        scale, eps = self._config.hidden_size**-0.5, self._config.norm_eps
        if isinstance(table, GatheredTable):
            rows, table, soft = table.rows[: len(rows)], table.staged, None
        mixed = embed_per_layer(gpu, rows, table, self._table_scale, projected, scale, self._norm, eps, soft)
        if lora := step.lora(PER_LAYER_TABLE):
            adapt_embeddings(gpu, mixed, step.rows, step.soft, lora, is_per_layer=True)
        return mixed


class Gemma4:
    def __init__(
        self,
        config: ModelConfig,
        weights: WeightSource,
        host_table: Matrix | GatheredTable | None = None,
        on_experts: Callable[[Experts], None] | None = None,
    ) -> None:
        """A `host_table` stands in for the per-layer embedding table of `weights`.

        `on_experts` gets each layer's experts before the next layer is loaded, and may move them.
        """
        self._config = config
        self.embeddings = weights.table("embed_tokens", config.vocab_size, config.hidden_size)
        self._per_layer = PerLayerEmbeddings(config, weights, host_table) if config.per_layer_width else None
        self._layers: list[Layer] = []
        for index in range(len(config.layers)):
            self._layers.append(layer := load_layer(config, weights, index))
            if on_experts and layer.mixture:
                on_experts(layer.mixture.experts)
        add_prefetches([(layer.projections, layer.per_layer_block, layer.mixture) for layer in self._layers])
        self._taps = config.block_drafter.taps if config.block_drafter else ()
        owners = [index for index, layer in enumerate(config.layers) if layer.owns_kv]
        self._last_for_all_rows = max([*owners, *self._taps])
        self._norm = weights.vector("norm", config.hidden_size)
        self._embedding_scale = rounded_root(config.hidden_size, self._norm.dtype)
        self.head = load_head(config, weights, self.embeddings)

    def watch_experts(self, watcher: Callable[[Tensor], None] | None) -> None:
        for layer in self._layers:
            if layer.mixture:
                layer.mixture.watcher = watcher

    def embed(self, gpu: Gpu | None, rows: Tensor, soft: SoftTokens | None = None, pdl: bool = False) -> Tensor:
        return embed(gpu, rows, self.embeddings, self._embedding_scale, self._norm.dtype, soft, pdl)

    def forward(self, gpu: Gpu | None, step: Step, out: Tensor) -> None:
        residual = Residual(self.embed(gpu, step.rows, step.soft), self._config.norm_eps)
        if lora := step.lora("embed_tokens"):
            adapt_embeddings(gpu, residual.hidden, step.rows, step.soft, lora)
        per_layer = self._per_layer.forward(gpu, step, residual.hidden) if self._per_layer else None

        block = None  # The per-layer embedding block of the layer before, which runs fused with this one's norm.
        for index, layer in enumerate(self._layers):
            qkv, residual = layer.projections.to_qkv(gpu, step, residual, layer.input_norm, block)
            if index in self._taps:
                step.taps[index] = residual.hidden
            if index == self._last_for_all_rows and step.outputs is not None:
                # Nothing more is stored or tapped, so from here on only the rows that need logits matter.
                q, step = rotate(gpu, qkv, layer.attention, *step.view_of(layer.config)), step.outputs
                if len(step.rows) == 0:
                    return
                residual, q = residual.select(step.sources), q.index_select(0, step.sources)
                per_layer = None if per_layer is None else per_layer.index_select(0, step.sources)
                attended = layer.projections.attend(gpu, step, layer.attention, q, is_rotated=True)
            else:
                attended = layer.projections.attend(gpu, step, layer.attention, qkv)
            residual = feed_forward(gpu, step, layer, residual.plus(attended, layer.post_attention_norm))
            if layer.per_layer_block and per_layer is not None:
                block = _adapted(layer.per_layer_block, step, layer.projections.name), per_layer[:, index]

        final_norm(gpu, add_block(gpu, residual, *block) if block else residual, self._norm, out)


def feed_forward(gpu: Gpu | None, step: Step, layer: Layer, residual: Residual) -> Residual:
    mlp, norm = layer.projections, layer.pre_feedforward_norm
    if layer.mixture:
        sums, routed, residual = layer.mixture.forward(gpu, step, residual, mlp, norm)
        return residual.plus(sums, layer.post_feedforward_norm, layer.scalar, routed)
    sums, residual = mlp.mlp(gpu, step, residual, norm)
    return residual.plus(all_reduce(step.ranks, sums), layer.post_feedforward_norm, layer.scalar)


def _adapted(block: PerLayerBlock, step: Step, layer: str) -> PerLayerBlock:
    loras = step.lora(layer, "per_layer_input_gate"), step.lora(layer, "per_layer_projection")
    return replace(block, loras=loras) if any(loras) else block


def rounded_root(width: int, dtype: torch.dtype) -> float:
    """transformers rounds an embedding's scale to the weights' dtype: 50.5 for E4B in bfloat16, not 50.596."""
    return torch.tensor(width**0.5).to(dtype).item()


def load_layer(config: ModelConfig, weights: WeightSource, index: int) -> Layer:
    layer, prefix = config.layers[index], f"layers.{index}"
    kind = config.kinds[layer.kind]

    def norm(name: str, width: int = config.hidden_size) -> Tensor:
        return weights.vector(f"{prefix}.{name}", width)

    q_norm = norm("self_attn.q_norm", kind.head_dim)
    k_norm = norm("self_attn.k_norm", kind.head_dim) if layer.owns_kv else None
    block, scalar = None, weights.scalar(f"{prefix}.layer_scalar")
    if config.per_layer_width:
        block = PerLayerBlock(
            gate=weights.matrix(f"{prefix}.per_layer_input_gate", config.per_layer_width, config.hidden_size),
            projection=weights.matrix(f"{prefix}.per_layer_projection", config.hidden_size, config.per_layer_width),
            post_norm=norm("post_per_layer_input_norm"),
            activation=config.activation,
            scale=scalar,
        )
    return Layer(
        config=layer,
        # Gemma 4 does not divide its scores by the root of the head's width.
        attention=Attention(kind, config.num_heads, score_scale=1.0, eps=config.norm_eps, q_norm=q_norm, k_norm=k_norm),
        projections=load_projections(config, weights, index),
        input_norm=norm("input_layernorm"),
        post_attention_norm=norm("post_attention_layernorm"),
        pre_feedforward_norm=norm("pre_feedforward_layernorm"),
        post_feedforward_norm=norm("post_feedforward_layernorm"),
        mixture=Mixture(config, config.experts, weights, prefix) if config.experts else None,
        scalar=1.0 if block else scalar,
        per_layer_block=block,
    )
