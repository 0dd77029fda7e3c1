"""Speculative decoding's kernels: proposing drafts, then verifying them.

Drafts are written to a slot's history, after its last token, where `begin_step` finds them. The target samples every
row as a plain decode, with noise that depends only on the seed and the position. So accepting a draft exactly when the
row before sampled it gives the tokens that the request would get without speculation. A drafter
draws with that same noise, so the two agree about as often as their distributions do.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from culet.kernels.batch import POSITION, SLOT, TOKEN, SlotProgress
from culet.kernels.fused.residual import rms_norm
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Argument, Gpu, Kernel
from culet.kernels.sampling.sampler import (
    PICKED,
    REJECTED,
    RESULT_WIDTH,
    decode_settings,
    gumbel_noise,
    shift_right,
    split_mix,
)

MAX_CLUSTERS, MAX_SEARCHED_CLUSTERS = 8192, 256
_DENSE_CANDIDATES = 4096  # So many that two likely tokens seldom compete to be one.
_DENSE_THREADS = 64
_CLUSTER_PARTS, _MAX_PARTED_ROWS = 4, 4  # With so few rows, a block for each cluster would leave most SMs idle.


@dataclass(frozen=True, slots=True)
class ClusteredTable:
    """A centroid head's table, sorted so that each cluster is contiguous."""

    values: Tensor  # [clusters, tokens in each, width]
    tokens: Tensor  # [clusters, tokens in each] int32
    num_searched: int


@dataclass(frozen=True, slots=True)
class DraftOutput:
    """Where one step of a drafter leaves its tokens: in `rows`, for its next step, and in `history`."""

    rows: Tensor
    history: Tensor
    settings: Tensor  # The sampler's, by slot.
    index: int  # Of the draft within its round.


def begin_drafts_reference(
    rows: Tensor, progress: SlotProgress, slot_states: Tensor, frequencies: Tensor
) -> tuple[Tensor, Tensor]:
    real, slots = rows[:, SLOT] >= 0, rows[:, SLOT].clamp(min=0)
    rows[real, POSITION] = progress.lengths[slots[real]] - 1
    rows[real, TOKEN] = progress.last_tokens[slots[real]]
    angles = progress.lengths[slots, None] * frequencies
    return slot_states[slots], torch.stack([angles.cos(), angles.sin()], dim=-1)


@checked
def begin_drafts(
    gpu: Gpu | None, rows: Tensor, progress: SlotProgress, slot_states: Tensor, frequencies: Tensor
) -> tuple[Tensor, Tensor]:
    """Completes `rows`, which name their slots, and returns the slots' hidden states and RoPE's cos/sin.

    The drafter's query is the last token, whose key is not cached yet. So a row gets that token and its RoPE angle, but
    the previous position, which is the last that attention may read.
    """
    if gpu is None:
        return begin_drafts_reference(rows, progress, slot_states, frequencies)
    states = torch.empty(len(rows), slot_states.shape[1], dtype=slot_states.dtype, device=rows.device)
    rope = torch.empty(len(rows), len(frequencies), 2, dtype=torch.float32, device=rows.device)
    gpu.launch(
        Kernel.of("begin_drafts", 384),
        (len(rows),),
        rows=rows,
        lengths=progress.lengths,
        last_tokens=progress.last_tokens,
        slot_states=slot_states,
        frequencies=frequencies,
        states=states,
        rope=rope,
        num_frequencies=len(frequencies),
        width=slot_states.shape[1],
    )
    return states, rope


