"""Which weights each GEMM of a Gemma layer prefetches into L2, so that DRAM stays busy while small kernels run.

Most of it is for the gate and up, which follow the longest run of small kernels. The bounds count weights per SM, and
come from a search on an H100 at the shapes of E4B, 26B-A4B and 31B.
"""

from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

from culet.kernels.fused.per_layer import PerLayerBlock
from culet.kernels.gemm.dispatch import MAX_GEMV_ROWS, MAX_NORMED_ROWS, MAX_PACKED_GEMV_ROWS
from culet.kernels.gemm.prefetch import Prefetch, PrefetchRange
from culet.kernels.runtime.gpu import Gpu
from culet.model.mixture import Mixture
from culet.model.projections import LayerPrefetches, Projections


def add_prefetches(layers: list[tuple[Projections, PerLayerBlock | None, Mixture | None]]) -> None:
    for (own, block, mixture), following in zip_longest(layers, [projections for projections, *_ in layers[1:]]):
        # A copy, since a reference cycle would keep the weights on the GPU after the engine has closed.
        own.prefetches = partial(_plan, copy(own), following, block, mixture)


def _plan(
    own: Projections,
    following: Projections | None,
    block: PerLayerBlock | None,
    mixture: Mixture | None,
    gpu: Gpu | None,
    tokens: int,
) -> LayerPrefetches:
    if gpu is None:
        return LayerPrefetches()
    fused_block: Prefetch = ()
    if block and following and block.fuses_in_cluster(gpu, tokens, following.qkv):
        fused_block = PrefetchRange(block.gate), PrefetchRange(block.projection)
    layer = _Layer(own, following, fused_block, tokens, is_hopper=gpu.target.has_wgmma)
    if mixture:
        return _with_mixture(layer, mixture, gpu)
    if tokens > MAX_GEMV_ROWS:
        return _with_many_tokens(layer)
    return _with_per_layer_block(layer) if block else _with_few_tokens(layer)


@dataclass(frozen=True, slots=True)
class _Layer:
    """One layer in one step."""

    own: Projections
    following: Projections | None
    fused_block: Prefetch  # The per-layer embedding block's weights, if that block is one kernel in this step.
    tokens: int
    is_hopper: bool

    @property
    def is_packed_on_hopper(self) -> bool:
        return self.is_hopper and not self.own.down.format.is_plain

    @property
    def is_narrow_on_hopper(self) -> bool:
        return self.is_packed_on_hopper and self.own.down.format.code.bits <= 4

    @property
    def next_qkv(self) -> Prefetch:
        return (PrefetchRange(self.following.qkv),) if self.following else ()

    @property
    def more_gate_up(self) -> Prefetch:
        """It helps only a GEMM that can far outrun DRAM, and only a separate norm kernel leaves time to fetch it."""
        helps = self.is_hopper and self.tokens > MAX_NORMED_ROWS and not self.is_narrow_on_hopper
        return self.gate_up(100_000, 145_000) if helps else ()

    def gate_up(self, start: int, stop: int) -> Prefetch:
        return (PrefetchRange(self.own.gate_up, start, stop),)

    def down(self, stop: int) -> Prefetch:
        return (PrefetchRange(self.own.down, 0, stop),)


def _with_mixture(layer: _Layer, mixture: Mixture, gpu: Gpu) -> LayerPrefetches:
    if layer.is_hopper and layer.tokens == 1:  # DRAM idles during the router, and while the experts' down computes.
        most_of_qkv = (PrefetchRange(layer.following.qkv, 0, 100_000),) if layer.following else ()
        return LayerPrefetches(out=layer.gate_up(0, 100_000), experts=most_of_qkv)
    if not mixture.experts.are_worth_prefetching(layer.tokens, gpu.target):  # It would only delay the small GEMMs.
        return LayerPrefetches()
    out, gate_up, down = ((PrefetchRange(mixture.experts.gate_up, at, at + 100_000),) for at in (0, 100_000, 200_000))
    pages = 2048 if layer.is_hopper else 0  # E4B's attention is bound by latency, and gains nothing from this.
    return LayerPrefetches(out=out, gate_up=gate_up, down=down, experts=layer.next_qkv, page_bytes=pages)


def _with_many_tokens(layer: _Layer) -> LayerPrefetches:
    """Attention keeps DRAM busy, so the qkv prefetches nothing."""
    out = layer.gate_up(0, 60_000) if layer.is_hopper else ()
    after_block = layer.next_qkv if layer.fused_block else ()
    if layer.is_packed_on_hopper:
        # Neither down nor, beside the fused block's clusters, the next qkv can start early and load its weights.
        own_down = layer.down(100_000) if layer.tokens <= 32 else ()
        return LayerPrefetches(out=out, gate_up=layer.fused_block + own_down, down=after_block)
    # LoRA's shrink takes the SMs that a fused block leaves free, in which the next qkv would have started.
    return LayerPrefetches(out=out, gate_up=layer.fused_block, adapted_down=after_block)


def _with_few_tokens(layer: _Layer) -> LayerPrefetches:
    out = layer.gate_up(100_000, 200_000) if layer.is_packed_on_hopper else layer.more_gate_up
    return LayerPrefetches(qkv=layer.gate_up(0, 100_000), out=out, down=layer.next_qkv)


def _with_per_layer_block(layer: _Layer) -> LayerPrefetches:
    """For few tokens. The block's kernels are small, so the next qkv starts beside them and loads its own weights."""
    is_narrow = layer.is_narrow_on_hopper
    if is_narrow and layer.tokens <= MAX_NORMED_ROWS:  # The GEMMs that prefetch are too short to start many runs.
        thirds = [(PrefetchRange(layer.own.gate_up, at, at + 50_000, 8),) for at in (0, 50_000, 100_000)]
        return LayerPrefetches(previous_block=thirds[0], qkv=thirds[1], out=thirds[2])
    share = 100_000 if is_narrow else 50_000
    early, qkv, out = layer.gate_up(0, share), layer.gate_up(share, 2 * share), layer.more_gate_up + layer.fused_block
    # A fused block prefetches nothing, so down takes over the next layer's early share.
    down = (PrefetchRange(layer.following.gate_up, 0, share),) if layer.following and layer.fused_block else ()
    if is_narrow and layer.tokens <= MAX_PACKED_GEMV_ROWS:  # Down waits for gate and up, and they leave DRAM idle.
        own_down = layer.down(250_000)
        return LayerPrefetches(previous_block=early, qkv=qkv, out=out, gate_up=own_down, down=layer.next_qkv + down)
    own_out = (PrefetchRange(layer.own.out),) if layer.more_gate_up else ()
    return LayerPrefetches(previous_block=early, qkv=own_out + qkv, out=out, down=down)
