"""Where images and clips let a prompt be cut into chunks."""

from culet.request import MediaItem

# Towers run ahead of the step that needs their tokens, and so lengthen the gap between each stream's tokens.
_ITEMS_BESIDE_STREAMS, _ITEMS_ALONE = 1, 4


def max_step_items(has_streams: bool) -> int:
    return _ITEMS_BESIDE_STREAMS if has_streams else _ITEMS_ALONE


def items_between(items: tuple[MediaItem, ...], start: int, end: int) -> tuple[MediaItem, ...]:
    return tuple(item for item in items if item.start < end and start < item.stop)


def end_outside_images(items: tuple[MediaItem, ...], start: int, end: int, last_end: int) -> int:
    """Moves a chunk's end out of any image: past it if that is at most `last_end`, and otherwise before it.

    A chunk may still start inside one, after cached pages, since those were computed with the whole image in view.
    """
    for item in items:
        if item.modality == "image" and max(item.start, start) < end < item.stop:
            return item.stop if item.stop <= last_end else max(item.start, start)
    return end
