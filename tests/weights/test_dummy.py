import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from culet.config.engine import DUMMY_QUANTIZATIONS, EngineConfig
from culet.errors import ConfigError
from culet.kernels.quant.layouts import Fp8
from culet.weights.formats import name_of
from culet.weights.loader import open_weights
from tests.checkpoints import edit_config
from tests.kernels.checks import real_gpu

MODULES = ["layers.0.mlp.up_proj", "layers.1.mlp.up_proj", "layers.0.per_layer_projection", "lm_head"]
PER_CHANNEL_FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}


@pytest.fixture
def folder(gemma_folder, tmp_path):
    shutil.copy(gemma_folder / "config.json", tmp_path)
    return tmp_path


def dummy(folder, **flags):
    config = EngineConfig(str(folder), load_format="dummy", **flags)
    return open_weights(config, folder, torch.device("cpu"), torch.float32)


def fp8_modules(weights):
    return [module for module in MODULES if isinstance(weights.stack({module: 8}, 16), Fp8)]


def declare_quantization(folder, targets, ignore, weights=PER_CHANNEL_FP8):
    groups = {"group_0": {"targets": targets, "weights": weights}}
    quantization = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}
    edit_config(folder, quantization_config=quantization)


def test_a_weight_depends_only_on_its_name_and_the_seed(folder):
    first, second = dummy(folder).stack({"a": 8, "b": 8}, 16).values.split(8)
    assert torch.equal(second, dummy(folder).stack({"b": 8}, 16).values)
    assert not torch.equal(second, first)
    assert not torch.equal(second, dummy(folder, seed=1).stack({"b": 8}, 16).values)


def test_the_flag_rounds_the_same_weights(folder):
    assert fp8_modules(dummy(folder)) == []
    assert fp8_modules(dummy(folder, quantization="fp8")) == MODULES[:2]
    rounded = dummy(folder, quantization="fp8").stack({MODULES[0]: 8}, 16).dequantize(torch.float32)
    torch.testing.assert_close(rounded, dummy(folder).stack({MODULES[0]: 8}, 16).values, rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize(
    ("targets", "ignore", "expected"),
    [
        (["Linear"], ["lm_head"], MODULES[:3]),
        (["Linear"], ["re:.*per_layer", "model.layers.1.mlp.up_proj", "model.layers.0"], [MODULES[0], "lm_head"]),
        ([r"re:model\.layers\.1\."], [], [MODULES[1]]),
    ],
)
def test_the_config_says_what_is_fp8(folder, targets, ignore, expected):
    declare_quantization(folder, targets, ignore)
    assert fp8_modules(dummy(folder)) == expected


@pytest.mark.parametrize(
    ("source", "flag", "expected"),
    [
        ("gemma-4-E4B-it", "nvfp4", "nvfp4 nvfp4 nvfp4 bf16 bf16 bf16"),
        ("gemma-4-E4B-it", "q4_k_m", "q4_k q6_k q4_k q4_k bf16 q6_k"),
        ("gemma-4-E4B-it", "iq3_xxs", "iq3_xxs iq3_xxs iq3_xxs iq3_xxs bf16 q6_k"),
        ("gemma-4-E4B-it-qat-w4a16-ct", None, "w4a16 w4a16 w4a16 w4a16 w4a16 bf16"),
        ("nvidia-Gemma-4-31B-IT-NVFP4", None, "bf16 nvfp4 nvfp4 nvfp4 nvfp4 bf16"),
        ("nvidia-Gemma-4-31B-IT-NVFP4", "fp8", "fp8 nvfp4 nvfp4 nvfp4 nvfp4 bf16"),
    ],
)
def test_published_mixes(shared, tmp_path, source, flag, expected):
    configs = shared / "gemma4" / "configs"
    shutil.copyfile(configs / "gemma-4-E4B-it" / "config.json", tmp_path / "config.json")
    declared = json.loads((configs / source / "config.json").read_text()).get("quantization_config")
    edit_config(tmp_path, quantization_config=declared)
    weights = dummy(tmp_path, quantization=flag)
    in_layers = ["0.self_attn.q_proj", "7.mlp.down_proj", "8.mlp.down_proj", "0.per_layer_projection"]
    modules = [*(f"layers.{name}" for name in in_layers), "per_layer_model_projection", "embed_tokens"]
    assert [name_of(weights.matrix(module, 2, 256).format) for module in modules] == expected.split()


def test_nvidias_26b_has_only_its_experts_in_nvfp4(shared):
    weights = dummy(shared / "gemma4" / "configs" / "nvidia-Gemma-4-26B-A4B-NVFP4")
    modules = ["experts.127.up_proj", "experts.0.down_proj", "mlp.up_proj", "router.proj", "self_attn.k_proj"]
    formats = [name_of(weights.matrix(f"layers.11.{module}", 2, 704).format) for module in modules]
    assert formats == ["nvfp4", "nvfp4", "bf16", "bf16", "bf16"]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block fp8_block fp8_block bf16"),
        ({"quant_algo": "FP8", "ignore": ["*.layers.0.*", "lm_head"]}, "bf16 fp8 bf16 bf16"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {f"model.{MODULES[1]}": {"quant_algo": "NVFP4"}}},
            "bf16 nvfp4 bf16 bf16",
        ),
    ],
)
def test_other_dialects_say_what_is_quantised(folder, declared, expected):
    edit_config(folder, quantization_config={"quant_method": "modelopt"} | declared)
    assert [name_of(dummy(folder).matrix(module, 2, 16).format) for module in MODULES] == expected.split()


