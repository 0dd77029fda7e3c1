"""OpenAI's chat dialect: POST /v1/chat/completions."""

from typing import Annotated

import msgspec

from culet.errors import InvalidRequestError
from culet.request import MAX_LOGPROBS
from culet.server.body import Unsupported, decode_body
from culet.server.openai import UNSUPPORTED, Body, Exchange, Json, finite_logprob
from culet.server.service import Job
from culet.text.conversation import Conversation
from culet.text.reply import Delta
from culet.text.tokenizer import Tokenizer

_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED,
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "reasoning_effort": ("none",),
    "thinking_token_budget": (),
    "verbosity": ("medium",),
    "modalities": (["text"],),
    "audio": (),
    "documents": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "add_special_tokens": (False,),
}


class _ChatBody(Body, kw_only=True):
    messages: list[Json]
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)


class ChatExchange(Exchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, data: bytes, tokenizer: Tokenizer, default_model: str) -> None:
        body = decode_body(data, _ChatBody, _UNSUPPORTED)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = body.sampling_params(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        conversation = Conversation(
            body.messages,
            add_generation_prompt=body.add_generation_prompt,
            template_variables=body.chat_template_kwargs,
        )
        super().__init__(body, Job([conversation], params), tokenizer, default_model)
        self._has_sent_role = False

    def _whole_choice(self, index: int, reply: Delta) -> Json:
        message = {"role": "assistant", "content": reply.text}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(reply),
            "finish_reason": reply.finish_reason,
        }

    def _chunk_choice(self, index: int, delta: Delta) -> Json:
        # The role rides with the first text: benchmarks take the first chunk to be the first token.
        change = {"content": delta.text} if self._has_sent_role else {"role": "assistant", "content": delta.text}
        self._has_sent_role = True
        return {
            "index": index,
            "delta": change,
            "logprobs": self._logprobs(delta),
            "finish_reason": delta.finish_reason,
        }

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.logprobs is None:
            return None
        content = [
            self._scored(token_id, scores.logprob) | {"top_logprobs": [self._scored(*rival) for rival in scores.top]}
            for token_id, scores in zip(delta.token_ids, delta.logprobs, strict=True)
        ]
        return {"content": content}

    def _scored(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.token_text(token_id),
            "logprob": finite_logprob(logprob),
            "bytes": list(self._tokenizer.token_bytes(token_id)),
        }
