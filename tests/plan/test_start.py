"""The plan that is made before any weights, against what loading then does."""

import json
import shutil
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file

from culet.checkpoint import hub
from culet.checkpoint.architecture import read_model_config
from culet.cli.main import main
from culet.config.engine import EngineConfig
from culet.errors import ConfigError
from culet.executor.device import Device
from culet.executor.executor import Executor
from culet.model.llama import Llama
from culet.plan.hardware import Hardware, known_gpu
from culet.plan.sizes import size_weights
from culet.plan.start import plan_start
from culet.weights.gguf import BLOCK_TYPES
from culet.weights.loader import open_weights
from culet.weights.tally import TalliedWeights
from tests.checkpoints import edit_config, edit_tensors, tiny_llama
from tests.gguf_files import write_gguf

CPU = Hardware("CPU", 10**11, 10**11, is_gpu=False)
Q4_K_M = "--load-format", "dummy", "-q", "q4_k_m"


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return tiny_llama(
        tmp_path_factory.mktemp("llama"),
        num_hidden_layers=1,
        hidden_size=1024,
        intermediate_size=1024,
        num_attention_heads=8,
        head_dim=128,
    )


def planned_and_loaded(folder, **flags):
    config = EngineConfig(str(folder), device="cpu", dtype="bfloat16", max_model_len=64, **flags)
    plan = plan_start(config, folder, read_model_config(folder), CPU, torch.bfloat16)
    return plan, Executor(config)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama_folder", {}),
        ("gemma_folder", {"quantization": "fp8"}),
        ("gemma_folder", {"quantization": "nvfp4"}),
        ("gemma_folder", {"quantization": "q4_k_m", "load_format": "dummy"}),
    ],
)
def test_the_plan_is_what_the_engine_allocates(model, flags, request):
    plan, executor = planned_and_loaded(request.getfixturevalue(model), **flags)
    assert (plan.memory, plan.weights.main_format) == (executor.memory, executor.weight_format)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_gguf_is_planned_and_loaded_at_about_its_size(name, wide_llama, tmp_path):
    file = write_gguf(tmp_path / "m.gguf", wide_llama, lambda _: gguf.GGMLQuantizationType[name])
    config = EngineConfig(file)
    model = read_model_config(file)
    loaded = TalliedWeights(open_weights(config, file, torch.device("cpu"), torch.bfloat16))
    Llama(model, loaded)
    assert size_weights(config, file, model, torch.bfloat16).num_bytes == loaded.num_bytes < 1.05 * file.stat().st_size


@pytest.mark.parametrize(("name", "file_bytes"), [("26B-A4B", 16_774_245_496), ("31B", 18_682_583_280)])
def test_q4_k_m_takes_about_its_files_size(culet_plan, name, file_bytes):
    report = culet_plan(f"gemma-4-{name}-it", *Q4_K_M, "--language-model-only", "--gpu", "H100", "--json")
    assert file_bytes < report["gpu_weight_bytes"] < 1.03 * file_bytes


