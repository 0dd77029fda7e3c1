"""From a model, the flags and a device's memory to the engine's limits and the size of its KV arena."""

import bisect
import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from culet.config.engine import EngineConfig
from culet.config.media import IMAGE_BUDGETS, VisionTowerConfig
from culet.config.model import ModelConfig
from culet.config.shard import Shard
from culet.errors import ConfigError
from culet.pages.geometry import PAGE_TOKENS, ArenaGeometry, PageKind, with_gaps
from culet.plan.hardware import Hardware
from culet.plan.offload import USEFUL_CONTEXT, Offload, cannot_pin
from culet.plan.sizes import WeightSizes
from culet.scheduler.step import MAX_STEPS_IN_FLIGHT, Limits

_LARGE_GPU_BYTES = 40 * 10**9
_SERVER_GPU_BYTES = 60 * 10**9  # From here up a GPU serves many users, so it gives up no throughput for context.
_USEFUL_CONTEXT = 131_072
_NEARLY = 0.9  # Of the longest context, where a useful one is out of reach. The last tenth costs too much.
_SPARE_SHARE = 0.025  # What a raised share still leaves free, for a desktop on the same GPU.
_CUDA_BYTES = 900 * 10**6  # What no tensor accounts for: the context, the libraries' code and the graphs' nodes.
_ADAPTED_GRAPH_BYTES = 300 * 10**6  # Steps with adapters have graphs of their own.
# Tokens times one layer's MLP bytes. Beyond it, launch overhead is hidden, so padding to a CUDA graph would only cost.
_GRAPH_WORK = 8192 * 80 * 10**6
_GRAPH_TOKENS = range(2048, 8192 + 1, 512)  # Candidates for the longest step with a CUDA graph.
_FRAGMENTATION = 1.25
_CPU_ARENA_BYTES = 4 * 10**9  # The host's memory is not ours to fill.
_UNIFIED_SHARE = 0.25  # With unified memory, the most of what is free that the KV cache takes.
# The most of the KV cache to give up for the head's screen (its int8 copy), and for per-layer embeddings on the GPU.
_SCREEN_SHARE, _TABLE_SHARE = 0.2, 0.6
_CACHED_SEQUENCES = 64  # Room for prefixes beyond the limits, on the CPU, where pages cost nothing until they are used.
_LEAST_DRAFTED_ROWS = 128  # Of a step whose drafts adapt, so that a few slots can all have long ones.
BLOCK_LOGIT_ROWS = 128  # How many rows of logits a block drafter computes at once, unless it has more sequences.
SCORED_ROWS = 128  # How many rows of logits are held at once for prompt logprobs.

_Key = TypeVar("_Key")


class _Budget(NamedTuple):
    max_num_seqs: int = 128
    step_tokens: int = 8192  # At most.
    share: float = 0.9


# What to take for flags that were not given. Each leaves more for the KV cache than the last, and changes no answer.
_BUDGETS = (
    _Budget(),
    _Budget(32),
    _Budget(16, 1024),
    _Budget(16, 1024, 0.95),
    _Budget(8, 512, 0.95),
    _Budget(4, 256, 0.95),
)
# Each step of a prompt copies nearly all the experts that are in host memory, so short steps would be slow.
_OFFLOADING_BUDGETS = tuple(budget for budget in _BUDGETS if budget.step_tokens >= 1024)


