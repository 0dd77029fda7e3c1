"""What startup decides before it downloads any weights. `culet plan` prints this, and the engine follows it."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from culet.checkpoint.block_drafter import is_block_drafter, read_block_drafter_config
from culet.checkpoint.drafter import DrafterConfig, drafter_names, googles_drafter, read_drafter_config
from culet.checkpoint.hub import fetch_metadata, pin_revision
from culet.config.engine import EngineConfig
from culet.config.media import MediaConfig
from culet.config.model import BlockDrafterConfig, ModelConfig
from culet.config.shard import check_ranks
from culet.config.speculation import BLOCK_METHODS
from culet.errors import CheckpointError, ConfigError
from culet.plan.advice import Advice, advise
from culet.plan.hardware import Hardware
from culet.plan.memory import MemoryPlan, NoRoomError, plan_memory
from culet.plan.offload import USEFUL_CONTEXT, cannot_pin
from culet.plan.sizes import WeightSizes, size_drafter, size_weights

logger = logging.getLogger(__name__)

_MIN_QUANTIZED_DRAFTER_WIDTH = 1024  # A narrower drafter is bound by latency, so it would gain nothing.


class DrafterFiles(NamedTuple):
    source: EngineConfig  # The engine's own, with the drafter as its model.
    path: Path
    config: DrafterConfig | BlockDrafterConfig


@dataclass(frozen=True, slots=True)
class StartPlan:
    config: EngineConfig  # With a `speculative_config` if speculative decoding is on by default.
    drafter: DrafterFiles | None
    weights: WeightSizes  # The drafter's included.
    memory: MemoryPlan


def plan_start(
    config: EngineConfig, path: Path, model: ModelConfig, hardware: Hardware, dtype: torch.dtype
) -> StartPlan:
    """`path` is from `fetch_metadata`. What cannot fit is refused with the flags that would make it."""

    def planned(config: EngineConfig, drafter: DrafterFiles | None, model: ModelConfig = model) -> StartPlan:
        model = with_drafter(model, drafter)
        check_ranks(model, config, drafter.config.text if drafter else None)
        weights = size_weights(config, path, model, dtype)
        num_bytes = weights.num_bytes + (size_drafter(*drafter, dtype) if drafter else 0)
        weights = replace(weights, num_bytes=num_bytes)
        return StartPlan(config, drafter, weights, plan_memory(model, config, hardware, weights, dtype.itemsize))

    def without_towers(context: int) -> str:
        """Says so, if text alone would have a longer context."""
        with contextlib.suppress(NoRoomError):
            if model.media.is_on and context < (config.max_model_len or model.max_positions):
                longer = planned(config, drafter, replace(model, media=MediaConfig())).memory.limits.max_model_len
                if longer > context:
                    return f" With --language-model-only, text alone fits at a context of {longer} tokens."
        return ""

    drafter = _find_drafter(config, path, model, hardware, is_asked=True)
    config, drafter = _settle_blocks(config, drafter, dtype)
    try:
        plain = planned(config, drafter)
    except NoRoomError as error:
        drafter_bytes = size_drafter(*drafter, dtype) if drafter else 0
        advice = advise(config, path, with_drafter(model, drafter), hardware, dtype, drafter_bytes)
        raise NoRoomError("\n".join([f"{error}{without_towers(0)}", *map(str, advice)])) from None
    _report_offload(plain, model, hardware)
    if not plain.memory.offload and (remedy := without_towers(plain.memory.limits.max_model_len)):
        logger.warning("The towers leave a context of %d tokens.%s", plain.memory.limits.max_model_len, remedy)
    if _may_draft_by_default(config, model):
        with optional_drafter():
            drafting = replace(config, speculative_config={"method": "mtp"})
            if (found := _find_drafter(drafting, path, model, hardware, is_asked=False)) is None:
                if name := googles_drafter(model):
                    logger.info("Not drafting: --spec-method mtp downloads %s, which can double the speed", name)
                return plain
            plan = planned(drafting, found)
            limits, before = plan.memory.limits, plain.memory.limits
            if plan.memory.offload != plain.memory.offload:
                raise ConfigError(
                    f"{found.source.model} would move more experts to host memory; "
                    "--spec-method mtp drafts all the same."
                )
            if limits.max_model_len < before.max_model_len or limits.max_num_seqs < before.max_num_seqs:
                raise ConfigError(
                    f"{found.source.model} would shorten the context or leave room for fewer requests; "
                    "--spec-method mtp drafts all the same."
                )
            return plan
    return plain


def _report_offload(plan: StartPlan, model: ModelConfig, hardware: Hardware) -> None:
    """Warns where experts leave the GPU unasked, or cannot leave it as they should."""
    config, offload, experts = plan.config, plan.memory.offload, plan.weights.experts
    context = plan.memory.limits.max_model_len
    if config.cpu_offload_gb and not offload:
        logger.warning("--cpu-offload-gb is not followed: only experts are offloaded, from a GPU with its own memory.")
    if config.cpu_offload_gb is not None or not experts or not hardware.is_gpu or hardware.is_unified:
        return
    if offload:
        ceiling = plan.memory.ceiling(hardware.bytes_per_s)
        logger.warning(
            "To fit a context of %d tokens, %.2f GB of experts stay in host memory, which slows every step%s. "
            "--max-model-len or --cpu-offload-gb changes the amount.",
            context,
            offload.host_bytes / 1e9,
            f": one stream gets up to {ceiling:.0f} tok/s" if ceiling else "",
        )
    is_short = context < (config.max_model_len or min(USEFUL_CONTEXT, model.max_positions))
    if is_short and experts.most_within(hardware.pinnable_bytes) < experts.count - 1:
        logger.warning("The context is %d tokens, and %s.", context, cannot_pin(hardware.pinnable_bytes))


def advise_on(plan: StartPlan, path: Path, model: ModelConfig, hardware: Hardware, dtype: torch.dtype) -> list[Advice]:
    """What would give a longer context, or be faster than keeping experts in host memory."""
    memory, drafter_bytes = plan.memory, size_drafter(*plan.drafter, dtype) if plan.drafter else 0
    present = memory.limits.max_model_len, memory.ceiling(hardware.bytes_per_s) if memory.offload else math.inf
    return advise(plan.config, path, with_drafter(model, plan.drafter), hardware, dtype, drafter_bytes, *present)


def with_drafter(model: ModelConfig, drafter: DrafterFiles | None) -> ModelConfig:
    blocks = drafter.config if drafter and isinstance(drafter.config, BlockDrafterConfig) else None
    return replace(model, block_drafter=blocks)


def _settle_blocks(
    config: EngineConfig, drafter: DrafterFiles | None, dtype: torch.dtype
) -> tuple[EngineConfig, DrafterFiles | None]:
    """Gives the config a block drafter's own method and longest draft."""
    if not (drafter and isinstance(blocks := drafter.config, BlockDrafterConfig)):
        return config, drafter
    assert config.speculation and config.speculative_config
    if (asked := config.speculation.num_speculative_tokens or 0) > blocks.max_drafts:
        raise ConfigError(
            f"In speculative_config, num_speculative_tokens is {asked}, but a block of {drafter.source.model} yields "
            f"at most {blocks.max_drafts}."
        )
    method, longest = "dspark" if blocks.markov_rank else "dflash", min(config.speculation.longest, blocks.max_drafts)
    config = replace(config, speculative_config={**config.speculative_config, "method": method, "longest": longest})
    # Its layers take gigabytes, which each round must read.
    source = replace(drafter.source, quantization=None if dtype == torch.float32 else "fp8")
    return config, drafter._replace(source=source)