@pytest.mark.parametrize("name", DUMMY_QUANTIZATIONS)
def test_gguf_types_are_only_for_dummy_weights(name):
    with pytest.raises(ConfigError, match="GGUF"):
        EngineConfig("a/model", quantization=name)


@pytest.mark.parametrize("name", DUMMY_QUANTIZATIONS[1:])
def test_dummy_experts_take_any_gguf_type_where_their_rows_allow_it(shared, name):
    weights = dummy(shared / "gemma4" / "configs" / "gemma-4-26B-A4B-it", quantization=name)
    formats = [name_of(weights.matrix("layers.0.experts.0.up_proj", 2, inputs).format) for inputs in (2816, 704)]
    assert formats == [name, "mxfp4" if name == "mxfp4" else "iq4_nl"]


def test_another_quantisation_is_refused(folder):
    declare_quantization(folder, ["Linear"], [], PER_CHANNEL_FP8 | {"num_bits": 6})
    with pytest.raises(ConfigError, match="num_bits is 6"):
        dummy(folder)


@pytest.mark.parametrize("family", ["gemma_folder", "llama_folder"])
@torch.no_grad()
def test_a_deep_model_predicts_varied_tokens(request, tmp_path, family):
    shutil.copy(request.getfixturevalue(family) / "config.json", tmp_path)
    sizes = {"num_hidden_layers": 42, "num_attention_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": True}
    edit_config(tmp_path, remove=["layer_types", "per_layer_config"], **sizes)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path), dtype=torch.float32)
    weights = dummy(tmp_path)
    for name, tensor in model.model.state_dict().items():
        module = name.removesuffix(".weight")
        if module == name:
            tensor.fill_(weights.scalar(name))
        elif tensor.ndim == 1:
            tensor.copy_(weights.vector(module, len(tensor)))
        elif module.startswith("embed_tokens"):
            tensor.copy_(weights.table(module, *tensor.shape).values)
        else:
            tensor.copy_(weights.stack({module: len(tensor)}, tensor.shape[1]).values)

    tokens = torch.arange(100, 200)
    logits = model(tokens[None]).logits[0]
    assert logits.isfinite().all()
    assert len(logits.argmax(-1).unique()) > 30
    assert (logits.argmax(-1) == tokens).sum() < 5


@real_gpu
def test_packed_matrices_hold_little_more_of_the_gpu_than_their_size(folder):
    """Those of 31B, which fit badly in the blocks that converting them leaves in torch's cache."""
    config = EngineConfig(str(folder), load_format="dummy", quantization="q4_k_m")
    weights = open_weights(config, folder, torch.device("cuda"), torch.bfloat16)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    shapes = [(16384, 5376), (5376, 8192), (43008, 5376), (5376, 21504)] * 4
    matrices = [weights.matrix("layers.0.mlp.up_proj", *shape) for shape in shapes]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before <= 1.025 * sum(matrix.values.nbytes for matrix in matrices)
