"""A model like 26B-A4B in every format, against transformers on the dequantised weights."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from culet import LLM, SamplingParams
from culet.checkpoint.architecture import read_model_config
from culet.config.model import ExpertsConfig
from culet.errors import CheckpointError, ConfigError
from culet.executor.loading import check_kernel_sizes
from culet.kernels.moe import experts
from culet.weights.formats import FP8, NVFP4
from culet.weights.quantize import quantize
from tests.checkpoints import LIKE_26B, edit_config, edit_tensors, tiny_gemma
from tests.gguf_files import write_gguf
from tests.model.test_against_transformers import assert_matches
from tests.model.test_formats import INT4, check
from tests.quantized_files import compress, export_with_modelopt

SMALL = LIKE_26B | {"num_hidden_layers": 2, "num_experts": 5, "top_k_experts": 2}


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "FP8_BLOCK", INT4], ids=["fp8", "fp8 blocks", "w4a16"])
def test_compressed_tensors(tmp_path, scheme):
    model = tiny_gemma(tmp_path, **SMALL)
    compress(tmp_path, model, {"Linear": scheme})
    assert "model.layers.1.experts.4.up_proj.weight_scale" in load_file(tmp_path / "model.safetensors")
    check(tmp_path, model)


def test_nvfp4_experts_keep_their_own_global_scales_under_either_name(tmp_path):
    model = tiny_gemma(tmp_path, **SMALL)
    model.model.layers[0].experts.gate_up_proj[1, :96] *= 3
    compress(tmp_path, model, {"re:.*experts.*_proj": "NVFP4"})
    check(tmp_path, model)
    moved = {name: tensor for name, tensor in load_file(tmp_path / "model.safetensors").items() if ".experts." in name}
    renamed = {name.replace(".experts.", ".moe.experts."): tensor for name, tensor in moved.items()}
    edit_tensors(tmp_path, dict.fromkeys(moved) | renamed)
    check(tmp_path, model)


@pytest.mark.parametrize("recipe", ["NVFP4_EXPERTS_ONLY_CFG", "NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
def test_modelopt(tmp_path, recipe):
    pytest.importorskip("modelopt", reason="needs nvidia-modelopt")
    model = tiny_gemma(tmp_path / "source", **SMALL)
    export_with_modelopt(tmp_path / "export", model, recipe)
    assert "model.layers.1.experts.4.up_proj.weight_scale" in load_file(tmp_path / "export/model.safetensors")
    check(tmp_path / "export", model)


def test_experts_in_different_formats_are_refused(tmp_path):
    compress(tmp_path, model := tiny_gemma(tmp_path, **SMALL), {r"re:.*experts\.3": "FP8_DYNAMIC"})
    with pytest.raises(CheckpointError, match=r"layers\.0\.experts must have one format"):
        check(tmp_path, model)


@pytest.mark.parametrize(("flag", "form"), [("fp8", FP8), ("nvfp4", NVFP4)])
def test_quantising_while_loading(tmp_path, flag, form):
    model = tiny_gemma(tmp_path, **SMALL)
    for name, weight in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            weight.copy_(quantize(weight.flatten(0, -2), form).dequantize(torch.float32).view_as(weight))
    assert_matches(tmp_path, model, lengths=(5, 30), max_tokens=4, quantization=flag)


def test_an_nvfp4_gguf_has_a_multiplier_for_each_matrix_and_expert(tmp_path, caplog):
    def add_multipliers(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_exps.weight", "ffn_up.weight"))]:
            data, module = tensors[name][0], name.removesuffix(".weight")
            halvings = 1 + np.arange(len(data) if data.ndim == 3 else 1, dtype=np.uint8) % 3
            data.reshape(len(halvings), -1, 36)[..., :4] += 8 * halvings[:, None, None]  # The scales' exponents.
            tensors[f"{module}.scale"] = tensors[f"{module}.input_scale"] = np.float32(0.5) ** halvings, Type.F32

    torch.manual_seed(0)
    model = tiny_gemma(tmp_path, **SMALL, hidden_size=64, initializer_range=0.1)
    kinds = {True: Type.NVFP4, False: Type.F32}
    check(write_gguf(tmp_path / "model.gguf", model, lambda name: kinds["up" in name], edit=add_multipliers), model)
    assert "input_scale" not in caplog.text


@pytest.mark.parametrize("gate_beside_up", [True, False])
def test_gguf(tmp_path, gate_beside_up):
    def part_gate_from_up(tensors):
        for name in [name for name in tensors if "gate_up_exps" in name]:
            data, kind = tensors.pop(name)
            for role, half in zip(("gate", "up"), np.split(data, 2, axis=1), strict=True):
                tensors[name.replace("gate_up", role)] = half.copy(), kind

    def q4_k_m(name):
        return Type.Q5_0 if "ffn_down" in name else Type.Q4_K

    torch.manual_seed(0)  # K-quants are written with random blocks.
    model, edit = tiny_gemma(tmp_path, **SMALL, hidden_size=256), None if gate_beside_up else part_gate_from_up
    file = write_gguf(tmp_path / "model.gguf", model, q4_k_m, edit=edit)
    check(file, model)
    dummy = LLM(file, device="cpu", load_format="dummy", max_model_len=16, skip_tokenizer_init=True)
    assert len(dummy.generate([{"prompt_token_ids": [5]}], SamplingParams(max_tokens=1))[0].outputs[0].token_ids) == 1


@pytest.mark.parametrize(
    ("sizes", "fault"),
    [
        ((130, 8, 704), "8 of 130 experts"),
        ((64, 33, 704), "33 of 64"),
        ((5, 2, 704), "odd"),
        ((8, 2, 40), "width is 40"),
    ],
)
def test_sizes_that_the_kernels_cannot_run_are_refused(gemma_folder, sizes, fault):
    with pytest.raises(ConfigError, match=fault):
        check_kernel_sizes(replace(read_model_config(gemma_folder), experts=ExpertsConfig(*sizes)))


def test_dummy_weights_spread_streams_with_one_prefix_over_the_experts(gemma_folder, tmp_path, monkeypatch):
    """At 26B-A4B's depth, since what all tokens have in common grows with each layer."""
    shutil.copy(gemma_folder / "config.json", tmp_path)
    sizes = {"num_hidden_layers": 30, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 16}
    sizes |= {"hidden_size": 256, "head_dim": 16, "global_head_dim": 16, "vocab_size": 4096}
    edit_config(tmp_path, remove=["layer_types", "per_layer_config"], **LIKE_26B | sizes)
    llm = LLM(tmp_path, device="cpu", load_format="dummy", max_model_len=32, skip_tokenizer_init=True)
    distinct, route = [], experts.route_reference

    def counted(scores, layer):
        chosen, shares = route(scores, layer)
        distinct.append(len(chosen.unique()))
        return chosen, shares

    monkeypatch.setattr(experts, "route_reference", counted)
    prompts = [{"prompt_token_ids": [7, 8, 9, 10 + stream]} for stream in range(128)]
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=2, ignore_eos=True))
    assert sum(distinct[-30:]) / 30 >= 120  # Those of the decode step.
