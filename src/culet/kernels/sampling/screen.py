"""The screen: an exact int8 prefilter for the LM head, which picks the same tokens while reading half the bytes.

An int8 copy of the weights scores every token. By Cauchy-Schwarz, a score is within |hidden| * |row - its copy| of the
raw logit. A token can be among the top k only if its upper bound reaches the k-th largest lower bound. Those get their
logits from the real weights and all others get -inf, which changes nothing for a sampler that keeps only the top k.
A token that a grammar's mask forbids sets no bound and never survives. Scores are kept in bfloat16, since a batch's
would not fit in L2, and the bounds allow for that rounding too.
"""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from culet.kernels.batch import PADDING, SLOT
from culet.kernels.gemm.linear import linear
from culet.kernels.gemm.spec import gemm_reference
from culet.kernels.quant.layouts import Dense
from culet.kernels.quant.packed import STRIP_ROWS, Code, Format, Packed, Quantized
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Gpu, Kernel
from culet.kernels.sampling.adjustments import WITHHELD, allowed_tokens
from culet.kernels.sampling.head import Head, compute_logits_reference
from culet.kernels.sampling.sampler import NUM_SEGMENTS, LiveSegments, decode_settings
from culet.request import Sampling

logger = logging.getLogger(__name__)

MAX_SCREENED_ROWS = 64  # Past this, dequantizing for mma.sync would take as long as reading the full head.
_MAX_WGMMA_ROWS = 128  # Past this, both heads are bound by their MMAs.
_MAX_TOP_K = 128
_MIN_HEAD_WEIGHTS = 64 * 2**20  # Below this the two extra kernels take about as long as the bytes that they save.
# Survivors per step, as a share of the vocabulary, at which the full head is as fast. On an H100 that is 0.33 for one
# row, where the weight loads are latency-bound, and over 0.6 for 32 rows.
_BREAK_EVEN = 0.35
_GUARD_PERIOD = 16  # Steps between readbacks of the count. More than are ever in flight, so the last has landed.
_RETRY_PERIOD = 1024  # One in this many refused steps is screened anyway, to see whether the count has fallen.

_FORMAT = Format(Code.UINT8, zero=128)
_CHUNK_ROWS = 4096
_THREADS = 256
_BOUNDS_WIDTH = NUM_SEGMENTS + 4  # `Bounds` of screen.cuh.
# A float32 sum of n products is off by at most n ulps of |hidden| * |row|, even where tensor cores truncate. The score
# and the logit are one such sum each.
_ROUNDING_PER_INPUT = 2 * 2.0**-23
# The GEMV sums codes of up to 256 and subtracts their offset afterwards, 32 inputs at a time, to within 32 ulps.
_OFFSET_ROUNDING = 2 * 256 * 32 * 2.0**-23
_BF16_ROUNDING = 2.0**-8  # The most, as a share of the rounded value. screen.cuh has it too.
_CAP_SLACK = 2.0**-19  # Several times the error of a float32 tanh and the roundings around it.


@dataclass(frozen=True, slots=True)
class Screen:
    matrix: Packed
    errors: Tensor  # [vocabulary] bfloat16: the bound on |unrounded score - raw logit| for a hidden state of norm 1.
    num_survivors: Tensor  # int32: the kernel adds to it the tokens that it rescores.

    @staticmethod
    def of(head: Head, suppressed_ids: Tensor | None = None) -> "Screen":
        """Quantizes the head in chunks of rows, to keep the temporaries small."""
        (vocab_size, inputs), device = head.matrix.shape, head.matrix.values.device
        matrix = Packed.empty(_FORMAT, vocab_size, inputs, device)
        errors = torch.empty_like(matrix.scales, dtype=torch.bfloat16)
        for first in range(0, vocab_size, _CHUNK_ROWS):
            chunk = slice(first, first + _CHUNK_ROWS)
            weights = head.matrix.rows(chunk).dequantize(torch.float32)
            scale = weights.abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / 127
            codes = (weights / scale).round()
            error = (weights - codes * scale).norm(dim=1)
            matrix.fill(first, Quantized(_FORMAT, (codes + _FORMAT.zero).to(torch.uint8), row_scales=scale[:, 0]))
            error += scale[:, 0] * inputs**0.5 * _OFFSET_ROUNDING
            error += inputs * _ROUNDING_PER_INPUT * (weights.norm(dim=1) + error)
            errors[chunk] = error * (1 + 2 * _BF16_ROUNDING)
        if suppressed_ids is not None:  # With no lower bound, a token that cannot be picked rules out no other.
            errors[suppressed_ids] = torch.inf
        return Screen(matrix, errors, errors.new_zeros((), dtype=torch.int32))


