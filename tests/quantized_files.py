"""Quantised safetensors, written by each format's own library.

Loading such a file, transformers would round activations too. So each function gives the model the plain float32
weights that the file means, which the same library works out.
"""

import copy
import itertools

import torch
from safetensors.torch import load_file


def compress(folder, model, schemes):
    """`schemes` maps a compressed-tensors target to a preset's name or to the arguments of its weights."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import (
        QuantizationScheme,
        apply_quantization_config,
        fake_quantize,
        preset_name_to_scheme,
    )

    groups = {
        f"group_{index}": preset_name_to_scheme(scheme, [target])
        if isinstance(scheme, str)
        else QuantizationScheme(targets=[target], weights=scheme)
        for index, (target, scheme) in enumerate(schemes.items())
    }
    compressed = _with_split_experts(model)
    apply_quantization_config(compressed, QuantizationConfig(config_groups=groups, ignore=_ignored(model)))
    for name, module in compressed.named_modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
            _weight_of(model, name).copy_(
                fake_quantize(
                    module.weight,
                    module.weight_scale.float(),
                    getattr(module, "weight_zero_point", None),
                    module.quantization_scheme.weights,
                    global_scale=getattr(module, "weight_global_scale", None),
                )
            )
    compressor = ModelCompressor.from_pretrained_model(compressed)
    compressor.compress_model(compressed)
    compressed.save_pretrained(folder)
    compressor.update_config(folder)


def _with_split_experts(model):
    """A copy in which each expert is three linear modules, as quantisers make it."""
    split = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            experts = torch.nn.ModuleList(torch.nn.Module() for _ in range(module.num_experts))
            for index, role in itertools.product(range(len(experts)), ("gate_proj", "up_proj", "down_proj")):
                weight = _weight_of(model, f"{name}.{index}.{role}")
                experts[index].add_module(role, torch.nn.Linear(*reversed(weight.shape), bias=False))
                experts[index].get_submodule(role).requires_grad_(False).weight.copy_(weight)
            split.set_submodule(name, experts)
    return split


def _weight_of(model, name):
    if ".experts." not in name:
        return model.get_submodule(name).weight
    holder, index, role = name.rsplit(".", 2)
    experts = model.get_submodule(holder)
    gate, up = experts.gate_up_proj[int(index)].chunk(2)
    return {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj[int(index)]}[role]


def _ignored(model):
    return ["re:.*router", *(["lm_head"] if model.config.tie_word_embeddings else [])]


def _calibrate(module):
    """Scales from each group's extremes, which llm-compressor's observers would find."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight = module.quantization_scheme.weights, module.weight
    down, across = (*module.weight_scale.shape, 1)[:2]
    height, width = arguments.block_structure or (len(weight) // down, weight.shape[1] // across)
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    groups = padded.view(down, height, across, width)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zero_points = calculate_qparams(groups.amin(dim=(1, 3)), groups.amax(dim=(1, 3)), arguments, global_scale)
    module.weight_scale.data = scales.view(module.weight_scale.shape)
    if not arguments.symmetric:
        module.weight_zero_point.copy_(zero_points)
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).fill_(1)


def export_with_modelopt(folder, model, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    tokens = torch.arange(64)[None]
    model.config.dtype = torch.float32  # Saving left its name there.
    quantized = quantization.quantize(copy.deepcopy(model), getattr(quantization, recipe), lambda model: model(tokens))
    export_hf_checkpoint(quantized, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")]:
        weight, scale = _weight_of(model, name.removesuffix(".weight")), tensors[f"{name}_scale"]
        if (global_scale := tensors.get(f"{name}_scale_2")) is not None:
            stored = NVFP4QTensor(weight.shape, torch.float32, tensors[name])
            weight.copy_(stored.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16}))
        elif scale.ndim == 4:
            stored = FP8QTensor(weight.shape, torch.float32, tensors[name])
            weight.copy_(stored.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128}))
        else:
            weight.copy_(tensors[name].float() * scale.reshape(-1, 1))
