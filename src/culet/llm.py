"""The Python API, shaped like vLLM's. It runs the engine in the caller's process."""

import asyncio
import dataclasses
import logging
import os
import reprlib
import signal
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from rich.console import Console
from rich.progress import Progress

from culet.checkpoint.adapter import find_adapter, settle_adapters
from culet.checkpoint.generation import read_served_defaults
from culet.checkpoint.hub import fetch_metadata, fetch_tokenizer, pin_revision
from culet.checkpoint.media import read_media_config
from culet.config.engine import EngineConfig
from culet.config.speculation import SPECULATION_SHORTHANDS
from culet.config.vllm_flags import settle_vllm_keywords
from culet.engine.engine import Engine
from culet.engine.logs import running_logger
from culet.errors import CheckpointError, ConfigError, InvalidRequestError
from culet.inputs import LoRARequest, PromptType
from culet.outputs import CompletionOutput, RequestOutput
from culet.parallel.tensor import new_executor
from culet.request import Adapter, Update
from culet.text.conversation import Conversation, Message
from culet.text.hf_tokenizer import HfTokenizer
from culet.text.jobs import Choice, Job, JobBuilder
from culet.text.logprobs import by_token, prompt_by_token
from culet.text.media.attachments import Attachment, read_data
from culet.text.media.loader import MediaLoader
from culet.text.media.options import read_options
from culet.text.params import SamplingParams
from culet.text.parser import Text, Thought, calls_among, joined
from culet.text.reply import Delta, failure, join_deltas
from culet.text.tokenizer import Tokenizer
from culet.text.tools import Tool

logger = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Priority = int | Sequence[int] | None

