"""The Python API, shaped like vLLM's. It runs the engine in the caller's process."""

import dataclasses
import itertools
import logging
import os
import random
import reprlib
import signal
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from rich.console import Console
from rich.progress import Progress

from culet.config.engine import EngineConfig
from culet.config.generation import read_generation_defaults
from culet.engine.engine import Engine
from culet.errors import ConfigError, InvalidRequestError
from culet.request import FinishReason, Request, TokenLogprobs, Update
from culet.scheduler.admission import check_request
from culet.text.conversation import Conversation, Message
from culet.text.params import SamplingParams, build_request
from culet.text.reply import Delta, ReplyText
from culet.text.tokenizer import Tokenizer
from culet.weights.hub import fetch_metadata, fetch_tokenizer

_log = logging.getLogger(__name__)

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # 1 is the likeliest. None for a sampled token outside the alternatives asked for.
    decoded_token: str | None  # None without a tokenizer.


@dataclass(slots=True)
class CompletionOutput:
    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The caller's own stop string or stop token, if one ended the reply.


@dataclass(frozen=True, slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


class LLM:
    """A loaded model. The keywords are the engine's flags with underscores. Calls from several threads take turns."""

    def __init__(self, model: str | os.PathLike[str], *, skip_tokenizer_init: bool = False, **flags: Any) -> None:
        known = [setting.name for setting in dataclasses.fields(EngineConfig)]
        if unknown := sorted(flags.keys() - known):
            raise ConfigError(f"LLM has no keyword {unknown[0]!r}; it takes {', '.join(known)}, skip_tokenizer_init.")
        config = EngineConfig(os.fspath(model), **flags)
        folder = fetch_metadata(config)
        self._defaults = read_generation_defaults(folder, config.generation_config, config.override_generation_config)
        self._tokenizer = None if skip_tokenizer_init else Tokenizer(fetch_tokenizer(config, folder))
        self._engine = Engine(config)
        weakref.finalize(self, self._engine.close)
        self._rng = random.Random(config.seed)
        self._request_ids = itertools.count()
        self._turn = threading.Lock()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Complete each prompt: a string, `{"prompt": text}` or `{"prompt_token_ids": ids}`. Results keep the order."""
        batch = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return self._complete([self._encode(prompt) for prompt in batch], sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list, through the checkpoint's chat template."""
        tokenizer = self._require_tokenizer("messages")
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequestError(f"messages must be a non-empty list, not {reprlib.repr(messages)}.", "messages")
        conversations: Sequence[Any] = messages if isinstance(messages[0], list | tuple) else [messages]
        encoded = [
            tokenizer.encode_chat(
                Conversation(
                    conversation,
                    add_generation_prompt=add_generation_prompt,
                    template_variables=chat_template_kwargs or {},
                )
            )
            for conversation in conversations
        ]
        return self._complete([(None, token_ids) for token_ids in encoded], sampling_params, use_tqdm)

    def stats(self) -> dict[str, int | float]:
        """The engine's counters since it was loaded."""
        return self._engine.stats()

    def _require_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(f"Text in {param} needs the tokenizer, but skip_tokenizer_init is set.", param)
        return self._tokenizer

    def _encode(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        match {"prompt": prompt} if isinstance(prompt, str) else prompt:
            case {"prompt_token_ids": Iterable() as given, **rest} if rest.keys() <= {"prompt"}:
                token_ids = list(given)
                if all(isinstance(token_id, Integral) for token_id in token_ids):
                    return None, [int(token_id) for token_id in token_ids]
            case {"prompt": str(text), **rest} if not rest:
                return text, self._require_tokenizer("prompt").encode_prompt(text)
        forms = 'a string, {"prompt": string} or {"prompt_token_ids": integers}'
        raise InvalidRequestError(f"A prompt must be {forms}, not {reprlib.repr(prompt)}.", "prompt")

    def _complete(
        self, prompts: list[tuple[str | None, list[int]]], sampling_params: Params, show_progress: bool
    ) -> list[RequestOutput]:
        if not isinstance(sampling_params, Sequence):
            sampling_params = [sampling_params or SamplingParams()] * len(prompts)
        if len(sampling_params) != len(prompts):
            raise InvalidRequestError(f"Got {len(prompts)} prompts but {len(sampling_params)} sampling_params.")

        # Check them all before queueing any, so that a refusal leaves nothing behind.
        limits, replies, results = self._engine.limits, [], []
        for (text, token_ids), params in zip(prompts, sampling_params, strict=True):
            if not isinstance(params, SamplingParams):
                raise InvalidRequestError(f"sampling_params must be a SamplingParams, not {reprlib.repr(params)}.")
            if params.stop_strings:
                self._require_tokenizer("stop")
            request_id = next(self._request_ids)
            request = build_request(request_id, token_ids, params, self._defaults, limits.max_model_len, self._rng)
            check_request(request, limits, self._engine.model_config.vocab_size)
            replies.append(_Reply(request, params, self._tokenizer))
            results.append(RequestOutput(str(request_id), text, token_ids, [replies[-1].output]))
        with self._turn:
            self._run({reply.request.id: reply for reply in replies}, show_progress)
        return results

    def _run(self, replies: dict[int, "_Reply"], show_progress: bool) -> None:
        console = Console(stderr=True)
        progress = Progress(console=console, transient=True)
        task = progress.add_task("Generating", total=len(replies))
        with _deferred_interrupt() as interrupted:
            try:
                if show_progress and console.is_terminal:
                    progress.start()
                for reply in replies.values():
                    self._engine.add(reply.request)
                while self._engine.busy:
                    for update in self._engine.step():
                        if replies[update.request_id].push(update):
                            self._engine.cancel(update.request_id)  # The engine knows nothing of stop strings.
                            progress.advance(task)
                    if interrupted.is_set():
                        self._cancel(replies)
            finally:
                self._cancel(replies)
                progress.live.stop()

    def _cancel(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._engine.cancel(request_id)


class _Reply:
    """Gathers one request's updates into its output."""

    def __init__(self, request: Request, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.output = CompletionOutput()
        if params.logprobs is not None:
            self.output.logprobs, self.output.cumulative_logprob = [], 0.0
        self._params = params
        self._tokenizer = tokenizer
        self._text = None if tokenizer is None else ReplyText(tokenizer, params)

    def push(self, update: Update) -> bool:
        """Returns whether the reply is over."""
        if update.error:
            _log.warning("Request %d failed: %s", update.request_id, update.error)
        if self._text is None or update.error:
            delta = Delta("", update.token_ids, update.logprobs, update.finish_reason)
        else:
            delta = self._text.push(update)
        output = self.output
        output.text += delta.text
        output.token_ids += delta.token_ids
        output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_string
        if not delta.stop_string and delta.token_ids and delta.token_ids[-1] in (self._params.stop_token_ids or ()):
            output.stop_reason = delta.token_ids[-1]
        if delta.logprobs and output.logprobs is not None and output.cumulative_logprob is not None:
            output.logprobs += map(self._by_token, delta.token_ids, delta.logprobs)
            output.cumulative_logprob += sum(entry.logprob for entry in delta.logprobs)
        return delta.finish_reason is not None

    def _by_token(self, sampled_id: int, logprobs: TokenLogprobs) -> dict[int, Logprob]:
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(logprobs.top, start=1)}
        return {
            token_id: Logprob(
                logprob, ranks.get(token_id), self._tokenizer.token_text(token_id) if self._tokenizer else None
            )
            for token_id, logprob in [(sampled_id, logprobs.logprob), *logprobs.top]
        }


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Hold Ctrl-C back until the block ends, since half a step would leave the engine unusable. A second one is not."""
    interrupted = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
