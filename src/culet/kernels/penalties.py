"""Presence, frequency and repetition penalties, from the history that the device keeps of each slot.

A draft's row sees the drafts before it there, so its logits are those that it would have had without drafting.
"""

import struct

import torch
from torch import Tensor

from culet.kernels.batch import POSITION, SLOT
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Gpu, Kernel
from culet.request import Sampling

_LAYOUT = struct.Struct("<fffi")  # `Penalties` of penalise.cu.
PENALTIES_WIDTH = _LAYOUT.size // 4
_BLOCK_TOKENS = 4096


def encode_penalties(sampling: Sampling, prompt_length: int) -> list[int]:
    """A slot's row of `penalties`, as int32 words."""
    repetition = min(max(sampling.repetition_penalty, 1e-30), 1e30)  # So that a penalised logit stays finite.
    packed = _LAYOUT.pack(sampling.presence_penalty, sampling.frequency_penalty, repetition, prompt_length)
    return list(struct.unpack(f"<{PENALTIES_WIDTH}i", packed))


def penalise_twin(logits: Tensor, rows: Tensor, penalties: Tensor, history: Tensor) -> Tensor:
    out = logits.clone()
    for row, row_logits in zip(rows.tolist(), out, strict=True):
        if row[SLOT] < 0:
            continue
        presence, frequency, repetition, prompt_length = _LAYOUT.unpack(penalties[row[SLOT]].cpu().numpy().tobytes())
        tokens = history[row[SLOT], : row[POSITION] + 1]
        seen = row_logits[tokens]
        row_logits[tokens] = torch.where(seen > 0, seen / repetition, seen * repetition)
        counts = tokens[prompt_length:].bincount(minlength=len(row_logits))
        row_logits -= frequency * counts + presence * (counts > 0)
    return out


@checked
def penalise(gpu: Gpu | None, logits: Tensor, rows: Tensor, penalties: Tensor, history: Tensor) -> Tensor:
    """A penalised copy of `logits`, since logprobs are reported from the model's own. Padding rows hold anything."""
    if gpu is None:
        return penalise_twin(logits, rows, penalties, history)
    out, (num_rows, vocab_size) = torch.empty_like(logits), logits.shape
    gpu.launch(
        Kernel.of("penalise", 512, BLOCK_TOKENS=_BLOCK_TOKENS),
        (-(-vocab_size // _BLOCK_TOKENS), num_rows),
        logits=logits,
        rows=rows,
        penalties=penalties,
        history=history,
        out=out,
        history_stride=history.stride(0),
        vocab_size=vocab_size,
    )
    return out
