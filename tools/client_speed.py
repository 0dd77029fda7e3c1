"""Shows that `culet bench serve` is not what limits a figure, by running its client against a mock.

The mock is another process. It never waits, and writes each token to the socket as a chunk of its own, which is the
most work that a server can make for a client.

    python tools/client_speed.py
"""

import asyncio
import json
import multiprocessing
import socket
import time

import uvloop
from aiohttp import web

from culet.bench.client import Ask, Endpoint, run_load
from culet.bench.summary import summarise

NUM_REQUESTS = 2000
NUM_TOKENS = 256


def event(**fields: object) -> bytes:
    head = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 1_800_000_000, "model": "mock"}
    return f"data: {json.dumps(head | fields)}\n\n".encode()


TOKEN = event(choices=[{"index": 0, "delta": {"content": " token"}, "logprobs": None, "finish_reason": None}])
USAGE = event(choices=[], usage={"prompt_tokens": 256, "completion_tokens": NUM_TOKENS})


async def answer(request: web.Request) -> web.StreamResponse:
    await request.read()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(NUM_TOKENS):
        await response.write(TOKEN)
        await asyncio.sleep(0)  # The streams take turns, as in a server's step.
    await response.write_eof(USAGE + b"data: [DONE]\n\n")
    return response


def serve(listener: socket.socket) -> None:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=listener, print=None, access_log=None, loop=uvloop.new_event_loop())


def main() -> None:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        mock = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        mock.start()
        endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}", "mock")
        for concurrency in (32, 128):
            started_cpu_s = time.process_time()
            outcome = run_load(endpoint, [Ask("word " * 256, NUM_TOKENS)] * NUM_REQUESTS, concurrency)
            cpu_s, summary = time.process_time() - started_cpu_s, summarise(outcome)
            assert sum(reply.content.count("token") for reply in outcome.replies) == NUM_REQUESTS * NUM_TOKENS
            print(
                f"{concurrency} streams: {summary.completion_tokens_per_s:,.0f} tok/s, "
                f"with the client busy for {cpu_s / outcome.duration_s:.0%} of the time"
            )


if __name__ == "__main__":
    main()
