"""Fetches and decodes a prompt's attachments, on threads that text-only requests never wait for.

The decoders are imported on those threads, so that numpy and Pillow add nothing to a server's start.
"""

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from culet.config.engine import EngineConfig
from culet.config.media import SAMPLE_RATE, MediaConfig
from culet.errors import PROMPT_TOO_LONG, ConfigError, InvalidRequestError
from culet.request import MediaItem
from culet.text.media.attachments import Attachment, MediaError, charge_memory
from culet.text.media.fetch import fetch, is_remote
from culet.text.media.options import read_options
from culet.text.media.placeholders import Loaded
from culet.text.media.pool import Allowance, DecodePool
from culet.text.media.sources import JpegFrames, read_source
from culet.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from culet.text.media.resampling import Samples

_Result = TypeVar("_Result")

_ITEMS_AT_ONCE = 4  # Per request, so that a request with hundreds of items cannot starve the others.


class Clip(NamedTuple):
    """A piece of a recording."""

    seconds: float
    loaded: Loaded


def check_media_tokens(num_tokens: int, max_tokens: int) -> None:
    """Refuses a prompt as soon as the items loaded so far overflow the context."""
    if num_tokens > max_tokens:
        raise InvalidRequestError(
            f"{PROMPT_TOO_LONG}: {num_tokens} tokens > {max_tokens} maximum, counting only its media; "
            "send fewer or raise max_model_len.",
            "prompt",
        )


