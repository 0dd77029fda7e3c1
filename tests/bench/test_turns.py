import json
from dataclasses import replace

import pytest

from culet.bench import turns, workloads
from culet.bench.workloads import Load
from culet.cli.main import main

FLAGS = ["--load-format=dummy", "--device=cpu", "--max-num-seqs=2", "--max-num-batched-tokens=64"]
SIZES = ["--kv-cache-memory-bytes=8M", "--kv-offloading-size=0.02"]


def test_a_real_server_finds_each_history_where_its_workload_wants_it(small_e4b, monkeypatch, tmp_path):
    for name, value in {"_NUM_MESSAGES": 6, "_MESSAGE_TOKENS": 40, "_NUM_WARM_UPS": 1, "_NUM_TIMED": 2}.items():
        monkeypatch.setattr(turns, name, value)
    monkeypatch.setattr(turns, "_LEAST_FOUND", 0.75)  # The template takes fewer tokens for a later message.
    flags = [*FLAGS, "--max-model-len=320", f"--json={tmp_path}/results.json", *SIZES]
    assert main(["bench", "engine", str(small_e4b), "--workload", "turn", "resume", *flags]) == 0
    (figures,) = json.loads((tmp_path / "results.json").read_text())["figures"].values()
    assert all(figures[name] > 0 for name in ("turn_ms", "resume_ms", "resume_recompute_ms", "resume_loaded_mb"))


@pytest.mark.parametrize("has_tier", [True, False])
def test_chat32_moving_counts_only_while_pages_move(small_e4b, monkeypatch, capsys, has_tier):
    (workload,) = workloads.select_workloads(["chat32_moving"])
    short = replace(workload, warm_up=Load([(9, 1)], 1), load=Load([(60, 2)] * 2, 2))
    monkeypatch.setitem(workloads._BY_NAME, workload.name, [short])
    monkeypatch.setattr(workloads, "_FILLER", Load([(60, 1)] * 2, 2))
    flags = [*FLAGS, "--max-model-len=64", *SIZES[: 1 + has_tier]]
    assert main(["bench", "engine", str(small_e4b), "--workload", workload.name, *flags]) == (0 if has_tier else 1)
    printed = capsys.readouterr()
    assert float(printed.out.split()[-1]) > 0 if has_tier else "set --kv-offloading-size" in printed.err


@pytest.mark.parametrize("num_requests", [1, 40])
def test_any_workload_says_if_it_moved_pages(small_e4b, monkeypatch, capsys, num_requests):
    """Such a run is no baseline for `chat32_moving`."""
    (workload,) = workloads.select_workloads(["chat32"])
    short = replace(workload, warm_up=Load([(9, 1)], 1), load=Load([(60, 1)] * num_requests, 2))
    monkeypatch.setitem(workloads._BY_NAME, workload.name, [short])
    assert main(["bench", "engine", str(small_e4b), "--workload", "chat32", *FLAGS, "--max-model-len=64", *SIZES]) == 0
    assert ("chat32_saved_mb" in capsys.readouterr().out) == (num_requests > 1)
