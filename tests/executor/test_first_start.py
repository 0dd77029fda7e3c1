"""The check of a first start, on the kernels' own source, with and without faults put into it."""

import contextlib
import logging
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from culet.config.engine import EngineConfig
from culet.config.speculation import Speculation
from culet.engine.engine import Engine
from culet.executor import executor, first_start, scoring
from culet.executor.device import open_device
from culet.executor.graphs import Graphs
from culet.executor.shapes import PaddedShapes, covering, exact_shape
from culet.executor.staging import StepLayout
from culet.kernels.gemm import dispatch, linear
from culet.kernels.runtime import source
from culet.kernels.runtime.check import PDL, CheckedGpu
from culet.kernels.runtime.gpu import Target
from culet.pages.geometry import ArenaGeometry
from culet.plan.memory import page_kinds
from culet.request import Request, Sampling
from culet.scheduler.step import Limits, Sampled
from tests.checkpoints import CLUSTERED, FULL, tiny_gemma
from tests.kernels.checks import real_gpu
from tests.kernels.emulator import EmulatedGpu, LaggingGpu
from tests.kernels.test_targets import MODELS


class Starter:
    """Starts engines on the GPU if there is one, and keeps the last one's `CheckedGpu`."""

    def __init__(self, monkeypatch):
        self.recorded, self.identity, self.emulator = False, "one toolchain", EmulatedGpu
        monkeypatch.setattr(executor, "open_device", self._open)
        monkeypatch.setattr(dispatch, "MAX_SKINNY_ROWS", 8)  # So that short prompts reach cuBLAS.
        monkeypatch.setattr(dispatch, "MAX_TMA_BF16_ROWS", 0)
        if not torch.cuda.is_available():
            monkeypatch.setattr(Graphs, "own_stream", contextlib.nullcontext)
            monkeypatch.setattr(Graphs, "transient", contextlib.nullcontext)
            monkeypatch.setattr(scoring, "SCORED_ROWS", 4)
        monkeypatch.setattr(Graphs, "expect", lambda *_: setattr(self, "recorded", True))

    def __call__(self, folder, **options):
        self.recorded = False
        # The check copies and compares the whole cache, and the library's products run for every size of step.
        limits = {"max_model_len": 48, "max_num_seqs": 2, "max_num_batched_tokens": 16}
        return Engine(EngineConfig(str(folder), dtype="bfloat16", **limits | options))

    def _open(self, *arguments):
        device = open_device(*arguments)
        self.gpu = device.gpu or CheckedGpu(self.emulator(num_sms=4), "")
        self.gpu.identity = self.identity
        return replace(device, gpu=self.gpu)


@pytest.fixture
def start(monkeypatch, tmp_path, caplog):
    if not torch.cuda.is_available() and not shutil.which("g++"):
        pytest.skip("running the kernels without a GPU needs g++")
    monkeypatch.setenv("CULET_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CULET_SKIP_CHECK", raising=False)
    caplog.set_level(logging.WARNING)
    return Starter(monkeypatch)


def break_kernel(monkeypatch, gpu, name, sound, faulty, header=None):
    """Edits one kernel's source, under a constant of its own so that no sound build is found in its place."""
    text, read = source.read_source(f"{name}.cu"), source.read_source
    if header:
        text = text.replace(f"#include <{header}>", read(header).replace("#pragma once", ""))
    assert sound in text
    monkeypatch.setattr(
        source, "read_source", lambda file: text.replace(sound, faulty) if file == f"{name}.cu" else read(file)
    )
    launch = gpu.launch

    def marked(self, kernel, *grid, **arguments):
        constants = (*kernel.constants, ("BROKEN", 1)) if kernel.name == name else kernel.constants
        launch(self, replace(kernel, constants=constants), *grid, **arguments)

    monkeypatch.setattr(gpu, "launch", marked)


def reply(engine, prompt):
    """The logprobs of a greedy reply's tokens."""
    engine.add(Request(0, prompt, Sampling(logprobs=0), 2))
    updates = []
    while engine.busy:
        updates += engine.step()
    return [entry.logprob for update in updates for entry in update.logprobs]


