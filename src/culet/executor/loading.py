"""Loads the model and what speeds it up, and plans the memory that they leave."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from culet.config.drafter import DrafterConfig, read_drafter_config
from culet.config.engine import EngineConfig
from culet.config.model import ModelConfig
from culet.config.speculation import Speculation
from culet.errors import CheckpointError, ConfigError
from culet.executor.device import Device, check_drafter_sizes
from culet.executor.slots import allocate_caches
from culet.kernels.cache import KindCache
from culet.kernels.screen import Screen, screen_bytes
from culet.model.drafter import Drafter
from culet.model.gemma4 import Gemma4
from culet.model.llama import Llama
from culet.model.step import Model
from culet.plan.memory import MemoryPlan, plan_memory
from culet.scheduler.step import Limits
from culet.weights.hub import fetch_metadata
from culet.weights.load import open_weights
from culet.weights.tally import TalliedWeights

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Models:
    config: ModelConfig
    target: Model
    screen: Screen | None = None
    speculation: Speculation | None = None
    drafter: Drafter | None = None


class Loaded(NamedTuple):
    models: Models
    memory: MemoryPlan
    caches: tuple[KindCache, ...]
    weight_format: str


class _DrafterFiles(NamedTuple):
    source: EngineConfig  # The engine's own, with the drafter as its model.
    path: Path
    config: DrafterConfig


def load_models(config: EngineConfig, path: Path, model: ModelConfig, device: Device) -> Loaded:
    # A drafter that does not fit the model is refused before the long wait for the model's weights.
    drafter_files = _find_drafter(config, model, device)
    weights = TalliedWeights(open_weights(config, path, device.torch_device, device.dtype))
    target = Gemma4(model, weights) if model.family == "gemma4" else Llama(model, weights)
    wanted_screen_bytes = screen_bytes(target.head) if device.gpu else 0

    def planned(config: EngineConfig, files: _DrafterFiles | None) -> tuple[Models, MemoryPlan]:
        drafter, drafter_bytes = _load_drafter(files, target, device) if files else (None, 0)
        free_bytes, total_bytes = device.free_and_total_bytes()
        return Models(model, target, None, config.speculation, drafter), plan_memory(
            model,
            config,
            element_bytes=device.dtype.itemsize,
            weight_bytes=weights.num_bytes + drafter_bytes,
            free_bytes=free_bytes,
            total_bytes=total_bytes,
            on_gpu=device.is_cuda,
            screen_bytes=wanted_screen_bytes,
        )

    models, memory = planned(config, drafter_files)
    if _may_draft_unasked(config, model):
        drafting = replace(config, speculative_config={"method": "mtp"})
        try:
            models, memory = _no_smaller(memory.limits, *planned(drafting, _find_drafter(drafting, model, device)))
            logger.info("Drafting with %s-assistant; --draft none turns that off", config.model)
        except CheckpointError as error:
            logger.debug("No drafter: %s", error)
        except (ConfigError, torch.OutOfMemoryError) as error:
            logger.info("Not drafting with %s-assistant: %s", config.model, str(error).splitlines()[0])

    if memory.screen_bytes:
        models = replace(models, screen=Screen.of(target.head))
    elif wanted_screen_bytes:
        logger.info("Not screening the head: its %.2f GB are needed for the KV cache", wanted_screen_bytes / 1e9)
    caches = allocate_caches(model, weights, memory.arena, device.dtype, device.torch_device)
    return Loaded(models, memory, caches, weights.main_format)


def _may_draft_unasked(config: EngineConfig, model: ModelConfig) -> bool:
    is_open = config.draft == "auto" and config.speculation is None and config.load_format != "dummy"
    is_hub_id = not Path(config.model).expanduser().exists() and ":" not in config.model
    return is_open and is_hub_id and model.family == "gemma4"


def _no_smaller(plain: Limits, models: Models, memory: MemoryPlan) -> tuple[Models, MemoryPlan]:
    if memory.limits.max_model_len < plain.max_model_len or memory.limits.max_num_seqs < plain.max_num_seqs:
        raise ConfigError("it would shorten the context or leave room for fewer requests.")
    return models, memory


def _find_drafter(config: EngineConfig, model: ModelConfig, device: Device) -> _DrafterFiles | None:
    speculation = config.speculation
    if speculation is None or speculation.method != "mtp":
        return None
    if model.family != "gemma4":
        raise ConfigError(
            f"The method 'mtp' is for Gemma 4, but {config.model} is a {model.family}; 'ngram' suits any."
        )
    name = speculation.model or f"{config.model.rstrip('/')}-assistant"
    # A drafter is small and bound by latency, so quantising it would lose acceptance and gain nothing.
    source = replace(config, model=name, revision=speculation.revision, quantization=None)
    path = fetch_metadata(source)
    drafter = read_drafter_config(path, model)
    if device.gpu:
        check_drafter_sizes(drafter)
    return _DrafterFiles(source, path, drafter)


def _load_drafter(files: _DrafterFiles, target: Model, device: Device) -> tuple[Drafter, int]:
    """The drafter and its bytes."""
    assert isinstance(target, Gemma4)
    source = open_weights(files.source, files.path, device.torch_device, device.dtype, files.config.text)
    weights = TalliedWeights(source)
    return Drafter(files.config, weights, target), weights.num_bytes
