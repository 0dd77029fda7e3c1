"""Random checkpoints, written by transformers, which is the oracle that Culet is compared with.

Every weight is a bfloat16 value, so one checkpoint means the same model in either dtype.
"""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    Gemma4AssistantConfig,
    Gemma4AssistantForCausalLM,
    Gemma4ForCausalLM,
    Gemma4TextConfig,
    LlamaConfig,
    LlamaForCausalLM,
)

SLIDING, FULL = "sliding_attention", "full_attention"

# E4B in small: real head widths, and two owners of each kind, so that borrowing from the wrong one shows.
GEMMA = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "hidden_size_per_layer_input": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "sliding_window": 24,
    "max_position_embeddings": 1024,
    "final_logit_softcapping": 30.0,
}
# For tests of the engine and not of the model, whose many steps would spend their time on wide heads.
NARROW = {"head_dim": 64, "global_head_dim": 128, "num_hidden_layers": 4}
# Just wide enough for a cluster to take its per-layer branches.
CLUSTERED = {"hidden_size": 512, "hidden_size_per_layer_input": 256, "head_dim": 64, "global_head_dim": 64}
# 12B in small: no per-layer embeddings or borrowing, and on full layers one projection and 16 query heads to a KV head.
LIKE_12B = {
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 0,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
}
LIKE_26B = LIKE_12B | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 96,
}
DRAFTER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "layer_types": [SLIDING, SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
LLAMA = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_hidden_layers": 3,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}


def tiny_gemma(folder, *, device="cpu", seed=0, embedding_length=1, **overrides):
    """Saves a Gemma 4 text model in `folder` and returns it in float32. `overrides` are keys of its config.

    Longer embeddings outweigh the first layers, which makes a deep model amplify rounding errors less.
    """
    settings = GEMMA | overrides
    settings.setdefault("vocab_size_per_layer_input", settings["vocab_size"])
    settings.setdefault("layer_types", [(SLIDING, FULL)[index % 2] for index in range(settings["num_hidden_layers"])])
    return _build(Gemma4ForCausalLM, Gemma4TextConfig(**settings), folder, device, seed, embedding_length)


def tiny_drafter(folder, target=GEMMA, *, centroids=32, searched=4, device="cpu", seed=1, **overrides):
    """Saves a drafter for a `tiny_gemma` of these settings and returns it. Without centroids its head is dense."""
    shared = ("vocab_size", "num_key_value_heads", "head_dim", "global_head_dim", "sliding_window")
    shared += ("num_global_key_value_heads", "attention_k_eq_v")
    settings = {key: target[key] for key in shared if key in target} | DRAFTER | overrides
    config = Gemma4AssistantConfig(
        text_config=Gemma4TextConfig(**settings, num_hidden_layers=len(settings["layer_types"])),
        backbone_hidden_size=target["hidden_size"],
        use_ordered_embeddings=centroids is not None,
        num_centroids=centroids or 1,
        centroid_intermediate_top_k=searched,
    )
    return _build(Gemma4AssistantForCausalLM, config, folder, device, seed)


def tiny_llama(folder, *, device="cpu", seed=0, **overrides):
    """Saves a Llama in `folder` and returns it in float32. `overrides` are keys of its config."""
    return _build(LlamaForCausalLM, LlamaConfig(**LLAMA | overrides), folder, device, seed)


def edit_config(folder, *, remove=(), **changes):
    file = folder / "config.json"
    config = {key: value for key, value in json.loads(file.read_text()).items() if key not in remove}
    file.write_text(json.dumps(config | changes))


def edit_tensors(folder, changes):
    """Replaces or adds tensors, and removes those given as None."""
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in (load_file(file) | changes).items() if tensor is not None}
    save_file(tensors, file)


def make_multimodal(folder):
    """Lays a default `tiny_gemma` out as Google does: nested, beside a tower, with tensors that nothing reads."""
    file = folder / "config.json"
    file.write_text(json.dumps({"model_type": "gemma4", "text_config": json.loads(file.read_text())}))
    tensors = load_file(folder / "model.safetensors")
    changes = dict.fromkeys(tensors)
    for name, tensor in tensors.items():
        changes[name.replace("model.", "model.language_model.", 1)] = tensor
        if name.startswith("model.layers.0.self_attn"):
            changes[name.replace("model.", "model.audio_tower.", 1)] = tensor * torch.nan
        if name.startswith(("model.layers.0.self_attn.k_", "model.layers.0.self_attn.v_")):
            changes[name.replace("model.layers.0", "model.language_model.layers.4")] = tensor * torch.nan
    edit_tensors(folder, changes)


def compress_to_fp8(folder, model):
    """Has compressed-tensors rewrite `folder` as FP8, and gives `model` the exact values that the new file means."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config

    compressed = copy.deepcopy(model)
    recipe = QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(compressed, recipe)
    for module in compressed.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.copy_(module.weight.abs().amax(dim=1, keepdim=True) / 448)
    compressor = ModelCompressor.from_pretrained_model(compressed)
    compressor.compress_model(compressed)
    compressed.save_pretrained(folder)
    compressor.update_config(folder)

    # Loading this file, transformers would quantise activations too, so it is given plain weights instead.
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if f"{name}_scale" in tensors:
            assert tensors[name].dtype == torch.float8_e4m3fn
            weight.copy_(tensors[name].float() * tensors[f"{name}_scale"])


def _build(model_class, config, folder, device, seed, embedding_length=1, adjust=lambda *_: None):
    with torch.device(device):
        model = model_class(config).eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(seed)
    weights = model.state_dict()
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    for name, weight in weights.items():
        if name.endswith("token_ordering"):
            weight.copy_(torch.randperm(len(weight), generator=generator, device=device))
            continue
        _randomise(name, weight, generator, embedding_length)
        adjust(name, weight, generator)
        weights[name] = weight.bfloat16()
        weight.copy_(weights[name])
    model.save_pretrained(folder, state_dict=weights)
    return model


def _randomise(name, weight, generator, embedding_length):
    if name.endswith("router.proj.weight"):
        # The router divides by the root of the width itself. Scores this far apart leave the last chosen expert a small
        # share, so that the rounding which swaps it for the next does not drown all other errors.
        weight.normal_(std=5, generator=generator)
    elif weight.ndim >= 2:
        weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
    elif name.endswith("layer_scalar"):
        weight.uniform_(0.8, 1.1, generator=generator)
    else:
        weight.uniform_(0.7, 1.3, generator=generator)
    if name.endswith("k_norm.weight"):
        # Gemma does not scale its scores. Left this large, they make the model chaotic, and any error looks alike.
        weight *= len(weight) ** -0.5
    if name == "model.embed_tokens.weight":
        weight *= embedding_length
    if name == "model.norm.weight":
        weight /= embedding_length  # Or a tied head would drive the logits into their cap.
        # The stream still holds the input's embedding, which a tied head would pick again and again.
        weight[::2] *= -1
