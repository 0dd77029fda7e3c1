"""The scheduler's time on the host, and the prefix cache's hits under pressure, with no model and no device."""

import json
import random
import statistics
import time
from collections import defaultdict
from importlib.resources import files

from culet.bench.closed_loop import closed_loop
from culet.pages.geometry import ArenaGeometry, PageKind
from culet.request import Request, Sampling, Update
from culet.scheduler.scheduler import Scheduler
from culet.scheduler.step import Limits, Sampled, StepPlan

E4B = (PageKind(655_360, 512), PageKind(262_144, None))  # In bfloat16.
A4B = (PageKind(1_638_400, 1024), PageKind(163_840, None))  # 26B-A4B, in FP8.
rng = random.Random(0)


class HostOnly:
    """An engine whose every reply is zeros."""

    def __init__(self, kinds: tuple[PageKind, ...], cache_gb: int) -> None:
        geometry = ArenaGeometry(kinds, cache_gb * 10**9 // ArenaGeometry(kinds, 0).slab_bytes)
        self._scheduler = Scheduler(Limits(131_072, 128, 8192), geometry)
        self._pending: StepPlan | None = None
        self.times_s: dict[str, list[float]] = defaultdict(list)

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def step(self) -> list[Update]:
        results = [Sampled([0], None) for _ in self._pending.sampled_slots] if self._pending else None
        start_s = time.thread_time()
        self._pending = plan = self._scheduler.plan()
        updates = [] if results is None else self._scheduler.collect(results)
        if plan:
            self.times_s["with prompts" if plan.chunks else "decodes only"].append(time.thread_time() - start_s)
        return updates

    def serve(self, prompts: list[list[int]], replies: list[int], concurrency: int) -> float:
        """Returns the share of the prompts' tokens that were cached."""
        self.times_s.clear()
        pairs = enumerate(zip(prompts, replies, strict=True))
        requests = [Request(index, prompt, Sampling(), reply) for index, (prompt, reply) in pairs]
        return closed_loop(self, requests, concurrency).cached_share

    def report(self, name: str) -> None:
        means = (f"{statistics.mean(times_s) * 1e3:.2f} ms {kind}" for kind, times_s in sorted(self.times_s.items()))
        print(f"{name}: {', '.join(means)}")


def text(length: int) -> list[int]:
    return rng.choices(range(262_144), k=length)


def time_steps() -> None:
    engine, chat = HostOnly(E4B, 55), json.loads((files("culet.bench") / "chat_lengths.json").read_bytes())
    engine.serve([text(3000) for _ in range(400)], [1] * 400, 32)  # Fills the cache.
    for lengths, concurrency in [([(256, 512)], 1), (chat[:320], 32), (chat[:640], 128)]:
        engine.serve([text(prompt) for prompt, _ in lengths], [reply for _, reply in lengths], concurrency)
        engine.report(f"{concurrency} at a time")
    prefix = text(22_016)
    engine.serve([prefix], [1], 1)
    engine.serve([prefix + text(20) for _ in range(32)], [1] * 32, 1)
    engine.report("A hit of 22,016 tokens")


def take_turns(num_conversations: int) -> None:
    engine, prompts, shares = HostOnly(A4B, 10), [text(2000) for _ in range(num_conversations)], []
    for _ in range(5):
        shares.append(engine.serve(prompts, [20] * num_conversations, 4))
        prompts = [prompt + [0] * 20 + text(20) for prompt in prompts]
    print(f"{num_conversations} conversations: {statistics.mean(shares[2:]):.0%} cached from the third round on")


if __name__ == "__main__":
    time_steps()
    for count in (60, 80, 120, 200):
        take_turns(count)
