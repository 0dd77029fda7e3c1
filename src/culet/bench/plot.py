"""A picture of a load on a server. This is the only module that needs matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from numpy.typing import NDArray

from culet.bench.client import Outcome
from culet.bench.summary import summarise, tpots_ms, ttfts_ms

FORMATS = frozenset(FigureCanvasBase.get_supported_filetypes()) - {"pgf"}  # That one needs TeX.

_NUM_INTERVALS = 60
_COLOUR = "#3b5bdb"


def save_plot(outcome: Outcome, title: str, path: Path) -> None:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rate, first, later = figure.subplots(1, 3, width_ratios=(3, 2, 2))

    edges_s = np.linspace(0, outcome.duration_s, _NUM_INTERVALS + 1)
    rate.stairs(np.diff(tokens_by(edges_s, outcome)) / np.diff(edges_s), edges_s, fill=True, color=_COLOUR, alpha=0.7)
    overall = summarise(outcome).completion_tokens_per_s
    rate.axhline(overall, color="black", linestyle="--", linewidth=1)
    rate.set(title=f"Completion tokens a second: {overall:,.0f} overall", xlabel="s", xlim=(0, outcome.duration_s))
    _draw_percentiles(first, "Time to the first token", ttfts_ms(outcome.replies))
    _draw_percentiles(later, "Time per later token", tpots_ms(outcome.replies))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=130)


def tokens_by(times_s: NDArray[np.floating], outcome: Outcome) -> NDArray[np.floating]:
    """The tokens that had come by each time. Only usage counts tokens, so each reply's are spread evenly over it."""
    totals = np.zeros_like(times_s)
    for reply in outcome.replies:
        totals += np.interp(times_s, (reply.first_token_s, reply.last_token_s), (0, reply.completion_tokens))
    return totals


def _draw_percentiles(axes: Axes, title: str, values_ms: list[float]) -> None:
    if values_ms:
        axes.plot(np.linspace(0, 100, len(values_ms)), sorted(values_ms), color=_COLOUR)
        title += f": median {np.median(values_ms):,.1f} ms"
    axes.set(title=title, xlabel="percentile of requests", ylabel="ms", xlim=(0, 100), ylim=(0, None))
