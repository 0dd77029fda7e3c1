"""Decides how many of a step's drafts stand.

Every row has been sampled as if it were a plain decode, and a draw depends only on the seed and the position. So
keeping a draft exactly when the row before picked it gives the tokens that the request would get without drafting.
"""

import itertools

import torch
from torch import Tensor

from culet.kernels.batch import POSITION, SLOT, TOKEN, SlotProgress
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Gpu, Kernel
from culet.kernels.sampling import PICKED, REJECTED, RESULT_WIDTH, shift_right, split_mix


def accept_drafts_twin(
    rows: Tensor,
    results: Tensor,
    progress: SlotProgress,
    hidden: Tensor,
    slot_states: Tensor | None,
    synthetic_rates: Tensor | None,
) -> None:
    slots, counts = torch.unique_consecutive(rows[:, SLOT], return_counts=True)
    for slot, count, end in zip(slots.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True):
        if slot < 0:
            continue
        first = end - count
        picked, drafts = results[first:end, PICKED], rows[first + 1 : end, TOKEN]
        if synthetic_rates is None:
            agrees = picked[:-1] == drafts
        else:
            agrees = (_uniform(rows[first].long()) < synthetic_rates[: len(drafts)]) & (picked[:-1] >= 0)
        num_accepted = len(list(itertools.takewhile(bool, agrees.tolist())))
        picked[:num_accepted] = drafts[:num_accepted]
        picked[num_accepted + 1 :] = REJECTED
        progress.last_tokens[slot] = picked[num_accepted].clamp(min=0)
        progress.lengths[slot] = rows[first + num_accepted, POSITION] + 1
        if slot_states is not None:
            slot_states[slot] = hidden[first + num_accepted]


@checked
def accept_drafts(
    gpu: Gpu | None,
    rows: Tensor,
    results: Tensor,
    progress: SlotProgress,
    hidden: Tensor,
    slot_states: Tensor | None,
    synthetic_rates: Tensor | None,
) -> None:
    """Marks the rejected rows of `results`, and moves each slot past the others, so no query sees a rejected key.

    `slot_states` gets the `hidden` state of each slot's last row that stands. With `synthetic_rates` the verdict is
    drawn: entry i is the chance that drafts 0 to i all stand.
    """
    if gpu is None:
        accept_drafts_twin(rows, results, progress, hidden, slot_states, synthetic_rates)
        return
    gpu.launch(
        Kernel.of("accept_drafts", 384, RESULT_WIDTH=RESULT_WIDTH, REJECTED=REJECTED),
        (len(rows),),
        rows=rows,
        hidden=hidden,
        synthetic_rates=synthetic_rates,
        results=results,
        lengths=progress.lengths,
        last_tokens=progress.last_tokens,
        slot_states=slot_states,
        width=0 if slot_states is None else hidden.shape[1],
    )


def _uniform(row: Tensor) -> Tensor:
    """Keyed by the token too, or requests with one seed would all meet the same luck."""
    bits = split_mix(split_mix(row[TOKEN], torch.zeros_like(row[TOKEN])), row[POSITION])
    return shift_right(bits, 40).float() * 2.0**-24
