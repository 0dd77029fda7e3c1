"""The routes that need only the tokenizer: vLLM's /tokenize, /detokenize and /tokenizer_info, and count_tokens."""

import codecs
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
from aiohttp import web

from culet.errors import InvalidRequestError
from culet.server.access import API_KEY_INDEX
from culet.server.answer import send_whole
from culet.server.api.anthropic import MessagesBody
from culet.server.api.content import read_messages
from culet.server.api.fields import ConversationBody
from culet.server.body import Json, decode_body
from culet.server.intake import Reservation
from culet.server.service import Service
from culet.text.conversation import Conversation
from culet.text.interrupts import poll
from culet.text.jobs import MAX_PROMPT_TOKENS
from culet.text.media.history import has_media
from culet.text.media.placeholders import place_media
from culet.text.tokenizer import Tokenizer

_MAX_TOKENS = MAX_PROMPT_TOKENS  # Several contexts, since clients count tokens to learn how much they must cut.
_BYTES_PER_TOKEN = 160  # Its id, its text, and both as JSON.
_DECODED_TOKENS = 4096


class Tokens(NamedTuple):
    prompt: list[int] | Conversation  # A conversation with media, which is read before it is encoded.
    show: Callable[[list[int]], Json]

    async def answer(self, service: Service, request: web.Request, reservation: Reservation) -> web.StreamResponse:
        ids = self.prompt
        if isinstance(ids, Conversation):
            chat = await service.history.read(ids, request.get(API_KEY_INDEX))
            (media,) = await service.media.load(
                [await reservation.prepare(chat.attachments)], service.limits.max_model_len
            )
            ids = await reservation.prepare(
                lambda: list(place_media(service.tokenizer.encode_chat(chat, _MAX_TOKENS), media)[0])
            )
        reservation.charge(num_bytes := len(ids) * _BYTES_PER_TOKEN)
        return await send_whole(request, reservation, partial(self.show, ids), num_bytes)


class _TokenizeBody(ConversationBody, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Json] | None = None
    return_token_strs: bool = False


class _DetokenizeBody(msgspec.Struct):
    tokens: list[int]


def tokenize(service: Service, fields: Json) -> Tokens:
    body, tokenizer = decode_body(fields, _TokenizeBody, {"chat_template": ()}), service.tokenizer
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")

    def show(token_ids: list[int]) -> Json:
        return {
            "count": len(token_ids),
            "max_model_len": service.limits.max_model_len,
            "tokens": token_ids,
            "token_strs": [tokenizer.token_text(each) for each in token_ids] if body.return_token_strs else None,
        }

    if body.messages is None:
        return Tokens(tokenizer.encode_prompt(body.prompt or "", body.add_special_tokens, _MAX_TOKENS), show)
    conversation = body.conversation_of(read_messages(body.messages), body.tools, "auto")
    return Tokens(_encode_text(service, conversation), show)


def detokenize(service: Service, fields: Json) -> Tokens:
    token_ids = decode_body(fields, _DetokenizeBody, {}).tokens
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < service.vocab_size:
        raise InvalidRequestError(f"tokens must be ids from 0 to {service.vocab_size - 1}.", "tokens")
    return Tokens(token_ids, lambda ids: {"prompt": _decode(service.tokenizer, ids)})


def count_tokens(service: Service, fields: Json) -> Tokens:
    conversation = MessagesBody.decode(fields).conversation()
    return Tokens(_encode_text(service, conversation), lambda ids: {"input_tokens": len(ids)})


def tokenizer_info(tokenizer: Tokenizer) -> Json:
    """Its tokenizer_config.json, with named tokens as text, the template in use, and no paths."""
    settings = {name: value for name, value in tokenizer.settings.items() if not name.endswith(("_file", "_path"))}
    info = {"tokenizer_class": "PreTrainedTokenizerFast", **settings, **tokenizer.named_tokens}
    return info | {"chat_template": tokenizer.template_source}


def _decode(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """As `Tokenizer.decode`, without holding the GIL throughout."""
    utf8, texts = codecs.getincrementaldecoder("utf-8")(errors="replace"), []
    for start in range(0, len(token_ids), _DECODED_TOKENS):
        poll()
        texts.append(utf8.decode(b"".join(map(tokenizer.token_bytes, token_ids[start : start + _DECODED_TOKENS]))))
    return "".join([*texts, utf8.decode(b"", final=True)])


def _encode_text(service: Service, conversation: Conversation) -> list[int] | Conversation:
    return conversation if has_media(conversation) else service.tokenizer.encode_chat(conversation, _MAX_TOKENS)
