import pytest

from culet.config.engine import EngineConfig
from culet.engine.engine import Engine
from culet.errors import EngineError, InvalidRequestError
from culet.request import Request, Sampling
from tests.engine.simulated_executor import SimulatedExecutor
from tests.scheduler.simulation import expected_reply

REQUEST = Request(0, [1, 2, 3], Sampling(), max_tokens=3)


@pytest.fixture
def executor(monkeypatch):
    return SimulatedExecutor().install(monkeypatch)


@pytest.fixture
def engine(executor):
    return Engine(EngineConfig("simulated"))


def drain(engine):
    token_ids = []
    while engine.busy:
        token_ids += [token_id for update in engine.step() for token_id in update.token_ids]
    return token_ids


def test_each_step_is_launched_before_the_last_is_collected(engine, executor):
    engine.add(REQUEST)
    assert drain(engine) == expected_reply(REQUEST)[0]
    assert executor.calls == ["launch", "launch", "collect", "launch", "collect", "collect"]
    counters = {"prompt_tokens": 3, "generated_tokens": 3, "kv_cache_usage": 0, "drafted_tokens": 0, "ranks": 1}
    assert counters.items() <= engine.stats().items()


def test_an_idle_engine_does_nothing(engine, executor):
    engine.cancel(7)
    assert engine.step() == executor.calls == []


def test_a_refused_request_is_not_queued(engine):
    with pytest.raises(InvalidRequestError, match="prompt is too long: 2000 tokens > 1024 maximum"):
        engine.add(Request(0, [1] * 2000, Sampling(), 1))
    assert not engine.busy


def test_a_cancelled_id_can_be_used_again_at_once(engine):
    engine.add(Request(REQUEST.id, [9], Sampling(), 100))
    engine.step()
    engine.cancel(REQUEST.id)
    engine.add(REQUEST)
    assert drain(engine) == expected_reply(REQUEST)[0]


def test_a_failed_step_is_not_followed_by_another(engine, executor):
    executor.launch = lambda *_: 1 / 0
    engine.add(REQUEST)
    with pytest.raises(ZeroDivisionError):
        engine.step()
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        engine.step()


def test_closing_is_final_and_may_be_repeated(engine, executor):
    engine.close()
    engine.close()
    assert executor.calls == ["close"]
    with pytest.raises(EngineError, match="closed"):
        engine.add(REQUEST)
