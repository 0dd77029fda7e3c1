"""`mmproj` files, written by the gguf package as llama.cpp's converter would write them."""

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from tests.gguf_files import finish

_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
# The gguf package does not know 12B's yet.
_EMBEDDER = {
    "patch_dense": "v.patch_embd",
    "patch_ln1": "v.patch_norm.1",
    "patch_ln2": "v.patch_norm.2",
    "pos_norm": "v.patch_norm.3",
    "pos_embedding": "v.position_embd",
    "multimodal_embedder.embedding_projection": "mm.input_projection",
}


def write_mmproj(path, model, kind=Type.F32):
    """Writes the towers, with the layers' matrices as `kind` where they can be, and gives the model those values."""
    writer, config = gguf.GGUFWriter(path, "clip"), model.config
    for tower, settings in ("vision", config.vision_config), ("audio", config.audio_config):
        if settings is not None:
            _add_settings(writer, tower, settings, config.model_type == "gemma4_unified")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    for key, weight in model.state_dict().items():
        if "language_model" in key or key == "lm_head.weight":
            continue
        is_quantised = key.endswith(".linear.weight") and weight.shape[1] % 32 == 0
        own_kind = kind if is_quantised else Type.F32
        data = gguf.quantize(_reshaped(key, weight).contiguous().numpy(), own_kind)
        if is_quantised:
            weight.copy_(torch.from_numpy(gguf.dequantize(data, own_kind)))
        writer.add_tensor(_name(names, key), data, raw_dtype=own_kind)
    return finish(writer)


def _add_settings(writer, tower, settings, is_unified):
    writer.add_string(f"clip.{tower}.projector_type", f"gemma4{'u' * is_unified}{tower[0]}")
    for key, name in {
        "patch_size": "patch_size",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "attention.head_count": "num_attention_heads",
    }.items():
        writer.add_uint32(f"clip.{tower}.{key}", getattr(settings, name, 0))


def _name(names, key):
    key += ".weight" if key.endswith(("per_dim_scale", "position_embedding_table", "pos_embedding")) else ""
    module, _, suffix = key.removeprefix("model.embed_vision.").rpartition(".")
    if module in _EMBEDDER:
        return f"{_EMBEDDER[module]}.{suffix}"
    key = key.replace("model.audio_tower.", "conformer.").replace("model.vision_tower.encoder.", "vision_model.model.")
    return names.get_name(key.replace(".linear.", "."), _SUFFIXES)


def _reshaped(key, weight):
    if key.endswith("input_proj.weight"):
        return weight.view(-1, 16, 16, 3).permute(0, 3, 1, 2)
    if "patch_ln1" in key or key.endswith("patch_dense.weight"):
        return weight[..., torch.arange(48 * 48 * 3).view(-1, 3).T.flatten()]
    if key.endswith("pos_embedding"):
        return weight.transpose(0, 1)
    if key.endswith("per_dim_scale"):
        return torch.nn.functional.softplus(weight)
    return weight[:, 0] if "depthwise" in key else torch.atleast_1d(weight)
