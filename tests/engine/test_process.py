"""The engine's side of the socket with a scripted engine, and the parent's side with a real child."""

import asyncio
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import uvloop

from culet.config.engine import EngineConfig
from culet.engine.client import EngineProcess, Inbox
from culet.engine.messages import (
    Add,
    AskStats,
    Cancel,
    Command,
    Failed,
    FrameReader,
    Ready,
    Report,
    Setup,
    Start,
    Stats,
    Stepped,
    frame,
)
from culet.engine.worker import run_worker
from culet.errors import ConfigError, EngineError
from culet.request import Request, Sampling, Update, pack_ids
from culet.scheduler.step import Limits

PATIENCE_SECONDS = 60


class CountingEngine:
    """Counts each request down from `max_tokens`, one token a step."""

    limits = Limits(max_model_len=64, max_num_seqs=4, max_step_tokens=64)
    model_config = SimpleNamespace(vocab_size=10)
    setup = Setup("Abacus", "bf16", None)

    def __init__(self):
        self.graphs_left = 3
        self.tokens_left = {}
        self.has_finished_one = threading.Event()
        self.is_closed = False

    @property
    def busy(self):
        return bool(self.tokens_left)

    @property
    def is_warm(self):
        return not self.graphs_left

    def warm_up(self, has_request):
        assert not self.busy and self.graphs_left
        self.graphs_left -= 1

    def add(self, request, siblings):
        self.tokens_left[request.id] = request.max_tokens

    def cancel(self, request_id):
        del self.tokens_left[request_id]

    def step(self):
        updates = [Update(key, [left], None, None if left > 1 else "length") for key, left in self.tokens_left.items()]
        self.tokens_left = {key: left - 1 for key, left in self.tokens_left.items() if left > 1}
        if any(update.finish_reason for update in updates):
            self.has_finished_one.set()
        return updates

    def close(self):
        self.is_closed = True


@contextmanager
def worker(load_engine):
    ours, theirs = socket.socketpair()
    ours.settimeout(PATIENCE_SECONDS)

    def reports():
        reader = FrameReader(Report)
        while data := ours.recv(4096):
            yield from reader.feed(data)

    with theirs, ThreadPoolExecutor(1) as pool, ours:
        status = pool.submit(run_worker, theirs, load_engine)
        ours.sendall(frame(Start(EngineConfig("scripted"))))
        yield SimpleNamespace(send=lambda command: ours.sendall(frame(command)), reports=reports(), status=status)


def request(request_id, max_tokens, prompt=(2, 3)):
    return Request(request_id, list(prompt), Sampling(seed=2**64 - 1), max_tokens)


def test_messages_survive_being_cut_anywhere():
    commands = [Start(EngineConfig("a")), Add(Request(1, [2], Sampling(), 3, frozenset({4}))), Cancel([1])]
    reader = FrameReader(Command)
    assert [message for byte in b"".join(map(frame, commands)) for message in reader.feed(bytes([byte]))] == commands


def test_a_packed_prompt_crosses_as_bytes():
    sent = Request(1, pack_ids([2, 262_143, 0]), Sampling(), 3)
    (received,) = FrameReader(Command).feed(frame(Add.of(sent, ((2, 7),))))
    assert (received.whole_request(), received.siblings, received.request.prompt) == (sent, ((2, 7),), [])


def test_the_engine_runs_on_while_nobody_reads():
    engine, num_steps = CountingEngine(), 20_000  # Over a megabyte, which no socket's buffer holds by default.
    with worker(lambda config: engine) as child:
        child.send(Add(request(1, num_steps)))
        assert engine.has_finished_one.wait(PATIENCE_SECONDS)
        assert next(child.reports) == Ready(engine.limits, 10, engine.setup)
        tokens = [next(child.reports).updates[0].token_ids[0] for _ in range(num_steps)]
        assert tokens == list(range(num_steps, 0, -1))
    assert (child.status.result(), engine.is_closed) == (0, True)


def test_only_a_request_interrupts_the_recording_of_a_graph():
    engine, answers = CountingEngine(), []

    def warm_up(has_request):
        engine.graphs_left = 0
        assert is_sending.wait(PATIENCE_SECONDS)
        for command in (AskStats(), Add(request(1, 1))):
            child.send(command)
            answers.append(has_request())

    engine.warm_up, engine.stats, is_sending = warm_up, dict, threading.Event()
    with worker(lambda config: engine) as child:
        is_sending.set()
        assert [type(next(child.reports)) for _ in range(3)] == [Ready, Stats, Stepped]
    assert answers == [False, True]


