"""OpenAI's chat dialect: POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec

from culet.errors import InvalidRequestError
from culet.request import MAX_LOGPROBS
from culet.server.api.content import read_messages
from culet.server.api.exchange import new_id
from culet.server.api.fields import ConversationBody
from culet.server.api.openai import ChoicesExchange, finite_logprob, server_sent, token_id_label
from culet.server.body import Json
from culet.server.generation import Event, Generation
from culet.text.calls import ToolCall
from culet.text.interrupts import poll
from culet.text.jobs import Job
from culet.text.logprobs import prompt_by_token
from culet.text.parser import Text, Thought, calls_among, joined
from culet.text.reply import Delta
from culet.text.tokenizer import Tokenizer


class ChatBody(ConversationBody, kw_only=True):
    own_token_limit: ClassVar[str] = "max_completion_tokens"

    messages: list[Json]
    tool_choice: str | Json = "auto"
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0
    include_reasoning: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class ChatExchange(ChoicesExchange):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: Json, tokenizer: Tokenizer, default_model: str) -> None:
        body = ChatBody.decode(fields)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        params = body.params(logprobs=body.top_logprobs if body.logprobs else None)
        conversation = body.conversation_of(read_messages(body.messages), body.tools, body.tool_choice)
        self._accept(body, Job([conversation], params, body.cache_salt), tokenizer, default_model)
        self._shows_thoughts = body.include_reasoning
        self.echoes_prompt = body.return_token_ids
        self._shows_ids = body.return_token_ids and body.include_reasoning  # They would spell out the thought.
        self._label = token_id_label if body.return_tokens_as_token_ids else tokenizer.token_text
        self._has_begun = [False] * params.n
        self._num_calls = [0] * params.n

    def whole(self, generation: Generation, replies: Sequence[Delta]) -> Json:
        answer = super().whole(generation, replies)
        if scores := prompt_by_token(generation.requests[0].prompt, replies[0].prompt_logprobs, self._tokenizer):
            answer["prompt_logprobs"] = scores
        return answer | self._prompt_ids(generation)

    def chunks(self, generation: Generation, events: list[Event]) -> bytes:
        events = [each for event in events for each in _finish_apart(event)]
        if self._has_begun[0] or (len(self._has_begun) == 1 and not self.echoes_prompt):
            return super().chunks(generation, events)
        # OpenAI's client lists choices as they first appear, so all are opened in order, whichever has text first.
        self._has_begun = [True] * len(self._has_begun)
        opening = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        envelope = self._chunk_envelope(generation)
        chunks = [{**envelope, "choices": [{"index": index, **opening}]} for index in range(len(self._has_begun))]
        chunks[0] |= self._prompt_ids(generation)
        return b"".join(map(server_sent, chunks)) + super().chunks(generation, events)

    def _prompt_ids(self, generation: Generation) -> Json:
        return {"prompt_token_ids": list(generation.requests[0].prompt)} if self.echoes_prompt else {}

    def _whole_choice(self, generation: Generation, index: int, reply: Delta) -> Json:
        message = {"role": "assistant", "content": None, **self._fields(index, reply)}
        return self._choice(index, reply) | {"message": message}

    def _chunk_choice(self, generation: Generation, index: int, delta: Delta) -> Json | None:
        match delta.parts:
            case [Text(text)]:  # Nearly every chunk.
                change: Json = {"content": text}
            case []:
                change = {"content": ""} if not self._num_calls[index] else {}
                if not (delta.logprobs or delta.finish_reason or self._shows_ids):
                    return None
            case _:
                change = self._fields(index, delta)
        # The role is sent with the first text, since benchmarks take the first chunk to be the first token.
        if not self._has_begun[index]:
            self._has_begun[index] = True
            change["role"] = "assistant"
        choice = self._choice(index, delta)
        choice["delta"] = change
        return choice

    def _fields(self, index: int, delta: Delta) -> Json:
        text, thought, calls = delta.text, joined(delta.parts, Thought), calls_among(delta.parts)
        fields: Json = {"content": text} if text or not (thought or calls) else {}
        if thought and self._shows_thoughts:
            fields["reasoning"] = fields["reasoning_content"] = thought  # Clients read one or the other.
        if calls:
            fields["tool_calls"] = [self._call(self._num_calls[index] + nth, call) for nth, call in enumerate(calls)]
            self._num_calls[index] += len(calls)
        return fields

    def _call(self, call_index: int, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.arguments_json}
        place = {"index": call_index} if self.is_streamed else {}
        return {**place, "id": new_id("call_"), "type": "function", "function": function}

    def _choice(self, index: int, delta: Delta) -> Json:
        reason = "tool_calls" if delta.finish_reason == "stop" and self._num_calls[index] else delta.finish_reason
        choice: Json = {"index": index, "logprobs": self._logprobs(delta), "finish_reason": reason}
        if self.echoes_prompt:
            choice["token_ids"] = delta.token_ids if self._shows_ids else None
        return choice

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.logprobs is None:
            return None
        content = [
            self._scored(token_id, scores.logprob) | {"top_logprobs": [self._scored(*each) for each in scores.top]}
            for token_id, scores in zip(delta.token_ids, delta.logprobs, strict=True)
        ]
        return {"content": content}

    def _scored(self, token_id: int, logprob: float) -> Json:
        poll()
        return {
            "token": self._label(token_id),
            "logprob": finite_logprob(logprob),
            "bytes": list(self._tokenizer.token_bytes(token_id)),
        }


def _finish_apart(event: Event) -> list[Event]:
    """OpenAI's stream helper never reports a call as done if its chunk also has the finish reason."""
    index, delta = event
    if not (delta.finish_reason and calls_among(delta.parts)):
        return [event]
    return [Event(index, delta._replace(finish_reason=None)), Event(index, Delta([], [], None, delta.finish_reason))]
