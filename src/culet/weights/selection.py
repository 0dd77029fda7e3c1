"""Which format `--quantization` wants each 16-bit matrix in."""

from collections.abc import Callable
from functools import partial

from culet.config.engine import DUMMY_QUANTIZATIONS, EngineConfig
from culet.config.model import ModelConfig
from culet.errors import CheckpointError
from culet.kernels.quant.packed import BLOCK_WEIGHTS, Format
from culet.weights.formats import BY_NAME, FP8_W8A8, IQ4_NL, NVFP4, NVFP4_W4A4, Q4_K, Q5_0, Q6_K, Q8_0

# Of a module's name within the text model and its count of inputs. None leaves the module as it is.
Selection = Callable[[str, int], Format | None]

_QUANTISED = (".self_attn.", ".mlp.", ".experts.")


def selected_by_flag(config: EngineConfig, model: ModelConfig) -> Selection:
    if config.quantization == "q4_k_m":
        return lambda module, inputs: _q4_k_m(model, module, inputs)
    if config.quantization and config.quantization in DUMMY_QUANTIZATIONS:
        return partial(_one_type, BY_NAME[config.quantization], model)
    form = {"fp8": FP8_W8A8, "nvfp4": NVFP4_W4A4}[config.quantization] if config.quantization else None
    if form and not any(layer.owns_kv for layer in model.layers):  # A drafter, whose near ties change no answer.
        head = "embed_tokens" if model.tied_head else "lm_head"
        return lambda module, inputs: NVFP4 if module == head else form if module.startswith("layers.") else None
    # The head and routers decide near ties and the per-layer-embedding linears are small, so they keep their precision.
    # "fc" is a block drafter's largest matrix.
    return lambda module, inputs: form if module == "fc" or any(part in module for part in _QUANTISED) else None


def check_order(module: str, form: Format | None) -> None:
    """Only a linear layer's GEMM gathers its inputs."""
    if form and form.is_reordered and (".experts." in module or module.startswith(("embed_tokens", "lm_head"))):
        raise CheckpointError(
            f"{module} is quantized in activation order (desc_act or g_idx), which Culet supports in dense layers but "
            "not in experts, embeddings or the head."
        )


def _one_type(form: Format, model: ModelConfig, module: str, inputs: int) -> Format | None:
    """Every layer's matrices in one GGUF type, and tables as in Q4_K_M. Rows of partial blocks take IQ4_NL."""
    usual = _q4_k_m(model, module, inputs)
    if usual is None or not module.startswith("layers."):
        return usual
    return IQ4_NL if form.has_factors and inputs % BLOCK_WEIGHTS else form


def _q4_k_m(model: ModelConfig, module: str, inputs: int) -> Format | None:
    """The type that llama.cpp gives a matrix by default."""
    if module.endswith(("per_layer_model_projection", ".router.proj")) or inputs % Q8_0.group:
        return None
    if module.endswith((".v_proj", ".down_proj")):
        has_v = [layer.owns_kv and not model.kinds[layer.kind].shares_kv_projection for layer in model.layers]
        has_one = has_v if module.endswith(".v_proj") else [True] * len(model.layers)
        index, count = sum(has_one[: int(module.split(".")[1])]), sum(has_one)
        more_bits = not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
    else:
        more_bits = module in ("embed_tokens_per_layer", "embed_tokens" if model.tied_head else "lm_head")
    if inputs % BLOCK_WEIGHTS:
        return Q8_0 if more_bits else Q5_0
    return Q6_K if more_bits else Q4_K