def test_commands_reach_a_busy_engine():
    with worker(lambda config: CountingEngine()) as child:
        child.send(Add(request(1, 10**9)))
        assert [type(next(child.reports)) for _ in range(2)] == [Ready, Stepped]
        child.send(Cancel([1]))
        child.send(Add(request(2, 1)))
        last = next(report for report in child.reports if report.updates[-1].request_id == 2)
        assert last == Stepped([Update(2, [1], finish_reason="length")])


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ConfigError("It does not fit."), "It does not fit."),
        (RuntimeError("bad luck\nand details"), "The engine failed with RuntimeError: bad luck"),
    ],
)
def test_a_failure_is_reported_in_one_line(error, reason):
    def load_engine(config):
        raise error

    with worker(load_engine) as child:
        assert next(child.reports) == Failed(reason)
    assert child.status.result() == 1


def test_a_real_child_serves_refuses_and_closes(llama_folder, monkeypatch):
    monkeypatch.setattr("culet.engine.client._STATS_PATIENCE_SECONDS", None)  # Or a slow child gives no counters.

    async def scenario():
        engine = await EngineProcess.spawn(EngineConfig(str(llama_folder), device="cpu", max_model_len=64))
        try:
            assert (await engine.wait_ready()).limits.max_model_len == 64
            inbox, updates = Inbox(), []
            engine.add([request(1, 5), request(2, 5, prompt=[10**6])], inbox)
            while sum(update.finish_reason is not None for update in updates) < 2:
                updates += await inbox.take()
            assert (await engine.stats())["generated_tokens"] == 5
        finally:
            await engine.close()
        with pytest.raises(EngineError, match="shutting down"):
            engine.add([request(3, 5)], inbox)
        return updates

    refusal, *served = asyncio.run(asyncio.wait_for(scenario(), PATIENCE_SECONDS))
    assert (refusal.request_id, refusal.finish_reason) == (2, "error")
    assert [(update.request_id, len(update.token_ids)) for update in served] == [(1, 1)] * 5


def test_a_child_that_is_slow_to_be_reaped_holds_up_nothing_and_its_requests_hear_why():
    is_asked, is_reaped = threading.Event(), threading.Event()

    def wait(timeout):
        if not timeout:
            raise subprocess.TimeoutExpired("engine", timeout)
        is_asked.set()
        assert is_reaped.wait(PATIENCE_SECONDS)
        return -signal.SIGKILL

    async def scenario():
        (ours, theirs), inbox = socket.socketpair(), Inbox()
        engine = await EngineProcess.attach(SimpleNamespace(wait=wait), ours, EngineConfig("m"))
        engine.add([request(1, 5), request(2, 5)], inbox)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        asking = asyncio.get_running_loop().run_in_executor(None, is_asked.wait, PATIENCE_SECONDS)  # And fills it.
        theirs.close()
        assert await asking
        with pytest.raises(EngineError, match="process died"):
            engine.add([request(3, 5)], inbox)
        engine.cancel([1])  # uvloop would refuse a write to the closed socket.
        is_reaped.set()
        return await inbox.take()

    (update,) = uvloop.run(scenario())
    assert update.request_id == 2 and "was killed" in update.error


def test_a_shared_prompt_is_sent_once_and_a_small_request_passes_a_large_group():
    prompts = [request(10 * index, 1, prompt=[70_000 + index] * 65_000) for index in range(4)]
    group = [first.sibling(first.id + seed, seed) for first in prompts for seed in range(3)]
    unlike = replace(group[-1], id=99, max_tokens=2)

    async def scenario():
        ours, theirs = socket.socketpair()
        engine = await EngineProcess.attach(SimpleNamespace(wait=lambda timeout: 0), ours, EngineConfig("m"))
        engine.add([*group, unlike], Inbox())
        engine.add([request(100, 1)], Inbox())
        engine.cancel([10, 11, 12, 20, 31])
        reader, commands = FrameReader(Command), []
        with theirs:
            while sum(isinstance(command, Add) for command in commands) < 5:
                commands += await asyncio.to_thread(reader.receive, theirs)
        await engine.wait_ended()
        return [(each.request.id, each.request.group, each.siblings) for each in commands if isinstance(each, Add)]

    assert uvloop.run(asyncio.wait_for(scenario(), PATIENCE_SECONDS)) == [
        (0, 0, ((1, 1), (2, 2))),
        (100, None, ()),
        (21, 0, ((22, 2),)),
        (30, 0, ((32, 2),)),
        (99, 0, ()),
    ]
