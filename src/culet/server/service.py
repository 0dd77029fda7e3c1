"""A model that takes prompts and streams text. Every dialect, and the terminal chat, comes down to these types."""

import asyncio
import itertools
import random
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from culet.config.engine import EngineConfig
from culet.config.generation import GenerationDefaults, read_generation_defaults
from culet.engine.messages import Ready
from culet.engine.process import EngineProcess, Inbox
from culet.request import Request
from culet.scheduler.admission import check_request
from culet.text.conversation import Conversation
from culet.text.params import SamplingParams, build_request
from culet.text.reply import Delta, ReplyText
from culet.text.tokenizer import Tokenizer
from culet.weights.hub import fetch_metadata, fetch_tokenizer

Prompt = Conversation | str | list[int]


@dataclass(frozen=True, slots=True)
class Job:
    """One reply is wanted for each prompt."""

    prompts: Sequence[Prompt]
    params: SamplingParams


class Event(NamedTuple):
    prompt_index: int
    delta: Delta


class Service:
    def __init__(
        self, engine: EngineProcess, ready: Ready, tokenizer: Tokenizer, defaults: GenerationDefaults, seed: int
    ) -> None:
        self.engine = engine
        self.limits = ready.limits
        self.setup = ready.setup
        self.tokenizer = tokenizer
        self._vocab_size = ready.vocab_size
        self._defaults = defaults
        self._request_ids = itertools.count()
        self._rng = random.Random(seed)

    @classmethod
    async def start(cls, config: EngineConfig) -> "Service":
        """Reads the tokenizer while the engine's process loads the model."""
        engine = await EngineProcess.spawn(config)
        try:
            folder = await asyncio.to_thread(fetch_metadata, config)
            defaults = read_generation_defaults(folder, config.generation_config, config.override_generation_config)
            tokenizer = await asyncio.to_thread(lambda: Tokenizer(fetch_tokenizer(config, folder)))
            return cls(engine, await engine.wait_ready(), tokenizer, defaults, config.seed)
        except BaseException:
            await engine.close()
            raise

    async def prepare(self, job: Job) -> list[Request]:
        """Refuses the whole job if any of its prompts is at fault, before the engine hears of it."""
        # A long prompt takes as long to tokenise as dozens of steps, and other streams must go on meanwhile.
        return await asyncio.to_thread(lambda: [self._build(prompt, job.params) for prompt in job.prompts])

    async def generate(self, requests: list[Request], params: SamplingParams) -> AsyncGenerator[list[Event]]:
        """Yields the events that are ready, until every reply has ended. Closing it cancels what is left."""
        replies = {request.id: (index, ReplyText(self.tokenizer, params)) for index, request in enumerate(requests)}
        inbox = Inbox()
        self.engine.add(requests, inbox)
        try:
            while replies:
                events = []
                for update in await inbox.take():
                    if update.request_id not in replies:  # The engine had run on past a stop string.
                        continue
                    index, reply = replies[update.request_id]
                    delta = reply.push(update)
                    events.append(Event(index, delta))
                    if delta.finish_reason:
                        del replies[update.request_id]
                        self.engine.cancel([update.request_id])
                yield events
        finally:
            self.engine.cancel(replies)

    async def aclose(self) -> None:
        await self.engine.close()

    def _build(self, prompt: Prompt, params: SamplingParams) -> Request:
        match prompt:
            case Conversation():
                prompt_ids = self.tokenizer.encode_chat(prompt)
            case str():
                prompt_ids = self.tokenizer.encode_prompt(prompt)
            case _:
                prompt_ids = prompt
        request_id = next(self._request_ids)
        request = build_request(request_id, prompt_ids, params, self._defaults, self.limits.max_model_len, self._rng)
        check_request(request, self.limits, self._vocab_size)
        return request
