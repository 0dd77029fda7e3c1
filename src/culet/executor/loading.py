"""Loads the model and what speeds it up, and plans the memory that they leave."""

import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from culet.checkpoint.drafter import DrafterConfig
from culet.checkpoint.generation import read_suppressed_ids
from culet.checkpoint.hub import fetch_weights
from culet.config.engine import EngineConfig
from culet.config.media import VisionTowerConfig
from culet.config.model import BlockDrafterConfig, ModelConfig
from culet.config.shard import Shard
from culet.config.speculation import Speculation
from culet.errors import CheckpointError, ConfigError
from culet.executor.adapters import AdapterBank, AdapterReader
from culet.executor.device import Device, is_wsl
from culet.executor.host_experts import HostExperts, pinnable_part
from culet.executor.host_table import load_host_table
from culet.executor.slots import allocate_caches
from culet.kernels.attention.cache import KindCache
from culet.kernels.attention.work import DECODE_QUERIES
from culet.kernels.collectives import Ranks
from culet.kernels.fused.embedding import GatheredTable
from culet.kernels.moe.experts import MAX_CHOSEN, MAX_EXPERTS
from culet.kernels.sampling.screen import Screen
from culet.kernels.speculative.drafts import MAX_CLUSTERS, MAX_SEARCHED_CLUSTERS
from culet.model.adapters import Targets
from culet.model.block_drafter import BlockDrafter
from culet.model.drafter import Drafter
from culet.model.gemma4 import Gemma4
from culet.model.llama import Llama
from culet.model.step import Model
from culet.model.towers.load import Towers, load_towers
from culet.plan.hardware import Hardware
from culet.plan.host_memory import plan_host_slabs
from culet.plan.memory import MemoryPlan, plan_memory
from culet.plan.sizes import adapter_bytes, tower_weight_bytes
from culet.plan.start import DrafterFiles, advise_on, fits_one_gpu, optional_drafter, plan_start, with_drafter
from culet.weights.draft_vocabulary import read_draft_columns
from culet.weights.loader import open_weights, with_stored_head
from culet.weights.progress import report_unread
from culet.weights.tally import TalliedWeights
from culet.weights.towers import open_towers

logger = logging.getLogger(__name__)

_HEAD_DIMS = (64, 128, 256, 512)
_MAX_PER_LAYER_WIDTH = 256
# A block drafter's vocabulary, what only training uses, and a guess at the acceptance that the engine measures.
_NOT_FOR_LAYERS = ("d2t", "t2d", "verifier_", "confidence_head.")


@dataclass(frozen=True, slots=True)
class Models:
    config: ModelConfig  # This rank's part.
    target: Model
    screen: Screen | None = None
    speculation: Speculation | None = None
    drafter: Drafter | BlockDrafter | None = None
    gathered_table: GatheredTable | None = None
    suppressed_ids: Tensor | None = None  # Never picked.
    towers: Towers = field(default_factory=Towers)
    host_experts: HostExperts | None = None
    adapters: AdapterBank | None = None
    adapter_reader: AdapterReader | None = None


class Loaded(NamedTuple):
    models: Models
    memory: MemoryPlan
    caches: tuple[KindCache, ...]
    weight_format: str


