"""On a model's first start on a GPU, runs a few requests with every kernel compared against its twin."""

import contextlib
import hashlib
import json
import logging
import os
import random
from collections.abc import Callable
from pathlib import Path

from culet import kernels
from culet.executor.pending import PendingStep
from culet.kernels.runtime.check import CheckedGpu, Replay
from culet.kernels.runtime.disk import DiskEntry
from culet.plan.memory import MemoryPlan
from culet.request import Request, Sampling
from culet.scheduler.scheduler import Scheduler
from culet.scheduler.step import StepPlan

logger = logging.getLogger(__name__)

# One step of prompts, long enough for the products of many rows and to fill a window. Then decodes of 32, 4 and 1.
_PROMPT_TOKENS = 640
_REPLY_TOKENS = (4, 3, 3, 3, *[2] * 28)
# Where one of these operations is faulty, its caller has other kernels to turn to.
_STAND_INS = {
    "multiply_fp4": "the product of widened weights",
    "multiply_unwidened": "the product of widened weights",
    "unwidened_logits": "the product of widened weights",
    "branch_and_norm": "a run of smaller kernels",
}
_SAMPLINGS = {1: Sampling(temperature=1.0, top_k=8), 4: Sampling(repetition_penalty=1.5, frequency_penalty=0.5)}


def check_kernels(
    gpu: CheckedGpu,
    model: object,
    memory: MemoryPlan,
    vocab_size: int,
    launch: Callable[[StepPlan], PendingStep],
    try_head: Callable[[], None],
    replay: Replay,
) -> None:
    """Fills `gpu.failed`. `model` is whatever chooses the builds, and `launch` must neither pad nor use graphs."""
    verdict = DiskEntry("verdict", (_source_digest(), gpu.identity, gpu.target, model, memory.screen_bytes))
    if (stored := verdict.read()) is not None:
        gpu.failed |= json.loads(stored)
    elif os.environ.get("CULET_SKIP_CHECK") != "1":
        logger.info("Checking the kernels against their twins, once for this model and GPU")
        try:
            scheduler = _with_requests(memory, vocab_size)
            while plan := scheduler.plan(memory.limits.decode_tokens - 1):
                # A prompt that is cut short leaves a row of padding among the outputs, which may hold anything.
                is_whole = all(chunk.samples for chunk in plan.chunks)
                with gpu.checking(replay) if is_whole else contextlib.nullcontext():
                    scheduler.collect(launch(plan).collect())
            with gpu.checking(replay):
                try_head()
        except Exception:  # Such as a twin out of memory, which says nothing against a kernel.
            logger.warning("The check of the kernels did not finish, and will run at the next start", exc_info=True)
        else:
            verdict.write(json.dumps(gpu.failed).encode())
            logger.info("Compared %d calls with their twins; %d operations differ", len(gpu.compared), len(gpu.failed))
    for name, fault in gpu.failed.items():
        stand_in = _STAND_INS.get(name, "its far slower PyTorch twin")
        logger.warning("%s is faulty on this GPU (%s), so %s takes over. Please report this.", name, fault, stand_in)


def needs_twins(gpu: CheckedGpu) -> bool:
    """Twins wait for the device, so graphs cannot hold them."""
    return not gpu.failed.keys() <= _STAND_INS.keys()


def _with_requests(memory: MemoryPlan, vocab_size: int) -> Scheduler:
    limits, rng = memory.limits, random.Random(0)
    scheduler, replies = Scheduler(limits, memory.arena), _REPLY_TOKENS[: limits.max_num_seqs]
    long_tokens = max(min(_PROMPT_TOKENS, limits.max_step_tokens) - 2 * (len(replies) - 1), 2)
    for index, reply_tokens in enumerate(replies):
        length = min(2 if index else long_tokens, limits.max_model_len - reply_tokens)
        if prompt := rng.choices(range(vocab_size), k=length):
            scheduler.add(Request(index, prompt, _SAMPLINGS.get(index, Sampling()), reply_tokens))
    return scheduler


def _source_digest() -> str:
    files = sorted(file for file in Path(kernels.__file__).parent.rglob("*") if file.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