class NoRoomError(ConfigError):
    """The flags are sound, but the device's memory is too small for them."""


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    limits: Limits
    arena: ArenaGeometry
    scratch_bytes: int  # For activations, logits, graphs and CUDA itself, and what loading has yet to take.
    weight_bytes: int  # On the device.
    graph_tokens: int  # Of the longest step that has a graph.
    share: float  # `gpu_memory_utilization`, as given or chosen.
    screen_bytes: int = 0  # Of the head's int8 copy, which `weight_bytes` includes; zero for none.
    host_bytes: int = 0  # Of the per-layer embedding table, if it stays in the host's memory.
    read_bytes: int = 0  # Of weights, by a step of one token.
    offload: Offload | None = None  # The experts in host memory.
    host_tower_bytes: int = 0  # Of the towers' layers, if they stay in host memory until an input needs them.
    host_slabs: int = 0  # The most that the prefix cache's second tier may grow to. `plan_host_slabs` chooses it.

    @property
    def host_weight_bytes(self) -> int:
        return self.host_bytes + self.host_tower_bytes + (self.offload.host_bytes if self.offload else 0)

    @property
    def host_cache_bytes(self) -> int:
        return self.host_slabs * self.arena.slab_bytes

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.arena.num_bytes + self.scratch_bytes

    def ceiling(self, bytes_per_s: float) -> float:
        """The most steps a second of one token, at this bandwidth of the GPU's memory."""
        copy_s = self.offload.copied_bytes / self.offload.bus_bytes_per_s if self.offload else 0
        return bytes_per_s / (self.read_bytes + copy_s * bytes_per_s)


def plan_memory(
    model: ModelConfig, config: EngineConfig, hardware: Hardware, weights: WeightSizes, element_bytes: int
) -> MemoryPlan:
    """The hardware's `free_bytes` are those before the weights are on it. With several ranks, the plan is for each.

    The arena always holds one sequence of the longest length, so preempting the others lets any request finish.
    On a small GPU the towers' layers get a place only if that costs little of a useful context, and no expert its own.
    """
    is_small = hardware.is_gpu and not hardware.is_unified and hardware.total_bytes < _SERVER_GPU_BYTES
    if not (is_small and model.media.is_on and weights.tower_layer_bytes):
        return _place_text(model, config, hardware, weights, element_bytes)
    lighter = replace(weights, num_bytes=weights.num_bytes - weights.tower_layer_bytes)
    without = _place_text(model, config, hardware, lighter, element_bytes)
    with contextlib.suppress(NoRoomError):
        plan = _place_text(model, config, hardware, weights, element_bytes)
        enough = min(useful_context(model, config), _NEARLY * without.limits.max_model_len)
        if plan.limits.max_model_len >= enough and plan.offload == without.offload:
            return plan
    return replace(without, host_tower_bytes=weights.tower_layer_bytes)


def _place_text(
    model: ModelConfig, config: EngineConfig, hardware: Hardware, weights: WeightSizes, element_bytes: int
) -> MemoryPlan:
    """The per-layer table, then the head's screen, get a place if that costs no context and little of the arena."""
    model = Shard.largest(model, config).model
    movable_bytes = weights.table_bytes if hardware.is_gpu and not hardware.is_unified else 0
    least_bytes = weights.num_bytes - movable_bytes
    budget, plan = _place_experts(model, config, hardware, replace(weights, num_bytes=least_bytes), element_bytes)
    plan = replace(plan, host_bytes=movable_bytes, read_bytes=weights.layer_read_bytes + weights.head_bytes)

    def with_more(extra_bytes: int, share: float) -> MemoryPlan | None:
        with contextlib.suppress(NoRoomError):
            more = replace(weights, num_bytes=plan.weight_bytes + extra_bytes)
            other = _fit(model, config, budget, hardware, more, element_bytes)
            if other.limits == plan.limits and other.arena.num_slabs >= (1 - share) * plan.arena.num_slabs:
                return replace(plan, arena=other.arena, weight_bytes=other.weight_bytes)
        return None

    if with_table := with_more(movable_bytes, _TABLE_SHARE):
        plan = replace(with_table, host_bytes=0)
    if (screen_bytes := weights.screen_bytes) and (screened := with_more(screen_bytes, _SCREEN_SHARE)):
        plan = replace(screened, screen_bytes=screen_bytes, read_bytes=weights.layer_read_bytes + screen_bytes)
    return plan


