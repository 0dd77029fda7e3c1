"""`culet bench`: measure the engine on fixed workloads."""

import argparse
import random
from contextlib import closing
from pathlib import Path

from culet.bench.results import Run, merge_results, model_name, read_results, source_commit, variant_name
from culet.bench.workloads import WORKLOAD_NAMES, select_workloads
from culet.cli.flags import add_engine_flags, engine_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets = parser.add_subparsers(dest="target", required=True)
    engine = targets.add_parser("engine", help="time the engine on random token ids, without HTTP or a tokenizer")
    engine.add_argument(
        "--workload",
        nargs="+",
        action="extend",
        required=True,
        choices=WORKLOAD_NAMES,
        metavar="NAME",
        help="any of %(choices)s",
    )
    engine.add_argument("--json", type=Path, metavar="FILE", help="merge the figures into this results file")
    engine.add_argument("--variant", metavar="NAME", help="their key in the file (default: model and weight format)")
    engine.add_argument("--commit", help="the commit to record (default: that of the source checkout)")
    add_engine_flags(engine)


def run(args: argparse.Namespace) -> int:
    from culet.engine.engine import Engine  # Brings in torch, which `--help` should not wait for.

    config, workloads = engine_config(args), select_workloads(args.workload)
    with closing(Engine(config)) as engine:
        method = engine.speculation.method if engine.speculation else None
        measured = Run(
            variant=args.variant or variant_name(config.model, engine.model_config, engine.weight_format, method),
            model=model_name(config.model),
            gpu=engine.device_name,
            commit=args.commit or source_commit(),
            random_weights=config.load_format == "dummy",
            simulated_acceptance=bool(engine.speculation and engine.speculation.synthetic_acceptance_rates),
        )
        # Refuse now what would otherwise fail after minutes of measuring.
        for workload in workloads:
            workload.check_fits(engine.limits.max_model_len)
        if args.json:
            read_results(args.json, measured.gpu)

        caveats = ", with random weights" * measured.random_weights
        caveats += " and simulated draft acceptance" * measured.simulated_acceptance
        print(f"{measured.variant} on {measured.gpu}{caveats}")
        rng = random.Random(config.seed)
        for workload in workloads:
            earlier = engine.acceptance
            figures = workload.measure(engine, engine.model_config.vocab_size, rng)
            for position, rate in enumerate(engine.acceptance.rates_since(earlier), start=1):
                figures[f"{workload.name}_acceptance_{position}"] = round(rate, 3)
            for name, value in figures.items():
                print(f"  {name:<24}{value:>10,}", flush=True)
            if args.json:
                merge_results(args.json, measured, figures)
    return 0
