import pytest
from aiohttp import web

from culet.request import Request, Sampling
from culet.server.intake import Intake
from culet.server.limits import RequestLimits


def test_prompts_fill_the_queues_bytes_for_others_until_they_end():
    intake, long = Intake(RequestLimits(max_queue_bytes=1000)), [Request(0, [5] * 100, Sampling(), 1)]
    with intake.place() as second:
        with intake.place() as first:
            intake.enqueue(first, long)
            with pytest.raises(web.HTTPServiceUnavailable) as refusal:
                intake.enqueue(second, long)
        intake.enqueue(second, long)
    assert "--max-queue-bytes is 1000" in refusal.value.text
