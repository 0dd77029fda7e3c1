"""Samples each row's next token on the device, with its slot's settings.

Sampling is by Gumbel-max: the argmax of logit plus noise over the tokens that min-p, top-k and top-p keep. The noise is
a hash of the seed, the position and the token, so a request's draws do not depend on the rest of the batch.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from culet.kernels.batch import POSITION, SLOT, TOKEN, SlotProgress
from culet.kernels.runtime.check import checked
from culet.kernels.runtime.gpu import Gpu, Kernel
from culet.request import MAX_LOGPROBS, Sampling, TokenLogprobs


class _Settings(NamedTuple):
    """`Settings` of draws.cuh."""

    temperature: float
    top_k: int
    top_p: float
    num_logprobs: int  # Negative when not even the picked token's is wanted.
    seed: int
    min_p_margin: float  # How far below the highest logit min-p cuts.


_SETTINGS_LAYOUT = struct.Struct("<fifiQf4x")
SETTINGS_WIDTH = _SETTINGS_LAYOUT.size // 4

# A row of results, which is `Result` of pick_tokens.cu. Only the token is written unless logprobs are asked for.
RESULT_WIDTH = 3 + 2 * MAX_LOGPROBS
NO_TOKEN = -1  # Picked when the logits are invalid; also pads the top logprobs.
REJECTED = -2  # The token of a padding row, or of a rejected draft's row.
PICKED, _LOGPROB, _TOP_TOKENS, _TOP_LOGPROBS, _RANK = 0, 1, 2, 2 + MAX_LOGPROBS, 2 + 2 * MAX_LOGPROBS

NUM_SEGMENTS = 512  # Per row. Each has a warp in pass 1 and a thread in pass 2.
_SEGMENTS_PER_BLOCK = 4
_SUMMARY_WIDTH = 4
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64


def encode_settings(sampling: Sampling) -> list[int]:
    """A slot's row of `settings`, as int32 words."""
    # Nothing changes past these limits, and within them a float32 and its inverse are neither zero nor infinite.
    temperature = min(max(sampling.temperature, 1e-30), 1e30) if sampling.temperature else 0.0
    settings = _Settings(
        temperature=temperature,
        top_k=min(sampling.top_k, 2**31 - 1),
        top_p=max(sampling.top_p, 1e-30),
        num_logprobs=-1 if sampling.logprobs is None else min(sampling.logprobs, MAX_LOGPROBS),
        seed=sampling.seed,
        min_p_margin=-temperature * math.log(sampling.min_p) if sampling.min_p else math.inf,
    )
    return list(struct.unpack(f"<{SETTINGS_WIDTH}i", _SETTINGS_LAYOUT.pack(*settings)))


def decode_settings(words: Tensor) -> _Settings:
    return _Settings(*_SETTINGS_LAYOUT.unpack(words.cpu().numpy().tobytes()))


def decode_result(words: np.ndarray, num_logprobs: int | None) -> tuple[int, TokenLogprobs | None]:
    """One row of `results`. The token is negative if the logits held NaN or +inf, or nothing finite."""
    token = int(words[PICKED])
    if num_logprobs is None or token < 0:
        return token, None
    floats = words.view(np.float32)
    top = zip(words[_TOP_TOKENS:_TOP_LOGPROBS].tolist(), floats[_TOP_LOGPROBS:_RANK].tolist(), strict=True)
    listed = [pair for pair in list(top)[:num_logprobs] if pair[0] >= 0]
    return token, TokenLogprobs(float(floats[_LOGPROB]), listed, int(words[_RANK]))


class LiveSegments:
    """For a buffer of logits, which segments of each row may hold anything but -inf. Most of a screened row do not.

    It is no dataclass, so the self-check judges it only by the tokens that are picked: a reference marks every segment.
    """

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self.marks = torch.ones(max_rows, NUM_SEGMENTS, dtype=torch.int32, device=device)

    def mark_all(self) -> None:
        self.marks.fill_(1)


@checked
def sample(
    gpu: Gpu | None,
    logits: Tensor,
    rows: Tensor,
    settings: Tensor,
    progress: SlotProgress | None,
    results: Tensor,
    adjusted: Tensor | None = None,
    live: LiveSegments | None = None,
) -> None:
    """Samples a token for each row that is not padding, writes its result, and advances its slot's `progress`.

    `logits` is [rows, vocabulary] float32, `settings` [slots, SETTINGS_WIDTH] and `results` [rows, RESULT_WIDTH].
    Given `adjusted` logits, it picks from those and takes only the logprobs from `logits`. It may skip the parts of
    `logits` that are not `live`.
    """
    if gpu is None:
        sample_reference(logits, rows, settings, progress, results, adjusted)
    else:
        _launch(gpu, logits, rows, settings, progress, results, adjusted, given=False, live=live)


@checked
def score_tokens(gpu: Gpu | None, logits: Tensor, rows: Tensor, settings: Tensor, results: Tensor) -> None:
    """Writes the results that `sample` would, had each row picked its own token. The settings ask for logprobs."""
    if gpu is None:
        score_tokens_reference(logits, rows, settings, results)
    else:
        _launch(gpu, logits, rows, settings, None, results, None, given=True)


def score_tokens_reference(logits: Tensor, rows: Tensor, settings: Tensor, results: Tensor) -> None:
    for row, row_logits, result in zip(rows.tolist(), logits, results, strict=True):
        if row[SLOT] >= 0:
            result[PICKED] = token = row[TOKEN] if row_logits.max().isfinite() else NO_TOKEN
            if token >= 0:
                _write_logprobs(row_logits, token, decode_settings(settings[row[SLOT]]).num_logprobs, result)


