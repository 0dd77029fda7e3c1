"""From an audio file to mono samples at the model's rate."""

import io
import itertools
from collections.abc import Iterable, Iterator
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from culet.config.media import MAX_AUDIO_TOKENS, SAMPLE_RATE
from culet.text.media.attachments import MediaError

Samples = NDArray[np.float32]

CLIP_SECONDS = MAX_AUDIO_TOKENS * 40 // 1000  # A token covers 40 ms.

_RATES = range(1_000, 768_001)
_MAX_CHANNELS = 64
_MAX_SAMPLES = 1 << 29  # Of all channels. A small file can hold hours of work, since silence takes no room.
_BLOCK_FRAMES = 1 << 15
_LOUDEST = 32_768  # Full scale is 1, but some programs write floats on the scale of 16-bit integers.
_PAUSE_SAMPLES = SAMPLE_RATE // 10
_SEARCH_SAMPLES = 5 * SAMPLE_RATE


def open_clip(source: object, max_seconds: float, remedy: str) -> Samples:
    """From a file's bytes, an array at the model's rate, or an array and its rate."""
    too_long = MediaError(f"is longer than {max_seconds:g} seconds; {remedy}")
    match source:
        case bytes():
            return _decode(source, max_seconds, too_long)
        case np.ndarray():
            return open_clip((source, SAMPLE_RATE), max_seconds, remedy)
        case (np.ndarray(ndim=1 | 2) as array, Real() as rate) if array.dtype.kind in "fi" and float(rate).is_integer():
            frames = array.T if array.ndim == 2 and len(array) < array.shape[1] else array  # Channels come either way.
            if array.dtype.kind == "i":
                frames = frames / -float(np.iinfo(array.dtype).min)
            blocks = [(frames if frames.ndim == 2 else frames[:, None]).astype(np.float32)] if frames.size else []
            return _mix_and_resample(blocks, int(float(rate)), max_seconds, too_long)
    raise MediaError("must be a URL or, from Python, a pair of an array and its rate, a file's bytes or a Path")


def split_at_pauses(samples: Samples) -> list[Samples]:
    """Into clips that the model can take. Each ends at the quietest moment of its last seconds."""
    clips, most = [], CLIP_SECONDS * SAMPLE_RATE
    while len(samples) > most:
        loudness = np.square(samples[most - _SEARCH_SAMPLES : most]).reshape(-1, _PAUSE_SAMPLES).sum(axis=1)
        cut = most - _SEARCH_SAMPLES + int(loudness.argmin()) * _PAUSE_SAMPLES + _PAUSE_SAMPLES // 2
        clips.append(samples[:cut])
        samples = samples[cut:]
    return [*clips, samples]


def _decode(data: bytes, max_seconds: float, too_long: MediaError) -> Samples:
    import soundfile  # It loads a C library, which a server that gets no audio can do without.

    class Stream(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # Or soundfile seeks after each block, and an MP3 clicks there.

    try:
        with Stream(io.BytesIO(data)) as file:
            if file.channels > _MAX_CHANNELS:
                raise MediaError(f"has {file.channels} channels; the most is {_MAX_CHANNELS}")
            # In blocks, since the length in a header may be missing or false.
            blocks = (file.read(_BLOCK_FRAMES, "float32", always_2d=True) for _ in itertools.count())
            return _mix_and_resample(itertools.takewhile(len, blocks), file.samplerate, max_seconds, too_long)
    except soundfile.LibsndfileError as error:
        raise MediaError(f"is damaged, or is not WAV, FLAC, MP3 or Ogg: {error.error_string.rstrip('.')}") from None


def _mix_and_resample(blocks: Iterable[Samples], rate: int, max_seconds: float, too_long: MediaError) -> Samples:
    """Each block is [frames, channels]."""
    if rate not in _RATES:
        raise MediaError(f"has {rate:,} samples a second; that must be {_RATES[0]:,} to {_RATES[-1]:,}")
    num_frames = 0

    def mono() -> Iterator[Samples]:
        nonlocal num_frames
        for block in blocks:
            if (num_frames := num_frames + len(block)) > max_seconds * rate:
                raise too_long
            if num_frames * block.shape[1] > _MAX_SAMPLES:
                raise MediaError(f"has more than {_MAX_SAMPLES:,} samples; lower its rate or mix its channels")
            if not np.abs(block).max() <= _LOUDEST:
                raise MediaError("has samples that are not numbers, or are far beyond full scale")
            yield block.mean(axis=1)

    pieces = list(mono() if rate == SAMPLE_RATE else _resample(mono(), rate))
    # The reference's loader rounds the length up, where the resampler rounds it to the nearest.
    return np.concatenate([*pieces, np.zeros(1, np.float32)])[: -(-num_frames * SAMPLE_RATE // rate)]


def _resample(blocks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    import soxr  # As for soundfile.

    stream = soxr.ResampleStream(rate, SAMPLE_RATE, num_channels=1)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