def sequences_that_fit(plan: MemoryPlan, length: int) -> int:
    """How many of this length can run at once, if they share no prefix."""

    def slabs(count: int) -> int:
        return _slabs_for_all(plan.arena, replace(plan.limits, max_model_len=length, max_num_seqs=count))

    return bisect.bisect_right(range(1, plan.limits.max_num_seqs + 1), plan.arena.num_slabs, key=slabs)


def useful_context(model: ModelConfig, config: EngineConfig) -> int:
    return config.max_model_len or min(model.max_positions, _USEFUL_CONTEXT)


def first_useful(plans: Mapping[_Key, MemoryPlan], useful: int) -> tuple[_Key, MemoryPlan]:
    """The first with a useful context, or else with nearly the longest."""
    longest = max(plan.limits.max_model_len for plan in plans.values())
    enough = useful if longest >= useful else _NEARLY * longest
    return next((key, plan) for key, plan in plans.items() if plan.limits.max_model_len >= enough)


def _place_experts(
    model: ModelConfig, config: EngineConfig, hardware: Hardware, weights: WeightSizes, element_bytes: int
) -> tuple[_Budget, MemoryPlan]:
    """Keeps as many experts in host memory as `cpu_offload_gb` says, or else as few as give a useful context."""
    experts, asked_gib = weights.experts, config.cpu_offload_gb
    if experts is None or asked_gib == 0 or not hardware.is_gpu or hardware.is_unified:
        return _trade(model, config, hardware, weights, element_bytes)

    def offloading(count: int) -> tuple[_Budget, MemoryPlan]:
        if count == 0:
            return _trade(model, config, hardware, weights, element_bytes)
        offload = Offload(experts, count, hardware.bus_bytes_per_s)
        lighter = replace(weights, num_bytes=weights.num_bytes - offload.saved_bytes)
        budget, plan = _trade(model, config, hardware, lighter, element_bytes, _OFFLOADING_BUDGETS)
        return budget, replace(plan, offload=offload)

    def context(count: int) -> int:
        with contextlib.suppress(NoRoomError):
            return offloading(count)[1].limits.max_model_len
        return 0

    most = experts.most_within(hardware.pinnable_bytes)
    if asked_gib:
        if experts.nearest_count(asked_gib) > most:
            raise ConfigError(f"--cpu-offload-gb is {asked_gib:g}, but {cannot_pin(hardware.pinnable_bytes)}.")
        return offloading(experts.nearest_count(asked_gib))
    wanted = min(config.max_model_len or USEFUL_CONTEXT, context(most))
    try:
        return offloading(0 if context(0) >= wanted else bisect.bisect_left(range(most), wanted, lo=1, key=context))
    except NoRoomError as error:
        if most == experts.count - 1:
            raise
        raise NoRoomError(f"{error} Experts could leave the GPU, but {cannot_pin(hardware.pinnable_bytes)}.") from None


def _trade(
    model: ModelConfig,
    config: EngineConfig,
    hardware: Hardware,
    weights: WeightSizes,
    element_bytes: int,
    budgets: tuple[_Budget, ...] = _BUDGETS,
) -> tuple[_Budget, MemoryPlan]:
    """Gives up as little as it can for a useful context."""
    most_share = max(_Budget().share, round(hardware.free_bytes / hardware.total_bytes - _SPARE_SHARE, 3))
    plans = {}
    for usual in budgets if hardware.is_gpu and hardware.total_bytes < _SERVER_GPU_BYTES else budgets[:1]:
        share = config.gpu_memory_utilization or min(usual.share, most_share)
        budget = _Budget(config.max_num_seqs or usual.max_num_seqs, usual.step_tokens, share)
        try:
            plans[budget] = _fit(model, config, budget, hardware, weights, element_bytes)
        except NoRoomError as error:
            refusal = error
    if not plans:
        raise refusal
    return first_useful(plans, useful_context(model, config))


