"""Overloads a `culet serve` of its own with mixed requests and random disconnects, and prints one verdict as JSON.

python tools/soak.py --clients 1000 --seconds 180 -- MODEL [flags of culet serve]

Requests use every modality and adapter that the server has. With --everything it gets random adapters, and passes only
if drafts were accepted, requests preempted, and prefixes found on the GPU and in host memory.
"""

import argparse
import asyncio
import json
import math
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from soak_cases import Case, Offer, draw_case, mostly_short

from culet.bench.server_process import Served, serving, wait_until_warm
from culet.checkpoint.architecture import read_model_config
from culet.checkpoint.hub import fetch_metadata
from culet.cli.flags import add_engine_flags, engine_config
from culet.server.connections import allow_many_connections

PATIENCE_S = 90  # A request that takes longer has hung.
CLOSING_S = 4  # Kept back from --deadline, to see the pages come free and to stop the server.
LEAVING_SHARE = 0.1
WAVE_PERIOD = 5000  # Requests. Admission leaves room for short replies, so only a wave of long ones preempts.
SHORT_TOKENS = 16
FLAT_MIB, FLAT_SHARE = 16, 0.02  # Memory is flat if it grows by less than one of these.
NUM_ADAPTERS = 6  # More than the usual --max-loras of a soak, so that they take turns on the GPU.
COUNTERS = (
    *("vllm:generation_tokens", "vllm:prefix_cache_hits", "vllm:num_preemptions"),
    *("vllm:spec_decode_num_accepted_tokens", "culet:host_cache_hits"),
)