class MediaLoader:
    def __init__(self, config: MediaConfig, settings: EngineConfig, tokenizer: Tokenizer | None = None) -> None:
        self._config = config
        self._settings = settings
        self.tokenizer = tokenizer  # For the timestamps of frames. A server sets it once it has loaded.
        self._pool = DecodePool(settings.max_decode_bytes)
        self._decoders = {"image": self._decode_image, "audio": self._decode_clip, "video": self._decode_video}
        if (folder := settings.allowed_local_media_path) and not Path(folder).is_dir():
            raise ConfigError(f"allowed_local_media_path must be a folder, and {folder} is not one.")
        try:
            self._options = read_options(settings.mm_processor_kwargs, settings.media_io_kwargs)
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from None

    async def load(self, prompts: Sequence[Sequence[Attachment]], max_tokens: int) -> list[list[Loaded]]:
        """Loads each prompt's attachments. Stops at the first error, or once a prompt's items exceed `max_tokens`."""
        for attachments in prompts:
            self._check_counts(attachments)
        turns, num_tokens = asyncio.Semaphore(_ITEMS_AT_ONCE), [0] * len(prompts)

        async def in_turn(index: int, attachment: Attachment) -> Loaded:
            async with turns:
                if not isinstance(loaded := attachment.source, Loaded):
                    loaded = await self._open(attachment, self._decoders[attachment.modality])
                    charge_memory.get()(2 * loaded.num_bytes)  # It is copied on its way to the engine.
            num_tokens[index] += loaded.num_tokens
            check_media_tokens(num_tokens[index], max_tokens)
            return loaded

        groups = [[asyncio.create_task(in_turn(index, each)) for each in own] for index, own in enumerate(prompts)]
        try:
            await asyncio.gather(*itertools.chain(*groups))
            return [[task.result() for task in tasks] for tasks in groups]
        finally:
            for task in itertools.chain(*groups):
                task.cancel()

    async def load_recording(self, attachment: Attachment) -> list[Clip]:
        """Audio of any allowed length, as clips that a prompt each can hold."""
        self._check_counts([attachment])
        return await self._open(attachment, self._decode_recording)

    @property
    def max_file_bytes(self) -> int:
        return self._settings.max_media_bytes

    async def load_file(self, url: str, where: str) -> bytes:
        """A document's bytes, under the same rules as an image's."""
        return await self._open(Attachment("image", url, where), lambda _, data, __: cast(bytes, data))

    def limit(self, modality: str) -> int:
        """How many items of a modality one prompt may hold."""
        config = getattr(self._config, modality)
        return config.limit if config else 0

    def image_size(self, budget: int | None) -> tuple[int, int]:
        """The most tokens that an image takes, and the pixels that they stand for. Both are 0 without vision."""
        if (config := self._config.image) is None or not config.limit:
            return 0, 0
        budget = budget or self._options.image_budget or config.default_budget
        return budget, budget * config.token_side**2

    def _check_counts(self, attachments: Sequence[Attachment]) -> None:
        counts = Counter[str]()
        for attachment in attachments:
            modality, where = attachment.modality, attachment.where
            counts[modality] += 1
            if not (limit := self.limit(modality)):
                is_off = not self._settings.media_limit(modality)
                reason = "--limit-mm-per-prompt or --language-model-only turns it off" if is_off else "it has no tower"
                raise InvalidRequestError(f"{where} is refused: this model takes no {modality}, as {reason}.", where)
            if counts[modality] > limit:
                raise InvalidRequestError(
                    f"{where} is one {modality} item too many; --limit-mm-per-prompt allows {limit}.", where
                )

    async def _open(
        self, attachment: Attachment, decode: Callable[[Attachment, object, Allowance], _Result]
    ) -> _Result:
        try:
            source = attachment.source
            if is_remote(source):
                source = await fetch(str(source), self._settings)
            data = await self._pool.run(lambda _: read_source(source, self._settings))
            charge_memory.get()(num_bytes := len(data) if data is not source and isinstance(data, bytes) else 0)
            try:
                return await self._pool.run(partial(decode, attachment, data))
            finally:
                charge_memory.get()(-num_bytes)
        except MediaError as error:
            raise InvalidRequestError(f"{attachment.where} {error}.", attachment.where) from None

    def _decode_image(self, attachment: Attachment, source: object, allowance: Allowance) -> Loaded:
        from culet.text.media.images import decode_image

        config = self._config.image
        assert config
        budget = attachment.options.over(self._options).image_budget or config.default_budget
        item = decode_image(source, self._settings.max_image_pixels, budget, config.token_side, allowance)
        return Loaded([item], config.markers)

    def _decode_video(self, attachment: Attachment, source: object, allowance: Allowance) -> Loaded:
        from culet.text.media.video_files import decode_video
        from culet.text.media.videos import FrameRules, read_frames

        image, video, options = self._config.image, self._config.video, attachment.options.over(self._options)
        assert image and video
        if self.tokenizer is None:
            raise MediaError("needs the tokenizer for its timestamps, but skip_tokenizer_init is set")
        num_frames, budget = options.num_frames or video.num_frames, options.frame_budget or video.default_budget
        rules = FrameRules(num_frames, options.fps, budget, image.token_side, self._settings.max_image_pixels)
        if isinstance(source, JpegFrames):
            rate = options.fps if options.fps and options.fps < math.inf else 1
            source, rules = (source, {"fps": rate, "frames_indices": options.frames_indices}), replace(rules, fps=None)
        read = decode_video if isinstance(source, bytes) else read_frames
        items, labels = list[MediaItem](), []
        for seconds, item in read(cast(Any, source), rules, allowance):
            label = f"{' ' if items else ''}{int(seconds // 60):02}:{int(seconds % 60):02} "
            labels.append(self.tokenizer.encode_prompt(label, adds_bos=False))
            items.append(replace(item, modality="video"))
        return Loaded(items, video.markers, labels)

    def _decode_clip(self, _: Attachment, source: object, allowance: Allowance) -> Loaded:
        from culet.text.media.clips import read_clip

        return self._clip(read_clip(source, allowance))

    def _decode_recording(self, _: Attachment, source: object, allowance: Allowance) -> list[Clip]:
        from culet.text.media.clips import read_recording, split_at_pauses

        samples = read_recording(source, self._settings.max_audio_seconds, self._pool.max_job_bytes, allowance)
        return [Clip(len(each) / SAMPLE_RATE, self._clip(each)) for each in split_at_pauses(samples)]

    def _clip(self, samples: "Samples") -> Loaded:
        from culet.text.media.frames import audio_item

        config = self._config.audio
        assert config
        return Loaded([audio_item(samples, config)], config.markers)
