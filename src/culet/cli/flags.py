"""The flags that every command which starts an engine shares, spelled as vLLM spells them."""

import argparse
import dataclasses
import json
import re
from decimal import Decimal
from typing import get_args, get_type_hints

from culet.config.engine import EngineConfig


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL, and a flag for each other field of `EngineConfig`."""
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id, a folder, a .gguf file, or ID:Q4_K_M")
    hints = get_type_hints(EngineConfig)
    add = parser.add_argument_group("engine").add_argument
    add("--revision", help="the branch, tag or commit of a Hugging Face model")
    add("--device", choices=get_args(hints["device"]), help="auto takes a GPU if there is one")
    add("--dtype", choices=get_args(hints["dtype"]), help="auto is bfloat16 on a GPU and float32 on the CPU")
    add("--quantization", "-q", choices=["fp8", "nvfp4", "q4_k_m"], help="quantise 16-bit weights while loading")
    add("--kv-cache-dtype", choices=get_args(hints["kv_cache_dtype"]), help="fp8 halves the cache, at a small loss")
    add("--load-format", choices=get_args(hints["load_format"]), help="dummy makes up random weights")
    add("--max-model-len", type=_size, metavar="TOKENS", help="prompt and reply together (default: the most that fits)")
    add("--max-num-seqs", type=int, metavar="N", help="requests that run at once (default: %(default)s)")
    add("--max-num-batched-tokens", type=_size, metavar="TOKENS", help="the most tokens in one step")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="of the GPU's memory (default: %(default)s)")
    add("--kv-cache-memory-bytes", type=_size, metavar="BYTES", help="a fixed size for the KV cache, such as 4G")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="reuse prefixes (default: on)")
    add("--enforce-eager", action=argparse.BooleanOptionalAction, help="run without CUDA graphs")
    add("--speculative-config", type=_json, metavar="JSON", help='how to draft, such as {"method": "ngram"}')
    add("--draft", choices=get_args(hints["draft"]), help="none leaves out the drafter that a hub model would get")
    add("--seed", type=int, help="for dummy weights and for requests that give no seed (default: %(default)s)")
    fields = dataclasses.fields(EngineConfig)
    parser.set_defaults(**{field.name: field.default for field in fields if field.default is not dataclasses.MISSING})


def engine_config(args: argparse.Namespace) -> EngineConfig:
    return EngineConfig(**{field.name: getattr(args, field.name) for field in dataclasses.fields(EngineConfig)})


def engine_arguments(config: EngineConfig) -> list[str]:
    """The command line that `engine_config` turns back into `config`."""
    words = [config.model]
    for field in dataclasses.fields(config):
        name, value = field.name.replace("_", "-"), getattr(config, field.name)
        if name == "model" or value == field.default:
            continue
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def _size(text: str) -> int:
    """A count with an optional suffix: k, m and g are powers of 1,000, and K, M and G of 1,024."""
    match = re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([kmgKMG])", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64k or 8G")
    plain, number, suffix = match.groups()
    if plain:
        return int(plain)
    return int(Decimal(number) * (1024 if suffix.isupper() else 1000) ** ("kmg".index(suffix.lower()) + 1))
