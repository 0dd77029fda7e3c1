"""Expands the one placeholder that a prompt has for each attachment into the tokens that the attachment takes."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from culet.config.media import Markers
from culet.errors import InvalidRequestError
from culet.request import MediaItem


@dataclass(frozen=True, slots=True)
class Loaded:
    """One attachment: an image, a clip, or the frames of a video."""

    items: Sequence[MediaItem]  # `place_media` sets their `start`.
    markers: Markers
    labels: Sequence[Sequence[int]] = ((),)  # The tokens before each item: a frame's time.

    @property
    def num_tokens(self) -> int:
        return sum(item.length for item in self.items)

    @property
    def num_bytes(self) -> int:
        return sum(len(item.data) for item in self.items)


def place_media(prompt_ids: Sequence[int], media: Sequence[Loaded]) -> tuple[Sequence[int], tuple[MediaItem, ...]]:
    """The items of each modality take its placeholders in order."""
    if not media:
        return prompt_ids, ()
    waiting: dict[int, deque[Loaded]] = {}
    for loaded in media:
        waiting.setdefault(loaded.markers.placeholder_id, deque()).append(loaded)
    for placeholder_id, queue in waiting.items():
        if (count := prompt_ids.count(placeholder_id)) != len(queue):
            modality = queue[0].items[0].modality
            raise InvalidRequestError(
                f"The prompt needs one <|{modality}|> (token {placeholder_id}) for each {modality} item: "
                f"it has {count} for {len(queue)}.",
                "prompt",
            )
    expanded: list[int] = []
    items = []
    for token_id in prompt_ids:
        if token_id not in waiting:
            expanded.append(token_id)
            continue
        loaded = waiting[token_id].popleft()
        for label, item in zip(loaded.labels, loaded.items, strict=True):
            expanded += [*label, loaded.markers.open_id]
            items.append(replace(item, start=len(expanded)))
            expanded += [*[token_id] * item.length, loaded.markers.close_id]
    return expanded, tuple(items)
