"""The content of a chat message, from the blocks of the dialects that are translated into chat."""

import itertools
from collections.abc import Sequence
from typing import Any

from culet.server.body import Json


def with_media(pieces: Sequence[str | Json]) -> str | list[str | Json]:
    """Neighbouring texts become paragraphs of one. The others are chat's parts for images and audio."""
    runs: Any = itertools.groupby(pieces, key=lambda piece: isinstance(piece, str))
    parts = [part for is_text, run in runs for part in (["\n\n".join(run)] if is_text else run)]
    return "".join(parts) if all(isinstance(part, str) for part in parts) else parts
