"""From a model, the flags and a device's memory to the engine's limits and the size of its KV arena."""

import bisect
import contextlib
from dataclasses import dataclass, replace

from culet.config.engine import EngineConfig
from culet.config.model import ModelConfig
from culet.errors import ConfigError
from culet.pages.geometry import PAGE_TOKENS, ArenaGeometry, PageKind
from culet.scheduler.step import Limits

_LARGE_GPU_BYTES = 40 * 10**9
_GRAPH_BYTES = 500 * 10**6
_CPU_ARENA_BYTES = 4 * 10**9  # The host's memory is not ours to fill.
_CACHED_SEQUENCES = 64  # Of the full length: the most that the prefix cache gets beyond what running requests can fill.
_SCREEN_SHARE = 0.2  # Of the KV cache: the most that is given up for a screened head.
STEPS_IN_FLIGHT = 2
SCORED_ROWS = 128  # Of a prompt, whose logits are held at one time for its logprobs.


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    limits: Limits
    arena: ArenaGeometry
    scratch_bytes: int  # Left free for activations, logits and graphs.
    weight_bytes: int
    screen_bytes: int = 0  # Of the head's int8 copy, which `weight_bytes` includes; zero for none.


def plan_memory(
    model: ModelConfig,
    config: EngineConfig,
    *,
    element_bytes: int,
    weight_bytes: int,
    free_bytes: int,
    total_bytes: int,
    on_gpu: bool,
    screen_bytes: int = 0,
) -> MemoryPlan:
    """`free_bytes` is what the device has left once the weights are on it.

    The arena always holds one sequence of the longest length, so preempting the others lets any request finish.
    The head gets its `screen_bytes` only if that costs no context and little of the arena.
    """

    def plan_beside(extra_bytes: int) -> MemoryPlan:
        weights, free = weight_bytes + extra_bytes, free_bytes - extra_bytes
        return replace(_fit(model, config, element_bytes, weights, free, total_bytes, on_gpu), screen_bytes=extra_bytes)

    plain = plan_beside(0)
    with contextlib.suppress(ConfigError):
        screened = plan_beside(screen_bytes)
        if screened.limits == plain.limits and screened.arena.num_slabs >= (1 - _SCREEN_SHARE) * plain.arena.num_slabs:
            return screened
    return plain


