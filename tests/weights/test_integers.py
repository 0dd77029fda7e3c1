"""AWQ, GPTQ, AutoRound and stacked experts: their weights, their plans and their refusals."""

import importlib.util
import json
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from culet.checkpoint import hub
from culet.checkpoint.architecture import read_model_config
from culet.config.engine import EngineConfig
from culet.config.shard import Shard
from culet.errors import CheckpointError, CuletError
from culet.executor.executor import Executor
from culet.kernels.quant.packed import Packed
from culet.model.gemma4 import Gemma4
from culet.plan.sizes import size_weights
from culet.weights import stack
from culet.weights.formats import integers
from culet.weights.loader import open_weights
from culet.weights.tally import TalliedWeights, bytes_of
from tests.checkpoints import FULL, LIKE_26B, edit_config, edit_tensors, tiny_gemma
from tests.model.test_against_transformers import assert_matches
from tests.quantized_files import Rounded, compress, stack_experts, write_integers
from tests.ranks.conftest import in_threads  # noqa: F401

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # Where the codes are unpacked.
UP = "layers.0.mlp.up_proj"
# With groups of 128, the MLP ends in half a group, as 26B-A4B's does.
DENSE = {"num_hidden_layers": 1, "num_kv_shared_layers": 0, "layer_types": [FULL], "global_head_dim": 64}
DENSE |= {"hidden_size": 256, "intermediate_size": 320, "vocab_size": 128}
MIXTURE = LIKE_26B | DENSE | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}

AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 64, "zero_point": True, "sym": False}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "data_type": "int"}
EIGHT_BITS = {"bits": 8, "group_size": 32}
MIXED = {"mlp": EIGHT_BITS, "k_proj": None}
CHECKPOINTS = {  # The model, its quantization_config, how its tensors are packed, and its exceptions.
    "awq": (MIXTURE, AWQ | {"modules_to_not_convert": ["mlp.gate", "self_attn"]}, "awq", {"self_attn": None}),
    "gptq": (MIXTURE, GPTQ | {"dynamic": {"-:.*k_proj": {}, r"+:.*\.mlp\.": EIGHT_BITS}}, "gptq", MIXED),
    "activation order": (DENSE, GPTQ | {"desc_act": True}, "gptq", {}),
    "activation order with zeros": (DENSE, GPTQ | {"desc_act": True, "sym": False, "group_size": 32}, "gptq", {}),
    "auto-round": (
        DENSE,
        AUTO_ROUND | {"extra_config": {r".*mlp\..*": EIGHT_BITS, "model.layers.0.self_attn.k_proj": {"bits": 16}}},
        "gptq",
        MIXED,
    ),
}


def loaded_bytes(folder, config):
    shard = Shard.largest(read_model_config(folder), config)
    Gemma4(shard.model, weights := TalliedWeights(open_weights(config, folder, DEVICE, torch.float32, shard)))
    return weights.num_bytes


def planned_bytes(folder, config):
    return size_weights(config, folder, read_model_config(folder), torch.float32).num_bytes


@pytest.mark.usefixtures("in_threads")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("sizes", "declared", "packing", "overrides"), CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_checkpoint_answers_as_its_weights_do_at_the_planned_size(
    tmp_path, caplog, sizes, declared, packing, overrides, ranks
):
    write_integers(tmp_path, model := tiny_gemma(tmp_path, **sizes), declared, packing, overrides)
    assert_matches(tmp_path, model, lengths=(9,), max_tokens=2, tensor_parallel_size=ranks)
    assert "Ignoring tensors" not in caplog.text

    config, dummy = (EngineConfig(tmp_path, tensor_parallel_size=ranks, load_format=f) for f in ("auto", "dummy"))
    num_bytes = loaded_bytes(tmp_path, config)
    assert planned_bytes(tmp_path, config) == num_bytes
    (tmp_path / "model.safetensors").unlink()  # As before a download.
    assert planned_bytes(tmp_path, config) == loaded_bytes(tmp_path, dummy) == num_bytes


