"""What each product of a Gemma layer asks L2 for. The amounts come from a search on an H100 at E4B's shapes."""

from typing import NamedTuple

from culet.kernels.look_ahead import LookAhead, Sample
from culet.kernels.per_layer import Branch
from culet.kernels.product import MAX_NORMED_ROWS
from culet.kernels.product_tiles import MAX_FOLDED_ROWS
from culet.kernels.runtime.gpu import Gpu
from culet.model.projections import Projections


class LookAheads(NamedTuple):
    """By the product that asks."""

    qkv: LookAhead = ()
    out: LookAhead = ()
    gate_up: LookAhead = ()
    down: LookAhead = ()
    entering_branch: LookAhead = ()  # That ends the layer before, unless a cluster takes it.


def plan_look_aheads(
    gpu: Gpu | None,
    tokens: int,
    own: Projections,
    following: Projections | None,
    branch: Branch | None,
    has_experts: bool,
) -> LookAheads:
    """Most of it is for the gate and up, which follow the longest run of small kernels."""
    if gpu is None:
        return LookAheads()
    is_hopper, next_qkv = gpu.target.has_warpgroup_products, (Sample(following.qkv),) if following else ()
    for_cluster: LookAhead = ()
    if branch and following and branch.takes_a_cluster(gpu, tokens, following.qkv):
        for_cluster = Sample(branch.gate), Sample(branch.projection)
    if tokens > MAX_FOLDED_ROWS:  # Attention then keeps DRAM busy.
        has_gap = is_hopper and not has_experts
        return LookAheads(out=(Sample(own.gate_up, 0, 60_000),) if has_gap else (), gate_up=for_cluster)
    if has_experts:
        return LookAheads(down=next_qkv)
    # Only a product that can outrun DRAM by far has a use for more, and only behind a norm is there time to fetch it.
    wants_more = is_hopper and tokens > MAX_NORMED_ROWS and own.down.format.code.bits > 4
    out = (Sample(own.gate_up, 100_000, 145_000),) if wants_more else ()
    if branch is None:
        return LookAheads((Sample(own.gate_up, 0, 100_000),), out, down=next_qkv)
    # Behind the branch's small products, the next q, k and v are already on their way.
    qkv, early = (Sample(own.gate_up, 50_000, 100_000),), (Sample(following.gate_up),) if following else ()
    return LookAheads(qkv, out, for_cluster, early if for_cluster else (), entering_branch=(Sample(own.gate_up),))
