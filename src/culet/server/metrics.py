"""Prometheus metrics under vLLM's names and labels, so that its dashboards and autoscalers work."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from culet.server.generation import Event, Generation

_LABELS = ("engine", "model_name")
_SECONDS = tuple(digit * 10**power / 10_000 for power in range(1, 8) for digit in (1, 2.5, 5, 7.5))
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

# vLLM's name, the key in the engine's counters, and the meaning.
_GAUGES = (
    ("num_requests_running", "running", "Requests in the batch."),
    ("num_requests_waiting", "waiting", "Requests in the queue."),
    ("kv_cache_usage_perc", "kv_cache_usage", "The share of the KV cache in use, from 0 to 1."),
)
_COUNTERS = (
    ("prompt_tokens", "prompt_tokens", "Tokens of prompts."),
    ("generation_tokens", "generated_tokens", "Tokens generated."),
    ("num_preemptions", "preemptions", "Times that a request gave up its KV pages."),
    ("prefix_cache_queries", "prefix_cache_queries", "Prompt tokens sought in the prefix cache."),
    ("prefix_cache_hits", "prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    ("spec_decode_num_drafts", "drafted_tokens_at_1", "Rounds of drafts checked."),
    ("spec_decode_num_draft_tokens", "drafted_tokens", "Drafted tokens checked."),
    ("spec_decode_num_accepted_tokens", "accepted_tokens", "Drafted tokens accepted."),
)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._labels = ("0", model_name)
        self._counters: Mapping[str, int | float] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._endings = Counter(
            "vllm:request_success", "Replies that ended.", (*_LABELS, "finished_reason"), registry=self._registry
        )
        for reason in ("stop", "length", "abort"):  # A rate misses the first event of a series that starts at one.
            self._endings.labels(*self._labels, reason)
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gaps = self._histogram("inter_token_latency_seconds", "Between a request's deliveries of tokens.")
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._decoding = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self._per_token = self._histogram("request_time_per_output_token_seconds", "A reply's mean time for a token.")
        self._prompt_tokens = self._histogram("request_prompt_tokens", "The lengths of prompts.", _TOKENS)
        self._reply_tokens = self._histogram("request_generation_tokens", "The lengths of replies.", _TOKENS)

    async def watch(self, generation: Generation, arrived_at: float) -> AsyncGenerator[list[Event]]:
        """Runs a generation, and passes its events on."""
        previous_at = None
        try:
            async with aclosing(generation.run()) as batches:
                async for events in batches:
                    if previous_at is None:
                        self._first_token.observe(generation.first_token_at - arrived_at)
                    else:
                        self._gaps.observe(generation.last_token_at - previous_at)
                    previous_at = generation.last_token_at
                    yield events
        finally:
            self._count_replies(generation, arrived_at)

    def render(self, engine_counters: Mapping[str, int | float]) -> bytes:
        self._counters = engine_counters
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The registry asks for the engine's share of the metrics by this name."""
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, key, meaning in table:
                family = kind(f"vllm:{name}", meaning, labels=_LABELS)
                family.add_metric(self._labels, self._counters.get(key, 0))
                yield family
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafted tokens accepted, by their place in the round.",
            labels=(*_LABELS, "position"),
        )
        for key, count in self._counters.items():
            if (place := key.removeprefix("accepted_tokens_at_")) != key:
                by_position.add_metric((*self._labels, str(int(place) - 1)), count)
        yield by_position

    def _count_replies(self, generation: Generation, arrived_at: float) -> None:
        decode_s = generation.last_token_at - generation.first_token_at
        for index, (request, reply) in enumerate(zip(generation.requests, generation.replies, strict=True)):
            self._endings.labels(*self._labels, generation.finish_reasons.get(index, "abort")).inc()
            if generation.is_over:
                self._latency.observe(generation.last_token_at - arrived_at)
                self._decoding.observe(decode_s)
                self._per_token.observe(decode_s / max(reply.num_tokens - 1, 1))
                self._prompt_tokens.observe(len(request.prompt))
                self._reply_tokens.observe(reply.num_tokens)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        histogram = Histogram(f"vllm:{name}", meaning, _LABELS, registry=self._registry, buckets=buckets)
        return histogram.labels(*self._labels)
