"""Which weights each GEMM of a Gemma layer prefetches into L2, so that DRAM stays busy while small kernels run.

The amounts come from a search on an H100 at the shapes of E4B, 26B-A4B and 31B.
"""

from copy import copy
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
    """Most of it is for the gate and up, which follow the longest run of small kernels."""

    def gate_up(start: int, stop: int) -> Prefetch:
        return (PrefetchRange(own.gate_up, start, stop),)

    if gpu is None:
        return LayerPrefetches()
    is_hopper, next_qkv = gpu.target.has_wgmma, (PrefetchRange(following.qkv),) if following else ()
    fused_block: Prefetch = ()
    if block and following and block.fuses_in_cluster(gpu, tokens, following.qkv):
        fused_block = PrefetchRange(block.gate), PrefetchRange(block.projection)
    if mixture and is_hopper and tokens == 1:  # DRAM idles during the router, and while the experts' down computes.
        most_of_qkv = (PrefetchRange(following.qkv, 0, 100_000),) if following else ()
        return LayerPrefetches(out=gate_up(0, 100_000), experts=most_of_qkv)
    if mixture:  # With a few tokens, prefetches only delay its small GEMMs.
        if not mixture.experts.are_worth_prefetching(tokens, gpu.target):
            return LayerPrefetches()
        thirds = [(PrefetchRange(mixture.experts.gate_up, at, at + 100_000),) for at in (0, 100_000, 200_000)]
        pages = 2048 if is_hopper else 0  # E4B's attention is bound by latency, and gains nothing from this.
        return LayerPrefetches(out=thirds[0], gate_up=thirds[1], down=thirds[2], experts=next_qkv, page_bytes=pages)
    if tokens > MAX_GEMV_ROWS:  # Attention then keeps DRAM busy.
        out, after_block = gate_up(0, 60_000) if is_hopper else (), next_qkv if fused_block else ()
        if is_hopper and not own.down.format.is_plain and (tokens <= 32 or fused_block):
            # Neither down nor, beside the fused block's clusters, the next qkv can start early and load its weights.
            own_down = (PrefetchRange(own.down, 0, 100_000),) if tokens <= 32 else ()
            return LayerPrefetches(out=out, gate_up=fused_block + own_down, down=after_block)
        # LoRA's shrink takes the SMs that a fused block leaves free, in which the next qkv would have started.
        return LayerPrefetches(out=out, gate_up=fused_block, adapted_down=after_block)
    is_packed, has_norm_kernel = is_hopper and not own.down.format.is_plain, tokens > MAX_NORMED_ROWS
    is_narrow = is_packed and own.down.format.code.bits <= 4
    # More helps only a GEMM that can far outrun DRAM, and only a separate norm kernel leaves time to fetch it.
    out = gate_up(100_000, 145_000) if is_hopper and has_norm_kernel and not is_narrow else ()
    if block is None:
        return LayerPrefetches(gate_up(0, 100_000), gate_up(100_000, 200_000) if is_packed else out, down=next_qkv)
    # The block's kernels are small, so the next layer's qkv starts beside them and loads its own weights.
    if is_narrow and not has_norm_kernel:  # The GEMMs that prefetch are then too short to start many runs.
        early, by_qkv, by_out = ((PrefetchRange(own.gate_up, at, at + 50_000, 8),) for at in (0, 50_000, 100_000))
        return LayerPrefetches(by_qkv, by_out, previous_block=early)
    share = 100_000 if is_narrow else 50_000
    down = (PrefetchRange(following.gate_up, 0, share),) if following and fused_block else ()
    planned = LayerPrefetches(gate_up(share, 2 * share), out + fused_block, (), down, previous_block=gate_up(0, share))
    if is_narrow and tokens <= MAX_PACKED_GEMV_ROWS:  # Down starts only once gate and up end, and they leave DRAM idle.
        return planned._replace(gate_up=(PrefetchRange(own.down, 0, 250_000),), down=next_qkv + down)
    return planned._replace(qkv=(PrefetchRange(own.out), *planned.qkv)) if out else planned
