"""How a checkpoint's authors want it sampled and stopped."""

from dataclasses import dataclass
from pathlib import Path

from culet.config.fields import Fields
from culet.config.gguf_config import read_config


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    temperature: float = 1.0
    top_k: int = 0  # Zero keeps every token.
    top_p: float = 1.0
    stop_token_ids: frozenset[int] = frozenset()
    bos_token_id: int | None = None


def read_generation_defaults(path: Path) -> GenerationDefaults:
    """Takes each setting from generation_config.json, or failing that from config.json or the GGUF file."""
    model = read_config(path)
    sources = [model, model.section("text_config")]
    if (file := path / "generation_config.json").exists():
        sources.insert(0, Fields.read(file))

    def holder(key: str) -> Fields:
        return next((source for source in sources if key in source), model)

    top_p = holder("top_p").number("top_p", 1.0)
    if top_p > 1:
        holder("top_p").refuse("top_p", "it must be at most 1")
    return GenerationDefaults(
        temperature=holder("temperature").number("temperature", 1.0, may_be_zero=True),
        top_k=max(holder("top_k").integer("top_k", 0, least=-1), 0),  # Some files spell "no limit" as -1.
        top_p=top_p,
        stop_token_ids=frozenset(holder("eos_token_id").token_ids("eos_token_id")),
        bos_token_id=next(iter(holder("bos_token_id").token_ids("bos_token_id")), None),
    )
