"""How a checkpoint's authors want it sampled and stopped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from culet.config.fields import Fields
from culet.config.gguf_config import read_config
from culet.config.paths import existing_path

_FILE = "generation_config.json"
_SAMPLING_KEYS = ("temperature", "top_k", "top_p")
_NEUTRAL = {"repetition_penalty": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0, "do_sample": True}


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    temperature: float = 1.0
    top_k: int = 0  # Zero keeps every token.
    top_p: float = 1.0
    stop_token_ids: frozenset[int] = frozenset()


def read_generation_defaults(
    path: Path, generation_config: str = "auto", overrides: dict[str, Any] | None = None
) -> GenerationDefaults:
    """Takes each setting from generation_config.json, or failing that from config.json or the GGUF file.

    The other arguments are those of `EngineConfig`. They change how replies are sampled, and never how they stop.
    """
    own = _own_sources(path)
    sampling = [_checked_overrides(overrides or {})]
    if generation_config == "auto":
        sampling += own
    elif generation_config != "vllm":
        sampling.append(Fields.read((existing_path(generation_config) or Path(generation_config)) / _FILE))

    def holder(key: str) -> Fields:
        sources = sampling if key in _SAMPLING_KEYS else own
        return next((source for source in sources if key in source), sources[0])

    top_p = holder("top_p").number("top_p", 1.0)
    if top_p > 1:
        holder("top_p").refuse("top_p", "it must be at most 1")
    return GenerationDefaults(
        temperature=holder("temperature").number("temperature", 1.0, may_be_zero=True),
        top_k=max(holder("top_k").integer("top_k", 0, least=-1), 0),  # Some files spell "no limit" as -1.
        top_p=top_p,
        stop_token_ids=frozenset(holder("eos_token_id").token_ids("eos_token_id")),
    )


def read_suppressed_ids(path: Path, vocab_size: int) -> list[int]:
    """The tokens that the checkpoint says are never to be picked."""
    listed = (source.token_ids("suppress_tokens") for source in _own_sources(path) if "suppress_tokens" in source)
    return [token_id for token_id in next(listed, []) if token_id < vocab_size]


def _own_sources(path: Path) -> list[Fields]:
    """In order of precedence."""
    model, file = read_config(path), path / _FILE
    return [*([Fields.read(file)] if file.exists() else []), model, model.section("text_config")]


def _checked_overrides(values: dict[str, Any]) -> Fields:
    overrides = Fields(values, Path("override_generation_config"))
    for key, value in values.items():
        if key not in _SAMPLING_KEYS and value not in (None, _NEUTRAL.get(key)):
            overrides.refuse(key, f"only {', '.join(_SAMPLING_KEYS)} have defaults; send it with each request")
    return overrides