class ScreenGuard:
    """Chooses the full head while so many tokens survive the screen that it would be slower.

    Outliers in the hidden state widen every bound, so the count depends on the checkpoint and on the requests.
    """

    def __init__(self, screen: Screen) -> None:
        self.survivors_per_row = 0.0  # In the latest period that screened a row.
        self._count, self._most_survivors = screen.num_survivors, _BREAK_EVEN * screen.matrix.shape[0]
        self._host_count = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=self._count.is_cuda)
        self._num_steps = self._num_refusals = 0
        self._num_rows = self._num_counted_rows = 0  # Screened in this period, and in the one read back.
        self._count.zero_()

    def allows(self, num_rows: int) -> bool:
        """Whether to screen a step that could be screened. It never waits for the device."""
        self._num_steps += 1
        if self._num_steps % _GUARD_PERIOD == 0:
            if self._num_counted_rows:
                self.survivors_per_row = int(self._host_count) / self._num_counted_rows
            self._host_count.copy_(self._count, non_blocking=True)
            self._count.zero_()
            self._num_counted_rows, self._num_rows = self._num_rows, 0
        if num_rows * self.survivors_per_row > self._most_survivors:
            if not self._num_refusals:
                logger.info("%.0f tokens a row survive the screen, so the full head takes over", self.survivors_per_row)
            self._num_refusals += 1
            if self._num_refusals % _RETRY_PERIOD:
                return False
        self._num_rows += num_rows
        return True


