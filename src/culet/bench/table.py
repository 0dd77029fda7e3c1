"""The summary of a load on a server, for the terminal."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from culet.bench.summary import PERCENTILES, Summary

_MAX_ERRORS_SHOWN = 5


def tabulate(summary: Summary) -> Group:
    counts = _table(f"In {summary.duration_s:,.1f} s", "count", "per second")
    counts.add_row("Requests", f"{summary.requests:,}", f"{summary.requests_per_s:,.2f}")
    counts.add_row("Prompt tokens", f"{summary.prompt_tokens:,}", f"{summary.prompt_tokens_per_s:,.1f}")
    counts.add_row(
        "Completion tokens", f"{summary.completion_tokens:,}", f"{summary.completion_tokens_per_s:,.1f}", style="bold"
    )
    counts.add_row("Errors", f"{summary.errors:,}", style="red" if summary.errors else None)

    times = _table("Milliseconds", "mean", *PERCENTILES)
    for name, spread in (
        ("To the first token", summary.ttft_ms),
        ("Per later token", summary.tpot_ms),
        ("Whole reply", summary.latency_ms),
    ):
        times.add_row(name, *(f"{value:,.2f}" for value in spread.values()))

    shown = list(summary.error_messages.items())[:_MAX_ERRORS_SHOWN]
    return Group(counts, times, *(Text(f"{count:>6} x {message}", "red") for message, count in shown))


def _table(title: str, *columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(title)
    for column in columns:
        table.add_column(column, justify="right")
    return table