def test_settings_may_be_in_quantize_config_json_alone(tmp_path):
    write_integers(tmp_path, model := tiny_gemma(tmp_path, **DENSE), GPTQ, "gptq")
    edit_config(tmp_path, remove=["quantization_config"])
    (file := tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "sym": true}')
    assert file.name in hub.METADATA_FILES
    assert_matches(tmp_path, model, lengths=(9,), max_tokens=2)
    num_bytes = loaded_bytes(tmp_path, config := EngineConfig(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    assert planned_bytes(tmp_path, config) == num_bytes
    file.write_text('{"bits": 3}')
    with pytest.raises(CuletError, match=f"{file.name}: bits is 3"):
        planned_bytes(tmp_path, config)


@pytest.fixture
def load(llama_folder, tmp_path):
    """Gives the matrix that these tensors of one module mean."""

    def load(tensors, declared, shape):
        folder = shutil.copytree(llama_folder, tmp_path / "model", dirs_exist_ok=True)
        tensors = {f"model.{UP}.{key}": each.contiguous() for key, each in tensors.items() if each is not None}
        edit_tensors(folder, {f"model.{UP}.weight": None} | tensors)
        edit_config(folder, quantization_config=declared)
        return open_weights(EngineConfig(folder), folder, DEVICE, torch.float32).matrix(UP, *shape)

    return load


def weights_of(matrix):
    return matrix.dequantize(torch.float32).cpu()


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, -1), (8, 128), (8, -1)])
@pytest.mark.parametrize(
    ("declared", "packing"),
    [
        (AWQ, "awq"),
        (GPTQ, "gptq"),
        (GPTQ | {"checkpoint_format": "gptq_v2", "desc_act": True}, "gptq_v2"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, "awq"),
        (AUTO_ROUND | {"packing_format": "auto_round"}, "gptq_v2"),
        ({"desc_act": True}, "compressed-tensors"),
    ],
)
def test_every_weight_is_exact_though_the_config_calls_it_symmetric(
    load, monkeypatch, declared, packing, bits, group_size
):
    monkeypatch.setattr(stack, "_PIECE_WEIGHTS", 5 * 384)  # So pieces start inside words.
    rows = Rounded.of(torch.randn(24, 384), bits, group_size, sym=False, desc_act="desc_act" in declared)
    matrix = load(rows.tensors(packing), declared | {"bits": bits, "group_size": group_size}, (24, 384))
    assert weights_of(matrix).equal(rows.weight)


def library(monkeypatch, name):
    """Imports one module without its packages' `__init__`s, which in AutoAWQ and AutoGPTQ need an old transformers."""
    root, *inner = name.split(".")
    if (spec := importlib.util.find_spec(root)) is None:
        pytest.skip(f"needs {root}")
    for depth in range(len(inner)):
        package = types.ModuleType(".".join([root, *inner[:depth]]))
        package.__path__ = [str(Path(spec.origin).parent.joinpath(*inner[:depth]))]
        monkeypatch.setitem(sys.modules, package.__name__, package)
        package.__spec__ = spec
    return importlib.import_module(name)


def linear_of(rows):
    linear = torch.nn.Linear(*reversed(rows.codes.shape), bias=False).requires_grad_(False)
    linear.weight.copy_(rows.weight)
    return linear


def test_autoawqs_own_packing(load, monkeypatch):
    layer_type = library(monkeypatch, "awq.modules.linear.gemm").WQLinear_GEMM
    rows = Rounded.of(torch.randn(32, 256), 4, 64, sym=False)
    layer = layer_type.from_linear(linear_of(rows), 4, 64, scales=rows.scales.T.float(), zeros=rows.zeros.T)
    assert weights_of(load(layer.state_dict(), AWQ, (32, 256))).equal(rows.weight)


