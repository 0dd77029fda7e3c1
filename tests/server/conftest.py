import pytest

from tests.server.harness import Server
from tests.server.scripted import ScriptedServer


@pytest.fixture(scope="session")
def smol_server(smollm2):
    with Server(smollm2, "--served-model-name", "smol", "alias", "--max-model-len", "512", "--device", "cpu") as server:
        yield server.wait_ready()
    assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def gemma_server(small_e4b):
    """A tiny random model with one slot and the key "secret"."""
    flags = "--served-model-name gemma --api-key secret --load-format dummy --device cpu --max-num-seqs 1"
    with Server(small_e4b, *flags.split(), "--max-model-len", "128K") as server:
        yield server.wait_ready()
    assert "Traceback" not in server.log


@pytest.fixture
def smol(smol_server):
    with smol_server.client() as client:
        yield client


@pytest.fixture
def gemma(gemma_server):
    with gemma_server.client("secret") as client:
        yield client


@pytest.fixture(scope="session")
def scripted_server(gemma_tokenizer):
    with ScriptedServer(gemma_tokenizer) as server:
        yield server


@pytest.fixture
def scripted(scripted_server):
    scripted_server.engine.reset()
    return scripted_server
