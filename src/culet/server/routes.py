"""The routes, and the two ways of answering a job: streamed and whole."""

import hmac
import logging
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from culet.errors import EngineError, InvalidRequestError
from culet.server.chat import ChatExchange
from culet.server.completions import CompletionsExchange
from culet.server.openai import Exchange, Json, error_body
from culet.server.page import PAGE_PATHS, add_page
from culet.server.service import Event, Service
from culet.text.reply import Delta, join_deltas
from culet.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 16 << 20
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds tokens back until its buffer fills.
}

_Dialect = Callable[[bytes, Tokenizer, str], Exchange]


class Api:
    """Answers 503 until it is given a service."""

    def __init__(self, model: str, model_names: Sequence[str], api_key: str | None) -> None:
        self.service: Service | None = None
        self._model = model
        self._model_names = model_names
        self._api_key = api_key
        self._created = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_shape_errors, self._require_key], client_max_size=_MAX_BODY_BYTES)
        add_page(app.router)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._list_models)
        for path, dialect in (("/v1/chat/completions", ChatExchange), ("/v1/completions", CompletionsExchange)):
            app.router.add_post(path, partial(self._generate, dialect))
        return app

    @web.middleware
    async def _require_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._api_key and request.path != "/health" and request.path not in PAGE_PATHS:
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            offered, expected = (text.encode(errors="surrogateescape") for text in (key, self._api_key))
            if scheme.lower() != "bearer" or not hmac.compare_digest(offered, expected):
                return _error(401, "Send the server's API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")
        return await handler(request)

    def _running_service(self) -> Service:
        if self.service is None:
            raise web.HTTPServiceUnavailable(text="The model is still loading.")
        if self.service.engine.end_reason is not None:
            raise web.HTTPServiceUnavailable(text=self.service.engine.end_reason)
        return self.service

    async def _health(self, request: web.Request) -> web.Response:
        self._running_service()
        return web.Response()

    async def _list_models(self, request: web.Request) -> web.Response:
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": "culet",
            "root": self._model,
            "max_model_len": self._running_service().limits.max_model_len,
            "meta": self._running_service().setup,
        }
        return _json({"object": "list", "data": [{"id": name, **card} for name in self._model_names]})

    async def _generate(self, dialect: _Dialect, request: web.Request) -> web.StreamResponse:
        service = self._running_service()
        exchange = dialect(await request.read(), service.tokenizer, self._model_names[0])
        if exchange.model not in self._model_names:
            message = f"The model {exchange.model[:200]!r} is not served here; ask for {self._model_names[0]!r}."
            return _error(404, message, "model", "model_not_found")
        requests = await service.prepare(exchange.job)
        num_prompt_tokens = sum(len(each.prompt) for each in requests)
        # aiohttp cancels this task when the client goes away, and closing the generator passes that on.
        async with aclosing(service.generate(requests, exchange.job.params)) as batches:
            if exchange.is_streamed:
                return await _answer_streamed(request, exchange, batches, num_prompt_tokens)
            return await _answer_whole(exchange, batches, num_prompt_tokens)


async def _answer_streamed(
    request: web.Request, exchange: Exchange, batches: AsyncGenerator[list[Event]], num_prompt_tokens: int
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    num_reply_tokens = 0
    with suppress(ConnectionError):  # A write can find the client gone before the cancellation arrives.
        await response.prepare(request)
        try:
            async for events in batches:
                num_reply_tokens += sum(len(event.delta.token_ids) for event in events)
                if chunks := exchange.chunks(events):
                    await response.write(chunks)
            ending = exchange.closing(num_prompt_tokens, num_reply_tokens)
        except EngineError as error:
            ending = exchange.failure(str(error))
        await response.write_eof(ending)
    return response


async def _answer_whole(
    exchange: Exchange, batches: AsyncGenerator[list[Event]], num_prompt_tokens: int
) -> web.Response:
    deltas: list[list[Delta]] = [[] for _ in exchange.job.prompts]
    async for events in batches:
        for index, delta in events:
            deltas[index].append(delta)
    return _json(exchange.whole([join_deltas(each) for each in deltas], num_prompt_tokens))


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except InvalidRequestError as error:
        return _error(400, str(error), error.param)
    except EngineError as error:
        return _error(500, str(error))
    except web.RequestPayloadError:
        return _error(400, "The request body does not match its Content-Encoding or Transfer-Encoding.")
    except web.HTTPError as error:
        response = _error(error.status, error.text or error.reason)
        if allowed := error.headers.get("Allow"):
            response.headers["Allow"] = allowed
        return response
    except Exception:
        _log.exception("%s %s failed.", request.method, request.path)
        return _error(500, "The server failed on this request; its log has the details.")


def _error(status: int, message: str, param: str | None = None, code: str | None = None) -> web.Response:
    return _json(error_body(status, message, param, code), status)


def _json(value: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
