"""The routes that need only the tokenizer: vLLM's /tokenize and /detokenize, and Anthropic's count_tokens."""

import msgspec

from culet.errors import InvalidRequestError
from culet.server.anthropic_request import MessagesBody
from culet.server.body import Json, decode_body
from culet.server.service import Service
from culet.text.conversation import Conversation

_MAX_TOKENS = 1 << 20  # Several contexts, since clients count tokens to learn how much they must cut.


class _TokenizeBody(msgspec.Struct):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Json] | None = None
    tools: list[Json] = msgspec.field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    return_token_strs: bool = False


class _DetokenizeBody(msgspec.Struct):
    tokens: list[int]


def tokenize(service: Service, fields: Json) -> Json:
    body, tokenizer = decode_body(fields, _TokenizeBody, {"chat_template": ()}), service.tokenizer
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    if body.messages is None:
        token_ids = tokenizer.encode_prompt(body.prompt or "", body.add_special_tokens, _MAX_TOKENS)
    else:
        conversation = Conversation(
            body.messages,
            body.tools,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            template_variables=body.chat_template_kwargs,
        )
        token_ids = tokenizer.encode_chat(conversation, _MAX_TOKENS)
    return {
        "count": len(token_ids),
        "max_model_len": service.limits.max_model_len,
        "tokens": token_ids,
        "token_strs": list(map(tokenizer.token_text, token_ids)) if body.return_token_strs else None,
    }


def detokenize(service: Service, fields: Json) -> Json:
    token_ids = decode_body(fields, _DetokenizeBody, {}).tokens
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < service.vocab_size:
        raise InvalidRequestError(f"tokens must be ids from 0 to {service.vocab_size - 1}.", "tokens")
    return {"prompt": service.tokenizer.decode(token_ids)}


def count_tokens(service: Service, fields: Json) -> Json:
    return {"input_tokens": len(service.tokenizer.encode_chat(MessagesBody.decode(fields).conversation(), _MAX_TOKENS))}