def test_correct_kernels_pass_and_are_not_checked_again(start, gemma_folder, drafter_folder, caplog, monkeypatch):
    monkeypatch.setattr("culet.executor.shapes.LONG_CONTEXT_TOKENS", 32)  # So that there are shapes for one.
    drafts = {"model": str(drafter_folder), "num_speculative_tokens": 3}
    start(gemma_folder, speculative_config=drafts)
    assert any(("SPLITS", 1) in build.constants for build in start.gpu.builds)
    names = {signature[0] for signature in start.gpu.compared}
    assert names >= {"begin_step", "embed_per_layer", "skinny_gemm", "cublas_gemm", "rotate_and_attend"}
    assert names >= {"sample", "accept_drafts", "draft_from_clusters"}
    assert not start.gpu.failed and not caplog.records and start.recorded
    assert [build for build, is_compared in start.gpu.builds.items() if not is_compared] == []
    start(gemma_folder, speculative_config=drafts)
    assert not start.gpu.compared and start.recorded


@pytest.mark.skipif(torch.cuda.is_available(), reason="the fault is put in through the emulator")
@pytest.mark.parametrize(
    ("kernel", "sound", "faulty", "operation"),
    [
        ("gate", "* factor[i]", "* factor[7 - i]", "gate"),
        ("pick_tokens", "position + 1", "position", "sample"),
    ],
)
def test_a_faulty_kernel_is_named_and_its_reference_takes_over(
    start, llama_folder, monkeypatch, caplog, kernel, sound, faulty, operation
):
    break_kernel(monkeypatch, EmulatedGpu, kernel, sound, faulty)
    for is_first in (True, False):
        caplog.clear()
        engine = start(llama_folder)
        assert list(start.gpu.failed) == [operation] and bool(start.gpu.compared) == is_first and not start.recorded
        assert [message.split(" (")[0] for message in caplog.messages] == [f"{operation} is faulty on this GPU"]
    served, prompt = engine, list(range(40))
    monkeypatch.setattr(executor, "open_device", open_device)
    replies = [reply(each, prompt) for each in (served, start(llama_folder))]
    assert replies[0] == pytest.approx(replies[1], abs=0.1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the fault is put in through the emulator")
def test_faulty_kernels_of_hopper_give_way_to_others(start, tmp_path, monkeypatch, caplog):
    """Of this model's matrices, only the head is given to the TMA GEMM."""
    tiny_gemma(tmp_path / "model", **CLUSTERED, num_hidden_layers=2, num_kv_shared_layers=0, layer_types=[FULL] * 2)

    def choose(form, m, n, k, target, is_head, excluded, may_split):
        plan = dispatch.choose_gemm(form, m, n, k, target, is_head, excluded, may_split)
        return dispatch.GemmPlan(dispatch.GemmKernel.TMA) if is_head and m == 4 and len(excluded) == 0 else plan

    monkeypatch.setattr(linear, "choose_gemm", choose)
    break_kernel(monkeypatch, EmulatedGpu, "per_layer_block", "hidden[i] + weighted[i]", "hidden[i] - weighted[i]")
    break_kernel(monkeypatch, EmulatedGpu, "tma_gemm", "logits = finished(i, j)", "logits = finished(1 - i, j)")
    start(tmp_path / "model")
    assert list(start.gpu.failed) == ["block_and_norm", "tma_gemm"] and start.recorded
    assert len(caplog.messages) == 2 and "PyTorch" not in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="the fault is put in through the emulator")
def test_a_kernel_that_does_not_wait_turns_pdl_off(start, llama_folder, monkeypatch, caplog):
    start.emulator = LaggingGpu
    break_kernel(monkeypatch, EmulatedGpu, "attention", "if (!OVERLAPS) pdl_wait();", "", "attention/attention.cuh")
    served = start(llama_folder, max_num_seqs=1)
    assert list(start.gpu.failed) == [PDL] and start.recorded and "ordinary launch takes over" in caplog.text
    monkeypatch.setattr(executor, "open_device", open_device)
    assert reply(served, [5, 9, 77]) == pytest.approx(reply(start(llama_folder), [5, 9, 77]), abs=0.1)