_PROMPT_OPTIONS = {"cache_salt", "multi_modal_data", "mm_processor_kwargs"}
# Keywords of vLLM's that are flags of `culet serve` alone, and have nothing to do without a server.
_SERVER_KEYWORDS = ("served_model_name", "max_logprobs")
_DEFAULTED_PARAMS = (
    *("temperature", "top_k", "top_p", "min_p", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class LLM:
    """A loaded model. The keywords are the engine's flags with underscores. Calls from several threads take turns."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        skip_tokenizer_init: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        disable_log_stats: bool = False,
        hf_token: str | bool | None = None,
        **flags: Any,
    ) -> None:
        if disable_log_stats:
            running_logger().setLevel(logging.WARNING)
        if isinstance(hf_token, str):
            os.environ["HF_TOKEN"] = hf_token  # For the other ranks too.
        config, catalog = settle_adapters(pin_revision(_engine_config(os.fspath(model), flags)))
        self._config, self._default_adapter = config, catalog.default
        folder = fetch_metadata(config)
        defaults = read_served_defaults(folder, config)
        self._tokenizer = None if skip_tokenizer_init else Tokenizer(fetch_tokenizer(config, folder), chat_template)
        self._hf_tokenizer = None if self._tokenizer is None else HfTokenizer(self._tokenizer)
        self._media = MediaLoader(read_media_config(folder, config), config, self._tokenizer)
        self._engine = engine = Engine(config, new_executor)
        weakref.finalize(self, engine.close)
        self._builder = JobBuilder(
            self._tokenizer,
            defaults,
            engine.limits,
            engine.model_config.vocab_size,
            config.seed,
            config.enable_prefix_caching,
        )
        self._defaults = defaults
        self._num_cache_resets = 0
        self._default_params = SamplingParams(max_tokens=None) if defaults.max_tokens else SamplingParams()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt: a string, token ids, a `TextPrompt` or a `TokensPrompt`. Results keep the order.

        A dict may add `multi_modal_data`, for whose images, clips and videos the prompt has one placeholder each.
        """
        batch: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if batch and isinstance(batch[0], Integral):
            batch = [batch]
        options = dict(tokenization_kwargs or {})
        adds_bos = options.pop("add_special_tokens", True)
        jobs, attachments = [], []
        for index, params in enumerate(self._params_for_each(len(batch), sampling_params, priority, options)):
            with _blaming(index):
                jobs.append(dataclasses.replace(_prompt_job(batch[index], params), adds_bos=adds_bos))
                attachments.append(_prompt_attachments(batch[index], mm_processor_kwargs))
        return self._complete(self._with_media(self._with_adapters(jobs, lora_request), attachments), use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Priority = None,
        chat_template: None = None,
        chat_template_content_format: str = "auto",  # Not needed: the template is probed for what it takes.
        tokenization_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list, through the checkpoint's chat template."""
        if chat_template is not None:
            raise InvalidRequestError("Give chat_template to LLM(...), which has one for all calls.", "chat_template")
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequestError(f"messages must be a non-empty list, not {reprlib.repr(messages)}.", "messages")
        histories: Sequence[Any] = messages if isinstance(messages[0], list | tuple) else [messages]
        shared = Conversation(
            messages=(),
            tools=tools or (),
            tool_choice=tool_choice,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            template_variables=chat_template_kwargs or {},
            media_options=read_options(mm_processor_kwargs),
        )
        options = {key: value for key, value in (tokenization_kwargs or {}).items() if key != "add_special_tokens"}
        jobs, attachments = [], []
        for index, params in enumerate(self._params_for_each(len(histories), sampling_params, priority, options)):
            conversation = dataclasses.replace(shared, messages=histories[index])
            jobs.append(Job([conversation], params, parses_replies=params.skip_special_tokens))
            with _blaming(index):
                attachments.append(conversation.attachments())
        return self._complete(self._with_media(self._with_adapters(jobs, lora_request), attachments), use_tqdm)

    def get_tokenizer(self) -> HfTokenizer:
        if self._hf_tokenizer is None:
            raise ConfigError("There is no tokenizer, since skip_tokenizer_init is set.")
        return self._hf_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's, with `override_generation_config` applied. They are the caller's to change."""
        values = {name: getattr(self._defaults, name) for name in _DEFAULTED_PARAMS}
        return SamplingParams(**values, max_tokens=self._defaults.max_tokens or self._default_params.max_tokens)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Later prompts find nothing of earlier ones, whose pages give way as room is needed."""
        self._num_cache_resets += 1
        return True

    def stats(self) -> dict[str, int | float]:
        """The engine's counters since it was loaded."""
        return self._engine.stats()

    def _params_for_each(
        self, num_prompts: int, given: Params, priority: Priority, tokenization: Mapping[str, Any]
    ) -> list[SamplingParams]:
        """Copies, which are checked again, since a script may have set a field."""
        if unknown := sorted(tokenization.keys() - {"truncate_prompt_tokens", "truncation_side"}):
            raise InvalidRequestError(f"tokenization_kwargs has no {unknown[0]!r}.", "tokenization_kwargs")
        copies = []
        all_params = _for_each(self._default_params if given is None else given, num_prompts, "sampling_params")
        for index, (params, own) in enumerate(
            zip(all_params, _for_each(priority, num_prompts, "priority"), strict=True)
        ):
            if not isinstance(params, SamplingParams):
                raise InvalidRequestError(f"sampling_params must be a SamplingParams, not {reprlib.repr(params)}.")
            own = (own or params.priority) if self._engine.limits.has_priorities else 0
            with _blaming(index):
                copies.append(dataclasses.replace(params, priority=own, **tokenization))
        return copies

    def _with_adapters(self, jobs: list[Job], given: Adapters) -> list[Job]:
        found: dict[str, Adapter] = {}

        def find(request: object) -> Adapter | None:
            if request is None:
                return self._default_adapter
            if not isinstance(path := getattr(request, "lora_path", None), str | os.PathLike):  # vLLM's own will do.
                raise InvalidRequestError(
                    f"lora_request must be a LoRARequest, not {reprlib.repr(request)}.", "lora_request"
                )
            try:
                if (path := os.fspath(path)) not in found:
                    found[path] = find_adapter(self._config, path)
            except (CheckpointError, ConfigError) as error:
                raise InvalidRequestError(str(error), "lora_request") from error
            return found[path]

        adapters = map(find, _for_each(given, len(jobs), "lora_request"))
        return [dataclasses.replace(job, adapter=adapter) for job, adapter in zip(jobs, adapters, strict=True)]

    def _with_media(self, jobs: list[Job], attachments: list[list[Attachment]]) -> list[Job]:
        if not any(attachments):
            return jobs
        named = [
            [dataclasses.replace(each, where=f"prompts[{index}].{each.where}") for each in own]
            for index, own in enumerate(attachments)
        ]
        loading = self._media.load(named, self._engine.limits.max_model_len)
        with ThreadPoolExecutor(1) as thread:  # In a notebook, this thread already runs an event loop.
            media = thread.submit(asyncio.run, loading).result()
        return [dataclasses.replace(job, media=[own]) for job, own in zip(jobs, media, strict=True)]

    def _complete(self, jobs: list[Job], show_progress: bool) -> list[RequestOutput]:
        # Check them all before queueing any, so that a refusal leaves nothing behind.
        groups = []
        for index, job in enumerate(jobs):
            job = dataclasses.replace(job, clamps_max_tokens=True, tenant=self._num_cache_resets or None)
            with _blaming(index):
                groups.append([_Reply(choice, index) for choice in self._builder.build(job)])
        with self._lock:
            self._run({reply.request.id: reply for replies in groups for reply in replies}, show_progress)
        return list(map(self._result, jobs, groups))

    def _result(self, job: Job, replies: list["_Reply"]) -> RequestOutput:
        (prompt,), first = job.prompts, replies[0]
        if isinstance(prompt, Conversation) and self._tokenizer is not None:
            prompt = self._tokenizer.decode(first.request.prompt)
        return RequestOutput(
            request_id=str(first.request.id),
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=list(first.request.prompt),
            prompt_logprobs=prompt_by_token(first.request.prompt, first.deltas[0].prompt_logprobs, self._tokenizer),
            outputs=[self._output(index, join_deltas(each.deltas), job.params) for index, each in enumerate(replies)],
            num_cached_tokens=first.num_cached_tokens,
        )

    def _output(self, index: int, reply: Delta, params: SamplingParams) -> CompletionOutput:
        stop_ids = set(reply.token_ids[-1:]).intersection(params.stop_token_ids or ())
        parts = reply.parts if params.detokenize else []
        return CompletionOutput(
            index=index,
            text=joined(parts, Text),
            token_ids=reply.token_ids,
            cumulative_logprob=None if reply.logprobs is None else sum(scores.logprob for scores in reply.logprobs),
            logprobs=None if reply.logprobs is None else by_token(reply.token_ids, reply.logprobs, self._tokenizer),
            finish_reason=reply.finish_reason,
            stop_reason=reply.stop_string or min(stop_ids, default=None),
            reasoning=joined(parts, Thought) or None,
            tool_calls=calls_among(parts),
        )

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
    """Gathers one request's updates."""

    def __init__(self, choice: Choice, prompt_index: int) -> None:
        self._prompt_index = prompt_index
        self.request, self._text = choice
        self.deltas: list[Delta] = []
        self.num_cached_tokens = 0

    def push(self, update: Update) -> bool:
        """Returns whether the reply is over."""
        if update.faulty_param:
            with _blaming(self._prompt_index):
                raise failure(update)
        if update.error:
            logger.warning("Request %d failed: %s", update.request_id, update.error)
        self.num_cached_tokens += update.num_cached_tokens or 0
        if self._text is None or update.error:
            delta = Delta([], update.token_ids, update.logprobs, update.finish_reason, update.prompt_logprobs)
        else:
            delta = self._text.push(update)
        self.deltas.append(delta)
        return delta.finish_reason is not None


def _engine_config(model: str, keywords: Mapping[str, Any]) -> EngineConfig:
    """As in vLLM, None leaves a setting at its default."""
    flags = {name: value for name, value in keywords.items() if value is not None and name not in _SERVER_KEYWORDS}
    if shorthands := {key: flags.pop(name) for name, key in SPECULATION_SHORTHANDS.items() if name in flags}:
        flags["speculative_config"] = flags.get("speculative_config", {}) | shorthands
    if flags.get("max_model_len") in (-1, "auto"):
        del flags["max_model_len"]
    if flags.get("allowed_local_media_path") == "":  # vLLM's default.
        del flags["allowed_local_media_path"]
    if "dtype" in flags:
        flags["dtype"] = str(flags["dtype"]).removeprefix("torch.")
    flags = settle_vllm_keywords(flags)
    known = [setting.name for setting in dataclasses.fields(EngineConfig)]
    if unknown := sorted(flags.keys() - known):
        raise ConfigError(
            f"LLM has no keyword {unknown[0]!r}; it takes {', '.join(known)}, skip_tokenizer_init, chat_template."
        )
    return EngineConfig(model, **flags)


@contextmanager
def _blaming(prompt_index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"prompts[{prompt_index}]: {error}", error.param) from None


def _for_each(given: object, num_prompts: int, name: str) -> Sequence[Any]:
    values = given if isinstance(given, Sequence) else [given] * num_prompts
    if len(values) != num_prompts:
        raise InvalidRequestError(f"Got {num_prompts} prompts but {len(values)} {name}.", name)
    return values


def _prompt_job(prompt: PromptType, params: SamplingParams) -> Job:
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    fields: Any = prompt if isinstance(prompt, Mapping) else {key: prompt}
    match fields:
        case {"prompt_token_ids": Iterable() as given, **rest} if rest.keys() <= {"prompt", *_PROMPT_OPTIONS}:
            token_ids = list(given.tolist() if hasattr(given, "tolist") else given)  # A tensor's items are tensors.
            if all(isinstance(token_id, Integral) for token_id in token_ids):
                return Job([[int(token_id) for token_id in token_ids]], params, fields.get("cache_salt"))
        case {"prompt": str(text), **rest} if rest.keys() <= _PROMPT_OPTIONS:
            return Job([text], params, fields.get("cache_salt"))
    forms = 'a string, {"prompt": string} or {"prompt_token_ids": integers}'
    raise InvalidRequestError(f"A prompt must be {forms}, not {reprlib.repr(prompt)}.", "prompt")


def _prompt_attachments(prompt: Any, processor_kwargs: Mapping[str, Any] | None) -> list[Attachment]:
    if not isinstance(prompt, Mapping) or prompt.get("multi_modal_data") is None:
        return []
    return read_data(prompt["multi_modal_data"], read_options(prompt.get("mm_processor_kwargs") or processor_kwargs))


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Defers the first Ctrl-C to the end of the block, since half a step would leave the engine unusable."""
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
