"""The `chat32` workload as a server gets it: text in, through the template and tokenizer, and streamed text out."""

import itertools
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from culet.bench.client import Ask, Endpoint, Outcome, run_load
from culet.bench.schemas import SCHEMAS, Schema
from culet.bench.summary import summarise
from culet.bench.workloads import Figures, Load, Workload, select_workloads
from culet.errors import ConfigError, EngineError
from culet.text.conversation import Conversation
from culet.text.tokenizer import Tokenizer

_WORD = re.compile(rb" [a-z]{3,}")
_COMMON_TOKENS = 20_000  # Vocabularies begin with their commonest tokens.
_OPENING = "Explain"  # Templates trim a message, and a word without its space may be several tokens.
_LENGTH_TOLERANCE = 0.02


class PromptWriter:
    """Writes random words that come to a given count of tokens, once the template has wrapped them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokens = map(tokenizer.token_bytes, range(_COMMON_TOKENS))
        self._words = [token.decode() for token in tokens if _WORD.fullmatch(token)]
        if not self._words:
            raise ConfigError("The HTTP workloads need a tokenizer that has whole words among its tokens.")
        self._least_tokens = len(tokenizer.encode_chat(Conversation([{"role": "user", "content": _OPENING}])))

    def write(self, num_tokens: int, rng: random.Random) -> str:
        return _OPENING + "".join(rng.choices(self._words, k=max(0, num_tokens - self._least_tokens)))


@dataclass(frozen=True, slots=True)
class HttpWorkload:
    name: str
    shape: Workload  # The engine's workload whose lengths, concurrency and warm-up this one takes.
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # Requests take these in turn.

    def measure(self, endpoint: Endpoint, writer: PromptWriter, rng: random.Random) -> Figures:
        def run(load: Load) -> Outcome:
            asks = [
                Ask(writer.write(prompt_tokens, rng), output_tokens, extras)
                for (prompt_tokens, output_tokens), extras in zip(load.lengths, itertools.cycle(self._extras()))
            ]
            outcome = run_load(endpoint, asks, load.concurrency)
            self._check(outcome, load)
            return outcome

        run(self.shape.warm_up)
        summary = summarise(run(self.shape.load))
        return {
            self.name: round(summary.completion_tokens_per_s),
            f"{self.name}_ttft_ms": round(summary.ttft_ms["median"], 1),
            f"{self.name}_prompt_tokens": round(summary.prompt_tokens / summary.requests, 1),
        }

    def _extras(self) -> Sequence[dict[str, Any]]:
        formats = [
            {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}}
            for name, schema in self.schemas.items()
        ]
        return [{"ignore_eos": True, **each} for each in formats or [{}]]

    def _check(self, outcome: Outcome, load: Load) -> None:
        """A figure counts only if the server did all the work that was asked of it."""
        outcome.check_no_errors(self.name)
        asked = sum(output_tokens for _, output_tokens in load.lengths)
        if (got := sum(reply.completion_tokens for reply in outcome.replies)) < (1 - _LENGTH_TOLERANCE) * asked:
            raise EngineError(f"The replies of {self.name} ended early, with {got} tokens of {asked}.")
        if self.schemas and any(reply.content.lstrip()[:1] not in ("{", "") for reply in outcome.replies):
            raise EngineError(f"Some replies of {self.name} are not JSON, so the server did not apply their schemas.")


(_CHAT32,) = select_workloads(["chat32"])
HTTP_WORKLOADS = {
    workload.name: workload
    for workload in (HttpWorkload("http_chat32", _CHAT32), HttpWorkload("http_json32", _CHAT32, SCHEMAS))
}
