"""The tools that take the published figures and put them in the manual."""

import argparse
import json
import lzma
import re
import shutil
from pathlib import Path

import pytest

from culet.bench.results import CODE_RATES, Run, merge_results
from culet.cli import bench
from culet.cli.flags import engine_config
from tools import draw_results, measure

ROOT = draw_results.ROOT
STALE = "run python tools/draw_results.py"


@pytest.mark.parametrize("name", draw_results.PAGES)
def test_the_tables_are_current(name):
    page = (ROOT / name).read_text("utf-8")
    assert "<!-- table: " in page and draw_results.with_tables(page, draw_results.Figures(ROOT)) == page, STALE


def test_the_chart_is_current():
    """Its texts hold every figure. Its paths vary with matplotlib's version."""
    charts = draw_results.chart(draw_results.Figures(ROOT)), (ROOT / draw_results.CHART).read_text("utf-8")
    drawn, kept = (re.findall(r">([^<]+)</text>", each) for each in charts)
    assert drawn and drawn == kept, STALE


def test_a_new_figure_shows_with_its_own_commit_and_the_best_peer(tmp_path):
    docs = tmp_path / "docs"
    for file, origin, figures in [
        ("results.json", {"commit": "old"}, {"stream": 1.5, "chat32": 2000, "prefill256_ms": 3, "long": 6}),
        ("results.json", {"commit": "new"}, {"chat32": 4000}),
        ("peers/a.json", {"server": "A", "transcribed": "yes"}, {"stream": 5, "prefill256_ms": 9, "long": 7}),
        ("peers/b.json", {"server": "B"}, {"stream": 4, "prefill256_ms": 8}),
    ]:
        merge_results(docs / file, Run("31b+exl3", "m", "H100", True, False, origin), figures)
    figures = draw_results.Figures(tmp_path)
    heading, _, row, _, footnote = figures.decode().splitlines()
    assert "| `stream` | A |" in heading and "raw output" in footnote
    assert row == "| 31B, exl3 | `31b+exl3` | 1.5 | 5† | | 4,000 | | old, new |"
    assert figures.others().splitlines()[2:4] == [
        "| 31B, exl3 | `long` | 6 | A: 7† | old |",
        "| 31B, exl3 | `prefill256_ms` | 3 | B: 8 | old |",
    ]


def test_servers_stand_side_by_side_and_culet_is_not_its_own_peer(tmp_path):
    for file, origin, figures in [
        ("results.json", {"commit": "c"}, {"stream": 9}),
        ("served.json", {"server": "Culet c"}, {"stream": 8}),
        ("peers/a.json", {"server": "A", "launch": "one"}, {"stream": 4}),
        ("peers/a.json", {"server": "A", "launch": "many"}, {"chat32": 30}),
        ("peers/b.json", {"server": "A", "transcribed": "yes"}, {"stream": 5}),
    ]:
        merge_results(tmp_path / "docs" / file, Run("31b+exl3", "m", "H100", True, False, origin), figures)
    figures = draw_results.Figures(tmp_path)
    assert figures.served().splitlines()[2:] == [
        "| 31B, exl3 | Culet c | 8 | | | | | |",
        "| 31B, exl3 | A | 4 | 30 | | | | |",
    ]
    assert figures.decode().splitlines()[2] == "| 31B, exl3 | `31b+exl3` | 9 | 5† | | | | c |"


@pytest.fixture
def run_measure(tmp_path, monkeypatch):
    """Gives the exit status, and the parsed commands by variant. The variant `bf16` fails."""
    (configs := tmp_path / "configs" / "tokenizer").mkdir(parents=True)
    (configs / "tokenizer.json.xz").write_bytes(lzma.compress(b"{}"))
    shutil.copytree(ROOT / "tools" / "dflash-31b", configs.parent / "gemma-4-E4B-it")
    bench.add_arguments(parser := argparse.ArgumentParser())

    def run(*words):
        seen = {}

        def call(command):
            args = parser.parse_args(command[4:])
            assert args.variant not in seen
            assert not args.model.endswith("E4B-it") or Path(args.model, "tokenizer.json").read_text() == "{}"
            seen[args.variant] = args
            return args.variant == "bf16"

        monkeypatch.setattr(measure.subprocess, "call", call)
        return measure.main([str(configs.parent), "--json", str(tmp_path / "r.json"), "--commit", "c", *words]), seen

    return run


def test_every_key_has_a_valid_command_and_only_its_words_draft(run_measure):
    status, seen = run_measure()
    assert status == 1 and list(seen) == list(measure.ROWS)
    published = json.loads((ROOT / "docs" / "results.json").read_bytes())["figures"]
    assert published.keys() == seen.keys()
    assert not [(key, name) for key, names in measure.select([]).items() for name in set(names) - set(published[key])]
    for key, args in seen.items():
        config = engine_config(args)
        assert config.load_format == "dummy"
        assert bool(config.speculation) == (config.draft != "none") == ("mtp" in key or "dflash" in key)
    code, chat = (engine_config(seen[key]).speculation for key in ("31b+nvfp4+dflash+code", "31b+nvfp4+mtp"))
    assert code.adapts and code.synthetic_acceptance_rates == CODE_RATES and code.method == "dflash"
    assert chat.num_speculative_tokens == 3 and chat.model.endswith("gemma-4-31B-it-assistant")


def test_a_resumed_run_takes_only_what_this_commit_lacks(run_measure, tmp_path):
    for commit, key, name in ("c", "fp8", "stream"), ("b", "fp8", "long"), ("c", "q4_k", "stream"):
        merge_results(tmp_path / "r.json", Run(key, "m", "H100", True, False, {"commit": commit}), {name: 1})
    status, seen = run_measure("fp8:stream,long", "q4_k", "fp8:video_ttft_ms", "--missing", "--", "--enforce-eager")
    assert status == 0 and list(seen) == ["fp8"]
    assert seen["fp8"].workload == ["long", "video"] and seen["fp8"].enforce_eager
    with pytest.raises(SystemExit, match="has the word 'fp9'"):
        run_measure("fp8", "fp9")


@pytest.mark.parametrize("word", measure.DECLARED)
def test_a_declared_format_gets_a_copy_of_the_models_folder(tmp_path, word):
    (model := tmp_path / "configs" / "gemma-4-31B-it").mkdir(parents=True)
    (model / "config.json").write_text('{"a": 1}')
    (model / "tokenizer.json").write_text("{}")
    measure.link_models(model.parent, tmp_path)
    copy = Path(measure.engine_line(f"31b+{word}", tmp_path)[0])
    assert json.loads((copy / "config.json").read_text()) == {"a": 1, "quantization_config": measure.DECLARED[word]}
    assert (copy / "tokenizer.json").read_text() == "{}" and (model / "config.json").read_text() == '{"a": 1}'