@pytest.mark.parametrize(("context", "num_drafts"), [(32_768, 0), (32_768, 3), (32_768, None), (1024, 0)])
def test_the_trial_takes_a_step_of_every_shape_that_has_builds_of_its_own(context, num_drafts):
    lengths, mean = (Speculation("mtp").lengths, 4) if num_drafts is None else (tuple(range(1 + num_drafts)), None)
    limits = Limits(context, 128, 8192, 1 + lengths[-1], mean_decode_tokens=mean)
    padded, taken = PaddedShapes(limits, lengths, may_share=True, tells_contexts_apart=True), set()
    memory = SimpleNamespace(limits=limits, arena=ArenaGeometry(page_kinds(MODELS["E4B"], 2), 4000))

    def step(plan, scored, like, compares):
        shape = padded.pad(exact_shape(plan)._replace(has_long_context=bool(like and like.has_long_context)))
        taken.add((shape._replace(shares_prefixes=bool(like and like.shares_prefixes)), bool(scored)))
        return [Sampled([7], None) for _ in plan.sampled_slots], []

    shapes = covering(padded.for_graphs())
    first_start._Trial(memory, 1000, step, True).run(shapes)
    assert taken >= {(shape, is_scored) for shape in shapes for is_scored in {False, shape.has_chunks}}


@pytest.mark.parametrize(("max_num_seqs", "target"), [(1, Target(121, 48)), (128, Target(90, 132))])
def test_the_trial_splits_the_keys_of_its_shortest_prompts(max_num_seqs, target):
    model, limits, splits = MODELS["31B"], Limits(8192, max_num_seqs, 2048), []
    padded = PaddedShapes(limits, tells_contexts_apart=target.has_wgmma)
    memory = SimpleNamespace(limits=limits, arena=ArenaGeometry(page_kinds(model, 2), 4000))

    def step(plan, scored, like, compares):
        shape = padded.pad(exact_shape(plan)._replace(has_long_context=bool(like and like.has_long_context)))
        if plan.chunks and shape.tokens <= 64 and shape.has_long_context == target.has_wgmma:
            layout = StepLayout(shape, model, target, 1)
            words = torch.zeros(layout.num_fixed_words + 1, dtype=torch.int32)
            layout.write(words.numpy(), plan, np.array(plan.positions, dtype=np.int32), {})
            splits.append(int(layout.token_work(words[:-1].view(-1, 4), 1)[1].items[0, 3]))
        return [Sampled([7], None) for _ in plan.sampled_slots], []

    first_start._Trial(memory, 1000, step, True).run(covering(padded.for_graphs()))
    assert max(splits[:3]) > 1 and splits[-1] > 1  # A build is compared in its first three steps.


@real_gpu
@pytest.mark.parametrize(
    ("model", "quantization", "cache"),
    [("E4B", "fp8", "auto"), ("E4B", "nvfp4", "auto"), ("26B-A4B", "q4_k_m", "fp8"), ("26B-A4B", "iq3_s", "fp8")],
)
def test_every_build_of_a_real_model_is_compared(start, shared, monkeypatch, caplog, model, quantization, cache):
    monkeypatch.setattr(dispatch, "MAX_SKINNY_ROWS", 128)
    monkeypatch.setattr(dispatch, "MAX_TMA_BF16_ROWS", 512)
    folder = shared / "gemma4" / "configs" / f"gemma-4-{model}-it"
    options = {"load_format": "dummy", "quantization": quantization, "kv_cache_dtype": cache}
    options["kv_cache_memory_bytes"] = 6 << 30
    start(folder, max_model_len=8192, max_num_seqs=128, max_num_batched_tokens=2048, **options).close()
    assert [build for build, is_compared in start.gpu.builds.items() if not is_compared] == []
    assert not start.gpu.failed and not caplog.records


def test_a_check_that_cannot_finish_fails_no_kernel(start, llama_folder, monkeypatch, caplog):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("culet.kernels.fused.embedding.embed_reference", out_of_memory)
    for _ in range(2):
        caplog.clear()
        start(llama_folder)
        assert not start.gpu.failed and start.recorded and "did not finish" in caplog.text


def test_steps_too_short_for_the_prompts_raise_no_alarm(start, gemma_folder, caplog):
    start(gemma_folder, max_num_batched_tokens=5)
    assert "rotate_and_attend" in {signature[0] for signature in start.gpu.compared}
    assert not start.gpu.failed and not caplog.records