def _fit(
    model: ModelConfig,
    config: EngineConfig,
    budget: _Budget,
    hardware: Hardware,
    weights: WeightSizes,
    element_bytes: int,
) -> MemoryPlan:
    weight_bytes, on_gpu = weights.num_bytes, hardware.is_gpu
    limits = _wanted_limits(model, config, budget, hardware.total_bytes, on_gpu)
    graph_tokens = min(limits.max_step_tokens, _graph_tokens(model, weights.main_format))
    dequantizes = hardware.copies_weights and weights.main_format != "bf16"
    scratch_bytes = _scratch_bytes(model, limits, graph_tokens, element_bytes, on_gpu, dequantizes)
    scratch_bytes += weights.loading_bytes if on_gpu else 0
    room_bytes = max(hardware.free_bytes - weight_bytes - scratch_bytes, 0)
    if config.kv_cache_memory_bytes is not None:
        kv_bytes = config.kv_cache_memory_bytes
        if kv_bytes > room_bytes:
            raise NoRoomError(
                f"--kv-cache-memory-bytes asks for {_size(kv_bytes)}, but only {_size(room_bytes)} is free beside "
                f"{_size(weight_bytes)} of weights and {_size(scratch_bytes)} of scratch; lower it."
            )
    elif on_gpu:
        allowed_bytes = int(budget.share * hardware.total_bytes) - weight_bytes - scratch_bytes
        kv_bytes = min(max(allowed_bytes, 0), room_bytes)
    else:
        kv_bytes = min(_CPU_ARENA_BYTES, room_bytes)

    kinds = page_kinds(model.with_cache_dtype(config.kv_cache_dtype), element_bytes)
    arena = ArenaGeometry(kinds, kv_bytes // ArenaGeometry(kinds, 0).slab_bytes)
    longest = _longest_sequence(arena, limits)
    if longest < limits.max_model_len and (config.max_model_len is not None or longest == 0):
        length = config.max_model_len or PAGE_TOKENS
        needed_bytes = _slabs_for_one(arena, limits, length) * arena.slab_bytes
        remedies = _remedies(config, hardware, longest, weight_bytes + scratch_bytes + needed_bytes)
        raise NoRoomError(
            f"One sequence of {length} tokens needs {_size(needed_bytes)} of KV cache, but there is "
            f"{_size(kv_bytes)} for it beside {_size(weight_bytes)} of weights and {_size(scratch_bytes)} of "
            f"scratch, with {_size(hardware.free_bytes)} of {_size(hardware.total_bytes)} free; {remedies}."
        )
    limits = replace(limits, max_model_len=longest)
    if config.kv_cache_memory_bytes is None:
        num_kept = limits.max_num_seqs + (_CACHED_SEQUENCES if config.enable_prefix_caching and not on_gpu else 0)
        most_slabs = _slabs_for_all(arena, replace(limits, max_num_seqs=num_kept))
        if hardware.is_unified:
            modest_slabs = int(_UNIFIED_SHARE * room_bytes) // arena.slab_bytes
            most_slabs = min(most_slabs, max(modest_slabs, _slabs_for_one(arena, limits, longest)))
        arena = replace(arena, num_slabs=min(arena.num_slabs, most_slabs))
    return MemoryPlan(limits, arena, scratch_bytes, weight_bytes, graph_tokens, budget.share)


def _wanted_limits(model: ModelConfig, config: EngineConfig, budget: _Budget, total_bytes: int, on_gpu: bool) -> Limits:
    max_model_len = config.max_model_len or model.max_positions
    if max_model_len > model.max_positions:
        raise ConfigError(f"--max-model-len is {max_model_len}, but the model has {model.max_positions} positions.")
    is_roomy = total_bytes >= _LARGE_GPU_BYTES and budget.share * total_bytes >= _LARGE_GPU_BYTES / 2
    usual_step_tokens = min(budget.step_tokens, 8192 if is_roomy else 2048) if on_gpu else 512
    speculation = config.speculation
    decode_tokens = slot_rows = 1 + (speculation.lengths[-1] if speculation else 0)
    if adapts := speculation is not None and speculation.adapts:  # Long drafts do not pay under a heavy load.
        slot_rows = min(slot_rows, 4 if is_roomy else 2)
    max_step_tokens = config.max_num_batched_tokens or max(usual_step_tokens, budget.max_num_seqs * slot_rows)
    if max_step_tokens < slot_rows:
        raise ConfigError(
            f"--max-num-batched-tokens is {max_step_tokens}, but a token and its drafts take {slot_rows}."
        )
    # Every running sequence has its rows in every step. Both flags are upper bounds, so the lower one decides.
    max_num_seqs = min(budget.max_num_seqs, max_step_tokens // slot_rows)
    if adapts:
        slot_rows = min(max(slot_rows, min(_LEAST_DRAFTED_ROWS, max_step_tokens) // max_num_seqs), decode_tokens)
    asked_tokens = max_step_tokens
    if whole_images := model.media.has_bidirectional_images:  # A step must hold the largest, whatever was asked for.
        max_step_tokens = max(max_step_tokens, min(max(IMAGE_BUDGETS), max_model_len))
    # Short steps were chosen to save memory, so one that an image lengthens takes the place of all those in flight.
    overlaps = max_step_tokens < MAX_STEPS_IN_FLIGHT * asked_tokens
    has_priorities = config.scheduling_policy == "priority"
    limits = Limits(max_model_len, max_num_seqs, max_step_tokens, decode_tokens, whole_images, has_priorities)
    limits = replace(limits, max_adapters=config.adapter_slots, overlaps_full_steps=overlaps)
    return replace(limits, mean_decode_tokens=slot_rows) if adapts else limits


def _graph_tokens(model: ModelConfig, weight_format: str) -> int:
    expert_width = model.experts.num_chosen * model.experts.width if model.experts else 0
    mlp_weights = 3 * model.hidden_size * (max(layer.mlp_width for layer in model.layers) + expert_width)
    most = _GRAPH_WORK // (mlp_weights * (1 if weight_format == "fp8" else 2))  # Other formats multiply in bfloat16.
    return max((tokens for tokens in _GRAPH_TOKENS if tokens <= most), default=_GRAPH_TOKENS.start)


def _scratch_bytes(
    model: ModelConfig, limits: Limits, graph_tokens: int, element_bytes: int, on_gpu: bool, dequantizes: bool
) -> int:
    """An estimate. CUDA graphs and eager steps allocate from separate pools."""
    mlp_width = max(layer.mlp_width for layer in model.layers)
    elements_per_token = (
        3 * mlp_width
        + 6 * model.hidden_size
        + 2 * len(model.layers) * model.per_layer_width
        + 2 * model.num_heads * max(kind.head_dim for kind in model.kinds)
        + (model.experts.num_chosen * (model.hidden_size + model.experts.width) if model.experts else 0)
    )
    draft_bytes = 0
    if drafter := model.block_drafter:  # Its taps, apart and joined; two batches of logits, and two of one draft.
        elements_per_token += 2 * len(drafter.taps) * model.hidden_size
        draft_bytes = 2 * (max(BLOCK_LOGIT_ROWS, limits.max_num_seqs) + limits.max_num_seqs) * model.vocab_size * 4
    dequantized_elements = 2 * mlp_width * model.hidden_size if dequantizes else 0
    pool_tokens = limits.max_step_tokens, graph_tokens
    pool_bytes = sum(tokens * elements_per_token + dequantized_elements for tokens in pool_tokens) * element_bytes
    # A large image's tower runs outside the graphs, ahead of its step.
    step_bytes = limits.max_step_tokens * elements_per_token * element_bytes
    pool_bytes += max(_tower_activation_bytes(model, element_bytes) - step_bytes, 0)
    logit_bytes = limits.max_outputs * model.vocab_size * 4  # Penalties take a copy.
    history_bytes = limits.max_num_seqs * model.max_positions * 4  # At most: the context is not settled yet.
    # A prompt is scored once its layers are done. Grammar masks have a bit for each logit.
    transient_bytes = max(int(_FRAGMENTATION * pool_bytes), 2 * SCORED_ROWS * model.vocab_size * 4)
    held_bytes = history_bytes + draft_bytes + _tower_buffer_bytes(model, limits.max_step_tokens, element_bytes)
    held_bytes += _ADAPTED_GRAPH_BYTES if limits.max_adapters and on_gpu else 0
    return transient_bytes + 2 * logit_bytes + logit_bytes // 32 + held_bytes + (_CUDA_BYTES if on_gpu else 0)


def page_kinds(model: ModelConfig, element_bytes: int) -> tuple[PageKind, ...]:
    sizes, windows = [], []
    for owner, index in model.cached_kinds:
        kind = owner.kinds[index]
        elements = owner.num_cache_layers(index) * 2 * kind.num_kv_heads * PAGE_TOKENS * kind.head_dim
        sizes.append(elements * (1 if kind.fp8_cache else element_bytes))
        windows.append(kind.window)
    return tuple(map(PageKind, with_gaps(sizes), windows))


def _longest_sequence(arena: ArenaGeometry, limits: Limits) -> int:
    lengths = range(1, limits.max_model_len + 1)
    return bisect.bisect_right(lengths, arena.num_slabs, key=lambda length: _slabs_for_one(arena, limits, length))


def _slabs_for_one(arena: ArenaGeometry, limits: Limits, length: int) -> int:
    return _slabs_for_all(arena, replace(limits, max_model_len=length, max_num_seqs=1))


def _slabs_for_all(arena: ArenaGeometry, limits: Limits) -> int:
    """With one spare slab for each kind, since its pages may be fragmented."""
    return sum(
        _divide_up(_most_pages(kind, limits), arena.pages_per_slab(index)) + 1 for index, kind in enumerate(arena.kinds)
    )


def _most_pages(kind: PageKind, limits: Limits) -> int:
    whole_pages = limits.max_num_seqs * _divide_up(limits.max_model_len, PAGE_TOKENS)
    if kind.window is None:
        return whole_pages
    live_tokens = limits.max_num_seqs * kind.window + limits.late_tokens
    # A window may start and end mid-page.
    return min(whole_pages, _divide_up(live_tokens, PAGE_TOKENS)) + 2 * limits.max_num_seqs


def _remedies(config: EngineConfig, hardware: Hardware, longest: int, needed_bytes: int) -> str:
    if needed_bytes > hardware.free_bytes:
        remedy = "free some memory or use a smaller or further quantized model"
    elif hardware.is_gpu and config.kv_cache_memory_bytes is None:
        remedy = f"raise --gpu-memory-utilization to {math.ceil(100 * needed_bytes / hardware.total_bytes) / 100}"
    else:
        remedy = "raise --kv-cache-memory-bytes"
    return f"lower --max-model-len to {longest}, or {remedy}" if longest else remedy


def _divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.2f} GB" if num_bytes >= 10**9 else f"{num_bytes / 1e6:.2f} MB"


def _tower_buffer_bytes(model: ModelConfig, max_step_tokens: int, element_bytes: int) -> int:
    """For a step's soft tokens, and for the pixels and tokens of one image."""
    image, token_bytes = model.media.image, model.hidden_size * element_bytes
    image_bytes = max(IMAGE_BUDGETS) * (3 * image.token_side**2 + token_bytes) if image else 0
    return max_step_tokens * token_bytes + image_bytes if model.media.is_on else 0


def _tower_activation_bytes(model: ModelConfig, element_bytes: int) -> int:
    """The activations of the largest image. A batch of frames has no more tokens, and a clip takes far less."""
    tower = model.media.image and model.media.image.tower
    if not isinstance(tower, VisionTowerConfig):
        return 0
    return max(IMAGE_BUDGETS) * tower.pool_size**2 * (3 * tower.mlp_width + 5 * tower.width) * element_bytes