class Soak:
    def __init__(self, session: aiohttp.ClientSession, args: argparse.Namespace, offer: Offer, pid: int) -> None:
        self._session, self._args, self._offer = session, args, offer
        self._processes = {"server": pid} | {f"engine_{index}": child for index, child in enumerate(_children(pid))}
        self._answers = dict.fromkeys(("grammar", "adapter", *offer.modalities), 0)  # By feature.
        self._outcomes: Counter[str] = Counter()
        self._faults: list[str] = []
        self._memory: list[dict[str, float]] = []
        self._num_sent = 0
        self._slowest_s = 0.0

    async def run(self, closing_at: float) -> dict[str, Any]:
        started_at = time.monotonic()
        until = min(started_at + self._args.seconds, closing_at)
        watcher = asyncio.create_task(self._watch_memory(until))
        clients = [asyncio.create_task(self._client(seed, until)) for seed in range(self._args.clients)]
        await asyncio.wait(clients, timeout=None if closing_at == math.inf else closing_at - started_at)
        seconds = min(time.monotonic(), until) - started_at
        for task in (watcher, *clients):
            task.cancel()
        for ending in await asyncio.gather(watcher, *clients, return_exceptions=True):
            if isinstance(ending, Exception):
                self._faults.append(repr(ending))
        last = await self._metrics_once_idle()
        memory = {name: _trend([each.get(name, 0) for each in self._memory]) for name in self._memory[-1]}
        counters = {name.partition(":")[2]: last.get(f"{name}_total") for name in COUNTERS}
        checks = {
            "every_request_answered_or_refused": not self._faults and self._outcomes["answered"] > 0,
            "every_page_free": _is_idle(last),
            "memory_flat": all(each["is_flat"] for each in memory.values()),
            "no_engine_restarted": last.get("culet:replica_restarts_total") == 0,
        }
        if self._args.requests < math.inf:
            checks["all_sent"] = self._num_sent == self._args.requests
        if self._args.everything:
            checks["everything_used"] = bool(self._offer.modalities) and all((counters | self._answers).values())
        return {
            "passed": all(checks.values()),
            **checks,
            "seconds": round(seconds, 1),
            "clients": self._args.clients,
            "outcomes": self._outcomes,
            "answers_with": self._answers,
            "first_faults": self._faults[:5],
            "slowest_answer_s": round(self._slowest_s, 1),
            "engine": counters | {"kv_cache_usage": last.get("vllm:kv_cache_usage_perc")},
            "memory_mib": memory,
        }

    def _goes_on(self, until: float) -> bool:
        return self._num_sent < self._args.requests and time.monotonic() < until

    async def _client(self, seed: int, until: float) -> None:
        rng = random.Random(seed)
        await asyncio.sleep(rng.random())
        while self._goes_on(until):
            is_long = self._num_sent % WAVE_PERIOD < self._args.long_share * WAVE_PERIOD
            most = self._args.max_tokens
            length = rng.randint((most + 1) // 2, most) if is_long else mostly_short(rng, SHORT_TOKENS)
            case = draw_case(rng, self._args.max_words, length, self._offer)
            self._num_sent, sent_at = self._num_sent + 1, time.monotonic()
            # Some leave from the queue, some in the middle of an answer, and some stay after all.
            leaves = rng.random() < LEAVING_SHARE
            try:
                async with asyncio.timeout(self._slowest_s * rng.random() ** 2 if leaves else PATIENCE_S):
                    outcome, pause_s = await self._send(case, reads_all=not leaves or rng.random() < 0.5)
            except asyncio.CancelledError:
                self._outcomes["disconnected_at_the_deadline"] += 1
                raise
            except TimeoutError:
                outcome, pause_s = "disconnected" if leaves else self._fault(case, "it hung"), 0
            except (aiohttp.ClientError, ValueError, LookupError) as error:
                outcome, pause_s = self._fault(case, repr(error)), 1
            self._outcomes[outcome] += 1
            if outcome == "answered":
                self._slowest_s = max(self._slowest_s, time.monotonic() - sent_at)
                for feature in case.features:
                    self._answers[feature] += 1
            await asyncio.sleep(pause_s)

    async def _send(self, case: Case, reads_all: bool) -> tuple[str, float]:
        """The outcome, and how long to pause."""
        async with self._session.post(case.path, json=case.body) as response:
            if response.status == 200 and case.body["stream"] and not reads_all:
                response.close()
                return "disconnected", 0
            data = await response.read()
        if response.status == 503 and "queue is full" in json.loads(data)["error"]["message"]:
            return "refused_as_overload", float(response.headers["Retry-After"])
        if fault := case.fault(response.status, data):
            return self._fault(case, fault), 1
        return "answered" if response.status == 200 else "refused_as_invalid", 0

    def _fault(self, case: Case, fault: str) -> str:
        self._faults.append(f"{case.path} with {', '.join(case.body)}: {fault}")
        return "faulty"

    async def _watch_memory(self, until: float) -> None:
        """Only under load. The GPU's figure is the engine's own, so other programs on that GPU do not count.

        Media decoders come and go, and a busy one is large, so the smallest stands for them.
        """
        while self._goes_on(until):
            gpu_bytes = (await self._metrics()).get("culet:gpu_memory_bytes", 0)
            decoders = set(_children(self._processes["server"])) - set(self._processes.values())
            sizes = {"gpu": gpu_bytes, "decoder": min(filter(None, map(_resident_bytes, decoders)), default=0)}
            self._memory.append({name: _resident_bytes(pid) for name, pid in self._processes.items()} | sizes)
            await asyncio.sleep(1)

    async def _metrics_once_idle(self) -> dict[str, float]:
        deadline = time.monotonic() + CLOSING_S
        while not _is_idle(metrics := await self._metrics()) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return metrics

    async def _metrics(self) -> dict[str, float]:
        """Empty if the server has gone."""
        totals: Counter[str] = Counter()
        with suppress(aiohttp.ClientError):
            async with self._session.get("/metrics", raise_for_status=True) as response:
                for family in text_string_to_metric_families(await response.text()):
                    for sample in family.samples:
                        totals.update({sample.name: sample.value})
        return dict(totals)


def _is_idle(metrics: dict[str, float]) -> bool:
    gauges = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    return all(metrics.get(f"vllm:{name}") == 0 for name in gauges)


def _trend(sizes: list[float]) -> dict[str, Any]:
    """Caches fill at first and allocators rise and fall, so the last tenth is compared with the first half's peak."""
    starts = [len(sizes) * tenth // 10 for tenth in range(10)]
    tenths = [round(statistics.median(sizes[at : at + max(len(sizes) // 10, 1)]) / 2**20, 1) for at in starts]
    growth = round(tenths[-1] - (peak := max(tenths[:5])), 1)
    return {"is_flat": growth < max(FLAT_MIB, FLAT_SHARE * peak), "growth": growth, "by_tenth": tenths}


def _children(parent: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):  # It has ended meanwhile.
            if int(stat.read_text().rpartition(")")[2].split()[1]) == parent:
                found.append(int(stat.parent.name))
    return sorted(found)


def _resident_bytes(pid: int) -> int:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0  # It has ended.


async def _soak(served: Served, args: argparse.Namespace, closing_at: float) -> dict[str, Any]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=2 * PATIENCE_S)
    async with aiohttp.ClientSession(served.endpoint.base_url, connector=connector, timeout=timeout) as session:
        limits = (await (await session.get("/page/model")).json())["media_limits"]
        cards = (await (await session.get("/v1/models")).json())["data"]
        offer = Offer([name for name in limits if limits[name]], [card["id"] for card in cards if card.get("parent")])
        return await Soak(session, args, offer, served.pid).run(closing_at)


def _adapter_flags(serve: list[str], folder: Path) -> list[str]:
    from culet.bench.adapters import write_adapter  # It brings in torch.

    add_engine_flags(parser := argparse.ArgumentParser())
    config = engine_config(parser.parse_known_args(serve)[0])
    model = read_model_config(fetch_metadata(config), config.hf_overrides)
    for seed in range(NUM_ADAPTERS):
        write_adapter(folder / str(seed), model, seed)
    return ["--enable-lora", "--lora-modules", *(f"adapter-{path.name}={path}" for path in sorted(folder.iterdir()))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=180, help="of load, at most")
    parser.add_argument("--requests", type=int, default=math.inf, help="stop after so many")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds from launch by which to have ended")
    parser.add_argument("--max-words", type=int, default=1200, help="in a prompt")
    parser.add_argument("--max-tokens", type=int, default=512, help="in a long reply, which has at least half as many")
    parser.add_argument("--long-share", type=float, default=0.005, help="of requests; these come in waves")
    parser.add_argument("--everything", action="store_true", help="add adapters, and require every feature to be used")
    parser.add_argument("serve", nargs="+", help="after --, the model and the flags of culet serve")
    args, launched_at = parser.parse_args(), time.monotonic()
    allow_many_connections()
    with ExitStack() as stack:
        if args.everything:
            args.serve += _adapter_flags(args.serve, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        served = stack.enter_context(serving(args.serve))
        wait_until_warm(served.endpoint)  # Each CUDA graph takes memory, which would count as growth.
        start_s = round(time.monotonic() - launched_at, 1)
        verdict = uvloop.run(_soak(served, args, launched_at + args.deadline - CLOSING_S))
        print(json.dumps(verdict | {"device": served.setup.device, "start_s": start_s}), flush=True)
    return 0 if verdict["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
