"""The check of a first start, on the kernels' own source, with and without faults put into it."""

import contextlib
import logging
import shutil
from dataclasses import replace

import pytest
import torch

from culet.config.engine import EngineConfig
from culet.engine.engine import Engine
from culet.executor import executor, first_start
from culet.executor.device import open_device
from culet.executor.graphs import Graphs
from culet.kernels import product, warpgroup_product
from culet.kernels.runtime import source
from culet.kernels.runtime.check import CheckedGpu
from culet.request import Request, Sampling
from tests.checkpoints import CLUSTERED, FULL, tiny_gemma
from tests.kernels.emulator import EmulatedGpu


class Starter:
    """Starts engines on the GPU if there is one, and keeps the last one's `CheckedGpu`."""

    def __init__(self, monkeypatch):
        self.recorded, self.identity = False, "one toolchain"
        monkeypatch.setattr(executor, "open_device", self._open)
        monkeypatch.setattr(product, "MAX_ROWS", 16)  # So that short prompts reach the library's products.
        monkeypatch.setattr(warpgroup_product, "MAX_DENSE_ROWS", 0)
        if not torch.cuda.is_available():
            monkeypatch.setattr(Graphs, "own_stream", contextlib.nullcontext)
            monkeypatch.setattr(Graphs, "replay_once", staticmethod(lambda call: call()))
            monkeypatch.setattr(first_start, "_PROMPT_TOKENS", 30)
            monkeypatch.setattr(first_start, "_REPLY_TOKENS", (3, 2, 2))
        monkeypatch.setattr(Graphs, "expect", lambda *_: setattr(self, "recorded", True))

    def __call__(self, folder, **options):
        self.recorded = False
        # The check copies and compares the whole cache, and the library's products run for every size of step.
        limits = {"max_model_len": 48, "max_num_seqs": 4, "max_num_batched_tokens": 64}
        return Engine(EngineConfig(str(folder), dtype="bfloat16", **limits | options))

    def _open(self, *arguments):
        device = open_device(*arguments)
        self.gpu = device.gpu or CheckedGpu(EmulatedGpu(num_sms=4), "")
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


def break_kernel(monkeypatch, gpu, name, sound, faulty):
    """Edits one kernel's source, under a constant of its own so that no sound build is found in its place."""
    text, read = source.read_source(f"{name}.cu"), source.read_source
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


def test_sound_kernels_pass_and_are_not_checked_again(start, gemma_folder, drafter_folder, caplog):
    drafts = {"model": str(drafter_folder), "num_speculative_tokens": 3}
    start(gemma_folder, speculative_config=drafts)
    names = {signature[0] for signature in start.gpu.compared}
    assert names >= {"begin_step", "embed_per_layer", "multiply_normed", "multiply_widened", "rotate_and_attend"}
    assert names >= {"sample", "widened_logits", "accept_drafts", "draft_from_clusters"}
    assert not start.gpu.failed and not caplog.records and start.recorded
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
def test_a_faulty_kernel_is_named_and_its_twin_takes_over(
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
    """Of this model's matrices, only the head is given to Hopper's product."""
    tiny_gemma(tmp_path / "model", **CLUSTERED, num_hidden_layers=2, num_kv_shared_layers=0, layer_types=[FULL] * 2)
    monkeypatch.setattr(warpgroup_product, "suits", lambda stack, rows, _: rows == 128 and stack.shape == (512, 512))
    break_kernel(monkeypatch, EmulatedGpu, "per_layer_branch", "hidden[i] + x[i]", "hidden[i] - x[i]")
    break_kernel(monkeypatch, EmulatedGpu, "warpgroup_product", "logits = total(i, j)", "logits = total(1 - i, j)")
    start(tmp_path / "model")
    assert list(start.gpu.failed) == ["branch_and_norm", "unwidened_logits"] and start.recorded
    assert len(caplog.messages) == 2 and "PyTorch" not in caplog.text


def test_a_check_that_cannot_finish_condemns_nothing(start, llama_folder, monkeypatch, caplog):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("culet.kernels.embedding.embed_twin", out_of_memory)
    for _ in range(2):
        caplog.clear()
        start(llama_folder)
        assert not start.gpu.failed and start.recorded and "did not finish" in caplog.text


def test_steps_too_short_for_the_prompts_raise_no_alarm(start, gemma_folder, caplog):
    start(gemma_folder, max_num_batched_tokens=5)
    assert "rotate_and_attend" in {signature[0] for signature in start.gpu.compared}
    assert not start.gpu.failed and not caplog.records