def screen_bytes(head: Head) -> int:
    """The size of the head's screen, or zero if it would gain nothing from one."""
    vocab_size, inputs = head.matrix.shape
    if not isinstance(head.matrix, Dense) or vocab_size * inputs < _MIN_HEAD_WEIGHTS or vocab_size % 4:
        return 0
    return -(-vocab_size // STRIP_ROWS) * _FORMAT.strip_bytes(inputs) + 6 * vocab_size


def most_screened_rows(gpu: Gpu | None) -> int:
    return _MAX_WGMMA_ROWS if gpu and gpu.target.has_wgmma else MAX_SCREENED_ROWS


def suits_screen(sampling: Sampling) -> bool:
    """Whether the request looks at only a few of the highest logits."""
    keeps_few = sampling.temperature == 0 or 0 < sampling.top_k <= _MAX_TOP_K
    return keeps_few and sampling.logprobs is None and not sampling.adjusts_logits


def screen_logits_reference(
    hidden: Tensor, head: Head, screen: Screen, num_wanted: Tensor, allowed: Tensor | None = None
) -> Tensor:
    """The logits, with -inf for tokens that cannot be among the `num_wanted` likeliest that each row is `allowed`."""
    scores = gemm_reference(hidden, screen.matrix).bfloat16().float()
    forbidden = torch.zeros_like(scores, dtype=torch.bool) if allowed is None else ~allowed
    margins = hidden.float().norm(dim=1, keepdim=True) * screen.errors + _BF16_ROUNDING * scores.abs()
    lower = (scores - margins).nan_to_num(nan=-torch.inf, neginf=-torch.inf).masked_fill(forbidden, -torch.inf)
    lower = functional.pad(lower, (0, -lower.shape[1] % (4 * NUM_SEGMENTS)), value=-torch.inf)
    # k segments have k different tokens, so the k-th largest of their maxima is no more than the k-th lower bound.
    floors = lower.view(len(hidden), -1, NUM_SEGMENTS, 4).amax(dim=(1, 3)).sort(descending=True).values
    places = (num_wanted[:, None] - 1).clamp_max(NUM_SEGMENTS)
    threshold = functional.pad(floors, (0, 1), value=-torch.inf).gather(1, places)
    if head.cap is not None:
        threshold = head.cap * ((threshold / head.cap).tanh() - _CAP_SLACK).clamp_min(-1).atanh()
    return compute_logits_reference(hidden, head).masked_fill(forbidden | (scores + margins < threshold), -torch.inf)


@checked
def screen_logits(
    gpu: Gpu | None,
    hidden: Tensor,
    head: Head,
    screen: Screen,
    rows: Tensor,
    settings: Tensor,
    mask_indices: Tensor,
    masks: Tensor,
    logits: Tensor,
    live: LiveSegments,
) -> None:
    """Fills `logits` for `sample`, which takes the same `rows`, `settings` and `live`. Padding rows hold anything.

    The masks are as `adjust_logits` takes them.
    """
    vocab_size, inputs = screen.matrix.shape
    if gpu is None:
        rows[mask_indices == WITHHELD, SLOT] = PADDING
        allowed = torch.ones_like(logits, dtype=torch.bool)
        for row, index in enumerate(mask_indices.tolist()):
            if index >= 0:
                allowed[row] = allowed_tokens(masks[index], vocab_size)
        wanted = [_num_wanted(settings[slot], vocab_size) if slot >= 0 else 1 for slot in rows[:, SLOT].tolist()]
        logits.copy_(screen_logits_reference(hidden, head, screen, torch.tensor(wanted, device=hidden.device), allowed))
        live.mark_all()
        return
    assert all(tensor.is_contiguous() for tensor in (hidden, head.matrix.values, rows, settings, masks, logits))
    scores, segments = linear(gpu, hidden, screen.matrix), _block_segments(len(rows), vocab_size, inputs)
    shape = {
        "VOCAB_SIZE": vocab_size,
        "INPUTS": inputs,
        "NUM_SEGMENTS": NUM_SEGMENTS,
        "BLOCK_SEGMENTS": segments,
        "ALIGNED": True,
        "WITHHELD": WITHHELD,
    }
    grid = NUM_SEGMENTS // segments, len(rows)
    bounds = torch.empty(len(rows), _BOUNDS_WIDTH, dtype=torch.float32, device=logits.device)
    shared = {"scores": scores, "errors": screen.errors, "hidden": hidden, "bounds": bounds}
    shared |= {"mask_indices": mask_indices, "masks": masks, "logits": logits, "live": live.marks}
    bound_scores, rescore = (Kernel.of(name, _THREADS, **shape) for name in ("bound_scores", "rescore"))
    gpu.launch(bound_scores, grid, rows=rows, settings=settings, **shared)
    own = {"weight": head.matrix.values, "total_survivors": screen.num_survivors}
    gpu.launch(rescore, grid, cap=head.cap, cap_slack=_CAP_SLACK, **own, **shared)


def _block_segments(num_rows: int, vocab_size: int, inputs: int) -> int:
    """A few rows need small blocks to fill the GPU. Many need long runs of memory, and more loads in flight."""
    has_room = vocab_size <= 2**18 and inputs <= 8000  # In static shared memory, for a block's survivors and its row.
    return 16 if num_rows > 8 and has_room else 4


def _num_wanted(words: Tensor, vocab_size: int) -> int:
    settings = decode_settings(words)
    if settings.num_logprobs >= 0:
        return vocab_size
    return 1 if settings.temperature == 0 else settings.top_k or vocab_size