def fits_one_gpu(plan: StartPlan, path: Path, model: ModelConfig, hardware: Hardware, dtype: torch.dtype) -> bool:
    """Whether one of a plan's ranks could serve the same context by itself."""
    alone = replace(plan.config, tensor_parallel_size=1, max_model_len=plan.memory.limits.max_model_len)
    alone = replace(alone, cpu_offload_gb=0)
    weights = size_weights(alone, path, model, dtype)
    if drafter := plan.drafter:
        source = replace(drafter.source, tensor_parallel_size=1)
        weights = replace(weights, num_bytes=weights.num_bytes + size_drafter(source, *drafter[1:], dtype))
    try:
        plan_memory(with_drafter(model, drafter), alone, hardware, weights, dtype.itemsize)
    except NoRoomError:
        return False
    return True


@contextlib.contextmanager
def optional_drafter() -> Iterator[None]:
    """Goes on without speculative decoding if the default drafter is missing or does not fit."""
    try:
        yield
    except (CheckpointError, ConfigError, torch.OutOfMemoryError) as error:
        logger.info("Not drafting: %s", str(error).splitlines()[0])


def _may_draft_by_default(config: EngineConfig, model: ModelConfig) -> bool:
    is_open = config.draft == "auto" and config.speculation is None and config.load_format != "dummy"
    return is_open and model.family == "gemma4"


def _find_drafter(
    config: EngineConfig, path: Path, model: ModelConfig, hardware: Hardware, is_asked: bool
) -> DrafterFiles | None:
    """The first that suits the model. If none does, it raises the last one's fault."""
    speculation = config.speculation
    if speculation is None or (method := speculation.method) == "ngram":
        return None
    if model.family != "gemma4":
        raise ConfigError(
            f"The method {method!r} is for Gemma 4, but {config.model} is a {model.family}; 'ngram' suits any."
        )
    names = [speculation.model] if speculation.model else drafter_names(config, path, model, is_asked)
    for name in names:
        source = replace(config, model=name, revision=speculation.revision, tokenizer=None, tokenizer_revision=None)
        try:
            files = fetch_metadata(source := pin_revision(source))
            if method in BLOCK_METHODS or (speculation.model and is_block_drafter(files)):
                return DrafterFiles(source, files, read_block_drafter_config(files, model))
            drafter = read_drafter_config(files, model)
        except (CheckpointError, ConfigError):
            if name == names[-1]:
                raise
            continue
        is_large = hardware.is_gpu and drafter.text.hidden_size >= _MIN_QUANTIZED_DRAFTER_WIDTH and not drafter.clusters
        return DrafterFiles(replace(source, quantization="fp8" if is_large else None), files, drafter)
    if is_asked:
        raise ConfigError(f"No drafter is known for a model of {config.model}'s shape; name one with --spec-model.")
    return None