def load_models(config: EngineConfig, path: Path, shard: Shard, device: Device, ranks: Ranks | None) -> Loaded:
    """Ranks plan from the same figures, those of the worst placed, and so come to the same limits and pages."""
    hardware = _smallest(device.hardware_for(shard.whole, config), ranks)
    if device.is_cuda:
        check_kernel_sizes(shard.model)
    held_before_bytes = device.held_bytes()
    # What cannot fit, and a drafter that does not suit the model, are refused before the long wait for the weights.
    plan = plan_start(config, path, shard.whole, hardware, device.dtype)
    if (offload := plan.memory.offload) and is_wsl():
        tried = _smallest(replace(hardware, pinnable_bytes=pinnable_part(offload.host_bytes, device)), ranks)
        if tried.pinnable_bytes < offload.host_bytes:
            plan = plan_start(config, path, shard.whole, hardware := tried, device.dtype)
    if plan.memory.offload and config.cpu_offload_gb is None and (ranks is None or ranks.leads):
        for advice in advise_on(plan, path, shard.whole, hardware, device.dtype):
            logger.warning("%s", advice)
    if device.gpu and plan.drafter and config.speculation:
        _check_drafter_sizes(plan.drafter.config)
    if shard.size > 1 and hardware.is_gpu and fits_one_gpu(plan, path, shard.whole, hardware, device.dtype):
        logger.info(
            "The model fits on one of these GPUs, so --data-parallel-size %d would serve more tokens a second: "
            "ranks wait for each other twice in every layer, and replicas never do",
            shard.size,
        )

    path = fetch_weights(config)
    if (whole := with_stored_head(config, path, shard.whole)) != shard.whole:
        shard = replace(shard, whole=whole)
        plan = plan_start(config, path, whole, hardware, device.dtype)
    shard = replace(shard, whole=with_drafter(shard.whole, plan.drafter))
    model = shard.model
    loader, host_table = open_weights(config, path, device.torch_device, device.dtype, shard), None
    if plan.memory.host_bytes:
        host_table = load_host_table(loader, model, plan.memory.limits.max_step_tokens, device)
    weights = TalliedWeights(loader)
    host_experts = HostExperts(offload.count, len(model.layers), device) if (offload := plan.memory.offload) else None
    on_experts = host_experts.take if host_experts else None
    target = Gemma4(model, weights, host_table, on_experts) if model.family == "gemma4" else Llama(model, weights)
    report_unread(path, loader.unread())
    gathered_table = host_table if isinstance(host_table, GatheredTable) else None
    towers, model = _load_towers(config, path, model, device, on_host=plan.memory.host_tower_bytes > 0)
    host_tower_bytes = towers.are_on_host * tower_weight_bytes(model, device.dtype, only_layers=True)
    loaded_bytes = weights.num_bytes + tower_weight_bytes(model, device.dtype) - host_tower_bytes
    if host_experts and offload:
        host_experts.end_loading()
        loaded_bytes -= host_experts.saved_bytes
        offload = replace(offload, bus_bytes_per_s=host_experts.bus_bytes_per_s or offload.bus_bytes_per_s)
    bank = reader = None
    if config.enable_lora:
        adapted = replace(shard, whole=replace(shard.whole, media=model.media))
        bank = AdapterBank(Targets(adapted, config, device.dtype), config.adapter_slots, device.torch_device)
        reader = AdapterReader(config, path, adapted, device.dtype)
        loaded_bytes += adapter_bytes(config, adapted.whole, device.dtype)

    def fitted(config: EngineConfig, files: DrafterFiles | None) -> tuple[Models, MemoryPlan]:
        """The plan again, now from the bytes that the weights did take."""
        drafter, drafter_bytes = _load_drafter(files, target, shard, device) if files else (None, 0)
        now = device.hardware()
        num_bytes = max(loaded_bytes + drafter_bytes, device.held_bytes() - held_before_bytes)
        before = _smallest(replace(now, free_bytes=min(now.free_bytes + num_bytes, now.total_bytes)), ranks)
        num_bytes = max(ranks.gather("the weights' size", num_bytes)) if ranks else num_bytes
        screen_bytes = plan.weights.screen_bytes if device.gpu else 0
        num_bytes += offload.saved_bytes if offload else 0  # A plan starts from all the weights.
        sizes = replace(plan.weights, num_bytes=num_bytes, screen_bytes=screen_bytes)
        sizes = replace(sizes, table_bytes=0, tower_layer_bytes=0, loading_bytes=0)
        config = replace(config, cpu_offload_gb=offload.host_bytes / 2**30 if offload else 0)  # That is settled.
        if isinstance(host_table, GatheredTable):  # Its buffers hold the first plan's step, and no longer one.
            config = replace(config, max_num_batched_tokens=plan.memory.limits.max_step_tokens)
        memory = plan_memory(replace(shard.whole, media=model.media), config, before, sizes, device.dtype.itemsize)
        models = Models(model, target, None, config.speculation, drafter, gathered_table, towers=towers)
        memory = replace(memory, host_bytes=plan.memory.host_bytes, offload=offload, host_tower_bytes=host_tower_bytes)
        return replace(models, host_experts=host_experts), memory

    result = None
    if plan.drafter and not config.speculation:
        with optional_drafter():
            result = fitted(plan.config, plan.drafter)
            logger.info("Drafting with %s; --draft none turns that off", plan.drafter.source.model)
    models, memory = result or (fitted(plan.config, plan.drafter) if config.speculation else fitted(config, None))

    if bank:
        bank.serve(memory.limits.max_num_seqs)
        models = replace(models, adapters=bank, adapter_reader=reader)
    if suppressed_ids := read_suppressed_ids(path, model.vocab_size):
        models = replace(models, suppressed_ids=torch.tensor(suppressed_ids, device=device.torch_device))
    if memory.screen_bytes:
        models = replace(models, screen=Screen.of(target.head, models.suppressed_ids))
    elif device.gpu and (wanted_bytes := plan.weights.screen_bytes):
        logger.info("Not screening the head: its %.2f GB are needed for the KV cache", wanted_bytes / 1e9)
    torch.cuda.empty_cache()
    caches = allocate_caches(model, weights, memory.arena, device.dtype, device.torch_device)
    host_slabs = plan_host_slabs(config, hardware, memory)
    memory = replace(memory, host_slabs=min(ranks.gather("the host's room", host_slabs)) if ranks else host_slabs)
    return Loaded(models, memory, caches, weights.main_format)


