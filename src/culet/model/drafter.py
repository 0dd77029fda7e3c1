"""Gemma 4's MTP drafter (`-assistant`): a few small layers that read the target's last hidden state and its KV cache.

Its input is `pre_projection(concat(embedding, state))`, where the state is the target's at first and its own
`post_projection(output)` from then on. The state's half of that GEMM is called the carry here. The two projections are
multiplied together at load time, so one GEMM takes an output to the next carry, with nothing to concatenate.
"""

import torch
from torch import Tensor

from culet.checkpoint.drafter import Clusters, DrafterConfig
from culet.kernels.fused.residual import Residual, final_norm
from culet.kernels.gemm.linear import linear, linear_sums, normed_linear
from culet.kernels.quant.layouts import Dense, Matrix
from culet.kernels.runtime.gpu import Gpu
from culet.kernels.sampling.head import Head, compute_logits
from culet.kernels.speculative import narrow
from culet.kernels.speculative.drafts import ClusteredTable, DraftOutput, draft_from_clusters, draft_from_logits
from culet.model.gemma4 import Gemma4, feed_forward, load_layer
from culet.model.step import Step
from culet.weights.source import WeightSource


class Drafter:
    def __init__(self, config: DrafterConfig, weights: WeightSource, target: Gemma4) -> None:
        self.config = text = config.text
        self.target_width, self._target = config.target_width, target
        self._layers = [load_layer(text, weights, index) for index in range(len(text.layers))]
        width, norm = text.hidden_size, weights.vector("norm", text.hidden_size)

        pre = weights.matrix("pre_projection", width, 2 * config.target_width).dequantize(torch.float32)
        post = weights.matrix("post_projection", config.target_width, width).dequantize(torch.float32)
        from_embedding, from_state = pre.chunk(2, dim=1)
        self._from_embedding = Dense(from_embedding.to(norm.dtype).contiguous())
        self._from_state = Dense(from_state.to(norm.dtype).contiguous())
        to_carry = (from_state @ post).to(norm.dtype)

        table = weights.table("embed_tokens" if text.tied_head else "lm_head", text.vocab_size, width)
        self._head = (
            _DenseHead(table, norm, to_carry)
            if config.clusters is None
            else _CentroidHead(config.clusters, weights, table, norm, to_carry)
        )
        self._is_narrow = (
            config.clusters is not None
            and config.clusters.count % 16 == 0
            and all(narrow.suits(own.qkv, own.gate_up, own.down) for own in (each.projections for each in self._layers))
        )

    def first_carry(self, gpu: Gpu | None, states: Tensor) -> Tensor:
        """The first draft's carry, from the target's hidden states after its final norm."""
        return linear(gpu, states, self._from_state)

    def draft(self, gpu: Gpu | None, step: Step, carry: Tensor, out: DraftOutput) -> Tensor:
        """Drafts the token after each row's, and returns the next carry. Nothing is written to the cache."""
        # Only the rows' tokens change within a round, and nothing reads those before its PDL wait.
        embeddings = self._target.embed(gpu, step.rows, pdl=out.index > 0)
        embedded = linear_sums(gpu, embeddings, self._from_embedding)
        if self._is_narrow and len(carry) <= narrow.MAX_ROWS and step.ranks is None:
            return self._draft_narrow(gpu, step, Residual(carry, self.config.norm_eps).plus(embedded, None), out)
        residual = Residual(carry.contiguous(), self.config.norm_eps).plus(embedded, None)
        for layer in self._layers:
            q, residual = layer.projections.to_qkv(gpu, step, residual, layer.input_norm)
            attended = layer.projections.attend(gpu, step, layer.attention, q)
            residual = feed_forward(gpu, step, layer, residual.plus(attended, layer.post_attention_norm))
        return self._head.draft(gpu, residual, out)

    def _draft_narrow(self, gpu: Gpu | None, step: Step, residual: Residual, out: DraftOutput) -> Tensor:
        assert isinstance(self._head, _CentroidHead)
        for layer in self._layers:
            own = layer.projections
            q, residual = narrow.narrow_linear(gpu, residual, layer.input_norm, own.qkv)
            residual = residual.plus(own.attend(gpu, step, layer.attention, q), layer.post_attention_norm)
            norm = layer.pre_feedforward_norm
            sums, residual = narrow.narrow_mlp(gpu, residual, norm, own.gate_up, own.down, own.activation)
            residual = residual.plus(sums, layer.post_feedforward_norm, layer.scalar)
        return self._head.draft(gpu, residual, out, is_narrow=True)


class _DenseHead:
    def __init__(self, table: Matrix, norm: Tensor, to_carry: Tensor) -> None:
        self._head, self._norm, self._to_carry = Head(table, None), norm, Dense(to_carry)

    def draft(self, gpu: Gpu | None, residual: Residual, out: DraftOutput) -> Tensor:
        output = torch.empty_like(residual.hidden)
        logits = torch.empty(len(output), self._head.matrix.shape[0], dtype=torch.float32, device=output.device)
        final_norm(gpu, residual, self._norm, output)
        compute_logits(gpu, output, self._head, logits)
        draft_from_logits(gpu, logits, out)
        return linear(gpu, output, self._to_carry)


class _CentroidHead:
    def __init__(
        self, clusters: Clusters, weights: WeightSource, table: Matrix, norm: Tensor, to_carry: Tensor
    ) -> None:
        vocab_size, width = table.shape
        centroids = weights.matrix("masked_embedding.centroids", clusters.count, width).dequantize(norm.dtype)
        tokens = weights.token_ids("masked_embedding.token_ordering", vocab_size)
        values = table.rows(tokens).dequantize(norm.dtype).view(clusters.count, -1, width)
        self._table = ClusteredTable(values, tokens.view(clusters.count, -1), clusters.num_searched)
        self._norm = norm
        self._to_carry_and_scores = Dense(torch.cat([to_carry, centroids]))

    def draft(self, gpu: Gpu | None, residual: Residual, out: DraftOutput, is_narrow: bool = False) -> Tensor:
        both, residual = (narrow.narrow_linear if is_narrow else normed_linear)(
            gpu, residual, self._norm, self._to_carry_and_scores
        )
        width = len(self._norm)
        draft_from_clusters(gpu, both[:, width:], residual.hidden, self._norm, residual.eps, self._table, out)
        return both[:, :width]