def _fit(
    model: ModelConfig,
    config: EngineConfig,
    element_bytes: int,
    weight_bytes: int,
    free_bytes: int,
    total_bytes: int,
    on_gpu: bool,
) -> MemoryPlan:
    limits = _wanted_limits(model, config, total_bytes, on_gpu)
    scratch_bytes = _scratch_bytes(model, limits, element_bytes) + (_GRAPH_BYTES if on_gpu else 0)
    room_bytes = max(free_bytes - scratch_bytes, 0)
    if config.kv_cache_memory_bytes is not None:
        budget_bytes = config.kv_cache_memory_bytes
        if budget_bytes > room_bytes:
            raise ConfigError(
                f"--kv-cache-memory-bytes asks for {_size(budget_bytes)}, but only {_size(room_bytes)} is free beside "
                f"{_size(weight_bytes)} of weights and {_size(scratch_bytes)} of scratch; lower it."
            )
    elif on_gpu:
        allowed_bytes = int(config.gpu_memory_utilization * total_bytes) - weight_bytes - scratch_bytes
        budget_bytes = min(max(allowed_bytes, 0), room_bytes)
    else:
        budget_bytes = min(_CPU_ARENA_BYTES, room_bytes)

    kinds = _page_kinds(model.with_cache_dtype(config.kv_cache_dtype), element_bytes)
    arena = ArenaGeometry(kinds, budget_bytes // ArenaGeometry(kinds, 0).slab_bytes)
    longest = _longest_sequence(arena, limits)
    if longest < limits.max_model_len and (config.max_model_len is not None or longest == 0):
        length = config.max_model_len or PAGE_TOKENS
        needed_bytes = _slabs_for_one(arena, limits, length) * arena.slab_bytes
        raise ConfigError(
            f"One sequence of {length} tokens needs {_size(needed_bytes)} of KV cache, but there is "
            f"{_size(budget_bytes)} for it beside {_size(weight_bytes)} of weights and {_size(scratch_bytes)} of "
            f"scratch; {_remedies(config, longest, on_gpu, memory_is_full=budget_bytes == room_bytes)}."
        )
    limits = replace(limits, max_model_len=longest)
    if config.kv_cache_memory_bytes is None:
        num_kept = limits.max_num_seqs + (_CACHED_SEQUENCES if config.enable_prefix_caching else 0)
        useful_slabs = _slabs_for_all(arena, replace(limits, max_num_seqs=num_kept))
        arena = replace(arena, num_slabs=min(arena.num_slabs, useful_slabs))
    return MemoryPlan(limits, arena, scratch_bytes, weight_bytes)


def _wanted_limits(model: ModelConfig, config: EngineConfig, total_bytes: int, on_gpu: bool) -> Limits:
    max_model_len = config.max_model_len or model.max_positions
    if max_model_len > model.max_positions:
        raise ConfigError(f"--max-model-len is {max_model_len}, but the model has {model.max_positions} positions.")
    usual_step_tokens = (8192 if total_bytes >= _LARGE_GPU_BYTES else 2048) if on_gpu else 512
    decode_tokens = 1 + (config.speculation.lengths[-1] if config.speculation else 0)
    max_step_tokens = config.max_num_batched_tokens or max(usual_step_tokens, config.max_num_seqs * decode_tokens)
    if max_step_tokens < decode_tokens:
        raise ConfigError(
            f"--max-num-batched-tokens is {max_step_tokens}, but a token and its drafts take {decode_tokens}."
        )
    # Every running sequence has its rows in every step. Both flags are upper bounds, so the lower one decides.
    max_num_seqs = min(config.max_num_seqs, max_step_tokens // decode_tokens)
    return Limits(max_model_len, max_num_seqs, max_step_tokens, decode_tokens)


def _scratch_bytes(model: ModelConfig, limits: Limits, element_bytes: int) -> int:
    """An estimate of the largest step's tensors, doubled for what the allocator cannot reuse."""
    elements_per_token = (
        3 * max(layer.mlp_width for layer in model.layers)
        + 15 * model.hidden_size
        + 4 * len(model.layers) * model.per_layer_width
        + 6 * model.num_heads * max(kind.head_dim for kind in model.kinds)
        + (model.experts.num_chosen * (model.hidden_size + model.experts.width) if model.experts else 0)
    )
    logit_bytes = limits.max_num_seqs * limits.decode_tokens * model.vocab_size * 4
    history_bytes = limits.max_num_seqs * model.max_positions * 4  # At most: the context is not settled yet.
    # A prompt is scored once its layers are done. Grammar masks have a bit for each logit.
    passing_bytes = max(limits.max_step_tokens * elements_per_token * element_bytes, SCORED_ROWS * model.vocab_size * 4)
    return 2 * (passing_bytes + logit_bytes) + logit_bytes // 32 + history_bytes


def _page_kinds(model: ModelConfig, element_bytes: int) -> tuple[PageKind, ...]:
    kinds = []
    for index, kind in enumerate(model.kinds):
        elements = model.num_cache_layers(index) * 2 * kind.num_kv_heads * PAGE_TOKENS * kind.head_dim
        kinds.append(PageKind(elements * (1 if kind.fp8_cache else element_bytes), kind.window))
    return tuple(kinds)


def _longest_sequence(arena: ArenaGeometry, limits: Limits) -> int:
    lengths = range(1, limits.max_model_len + 1)
    return bisect.bisect_right(lengths, arena.num_slabs, key=lambda length: _slabs_for_one(arena, limits, length))


def _slabs_for_one(arena: ArenaGeometry, limits: Limits, length: int) -> int:
    return _slabs_for_all(arena, replace(limits, max_model_len=length, max_num_seqs=1))


def _slabs_for_all(arena: ArenaGeometry, limits: Limits) -> int:
    """With a spare for each kind, whose pages in use need not be packed into the fewest slabs."""
    return sum(
        _divide_up(_most_pages(kind, limits), arena.pages_per_slab(index)) + 1 for index, kind in enumerate(arena.kinds)
    )


def _most_pages(kind: PageKind, limits: Limits) -> int:
    whole_pages = limits.max_num_seqs * _divide_up(limits.max_model_len, PAGE_TOKENS)
    if kind.window is None:
        return whole_pages
    # Pages behind a window are freed only once their step is collected, and a window may start and end mid-page.
    live_tokens = limits.max_num_seqs * kind.window + STEPS_IN_FLIGHT * limits.max_step_tokens
    return min(whole_pages, _divide_up(live_tokens, PAGE_TOKENS)) + 2 * limits.max_num_seqs


def _remedies(config: EngineConfig, longest: int, on_gpu: bool, *, memory_is_full: bool) -> str:
    if memory_is_full:
        remedy = "free some memory, use a quantised model or lower --max-num-batched-tokens"
    elif on_gpu and config.kv_cache_memory_bytes is None:
        remedy = "raise --gpu-memory-utilization"
    else:
        remedy = "raise --kv-cache-memory-bytes"
    return f"lower --max-model-len to {longest}, or {remedy}" if longest else remedy


def _divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.2f} GB" if num_bytes >= 10**9 else f"{num_bytes / 1e6:.2f} MB"
