"""Random checkpoints, written by transformers, which is the oracle that Culet is compared with.

Every weight is a bfloat16 value, so one checkpoint means the same model in either dtype.
"""

import json

import torch
from transformers import Gemma4ForCausalLM, Gemma4TextConfig, LlamaConfig, LlamaForCausalLM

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


def tiny_gemma(folder, *, device="cpu", seed=0, **overrides):
    """Saves a Gemma 4 text model in `folder` and returns it in float32. `overrides` are keys of its config."""
    settings = GEMMA | overrides
    settings.setdefault("vocab_size_per_layer_input", settings["vocab_size"])
    settings.setdefault("layer_types", [(SLIDING, FULL)[index % 2] for index in range(settings["num_hidden_layers"])])
    return _build(Gemma4ForCausalLM, Gemma4TextConfig(**settings), folder, device, seed)


def tiny_llama(folder, *, device="cpu", seed=0, **overrides):
    """Saves a Llama in `folder` and returns it in float32. `overrides` are keys of its config."""
    return _build(LlamaForCausalLM, LlamaConfig(**LLAMA | overrides), folder, device, seed)


def edit_config(folder, *, remove=(), **changes):
    file = folder / "config.json"
    config = {key: value for key, value in json.loads(file.read_text()).items() if key not in remove}
    file.write_text(json.dumps(config | changes))


def _build(model_class, config, folder, device, seed):
    with torch.device(device):
        model = model_class(config).eval().requires_grad_(False)
    generator = torch.Generator(device).manual_seed(seed)
    weights = model.state_dict()
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    for name, weight in weights.items():
        _randomise(name, weight, generator)
        weights[name] = weight.bfloat16()
        weight.copy_(weights[name])
    model.save_pretrained(folder, state_dict=weights)
    return model


def _randomise(name, weight, generator):
    if weight.ndim == 2:
        weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)
    elif name.endswith("layer_scalar"):
        weight.uniform_(0.8, 1.1, generator=generator)
    else:
        weight.uniform_(0.7, 1.3, generator=generator)
    if name.endswith("k_norm.weight"):
        # Gemma does not scale its scores. Left this large, they make the model chaotic, and any error looks alike.
        weight *= len(weight) ** -0.5
    if name == "model.norm.weight":
        # The stream still holds the input's embedding, which a tied head would pick again and again.
        weight[::2] *= -1
