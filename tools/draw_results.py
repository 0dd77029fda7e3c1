"""Draws docs/speed.svg from docs/results.json.

python tools/draw_results.py
"""

import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
VARIANTS = {"bf16": "bfloat16", "fp8": "FP8", "nvfp4": "NVFP4", "fp8+mtp": "FP8, drafts", "nvfp4+mtp": "NVFP4, drafts"}
TITLES = {"stream": "One stream", "chat32": "32 streams"}
# vLLM 0.26.0 on the same workloads and kind of GPU. docs/performance.md says how it was measured.
VLLM = {
    "stream": {"bf16": 189, "fp8": 233, "nvfp4": 202, "fp8+mtp": 432},
    "chat32": {"bf16": 3522, "fp8": 4758, "nvfp4": 3499, "fp8+mtp": 7279},
}
BAR = 0.38


def main() -> None:
    results = json.loads((DOCS / "results.json").read_bytes())
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(TITLES), sharey=True)
    for panel, (workload, title) in zip(panels, TITLES.items(), strict=True):
        ours = {variant: results["figures"][variant][workload] for variant in VARIANTS}
        for name, rates, shift, colour in ("Culet", ours, -0.5, "#1b6ca8"), ("vLLM 0.26", VLLM[workload], 0.5, "#aaa"):
            rows = [list(VARIANTS).index(variant) + shift * BAR for variant in rates]
            bars = panel.barh(rows, list(rates.values()), BAR, color=colour, label=name)
            panel.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        panel.set(title=f"{title}, tok/s", xticks=[], xlim=(0, 1.15 * max(ours.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(VARIANTS)), VARIANTS.values())
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="upper right")
    figure.supxlabel(f"Gemma 4 E4B on an {results['gpu']}, with random weights and simulated acceptance", fontsize=9)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "culet"}):  # The same figures give the same file.
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
