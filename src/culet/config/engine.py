"""The engine's settings. Each field is a flag of `culet serve` and a keyword of `LLM`, with vLLM's meaning."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class EngineConfig:
    model: str  # A hub id or a folder.
    revision: str | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # "auto" is bfloat16 on a GPU and float32 on the CPU.
    quantization: Literal["fp8"] | None = None  # Quantises the attention and MLP weights while loading.
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    max_model_len: int | None = None  # None takes the longest context that the model and the memory allow.
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    enforce_eager: bool = False
    seed: int = 0  # For dummy weights, and for the seeds of requests that give none.