def _load_towers(
    config: EngineConfig, path: Path, model: ModelConfig, device: Device, on_host: bool
) -> tuple[Towers, ModelConfig]:
    """The towers, and the model without those that its checkpoint lacks."""
    if not (wanted := model.media).is_on:
        return Towers(), model
    try:
        weights = open_towers(config, path, model, device.torch_device, device.dtype)
        towers = load_towers(model, weights, on_host)
    except CheckpointError as error:
        raise CheckpointError(f"{error} --language-model-only serves text without the towers.") from error
    report_unread(path, weights.unread())
    media = replace(wanted, image=wanted.image if towers.image else None, audio=wanted.audio if towers.audio else None)
    if media != wanted:
        logger.warning("The checkpoint lacks a tower that its config describes, so it will refuse such input.")
    return towers, replace(model, media=media)


def _smallest(hardware: Hardware, ranks: Ranks | None) -> Hardware:
    if ranks is None:
        return hardware
    if hardware.pinnable_bytes < math.inf:
        hardware = replace(hardware, pinnable_bytes=min(ranks.gather("host memory", int(hardware.pinnable_bytes))))
    total_bytes = min(ranks.gather("the GPUs' size", hardware.total_bytes))
    free_bytes = min(ranks.gather("free memory", hardware.free_bytes))
    copies_weights = any(ranks.gather("the kind of scratch", hardware.copies_weights))
    return replace(hardware, total_bytes=total_bytes, free_bytes=free_bytes, copies_weights=copies_weights)


def _load_drafter(
    files: DrafterFiles, target: Model, shard: Shard, device: Device
) -> tuple[Drafter | BlockDrafter, int]:
    """The drafter and its bytes."""
    assert isinstance(target, Gemma4)
    if device.gpu:
        _check_drafter_sizes(files.config)
    path = fetch_weights(files.source)
    if isinstance(files.config, BlockDrafterConfig):
        return _load_block_drafter(files.source, path, files.config, shard, device)
    shard = replace(shard, whole=with_stored_head(files.source, path, files.config.text))
    weights = TalliedWeights(loader := open_weights(files.source, path, device.torch_device, device.dtype, shard))
    drafter = Drafter(replace(files.config, text=shard.model), weights, target)
    report_unread(path, loader.unread())
    return drafter, weights.num_bytes


def _load_block_drafter(
    source: EngineConfig, path: Path, config: BlockDrafterConfig, shard: Shard, device: Device
) -> tuple[BlockDrafter, int]:
    shard, columns = replace(shard, whole=config.text), read_draft_columns(source, path, config, device.torch_device)
    weights = TalliedWeights(loader := open_weights(source, path, device.torch_device, device.dtype, shard))
    drafter = BlockDrafter(replace(config, text=shard.model), weights, columns)
    report_unread(path, [name for name in loader.unread() if not name.startswith(_NOT_FOR_LAYERS)])
    return drafter, weights.num_bytes


def _check_drafter_sizes(drafter: DrafterConfig | BlockDrafterConfig) -> None:
    check_kernel_sizes(drafter.text)
    if isinstance(drafter, BlockDrafterConfig):
        if drafter.markov_rank % 16:
            raise ConfigError(f"The GPU kernels need a markov_rank that 16 divides, not {drafter.markov_rank}.")
        return
    clusters = drafter.clusters
    if clusters and (clusters.count > MAX_CLUSTERS or clusters.num_searched > MAX_SEARCHED_CLUSTERS):
        raise ConfigError(
            f"The drafter searches {clusters.num_searched} of {clusters.count} centroids, but the GPU kernels search "
            f"at most {MAX_SEARCHED_CLUSTERS} of {MAX_CLUSTERS}."
        )


def check_kernel_sizes(model: ModelConfig) -> None:
    widths = {"hidden size": model.hidden_size, "per-layer embedding width": model.per_layer_width}
    widths |= {f"MLP width in layer {index}": layer.mlp_width for index, layer in enumerate(model.layers)}
    widths |= {"expert width": model.experts.width} if model.experts else {}
    if (image := model.media.image) and isinstance(image.tower, VisionTowerConfig):
        widths |= {"vision tower's width": image.tower.width, "vision tower's MLP width": image.tower.mlp_width}
    faults = [f"its {name} is {width}, not a multiple of 16" for name, width in widths.items() if width % 16]
    if model.per_layer_width > _MAX_PER_LAYER_WIDTH:
        faults.append(f"its per-layer embedding width is {model.per_layer_width}, over {_MAX_PER_LAYER_WIDTH}")
    if (experts := model.experts) and (experts.count > MAX_EXPERTS or experts.num_chosen > MAX_CHOSEN):
        faults.append(f"it picks {experts.num_chosen} of {experts.count} experts, over {MAX_CHOSEN} of {MAX_EXPERTS}")
    if experts and experts.count % 2:
        faults.append(f"its count of experts is {experts.count}, which is odd")
    for kind in model.kinds:
        if kind.head_dim not in _HEAD_DIMS:
            faults.append(f"its head width is {kind.head_dim}, not one of {_HEAD_DIMS}")
        if (group := model.num_heads // kind.num_kv_heads) > DECODE_QUERIES:
            faults.append(f"it has {group} query heads for each KV head, over {DECODE_QUERIES}")
    if faults:
        raise ConfigError(f"The GPU kernels cannot run this model: {faults[0]}. Use --device cpu.")