@checked
def draft_from_logits(gpu: Gpu | None, logits: Tensor, out: DraftOutput) -> None:
    """Drafts each row's token by its slot's settings. Of tokens that are equal modulo 4,096, only the best can win."""
    vocab_size = logits.shape[1]
    count = min(vocab_size, _DENSE_CANDIDATES)
    if gpu is None:
        padded = torch.nn.functional.pad(logits, (0, -vocab_size % count), value=-math.inf)
        tokens = padded.view(len(logits), -1, count).argmax(dim=1) * count + torch.arange(count, device=logits.device)
        _choose_draft_reference(torch.full_like(logits, -math.inf).scatter_(1, tokens, logits.gather(1, tokens)), out)
        return
    kernel, sizes = Kernel.of("draft_from_logits", _DENSE_THREADS), {"num_candidates": count, "vocab_size": vocab_size}
    _launch_search(gpu, kernel, -(-count // _DENSE_THREADS), count, out, logits=logits, **sizes)


def cluster_logits_reference(
    centroid_scores: Tensor, hidden: Tensor, norm: Tensor, eps: float, table: ClusteredTable
) -> Tensor:
    """Minus infinity outside the clusters searched."""
    clusters = centroid_scores.argsort(dim=1, descending=True, stable=True)[:, : table.num_searched]
    scores = torch.einsum("rctw,rw->rct", table.values[clusters].float(), rms_norm(hidden, norm, eps))
    logits = scores.new_full((len(hidden), table.tokens.numel()), -torch.inf)
    return logits.scatter_(1, table.tokens[clusters].flatten(1).long(), scores.flatten(1))


@checked
def draft_from_clusters(
    gpu: Gpu | None,
    centroid_scores: Tensor,
    hidden: Tensor,
    norm: Tensor,
    eps: float,
    table: ClusteredTable,
    out: DraftOutput,
) -> None:
    """Drafts a token of each row's best clusters. `hidden` is the residual before the final `norm`."""
    if gpu is None:
        _choose_draft_reference(cluster_logits_reference(centroid_scores, hidden, norm, eps, table), out)
        return
    clusters, tokens, width = table.values.shape
    sizes = {"CLUSTERS": clusters, "CLUSTER_TOKENS": tokens, "WIDTH": width, "SEARCHED": table.num_searched}
    parts = _CLUSTER_PARTS if len(hidden) <= _MAX_PARTED_ROWS else 1
    _launch_search(
        gpu,
        Kernel.of("draft_from_clusters", MAX_SEARCHED_CLUSTERS, PARTS=parts, **sizes),
        table.num_searched * parts,
        table.num_searched * tokens,
        out,
        centroid_scores=centroid_scores,
        scores_stride=centroid_scores.stride(0),
        hidden=hidden,
        norm=norm,
        eps=eps,
        table=table.values,
        tokens=table.tokens,
    )


def draft_from_history_reference(
    rows: Tensor, progress: SlotProgress, history: Tensor, sizes: range, count: int, num_made: int
) -> None:
    for slot in rows[rows[:, SLOT] >= 0, SLOT].tolist():
        tokens, length = history[slot], int(progress.lengths[slot])
        tokens[length], last = progress.last_tokens[slot], length + (num_made > 0)
        for size in range(min(sizes[-1], last), sizes[0] - 1, -1):
            starts = (tokens[:last].unfold(0, size, 1) == tokens[last + 1 - size : last + 1]).all(dim=1).nonzero()
            if len(starts):
                for index in range(length + count - last):
                    tokens[last + 1 + index] = tokens[int(starts[-1]) + size + index]
                break
        else:
            tokens[length + 1 + num_made : length + 1 + count] = tokens[last]


@checked
def draft_from_history(
    gpu: Gpu | None, rows: Tensor, progress: SlotProgress, history: Tensor, sizes: range, count: int, num_made: int = 0
) -> None:
    """Drafts what followed the longest and then the latest earlier match of each slot's last tokens.

    A match is of any of `sizes` tokens. With none, the drafts repeat the last token. If a drafter has already
    made some, a match must include the first, and replaces the others.
    """
    if gpu is None:
        draft_from_history_reference(rows, progress, history, sizes, count, num_made)
        return
    gpu.launch(
        Kernel.of("draft_from_history", 1024),
        (len(rows),),
        rows=rows,
        lengths=progress.lengths,
        last_tokens=progress.last_tokens,
        history=history,
        history_stride=history.stride(0),
        shortest=sizes[0],
        longest=sizes[-1],
        num_drafts=count,
        num_made=num_made,
    )


def _choose_draft_reference(logits: Tensor, out: DraftOutput) -> None:
    """Unlike the sampler's, its top-p is a share of all the candidates' mass, which needs no search for the top k."""
    for row, row_logits in zip(out.rows, logits, strict=True):
        slot, position = int(row[SLOT]), int(row[POSITION]) + 1 + out.index
        if slot < 0:
            continue
        settings, token = decode_settings(out.settings[slot]), row_logits.argmax()
        if settings.temperature and row_logits[token].isfinite():
            tokens = (row_logits > -math.inf).nonzero()[:, 0]
            gaps = row_logits[token] - row_logits[tokens]
            scores, rising = -gaps / settings.temperature, gaps.sort().values
            mass = (-rising / settings.temperature).double().exp().cumsum(0)
            num_kept = min(int((mass <= settings.top_p * mass[-1]).sum()) + 1, settings.top_k or len(gaps), len(gaps))
            scores[gaps > min(float(rising[num_kept - 1]), settings.min_p_margin)] = -math.inf
            token = tokens[(scores + gumbel_noise(settings.seed, position, tokens)).argmax()]
        row[TOKEN] = out.history[slot, position + 1] = token


def _launch_search(
    gpu: Gpu, kernel: Kernel, num_blocks: int, count: int, out: DraftOutput, **arguments: Argument
) -> None:
    """Runs a kernel that leaves `count` candidates for each row, and then chooses among those."""
    candidates = torch.empty(len(out.rows), count, dtype=torch.int64, device=out.rows.device)
    gpu.launch(kernel, (num_blocks, len(out.rows)), candidates=candidates, **arguments)
    gpu.launch(
        Kernel.of("choose_draft", 1024),
        (len(out.rows),),
        candidates=candidates,
        settings=out.settings,
        rows=out.rows,
        history=out.history,
        history_stride=out.history.stride(0),
        num_candidates=count,
        draft_index=out.index,
    )


def accept_drafts_reference(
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
    """Marks the rejected rows of `results`, and advances each slot past the rest, so no query sees a rejected key.

    `slot_states` gets the `hidden` state of each slot's last accepted row. With `synthetic_rates`, acceptance is
    simulated: entry i is the probability that drafts 0 to i are all accepted.
    """
    if gpu is None:
        accept_drafts_reference(rows, results, progress, hidden, slot_states, synthetic_rates)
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
    """Keyed by the token too, or requests with the same seed would all accept the same drafts."""
    bits = split_mix(split_mix(row[TOKEN], torch.zeros_like(row[TOKEN])), row[POSITION])
    return shift_right(bits, 40).float() * 2.0**-24
