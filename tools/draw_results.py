"""Writes docs/speed.svg, and the tables of docs/performance.md and the README, from the results files.

python tools/draw_results.py

A table goes between `<!-- table: NAME -->` and `<!-- end -->`, and gains a row when its variant has been measured.
"""

import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from culet.bench.results import run_behind

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/performance.md")
CHART = "docs/speed.svg"

MODELS = {"e2b": "E2B", "12b": "12B", "26b": "26B-A4B", "31b": "31B", "llama-3.2-3b-instruct": "Llama 3.2 3B"}
WORDS = MODELS | {
    "bf16": "bfloat16",
    "fp8": "FP8",
    "nvfp4": "NVFP4",
    "w4a16": "QAT W4A16",
    "q4_k": "GGUF Q4_K_M",
    **{name: f"GGUF {name.upper()}" for name in ("iq4_xs", "iq4_nl", "mxfp4", "q3_k", "q2_k", "iq3_s", "iq3_xxs")},
    "awq": "AWQ",
    "gptq": "GPTQ",
    "gptq8": "GPTQ, 8 bits",
    "kv8": "FP8 cache",
    "mtp": "drafts",
    "dflash": "DFlash drafts",
    "code": "on code",
    "lora": "LoRA",
}
# Not measured: what `culet plan --gpu H100` computes for one stream, in tok/s.
CEILINGS = {"bf16": 389, "fp8": 708, "nvfp4": 1105, "w4a16": 1150, "q4_k": 1105, "e2b+fp8": 1440, "12b+fp8": 281}
CEILINGS |= {"26b+fp8+kv8": 872, "26b+nvfp4": 1340, "26b+q4_k": 1279, "31b+nvfp4": 187, "31b+q4_k": 176}
CEILINGS |= {"26b+awq": 1367, "26b+gptq": 1395, "26b+gptq8": 851, "llama-3.2-3b-instruct+bf16": 555}
HEADLINES = (
    *("26b+q4_k", "26b+nvfp4", "31b+q4_k", "31b+nvfp4", "31b+nvfp4+mtp", "31b+nvfp4+dflash+code"),
    *("nvfp4", "nvfp4+mtp+code", "fp8"),
)
CHARTED = ("26b+q4_k", "31b+q4_k", "nvfp4", "nvfp4+mtp", "fp8", "fp8+mtp")
TITLES = {"stream": "One stream", "chat32": "32 streams"}
OTHER_FIGURES = (
    *("chat32_moving", "chat128", "long", "agent", "agent_steady", "prefill256_ms", "prefill8192_ms"),
    *("prefill32768_ms", "http_chat32", "http_json32", "batch_chat128", "turn_ms", "resume_ms", "resume_recompute_ms"),
    *("image_ttft_ms", "video_ttft_ms", "video_decode_ms", "start_cold_s", "start_warm_s"),
)
SERVED_FIGURES = ("stream", "chat32", "chat32_ttft_ms", "chat128", "prefill256_ms", "prefill8192_ms")
TRANSCRIBED = "† In process, like Culet's, but typed in from notes without the raw output. Other peers' are over HTTP."
BAR = 0.38

Results = dict[str, Any]


class Figures:
    """Culet's, beside the best peer's."""

    def __init__(self, root: Path) -> None:
        def read(pattern: str) -> dict[str, Results]:
            return {path.name: json.loads(path.read_bytes()) for path in sorted((root / "docs").glob(pattern))}

        (self.ours,), self._imitated = read("results.json").values(), read("results-*.json")
        self._peers = read("peers/*.json")
        self._servers = read("served.json") | self._peers  # The first is `culet bench peer` on Culet itself.
        for name, server in self._servers.items():
            if server["gpu"] != self.ours["gpu"]:
                raise SystemExit(f"{name} is for {server['gpu']}, which does not compare with {self.ours['gpu']}.")
        self._variants = sorted(self.ours["figures"], key=_order)

    def best_peer(self, variant: str, name: str) -> tuple[float, dict[str, Any]] | None:
        """Its figure, and the run behind it."""
        found = [
            (value, run_behind(peer, variant, name))
            for peer in self._peers.values()
            if (value := _value(peer, variant, name)) is not None
        ]
        best = min if name.endswith(("_ms", "_s")) else max
        return best(found, key=lambda pair: pair[0], default=None)

    def headlines(self) -> str:
        rows = [[label(each), *(cell for name in TITLES for cell in self._pair(each, name, 0))] for each in HEADLINES]
        return _table(["Weights", *(cell for title in TITLES.values() for cell in (title, "Peer"))], rows)

    def decode(self) -> str:
        rows = [
            [
                *(label(variant), f"`{variant}`", *self._pair(variant, "stream"), _number(CEILINGS.get(variant))),
                *(*self._pair(variant, "chat32"), _commits(self.ours, variant, TITLES)),
            ]
            for variant in self._variants
            if self.ours["figures"][variant].keys() & TITLES
        ]
        return _table(["Variant", "Key", "`stream`", "Peer", "Ceiling", "`chat32`", "Peer", "Commit"], rows, 2)

    def others(self) -> str:
        rows = [
            [label(variant), f"`{name}`", *self._pair(variant, name), _commits(self.ours, variant, [name])]
            for variant in self._variants
            for name in OTHER_FIGURES
            if name in self.ours["figures"][variant]
        ]
        return _table(["Variant", "Figure", "Culet", "Peer", "Commit"], rows, 2)

    def imitated(self) -> str:
        rows = [
            [
                *(f"[{each['gpu']}]({file})", label(variant), *(_number(figures.get(name)) for name in TITLES)),
                _commits(each, variant, TITLES),
            ]
            for file, each in self._imitated.items()
            for variant, figures in each["figures"].items()
            if "stream" in figures
        ]
        return _table(["Code paths", "Variant", "`stream`", "`chat32`", "Commit"], rows, 2)

    def served(self) -> str:
        """What `culet bench peer` measured."""
        rows: dict[tuple[str, str], dict[str, float]] = {}
        for each in self._servers.values():
            for variant, figures in each["figures"].items():
                for name, value in figures.items():
                    if "transcribed" not in (run := run_behind(each, variant, name)):
                        rows.setdefault((variant, run["server"]), {})[name] = value
        cells = [
            [label(variant), server, *(_number(figures.get(name)) for name in SERVED_FIGURES)]
            for (variant, server), figures in sorted(rows.items(), key=lambda row: _order(row[0][0]))
        ]
        return _table(["Variant", "Server", *(f"`{name}`" for name in SERVED_FIGURES)], cells, 2)

    def _pair(self, variant: str, name: str, digits: int | None = None) -> tuple[str, str]:
        ours = _number(_value(self.ours, variant, name), digits)
        if not ours or not (peer := self.best_peer(variant, name)):
            return ours, ""
        value, run = peer
        return ours, f"{run['server']}: {_number(value, digits)}{'†' * ('transcribed' in run)}"


