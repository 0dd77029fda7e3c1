"""The `image` workload: the time to the first token over HTTP, for one photograph and a short question."""

import base64
import io
import random
import statistics

from culet.bench.client import Ask, Endpoint, run_load
from culet.bench.workloads import Figures

IMAGE = "image"

_SIZE = (1024, 768)
_QUESTION = "What is in this picture?"
_NUM_WARM_UPS = 5
_NUM_TIMED = 21


def measure_image(endpoint: Endpoint, rng: random.Random) -> Figures:
    """One request at a time, each with an image that the server has not seen, and so cannot have cached."""
    # A reply of one token is timed by its end, even if random weights pick a token that has no text.
    asks = [Ask(_content(_photograph(rng)), max_tokens=1) for _ in range(_NUM_WARM_UPS + _NUM_TIMED)]
    outcome = run_load(endpoint, asks, concurrency=1)
    outcome.check_no_errors(IMAGE)
    replies = outcome.replies[_NUM_WARM_UPS:]
    return {
        "image_ttft_ms": round(1000 * statistics.median(reply.first_token_s - reply.sent_s for reply in replies), 1),
        "image_prompt_tokens": replies[0].prompt_tokens,
    }


def _content(jpeg: bytes) -> list[dict[str, object]]:
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": _QUESTION}]


def _photograph(rng: random.Random) -> bytes:
    """Patches of colour under a fine grain, which compress about as well as a photograph does."""
    from PIL import Image  # No other command should wait for it.

    coarse = (_SIZE[0] // 16, _SIZE[1] // 16)
    colours, grain = (Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])) for size in (coarse, _SIZE))
    file = io.BytesIO()
    Image.blend(colours.resize(_SIZE, Image.Resampling.BICUBIC), grain, 0.08).save(file, "JPEG", quality=85)
    return file.getvalue()