@pytest.mark.parametrize("bits", [4, 8])
def test_autogptqs_own_packing(load, monkeypatch, bits):
    layer = library(monkeypatch, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, 128, 320, 32, True)
    rows = Rounded.of(torch.randn(32, 320), bits, 128, sym=False, desc_act=True)
    layer.pack(linear_of(rows), rows.scales.float(), rows.zeros.float(), rows.groups.int())
    assert weights_of(load(layer.state_dict(), GPTQ | {"bits": bits}, (32, 320))).equal(rows.weight)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptqmodels_own_packing(load, bits, version):
    gptqmodel = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    rows = Rounded.of(torch.randn(32, 256), bits, 128, sym=False, desc_act=True)
    rows.zeros[[2, 7]] = 0
    settings = gptqmodel.QuantizeConfig(bits=bits, sym=False, desc_act=True, format=version)
    layer = TorchLinear(bits, 128, False, True, 256, 32)
    layer.pack_original(linear_of(rows), rows.scales.float(), rows.zeros.float(), rows.groups.int())
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, settings)
    assert weights_of(load(layer.state_dict(), settings.to_dict(), (32, 256))).equal(rows.weight)


@pytest.mark.parametrize(
    ("packing", "bits"), [("", 4), ("", 8), (":auto_gptq", 4), (":auto_gptq", 8), (":gptqmodel", 4), (":auto_awq", 4)]
)
def test_auto_rounds_own_packing(load, packing, bits):
    export = pytest.importorskip("auto_round.export.export_to_autoround.export")
    declared = AUTO_ROUND | {"packing_format": f"auto_round{packing}", "bits": bits, "group_size": 64}
    layer_type = export.dynamic_import_quant_linear_for_packing(declared["packing_format"], bits, 64, False)
    rows = Rounded.of(torch.randn(32, 256), bits, 64, sym=False)
    if packing == ":auto_awq":
        layer = layer_type.from_linear(linear_of(rows), 4, 64, scales=rows.scales.T.float(), zeros=rows.zeros.T)
    else:
        layer = layer_type(bits, 64, 256, 32, False)
        layer.device = torch.device("cpu")
        layer.pack(linear_of(rows), rows.scales.float(), rows.zeros)
    assert weights_of(load(layer.state_dict(), declared, (32, 256))).equal(rows.weight)


@pytest.mark.parametrize("packing", ["gptq", "gptq_v2"])
def test_a_symmetric_matrix_drops_its_zeros_whichever_version_wrote_them(load, packing):
    rows = Rounded.of(torch.randn(16, 128), 4, 128)
    matrix = load(rows.tensors(packing) | {"bias": torch.zeros(16)}, GPTQ, (16, 128))
    assert matrix.format.minimum_dtype is None and weights_of(matrix).equal(rows.weight)


def test_a_zero_of_0_borrows_from_the_next_in_version_1(load):
    rows = Rounded.of(torch.randn(16, 128), 4, 128, sym=False)
    rows.zeros[[2, 7]] = 0
    assert weights_of(load(rows.tensors("gptq"), GPTQ, (16, 128))).equal(rows.weight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qzeros": None}, f"no tensor model.{UP}.qzeros"),
        ({"scales": None}, f"no tensor model.{UP}.scales"),
        ({"qzeros": torch.ones(2, 3).int()}, r"qzeros has shape \[2, 3\]"),
        ({"qweight": torch.ones(24, 16).int()}, "suits neither 4 nor 8 bits"),
        ({"scales": torch.full((2, 16), torch.inf)}, "scales holds a value that is not finite"),
        ({"scales": torch.ones(4, 16)}, "must fall in groups of config.json's group_size"),
        ({"g_idx": torch.arange(256) % 3}, "must give each group 128 inputs"),
        ({"bias": torch.ones(16)}, "bias belongs to another"),
    ],
)
def test_a_bad_tensor_is_named(load, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load(Rounded.of(torch.randn(16, 256), 4, 128).tensors("gptq") | changes, GPTQ, (16, 256))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_weights_take_at_most_a_twentieth_more_than_in_the_smallest_file(bits, group_size, has_zeros):
    form = integers(bits, group_size, torch.float16, has_zeros)
    for hidden, width in (2560, 10240), (5376, 21504), (2816, 704), (2816, 2112):
        mlp = [Packed.empty(form, *shape, torch.device("meta")) for shape in ((2 * width, hidden), (hidden, width))]
        file_bits = bits + (16 + has_zeros * bits) / group_size
        assert sum(map(bytes_of, mlp)) <= 1.05 * 3 * hidden * width * file_bits / 8


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}


