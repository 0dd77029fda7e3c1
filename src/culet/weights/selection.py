"""Which format `--quantization` wants each 16-bit matrix in."""

from collections.abc import Callable

from culet.config.engine import EngineConfig
from culet.config.model import ModelConfig
from culet.kernels.packed import BLOCK_WEIGHTS, Format
from culet.weights.formats import FP8, NVFP4_W4A4, Q4_K, Q5_0, Q6_K, Q8_0

# Of a module's name within the text model and its count of inputs. None leaves the module as it is.
Selection = Callable[[str, int], Format | None]


def selected_by_flag(config: EngineConfig, model: ModelConfig) -> Selection:
    if config.quantization == "q4_k_m":
        return lambda module, inputs: _q4_k_m(model, module, inputs)
    form = {"fp8": FP8, "nvfp4": NVFP4_W4A4, None: None}[config.quantization]
    # The head decides near ties and the per-layer-embedding linears are small, so both keep their precision.
    return lambda module, inputs: form if ".self_attn." in module or ".mlp." in module else None


def _q4_k_m(model: ModelConfig, module: str, inputs: int) -> Format | None:
    """The type that llama.cpp gives a matrix by default."""
    if module == "per_layer_model_projection" or inputs % Q8_0.group:
        return None
    if module.endswith((".v_proj", ".down_proj")):
        index = int(module.split(".")[1])
        count = sum(layer.owns_kv or module.endswith(".down_proj") for layer in model.layers)
        more_bits = not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
    else:
        more_bits = module in ("embed_tokens_per_layer", "embed_tokens" if model.tied_head else "lm_head")
    if inputs % BLOCK_WEIGHTS:
        return Q8_0 if more_bits else Q5_0
    return Q6_K if more_bits else Q4_K
