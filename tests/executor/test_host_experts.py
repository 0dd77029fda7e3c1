"""A GPU too small for all the experts: what is planned, what is refused, and which experts stay on it."""

import logging
import runpy
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from culet.checkpoint.architecture import read_model_config
from culet.cli.flags import engine_arguments
from culet.cli.main import main
from culet.config.engine import EngineConfig
from culet.engine.engine import Engine
from culet.errors import ConfigError
from culet.executor import host_experts, loading
from culet.executor.device import Device
from culet.executor.host_experts import HostExperts
from culet.kernels.moe.experts import MAX_EXPERTS
from culet.plan.hardware import Hardware, known_gpu
from culet.plan.memory import plan_memory
from culet.plan.sizes import size_weights
from tests.checkpoints import LIKE_26B, tiny_gemma
from tests.executor.test_host_table import replies
from tests.kernels.test_experts import make_experts

ON_CPU = Device(torch.device("cpu"), torch.bfloat16, "", None)
GIB = 3e-4  # About half of the experts.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 2, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 48}
    tiny_gemma(path := tmp_path_factory.mktemp("mixture"), **LIKE_26B | sizes)
    return path


@pytest.fixture
def config(folder, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(Device, "hardware", lambda _: Hardware("GPU", 10**11, 10**11, 1e12))
    limits = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    return EngineConfig(str(folder), dtype="bfloat16", cpu_offload_gb=GIB, **limits)


def test_replies_are_the_same_while_experts_change_places(config, monkeypatch, caplog):
    def any_swap(heat, is_resident):
        return [(layer, rng.choice(np.flatnonzero(~row)), row.argmax()) for layer, row in enumerate(is_resident)]

    rng = np.random.default_rng(0)
    config = replace(config, speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    expected = replies(replace(config, cpu_offload_gb=0))
    monkeypatch.setattr(host_experts, "_PERIOD_STEPS", 1)
    monkeypatch.setattr(host_experts, "choose_swaps", any_swap)
    with caplog.at_level(logging.INFO, "culet"):
        assert replies(config) == expected
    assert "of each layer's 8 experts; with even routing a token copies" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's allocator rounds sizes up")
def test_the_plan_is_what_is_loaded_and_one_layer_at_most_is_whole(config, folder, monkeypatch):
    layers, take = [], HostExperts.take

    def counted(self, experts):
        assert all(earlier.offloaded for earlier in layers)
        layers.append(experts), take(self, experts)

    monkeypatch.setattr(HostExperts, "take", counted)
    model = read_model_config(folder)
    weights = replace(size_weights(config, folder, model, torch.bfloat16), loading_bytes=0)
    plan = plan_memory(model, config, ON_CPU.hardware(), weights, 2)
    with closing(Engine(config)) as engine:
        assert replace(engine._executor.memory, offload=plan.offload, host_slabs=0) == plan
        assert engine.stats()["host_expert_bytes"] == plan.offload.host_bytes > 0
        assert "from host memory" in engine.likely_causes()[-1]
    assert [len(each.down.values) * 16 // model.hidden_size for each in layers] == [8 - plan.offload.count] * 2


@pytest.mark.parametrize("cause", ["the setting", "WSL2", "the system", "a neighbour"])
def test_what_cannot_be_pinned_is_refused(config, cause, monkeypatch):
    if cause == "the setting":
        monkeypatch.setenv("CULET_MAX_PINNED_MB", "0")
    elif cause == "a neighbour":  # It takes the memory during the download.
        free_bytes = iter([10**11])
        monkeypatch.setattr("culet.plan.host_limits.available_bytes", lambda: next(free_bytes, 10**9))
    else:
        monkeypatch.setattr(Device, "pinned_view", lambda *_: None)
    monkeypatch.setattr(loading, "is_wsl", lambda: cause == "WSL2")
    if is_early := cause in ("the setting", "WSL2"):
        monkeypatch.setattr(loading, "fetch_weights", None)
    with pytest.raises(ConfigError, match=r"only 0\.00 GB .* be pinned" if is_early else "can spare no more"):
        Engine(config)


def test_faster_choices_are_logged_before_the_download(shared, monkeypatch, caplog):
    monkeypatch.setattr(Device, "hardware", lambda _: known_gpu("RTX 4090"))
    monkeypatch.setattr("culet.plan.host_limits.available_bytes", lambda: 60 * 10**9)
    monkeypatch.setattr(loading, "fetch_weights", None)
    path = shared / "gemma4" / "configs" / "gemma-4-26B-A4B-it"
    with pytest.raises(TypeError, match="not callable"):
        Engine(EngineConfig(str(path), load_format="dummy", device="cpu", dtype="bfloat16"))
    slow, best, *_, last = caplog.messages
    assert "one stream gets up to 14 tok/s" in slow and "--quantization nvfp4" in last
    assert best.startswith("With nvidia/Gemma-4-26B-A4B-NVFP4 it fits, at")


def test_a_trial_finds_how_much_can_be_pinned(monkeypatch):
    monkeypatch.setattr(Device, "pinned_view", lambda _, host: host if host.nbytes <= 10**9 else None)
    parts = [host_experts.pinnable_part(megabytes * 10**6, ON_CPU) // 10**6 for megabytes in (800, 900, 2000)]
    assert parts == [800, 450, 500]


def test_a_model_without_experts_says_that_it_offloads_nothing(config, llama_folder, caplog):
    with closing(Engine(replace(config, model=str(llama_folder)))) as engine:
        assert "--cpu-offload-gb is not followed" in caplog.text and "expert_copied_bytes" not in engine.stats()


@pytest.mark.parametrize("gib", [-1, float("nan"), float("inf"), True, "4"])
def test_the_amount_must_be_a_count(gib):
    with pytest.raises(ConfigError, match="cpu_offload_gb must be"):
        EngineConfig("model", cpu_offload_gb=gib)


def test_as_few_experts_leave_as_give_a_useful_context(shared):
    path = shared / "gemma4" / "configs" / "gemma-4-26B-A4B-it"
    config, model = EngineConfig(str(path), load_format="dummy", quantization="q4_k_m"), read_model_config(path)
    weights, card = size_weights(config, path, model, torch.bfloat16), known_gpu("RTX 5060 Ti")

    def planned(hardware=card, **flags):
        return plan_memory(model, replace(config, **flags), hardware, weights, 2)

    plans = [planned(known_gpu(f"{size / 2}GB")) for size in range(16, 50)]
    counts = [plan.offload.count if plan.offload else 0 for plan in plans]
    assert counts == sorted(counts, reverse=True) and counts[-1] == 0 < counts[0]
    # At 20 KB a token, an expert of each layer makes room for 6,000.
    assert all(32_768 <= plan.limits.max_model_len < (39_000 if plan.offload else 262_145) for plan in plans)
    assert planned(max_model_len=4096).offload.count < planned().offload.count
    assert planned(max_model_len=131_072).offload.count > planned().offload.count
    assert planned(cpu_offload_gb=8).offload.host_bytes == pytest.approx(8 * 2**30, rel=0.01)
    assert planned(cpu_offload_gb=100).offload.count == 127
    capped = planned(replace(card, pinnable_bytes=planned().offload.host_bytes - 5e8))
    assert 0 < capped.limits.max_model_len < 32_768
    for hardware, flags, fault in (
        (card, {"cpu_offload_gb": 0}, "quantized model.$"),
        (replace(card, is_unified=True), {}, "quantized model.$"),
        (replace(card, pinnable_bytes=1e9), {}, "Experts could leave the GPU, but only 1.00 GB"),
    ):
        with pytest.raises(ConfigError, match=fault):
            planned(hardware, **flags)


def test_a_large_gpu_can_plan_as_a_small_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (79 * 10**9, 80 * 10**9))
    device, card = replace(ON_CPU, torch_device=torch.device("cuda")), known_gpu("RTX 5060 Ti")
    assert device.hardware().total_bytes == 80 * 10**9
    monkeypatch.setenv("CULET_GPU_MEMORY", "RTX 5060 Ti")
    assert (device.hardware().total_bytes, device.hardware().free_bytes) == (card.total_bytes, card.total_bytes - 10**9)
    monkeypatch.setenv("CULET_GPU_MEMORY", "small")
    with pytest.raises(ConfigError, match="CULET_GPU_MEMORY is 'small'"):
        device.hardware()


def routed(popularity, first_count=0):
    """Two layers with 48 of 128 experts on the host, through 1,024 steps for each row of `popularity`.

    Yields the experts fetched and swapped for a layer and step, in the first and in the second half of those steps.
    """
    host, rng = HostExperts(48, 2, ON_CPU), np.random.default_rng(0)
    layers = [make_experts("bf16", 128, 8, 16, 16) for _ in range(2)]
    for experts in layers:
        host.take(experts)
    host.end_loading()
    uses, slot_bytes = host._uses.fill_(first_count).numpy(), layers[0].offloaded.host.shape[1]
    host._counted_uses[:] = host._read_uses[:] = first_count
    for weights in np.repeat(popularity, 2, axis=0):
        before = host.stats()
        for _ in range(512):
            for counts, experts in zip(uses, layers, strict=True):  # As fetch_experts.cu does.
                chosen = np.argsort(rng.exponential(size=128) / weights)[:8]
                counts[chosen] += 1
                counts[MAX_EXPERTS:] += np.int32((experts.offloaded.slots.numpy()[chosen] >= 80).sum())
            host.read_uses(), host.end_step()
        copied, swapped = (host.stats()[key] - before[key] for key in ("expert_copied_bytes", "expert_swapped_bytes"))
        yield (copied - swapped) / slot_bytes / 1024, swapped / slot_bytes / 1024


def test_the_most_used_experts_move_to_the_gpu_and_follow_a_drift():
    zipf = 1 / np.arange(1, 129)
    halves = list(routed([zipf[::-1], zipf], first_count=2**31 - 20))  # The counts wrap on the way.
    ranks = np.argsort(np.random.default_rng(1).exponential(size=(4000, 128)) / zipf)[:, :8]
    fewest, unmoved = (ranks >= 80).sum() / 4000, (ranks < 48).sum() / 4000
    assert all(fetched < fewest + 0.1 * (unmoved - fewest) for fetched, _ in halves[1::2])
    assert all(swapped <= 2 / 16 for _, swapped in halves)


def test_even_routing_swaps_little():
    for fetched, swapped in routed([np.ones(128)]):
        assert fetched == pytest.approx(3, rel=0.05) and swapped < 0.03 * fetched


def test_the_benchmark_fills_the_context_and_reports_the_bus(config, capsys, monkeypatch):
    monkeypatch.setattr("culet.cli.main.log_to_stderr", lambda: None)
    assert not main(["bench", "engine", *engine_arguments(config), "--workload", "longest"])
    figures = dict(line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert figures["longest_tokens"] == "63" and figures.keys() >= {"longest_copied_mb_per_step", "bus_gb_per_s"}


def test_the_tool_compares_the_same_steps(config, capsys):
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "offload_bound.py"))
    tool["compare"](config, {"stream": (1, 4, 3), "prompt": (1, 40, 1)})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["usual", "stream", "prompt"]