@pytest.mark.usefixtures("in_threads")
@pytest.mark.parametrize(
    ("scheme", "separator", "flags"),
    [
        (INT4, "_", {}),
        (INT4 | {"symmetric": False}, ".weight_", {"tensor_parallel_size": 2}),
        ("FP8_DYNAMIC", "_", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_stacked_experts(tmp_path, caplog, scheme, separator, flags):
    compress(tmp_path, model := tiny_gemma(tmp_path, **MIXTURE), {"re:.*experts.*_proj": scheme})
    stack_experts(tmp_path, separator)
    scales = load_file(tmp_path / "model.safetensors")[name := f"model.layers.0.experts.gate_up_proj{separator}scale"]
    assert scales.shape[:2] == (4, 128)
    assert_matches(tmp_path, model, lengths=(9,), max_tokens=2, **flags)
    assert "Ignoring tensors" not in caplog.text
    config = EngineConfig(tmp_path, **flags)
    assert planned_bytes(tmp_path, config) == loaded_bytes(tmp_path, config)

    edit_tensors(tmp_path, {name: scales[:3]})
    with pytest.raises(CheckpointError, match=f"{name} has shape"):
        loaded_bytes(tmp_path, config)


def compressed(weights, **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": INT4 | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]} | others


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes"'),
        ({"bits": 4, "group_size": 64}, "quant_method is absent"),  # MLX's.
        (AWQ | {"version": "gemv"}, 'version is "gemv"'),
        (AWQ | {"version": None, "format": "llm-awq"}, 'format is "llm-awq"'),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype is "int16"'),
        (GPTQ | {"rotation": "hadamard"}, 'rotation is "hadamard"'),  # Its tensors are like any others.
        (GPTQ | {"group_size": 8}, "group_size is 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        (GPTQ | {"desc_act": True}, "experts.0.gate_proj is quantized in activation order"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "not a regular expression"),
        (AUTO_ROUND | {"extra_config": {"mlp": {"bits": 2}}}, "extra_config.mlp.bits is 2"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, 'data_type is "mx_fp"'),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits is 8"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config is"),
        (AUTO_ROUND | {"spinquant_config": {"r1": True}}, "spinquant_config is"),
        (compressed({}, format="marlin-24"), 'format is "marlin-24"'),
        (compressed({"num_bits": 2}), "num_bits is 2"),
        (compressed({"type": "float"}), "NVFP4 has groups of 16"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed({}, transform_config={"config_groups": {"u": {"apply": [{"location": "input"}]}}}), "rotate"),
    ],
)
def test_anything_else_is_refused_before_its_download_with_a_checkpoint_that_works(
    gemma_folder, tmp_path, monkeypatch, declared, cause
):
    def fetch(config, names):
        assert not any("safetensors" in name for name in names)
        return tmp_path

    shape = {"num_hidden_layers": 30, "hidden_size": 2816, "layer_types": [FULL] * 30, "per_layer_config": None}
    settings = json.loads((gemma_folder / "config.json").read_text()) | MIXTURE | shape
    (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": declared}))
    monkeypatch.setattr(hub, "_commit", lambda config: None)
    monkeypatch.setattr(hub, "_fetch", fetch)
    with pytest.raises(CuletError, match=f"{cause}.* such as nvidia/Gemma-4-26B-A4B-NVFP4"):
        Executor(EngineConfig("someone/gemma-4-26B-A4B-it-small", device="cpu"))