def _launch(
    gpu: Gpu,
    logits: Tensor,
    rows: Tensor,
    settings: Tensor,
    progress: SlotProgress | None,
    results: Tensor,
    adjusted: Tensor | None,
    given: bool,
    live: LiveSegments | None = None,
) -> None:
    assert all(tensor.is_contiguous() for tensor in (logits, rows, settings, results))
    num_rows, vocab_size = logits.shape
    shape = {
        "VOCAB_SIZE": vocab_size,
        "NUM_SEGMENTS": NUM_SEGMENTS,
        "ALIGNED": vocab_size % 4 == 0 and logits.data_ptr() % 16 == 0,
    }

    def summarised(source: Tensor) -> dict[str, Tensor]:
        summaries = torch.empty(num_rows, NUM_SEGMENTS, _SUMMARY_WIDTH, dtype=torch.int32, device=source.device)
        inputs = {"logits": source, "rows": rows, "settings": settings, "summaries": summaries}
        kernel = Kernel.of("summarise_logits", 32 * _SEGMENTS_PER_BLOCK, **shape)
        marks = live.marks if live and source is logits else None
        gpu.launch(kernel, (NUM_SEGMENTS // _SEGMENTS_PER_BLOCK, num_rows), live=marks, **inputs)
        return inputs

    raw = summarised(logits)
    inputs = raw if adjusted is None else summarised(adjusted)
    gpu.launch(
        Kernel.of("pick_tokens", NUM_SEGMENTS, MAX_LOGPROBS=MAX_LOGPROBS, REJECTED=REJECTED, **shape),
        (num_rows,),
        **inputs,
        raw_logits=logits,
        raw_summaries=raw["summaries"],
        lengths=progress.lengths if progress else None,
        last_tokens=progress.last_tokens if progress else None,
        results=results,
        tokens_are_given=int(given),
    )


def sample_reference(
    logits: Tensor,
    rows: Tensor,
    settings: Tensor,
    progress: SlotProgress | None,
    results: Tensor,
    adjusted: Tensor | None,
) -> None:
    """The reference of `sample`."""
    picked_from = logits if adjusted is None else adjusted
    for row, raw_logits, row_logits, result in zip(rows.tolist(), logits, picked_from, results, strict=True):
        slot, position = row[SLOT], row[POSITION]
        if slot < 0:
            result[PICKED] = REJECTED
            continue
        wanted = decode_settings(settings[slot])
        token = _pick(row_logits, wanted, position) if row_logits.max().isfinite() else NO_TOKEN
        result[PICKED] = token
        if token >= 0 and wanted.num_logprobs >= 0:
            _write_logprobs(raw_logits, token, wanted.num_logprobs, result)
        if progress:
            progress.last_tokens[slot] = max(token, 0)  # The next step is already queued, and will look this token up.
            progress.lengths[slot] = position + 1


def _pick(logits: Tensor, settings: _Settings, position: int) -> int:
    if settings.temperature == 0:
        return int(logits.argmax())
    tokens = _top_tokens(logits, settings.top_k or len(logits))
    tokens = tokens[logits[tokens] >= logits.max() - settings.min_p_margin]
    kept = logits[tokens]
    scores = (kept - kept.max()) / settings.temperature
    if settings.top_p < 1:
        descending, order = kept.sort(descending=True)
        mass = scores[order].double().exp().cumsum(0)
        in_nucleus = kept >= descending[(mass < settings.top_p * mass[-1]).sum()]
        tokens, scores = tokens[in_nucleus], scores[in_nucleus]
    return int(tokens[(scores + gumbel_noise(settings.seed, position, tokens)).argmax()])


def _top_tokens(logits: Tensor, count: int) -> Tensor:
    """The `count` likeliest tokens and all that tie with the last, in order of id. Never an impossible one."""
    floor = logits.topk(count).values[-1] if count < len(logits) else -math.inf
    return ((logits >= floor) & (logits > -math.inf)).nonzero()[:, 0]


def _write_logprobs(logits: Tensor, token: int, count: int, result: Tensor) -> None:
    logprobs = logits.double().log_softmax(0)
    tokens = _top_tokens(logits, max(count, 1))
    tokens = tokens[logits[tokens].argsort(descending=True, stable=True)][:count]
    floats = result.view(torch.float32)
    floats[_LOGPROB] = logprobs[token]
    result[_RANK] = (logits[: token + 1] >= logits[token]).sum() + (logits[token + 1 :] > logits[token]).sum()
    floats[_TOP_LOGPROBS:][: len(tokens)] = logprobs[tokens]
    result[_TOP_TOKENS:][:count] = NO_TOKEN
    result[_TOP_TOKENS:][: len(tokens)] = tokens


def gumbel_noise(seed: int, position: int, tokens: Tensor) -> Tensor:
    signed_seed = torch.tensor(seed - 2**64 * (seed >> 63), device=tokens.device)
    stream = split_mix(split_mix(signed_seed, tokens.new_tensor(0)), tokens.new_tensor(position))
    uniform = (shift_right(split_mix(stream, tokens), 1) | 1).float() * 2.0**-63
    # Large noise comes from uniforms near zero, where floats are dense. Near one they are 2^-24 apart, far too coarse
    # for the odds of one unlikely token in a large vocabulary.
    return -(-(-uniform.clamp(max=1 - 2.0**-24)).log1p()).log()


def split_mix(state: Tensor, index: Tensor) -> Tensor:
    """Output `index` of the SplitMix64 generator, in int64 that wraps."""
    bits = state + (index + 1) * _GOLDEN_GAMMA
    bits = (bits ^ shift_right(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ shift_right(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ shift_right(bits, 31)


def shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << (64 - count)) - 1)
