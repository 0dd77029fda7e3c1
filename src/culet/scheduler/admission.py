"""The check that a request passes before it may join the shared batch."""

import math
import sys
from array import array
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from culet.config.media import IMAGE_BUDGETS, AudioConfig, ImageConfig, MediaConfig
from culet.errors import PROMPT_TOO_LONG, InvalidRequestError
from culet.request import MAX_STORED_PIXELS, MediaItem, Request
from culet.scheduler.step import Limits


def check_request(request: Request, limits: Limits, vocab_size: int) -> None:
    """Raise `InvalidRequestError` unless the request can run to its end."""
    prompt, context_tokens = request.prompt, limits.max_model_len
    if not prompt:
        raise InvalidRequestError("prompt is empty: it has 0 tokens and needs at least 1.", "prompt")
    if len(prompt) > context_tokens:
        raise InvalidRequestError(
            f"{PROMPT_TOO_LONG}: {len(prompt)} tokens > {context_tokens} maximum; shorten it or raise max_model_len.",
            "prompt",
        )
    if len(prompt) == context_tokens:
        raise InvalidRequestError(
            f"{PROMPT_TOO_LONG}: {len(prompt)} tokens > {context_tokens - 1} maximum, since the "
            f"{context_tokens}-token context must also hold a reply; shorten it or raise max_model_len.",
            "prompt",
        )
    if request.max_tokens < 1:
        raise InvalidRequestError(f"max_tokens must be at least 1, not {request.max_tokens}.", "max_tokens")
    if len(prompt) + request.max_tokens > context_tokens:
        # Agents always send a limit, so this is the overflow that they meet.
        room = context_tokens - request.max_tokens
        overflow = f"{PROMPT_TOO_LONG}: {len(prompt)} tokens > {room} maximum, since " if room > 0 else ""
        raise InvalidRequestError(
            f"{overflow}{len(prompt)} prompt tokens and max_tokens={request.max_tokens} do not fit the maximum context "
            f"length of {context_tokens} tokens; ask for at most {context_tokens - len(prompt)} or shorten the prompt.",
            "max_tokens",
        )
    if request.priority and not limits.has_priorities:
        raise InvalidRequestError(
            f"priority is {request.priority}, but without --scheduling-policy priority it must be 0.", "priority"
        )
    if request.adapter and not limits.max_adapters:
        raise InvalidRequestError("An adapter needs an engine that was started with enable_lora.", "lora_request")
    for param, token_ids in (
        ("logit_bias", (token_id for token_id, _ in request.sampling.logit_bias)),
        ("allowed_token_ids", request.sampling.allowed_ids),
        ("bad_words", map(max, request.sampling.bad_words)),
    ):
        if (highest := max(token_ids, default=0)) >= vocab_size:
            raise InvalidRequestError(
                f"token id {highest} in {param} is outside the vocabulary, whose ids run from 0 to {vocab_size - 1}.",
                param,
            )
    if (position := _first_outside(prompt, vocab_size)) is not None:
        raise InvalidRequestError(
            f"token id {prompt[position]} at position {position} of the prompt is outside the vocabulary, "
            f"whose ids run from 0 to {vocab_size - 1}.",
            "prompt",
        )


def _first_outside(token_ids: Sequence[int], vocab_size: int) -> int | None:
    if isinstance(token_ids, array) and sys.byteorder == "little":
        # Their two high bytes settle it without making an object of each, if the vocabulary is a multiple of 2**16.
        data, safe_bytes = token_ids.tobytes(), bytes(range(min(vocab_size >> 16, 256)))
        if not data[2::4].translate(None, safe_bytes) and not data[3::4].translate(None, b"\0"):
            return None
    bounded: Any = Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]
    try:
        msgspec.convert(list(token_ids), list[bounded])  # Several times as fast as `min` and `max`.
    except msgspec.ValidationError:
        return next((index for index, token_id in enumerate(token_ids) if not 0 <= token_id < vocab_size), None)
    return None


def check_media(request: Request, media: MediaConfig) -> None:
    """Raise `InvalidRequestError` unless the loaded towers can take its items. One that they cannot would stop all."""
    end = 0
    for item in request.media:
        config = media.audio if item.modality == "audio" else media.image
        if config is None:
            raise InvalidRequestError(
                f"The model takes no {item.modality} input: its checkpoint has no such tower, or it was not loaded.",
                "prompt",
            )
        fits_tower = _is_image(item, config) if isinstance(config, ImageConfig) else _is_clip(item, config)
        if not fits_tower or not end <= item.start < item.stop <= len(request.prompt):
            raise InvalidRequestError(
                f"The model cannot take the {item.modality} of shape {list(item.shape)} as {item.length} tokens "
                f"from position {item.start} of the prompt.",
                "prompt",
            )
        end = item.stop


def _is_image(item: MediaItem, config: ImageConfig) -> bool:
    stored_size = item.stored_size or item.shape[:2]
    if item.shape[2:] != (3,) or min(stored_size) < 1 or 3 * math.prod(stored_size) != len(item.data):
        return False
    # Between its two passes, a resize holds the stored rows at their new width.
    if stored_size[0] * max(stored_size[1], item.shape[1]) > MAX_STORED_PIXELS * math.prod(item.shape[:2]):
        return False
    (rows, extra_height), (columns, extra_width) = (divmod(size, config.token_side) for size in item.shape[:2])
    is_tiled = extra_height == extra_width == 0 and rows > 0 and rows * columns == item.length
    return is_tiled and item.length <= max(IMAGE_BUDGETS) and max(rows, columns) <= config.tower.max_side_tokens


def _is_clip(item: MediaItem, config: AudioConfig) -> bool:
    is_whole = item.shape[1:] == (config.frame_width,) and 4 * math.prod(item.shape) == len(item.data)
    return is_whole and config.count_tokens(item.shape[0]) == item.length
