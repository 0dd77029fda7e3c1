"""How a run uses the machine: in one process, or in a pytest-xdist worker for each core."""

import gc
import importlib.util
import os
import tempfile

import pytest

# These go first, so that no worker is still busy with a long file when the others have finished.
_SLOWEST = ("tests/executor/", "tests/kernels/", "tests/replicas/", "tests/drafting/", "tests/cli/")
_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def pytest_configure(config):
    """Runs before torch loads. Workers and servers inherit what it sets."""
    # Threads otherwise spin while they wait, and tiny models crawl on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if _IS_WORKER:
        os.environ["OMP_NUM_THREADS"] = "1"
    else:
        builds = tempfile.TemporaryDirectory(prefix="culet-emulator-")
        config.add_cleanup(builds.cleanup)
        os.environ["CULET_TEST_BUILDS"] = builds.name
    if importlib.util.find_spec("hypothesis"):
        from hypothesis import HealthCheck, settings

        # Neither making an example nor trying it may fail for the time that it took.
        settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
        settings.load_profile("untimed")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """No workers on a GPU, since some tests need most of its memory. Elsewhere xdist counts the cores."""
    import torch

    return 0 if torch.cuda.is_available() else None


def pytest_collection_modifyitems(items):
    if _IS_WORKER:
        items.sort(key=lambda item: not item.nodeid.startswith(_SLOWEST))


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all that torch and transformers made on import.