def test_a_planned_context_starts_if_the_allocator_rounds_the_weights_up(wide_llama, tmp_path, monkeypatch):
    wide_llama.save_pretrained(tmp_path)
    edit_config(tmp_path, max_position_embeddings=65536)
    limits = {"gpu_memory_utilization": 1.0, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    config = EngineConfig(str(tmp_path), device="cpu", dtype="bfloat16", **limits)

    def planned(card, **flags):
        return plan_start(replace(config, **flags), tmp_path, read_model_config(tmp_path), card, torch.bfloat16)

    card_bytes = planned(known_gpu("8GB"), max_model_len=8192).memory.peak_bytes
    plan = planned(card := Hardware("A card that is just large enough", card_bytes, card_bytes)).memory
    assert 8192 <= plan.limits.max_model_len < 65536
    readings = iter([0])  # Before the weights are loaded.
    monkeypatch.setattr(Device, "held_bytes", lambda _: next(readings, int(1.02 * plan.weight_bytes)))
    monkeypatch.setattr(Device, "hardware", lambda _: card)
    loaded = Executor(replace(config, max_model_len=plan.limits.max_model_len)).memory
    assert loaded.weight_bytes > plan.weight_bytes and loaded.scratch_bytes < plan.scratch_bytes


def test_a_drafter_is_counted(gemma_folder, drafter_folder):
    plain, _ = planned_and_loaded(gemma_folder)
    plan, executor = planned_and_loaded(gemma_folder, speculative_config={"model": str(drafter_folder)})
    drafter_bytes = executor.memory.weight_bytes - plain.memory.weight_bytes
    assert plan.memory.weight_bytes - plain.memory.weight_bytes == pytest.approx(drafter_bytes, rel=0.05)


def test_headers_tell_formats_that_the_config_does_not(llama_folder, tmp_path):
    tensors = load_file(llama_folder / "model.safetensors")
    for module, kind in (("up_proj", "fp8"), ("gate_proj", "block"), ("down_proj", "nvfp4")):
        name = f"model.layers.0.mlp.{module}.weight"
        outputs, inputs = tensors[name].shape
        if kind == "nvfp4":
            tensors[name] = torch.zeros(outputs, inputs // 2, dtype=torch.uint8)
            tensors[f"{name}_scale"] = torch.ones(outputs, inputs // 16).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_2"] = torch.ones(())
        else:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            shape = (outputs, 1) if kind == "fp8" else (-(-outputs // 128), -(-inputs // 128))
            tensors[f"{name}_scale"] = torch.ones(shape)
    name = "model.layers.0.self_attn.o_proj.weight"
    outputs, inputs = tensors[name].shape
    tensors[name] = None
    tensors[f"{name}_packed"] = torch.zeros(outputs, inputs // 8, dtype=torch.int32)
    tensors[f"{name}_scale"] = torch.ones(outputs, inputs // 32, dtype=torch.bfloat16)
    tensors[f"{name}_zero_point"] = torch.zeros(outputs // 8, inputs // 32, dtype=torch.int32)

    folder = shutil.copytree(llama_folder, tmp_path / "model")
    edit_tensors(folder, tensors)
    plan, executor = planned_and_loaded(folder)
    assert plan.memory == executor.memory != planned_and_loaded(llama_folder)[0].memory


def test_what_cannot_fit_is_refused_before_any_weights_are_fetched(shared, monkeypatch):
    asked = []

    def fetch(config, names):
        asked.extend(names)
        return shared / "gemma4" / "configs" / "gemma-4-31B-it"

    monkeypatch.setattr(hub, "_commit", lambda config: None)
    monkeypatch.setattr(hub, "_fetch", fetch)
    monkeypatch.setattr(Device, "hardware", lambda self: known_gpu("RTX 5090"))
    with pytest.raises(
        ConfigError, match=r"(?s)61\.46 GB of weights.*With --quantization nvfp4 .*it fits, at a context"
    ):
        Executor(EngineConfig("google/gemma-4-31B-it", device="cpu", dtype="bfloat16"))
    assert asked and not any("safetensors" in name for name in asked)


@pytest.fixture
def culet_plan(shared, capsys, monkeypatch):
    monkeypatch.setattr("culet.cli.main.log_to_stderr", lambda: None)

    def run(model, *flags):
        status, printed = main(["plan", str(shared / "gemma4" / "configs" / model), *flags]), capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in flags else printed.out

    return run


def test_the_command_plans_for_a_named_gpu(culet_plan):
    fp8 = culet_plan("gemma-4-E4B-it-FP8-Dynamic.reconstructed", "--gpu", "RTX 4070 Ti Super", "--json")
    assert fp8["fits"] and fp8["max_model_len"] == 131_072 and fp8["peak_bytes"] <= 0.9 * fp8["gpu_bytes"]
    assert fp8["gpu_weight_bytes"] + fp8["host_weight_bytes"] == pytest.approx(11.92e9, rel=0.001)
    assert fp8["ceiling_tokens_per_second"] == pytest.approx(672 / (5.32 - 1.34 + 0.67), rel=0.005)
    text = culet_plan("gemma-4-E4B-it", "--gpu", "nvidia geforce rtx 4090")
    assert "RTX 4090" in text and "15.88 GB  bf16" in text and "131,072 tokens" in text


@pytest.mark.parametrize(
    ("name", "flags", "useful", "once_loaded"),
    [
        ("26B-A4B", ["--gpu", "RTX 4090"], 131_072, 152_000),
        ("31B", ["--gpu", "RTX 3090", "--language-model-only"], 16_384, 24_640),
        ("31B", ["--gpu", "RTX 5090"], 65_536, 108_640),
    ],
)
def test_q4_k_m_has_a_useful_context_on_a_geforce(culet_plan, name, flags, useful, once_loaded):
    """`once_loaded` is what an H100 got when capped to that card's memory. A plan must not promise more."""
    report = culet_plan(f"gemma-4-{name}-it", *Q4_K_M, *flags, "--json")
    assert useful <= report["max_model_len"] <= once_loaded and report["peak_bytes"] <= 0.95 * report["gpu_bytes"]
    assert [line.startswith("With --kv-cache-dtype fp8 it") for line in report["advice"]] == [True] * (name == "31B")


def test_31b_with_its_towers_has_a_context_on_24_gb_and_is_told_of_more(culet_plan, caplog):
    report = culet_plan("gemma-4-31B-it", *Q4_K_M, "--gpu", "RTX 3090", "--json")
    assert report["max_model_len"] >= 10_000 and report["max_num_batched_tokens"] == 1120
    assert (
        "With --language-model-only, text alone fits" in caplog.text and "--kv-cache-dtype fp8" in report["advice"][0]
    )


def test_a_16_gb_card_keeps_experts_in_host_memory(culet_plan):
    card = "gemma-4-26B-A4B-it", *Q4_K_M, "--gpu", "RTX 5060 Ti"
    report = culet_plan(*card, "--json")
    assert 32_768 <= report["max_model_len"] < 39_000 and report["peak_bytes"] <= 0.95 * report["gpu_bytes"]
    assert report["max_num_batched_tokens"] >= 1024
    assert report["gpu_weight_bytes"] + report["host_weight_bytes"] == pytest.approx(18.27e9, rel=0.015)
    assert report["copied_bytes_per_token"] == (report["host_weight_bytes"] - report["host_tower_bytes"]) * 8 // 128
    step_s = report["read_bytes_per_token"] / 448e9 + report["copied_bytes_per_token"] / 31.5e9
    assert report["ceiling_tokens_per_second"] == round(1 / step_s, 1)
    faster = report["advice"][0]
    text = culet_plan(*card, *faster.partition(" it fits")[0].split()[1:])
    assert "of each layer's 128 experts" in text and f"{faster.split()[-2]} tok/s without drafts" in text


def test_advice_is_ranked_and_gives_what_it_promises(culet_plan):
    model = "gemma-4-31B-it", "--gpu", "H100", "--json"
    published, *by_flags = culet_plan(*model)["advice"]
    assert published.startswith("With google/gemma-4-31B-it-qat-w4a16-ct it fits")
    assert "--quantization fp8" in by_flags[0] and "--kv-cache-dtype fp8" in by_flags[1]
    assert "--quantization nvfp4" in by_flags[2] and "23%" in by_flags[2]
    for line in by_flags:
        report = culet_plan(*model, *line.partition(" it fits")[0].split()[1:])
        assert f"{report['max_model_len']:,} tokens and up to {report['ceiling_tokens_per_second']:,.0f} tok/s" in line


def test_a_gpu_may_be_given_by_its_figures(culet_plan):
    assert known_gpu("24 GB, 936 GB/s") == replace(
        known_gpu("RTX 3090"), name="24 GB GPU", chip=None, copies_weights=True
    )
    text = culet_plan("gemma-4-E4B-it", "--gpu", "24GB")
    assert "131,072 tokens" in text and "tok/s" not in text
    assert "as in 24GB,936GB/s" in culet_plan("gemma-4-E4B-it", "--gpu", "0GB")


def test_a_mixture_reads_only_its_chosen_experts(culet_plan):
    report = culet_plan("gemma-4-26B-A4B-it", "--gpu", "H100", "--json")
    assert report["gpu_weight_bytes"] > 50e9 and 6.5e9 < report["read_bytes_per_token"] < 7.5e9


def test_the_command_says_what_does_not_fit(culet_plan):
    report = culet_plan("gemma-4-31B-it", "--gpu", "RTX 4090", "--json")
    assert not report["fits"] and report["gpu_weight_bytes"] > 61e9 and "GB of weights" in report["reason"]
    assert report.keys() >= {"kv_bytes", "max_model_len", "ceiling_tokens_per_second"}
    assert "none of: RTX 3060" in culet_plan("gemma-4-31B-it", "--gpu", "RTX 9")
    assert "name one" in culet_plan("gemma-4-31B-it", "--device", "cpu")


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("NVIDIA GeForce RTX 5090 Laptop GPU", "RTX 5090 Laptop"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX PRO 6000"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("DGX Spark", "GB10"),
    ],
)
def test_a_gpu_is_known_by_the_drivers_name(typed, name):
    assert known_gpu(typed).name == name


@pytest.mark.parametrize("typed", ["NVIDIA A100-SXM4-40GB", "NVIDIA H100 PCIe"])
def test_a_gpu_with_other_figures_is_not_taken_for_its_namesake(typed):
    with pytest.raises(ConfigError, match="none of"):
        known_gpu(typed)


def test_a_drafter_given_as_the_model_is_refused_with_the_flag_for_it(drafter_folder, capsys):
    assert main(["plan", str(drafter_folder), "--gpu", "H100"]) == 1
    assert "--spec-model" in capsys.readouterr().err
