"""`culet bench peer`: run the engine's workloads on any OpenAI-compatible server, for figures that compare."""

import argparse
import os
from pathlib import Path

from culet.bench.client import Endpoint
from culet.bench.peer import measure_peer
from culet.bench.results import Run, model_name, read_results, report_figures
from culet.bench.workloads import WORKLOAD_NAMES, select_workloads
from culet.cli.values import http_url, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", type=http_url, default="http://127.0.0.1:8000", metavar="URL", help="(default: %(default)s)")
    add("--model", required=True, metavar="NAME", help="what the server calls the model")
    add("--adapters", nargs="+", default=(), metavar="NAME", help="LoRA adapters of the server, for requests in turn")
    add("--api-key", metavar="KEY", help="the server's key (default: $OPENAI_API_KEY)")
    add("--workload", nargs="+", required=True, choices=WORKLOAD_NAMES, metavar="NAME", help="any of %(choices)s")
    add("--vocab-size", type=positive(int), default=262_144, metavar="N", help="the model's (default: Gemma 4's)")
    add("--ban-tokens", type=positive(int), nargs=2, metavar=("FIRST", "LAST"), help="keep these ids out of replies")
    add("--json", type=Path, metavar="FILE", help="merge the figures into this results file")
    add = parser.add_argument_group("recorded with the figures, since a client cannot see them").add_argument
    add("--variant", required=True, metavar="NAME", help="their key in the file, such as 26b+q4_k")
    add("--gpu", required=True, metavar="NAME", help="as nvidia-smi names it")
    add("--server", required=True, metavar="TEXT", help='its name and version, such as "vLLM 0.26.0"')
    add("--launch", required=True, metavar="TEXT", help="the command that started it")
    add("--random-weights", action="store_true", help="it has no real checkpoint")
    add("--simulated-acceptance", action="store_true", help="it draws the verdict on its drafts")


def run(args: argparse.Namespace) -> None:
    endpoint = Endpoint(args.base_url, args.model, (args.api_key or os.environ.get("OPENAI_API_KEY", "")).strip())
    origin = {"server": args.server, "launch": args.launch}
    banned_ids = range(args.ban_tokens[0], args.ban_tokens[1] + 1) if args.ban_tokens else ()
    if banned_ids:
        origin["banned_tokens"] = f"{banned_ids[0]} to {banned_ids[-1]}"
    if args.adapters:
        origin["adapters"] = " ".join(args.adapters)
    measured = Run(
        args.variant, model_name(args.model), args.gpu, args.random_weights, args.simulated_acceptance, origin
    )
    if args.json:
        read_results(args.json, args.gpu)  # Refuses a file that the figures could not join.
    print(f"{args.server}: {measured}", flush=True)
    for workload in select_workloads(args.workload):
        figures = measure_peer(endpoint, workload, args.vocab_size, banned_ids, args.adapters)
        report_figures(args.json, measured, figures)
