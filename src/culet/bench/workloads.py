"""The engine's workloads: random prompts, greedy, each reply run to its full length."""

import itertools
import json
import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from typing import NamedTuple

from culet.bench.closed_loop import CountingStepper, ExpertCounter, Steady, Stepper, Timing, closed_loop
from culet.errors import ConfigError
from culet.pages.geometry import PAGE_TOKENS
from culet.request import Adapter, Request, Sampling

Figures = dict[str, float]
Serve = Callable[[Sequence[Request], int], Timing]  # Runs requests in a closed loop, so many at once.

_BOS = 2  # Gemma's. Random prompts share only this token, too little for a prefix cache hit.


class Load(NamedTuple):
    lengths: Sequence[tuple[int, int]]  # Prompt tokens and output tokens of each request.
    concurrency: int


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    warm_up: Load
    load: Load
    report: Callable[[str, list[Timing]], Figures]
    repeats: int = 1
    prefixes: Load | None = None  # Served after the warm-up. The load's prompts then begin with theirs, in turn.
    counts_experts: bool = False
    moves_pages: bool = False  # The KV cache is filled first, so that the load's pages push others to host memory.

    def check_fits(self, max_model_len: int) -> None:
        longest = max(map(sum, [*self.warm_up.lengths, *self.load.lengths]))
        if longest > max_model_len:
            raise ConfigError(
                f"The {self.name} workload needs a context of {longest} tokens, but the engine has {max_model_len}; "
                "raise --max-model-len or leave the workload out."
            )

    def measure(
        self, engine: CountingStepper, vocab_size: int, rng: random.Random, adapters: Sequence[Adapter] = ()
    ) -> Figures:
        """Requests take the `adapters` in turn, from the first in each run.

        Any workload can fill a small KV cache and then pay for moving pages to host memory, so each reports that.
        """
        if self.moves_pages:
            filler = Workload(self.name, _FILLER, _FILLER, _report_chat)
            _fill_cache(engine, partial(filler.measure, engine, vocab_size, rng))
        counter, saved_bytes = ExpertCounter(engine), _saved_bytes(engine)
        timed: Stepper = counter if self.counts_experts else engine

        def serve(stepper: Stepper, requests: Sequence[Request], concurrency: int) -> Timing:
            turns = zip(requests, itertools.cycle(adapters or [None]))
            return closed_loop(stepper, [replace(each, adapter=adapter) for each, adapter in turns], concurrency)

        figures = self.measure_by(partial(serve, engine), partial(serve, timed), vocab_size, rng)
        if moved_bytes := _saved_bytes(engine) - saved_bytes:
            figures |= {f"{self.name}_saved_mb": round(moved_bytes / 1e6, 1)}
        return figures | counter.figures()

    def measure_by(self, serve_untimed: Serve, serve: Serve, vocab_size: int, rng: random.Random) -> Figures:
        # Clear of the special tokens at both ends of Gemma's vocabulary.
        ordinary_ids = range(min(1000, vocab_size // 2), min(250_000, vocab_size))

        def draw(load: Load, starts: Sequence[list[int]]) -> list[list[int]]:
            pairs = zip(load.lengths, itertools.cycle(starts))
            return [start + rng.choices(ordinary_ids, k=length - len(start)) for (length, _), start in pairs]

        def run(load: Load, prompts: list[list[int]], loop: Serve = serve_untimed) -> Timing:
            requests = [
                Request(request_id, prompt, Sampling(), output_tokens)
                for request_id, (prompt, (_, output_tokens)) in enumerate(zip(prompts, load.lengths, strict=True))
            ]
            return loop(requests, load.concurrency)

        starts = [[_BOS]]
        run(self.warm_up, draw(self.warm_up, starts))
        if self.prefixes:
            starts = draw(self.prefixes, starts)
            run(self.prefixes, starts)
        timings = [run(self.load, draw(self.load, starts), serve) for _ in range(self.repeats)]
        if not self.prefixes and any(timing.cached_share for timing in timings):
            raise ConfigError(f"The {self.name} workload found its prompts in the cache, so its figures do not count.")
        return self.report(self.name, timings)


def _saved_bytes(engine: CountingStepper) -> float:
    return engine.stats().get("host_cache_saved_bytes", 0)


def _fill_cache(engine: CountingStepper, fill_more: Callable[[], object]) -> None:
    """Until it sends pages to host memory."""
    stats = engine.stats()
    num_rounds = 2 + int(stats["kv_cache_blocks"]) * PAGE_TOKENS // sum(length for length, _ in _FILLER.lengths)
    for _ in range(num_rounds if "host_cache_saved_bytes" in stats else 0):
        fill_more()
        if _saved_bytes(engine) > stats["host_cache_saved_bytes"]:
            return
    raise ConfigError("No pages moved to host memory, so the workload cannot run; set --kv-offloading-size.")


def _median_steady(name: str, timings: list[Timing]) -> Steady:
    rates = [timing.steady for timing in timings if timing.steady]
    if len(rates) < len(timings):
        raise ConfigError(
            f"The requests of the {name} workload never all decoded together; "
            "raise --max-num-seqs, --max-num-batched-tokens or the size of the KV cache."
        )
    return sorted(rates)[len(rates) // 2]


def _report_stream(name: str, timings: list[Timing]) -> Figures:
    steady = _median_steady(name, timings)
    return {name: round(steady.tokens_per_s, 1), f"{name}_tokens_per_step": round(steady.tokens_per_step, 3)}


def _report_chat(name: str, timings: list[Timing]) -> Figures:
    (timing,) = timings
    return {name: round(timing.tokens_per_s), f"{name}_ttft_ms": round(timing.ttft_ms, 1)}


def _report_prefill(name: str, timings: list[Timing]) -> Figures:
    return {f"{name}_ms": round(statistics.median(timing.ttft_ms for timing in timings), 1)}


def _report_long(name: str, timings: list[Timing]) -> Figures:
    return {name: round(_median_steady(name, timings).tokens_per_s)}


def _report_agent(name: str, timings: list[Timing]) -> Figures:
    (timing,) = timings
    steady = {f"{name}_steady": round(timing.steady.tokens_per_s)} if timing.steady else {}
    return _report_chat(name, timings) | steady | {f"{name}_cached_share": round(timing.cached_share, 4)}


def _prefill(num_tokens: int) -> Workload:
    load = Load([(num_tokens, 1)], 1)
    return Workload(f"prefill{num_tokens}", load, load, _report_prefill, repeats=3)


_CHAT = [(prompt, output) for prompt, output in json.loads((files("culet.bench") / "chat_lengths.json").read_bytes())]
_WARM_UP = [(prompt, min(output, 16)) for prompt, output in _CHAT[:128]]  # Later tokens would warm nothing more.
_FILLER = Load([(256, 1)] * 32, 32)
_PREFILLS = [_prefill(256), _prefill(8192), _prefill(32768)]
_WORKLOADS = [
    Workload("stream", Load([(256, 32)], 1), Load([(256, 512)], 1), _report_stream, repeats=3),
    Workload("chat32", Load(_WARM_UP[:64], 32), Load(_CHAT[:320], 32), _report_chat),
    Workload("chat32_moving", Load(_WARM_UP[:64], 32), Load(_CHAT[:320], 32), _report_chat, moves_pages=True),
    Workload("chat128", Load(_WARM_UP, 128), Load(_CHAT[:640], 128), _report_chat),
    *_PREFILLS,
    Workload("long", Load([(8192, 8)] * 8, 8), Load([(24576, 384)] * 8, 8), _report_long),
    Workload(
        "agent",
        Load([(8192, 8)] * 2, 2),
        Load([(22016 + 2560, 1024)] * 128, 128),
        _report_agent,
        prefixes=Load([(22016, 1)] * 8, 1),
        counts_experts=True,
    ),
]
_BY_NAME = {workload.name: [workload] for workload in _WORKLOADS} | {"prefill": _PREFILLS}
WORKLOAD_NAMES = tuple(_BY_NAME)
LONGEST = "longest"


def longest_prompt(max_model_len: int) -> Workload:
    """One prompt that fills the context, to show that the plan's memory suffices."""

    def report(name: str, timings: list[Timing]) -> Figures:
        return _report_prefill(name, timings) | {f"{name}_tokens": max_model_len - 1}

    return Workload(LONGEST, Load([(min(max_model_len - 1, 256), 1)], 1), Load([(max_model_len - 1, 1)], 1), report)


def offload_figures(name: str, before: Mapping[str, float], after: Mapping[str, float]) -> Figures:
    """What crossed the bus between two of an engine's `stats`, if it has experts in host memory."""
    if "expert_copied_bytes" not in after:
        return {}
    num_bytes, num_steps = (after[key] - before[key] for key in ("expert_copied_bytes", "steps"))
    rate = round(after["bus_bytes_per_second"] / 1e9, 1)
    return {f"{name}_copied_mb_per_step": round(num_bytes / num_steps / 1e6, 1), "bus_gb_per_s": rate}


def select_workloads(names: Iterable[str]) -> list[Workload]:
    """The named workloads in the order given, each once."""
    return list({workload.name: workload for name in names for workload in _BY_NAME[name]}.values())
