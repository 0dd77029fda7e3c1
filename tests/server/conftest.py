import json
import shutil

import pytest

from tests.server.harness import Server


@pytest.fixture(scope="session")
def smol_server(smollm2):
    with Server(smollm2, "--served-model-name", "smol", "alias", "--max-model-len", "512", "--device", "cpu") as server:
        yield server.wait_ready()
    assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def gemma_server(gemma_text_files, tmp_path_factory):
    """E4B's own tokenizer, template and defaults on a tiny random model, with one slot and the key "secret"."""
    folder = shutil.copytree(gemma_text_files, tmp_path_factory.mktemp("served") / "gemma")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {
        "hidden_size": 32,
        "intermediate_size": 64,
        "hidden_size_per_layer_input": 8,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    flags = "--served-model-name gemma --api-key secret --load-format dummy --device cpu --max-num-seqs 1"
    with Server(folder, *flags.split(), "--max-model-len", "128K") as server:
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