def label(variant: str) -> str:
    words = variant.split("+")
    return ", ".join([*(["E4B"] if words[0] not in MODELS else []), *(WORDS.get(word, word) for word in words)])


def _order(variant: str) -> tuple[bool, list[int]]:
    words = variant.split("+")
    return words[0] in MODELS, [[*WORDS, word].index(word) for word in words]


def _value(results: Results, variant: str, name: str) -> float | None:
    return results["figures"].get(variant, {}).get(name)


def _number(value: float | None, digits: int | None = None) -> str:
    return "" if value is None else f"{value:,}" if digits is None else f"{value:,.{digits}f}"


def _commits(results: Results, variant: str, names: Iterable[str]) -> str:
    runs = filter(None, (run_behind(results, variant, name) for name in names))
    return ", ".join(dict.fromkeys(run["commit"] or "unknown" for run in runs))


def _table(heading: list[str], rows: list[list[str]], num_left: int = 1) -> str:
    """A column whose peers' figures are all from one server takes that server's name."""
    for index in (index for index, title in enumerate(heading) if title == "Peer"):
        if len(servers := {row[index].rpartition(": ")[0] for row in rows if row[index]}) == 1:
            (heading[index],) = servers
            for row in rows:
                row[index] = row[index].rpartition(": ")[2]
    rule = ["---" if index < num_left else "---:" for index in range(len(heading))]
    table = "".join(f"| {' | '.join(row)} |\n" for row in (heading, rule, *rows)).replace("  ", " ")
    return table + f"\n{TRANSCRIBED}\n" * ("†" in table)


def with_tables(page: str, figures: Figures) -> str:
    return re.sub(
        r"(?s)(<!-- table: (\w+) -->\n).*?(?=<!-- end -->)",
        lambda found: f"{found[1]}{getattr(figures, found[2])()}\n",
        page,
    )


def chart(figures: Figures) -> str:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(TITLES), sharey=True)
    for panel, (name, title) in zip(panels, TITLES.items(), strict=True):
        series: dict[str, dict[float, float]] = {"Culet": {}}  # By the place of each bar.
        for row, variant in enumerate(CHARTED):
            series["Culet"][row - BAR / 2] = figures.ours["figures"][variant][name]
            if peer := figures.best_peer(variant, name):
                series.setdefault(peer[1]["server"], {})[row + BAR / 2] = peer[0]
        for server, rates in series.items():
            colour = "#1b6ca8" if server == "Culet" else "#aaa" if server.startswith("vLLM") else "#d9b38c"
            bars = panel.barh(list(rates), list(rates.values()), BAR, color=colour, label=server)
            panel.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        longest = max(max(rates.values()) for rates in series.values())
        panel.set(title=f"{title}, tok/s", xticks=[], xlim=(0, 1.15 * longest))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(CHARTED)), list(map(label, CHARTED)))
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="upper right")
    figure.supxlabel(f"Gemma 4 on an {figures.ours['gpu']}, with random weights and simulated acceptance", fontsize=9)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "culet"}):  # The same figures give the same file.
        figure.savefig(file := io.StringIO(), format="svg", metadata={"Date": None})
    return file.getvalue()


def main() -> None:
    figures = Figures(ROOT)
    for path in map(ROOT.joinpath, PAGES):
        path.write_text(with_tables(path.read_text("utf-8"), figures), "utf-8")
    (ROOT / CHART).write_text(chart(figures), "utf-8")


if __name__ == "__main__":
    main()
