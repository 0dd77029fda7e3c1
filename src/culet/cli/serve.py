"""`culet serve`: the HTTP server."""

import argparse

from culet.cli.flags import add_engine_flags, engine_config
from culet.server.run import ServerConfig, run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes any free port (default: %(default)s)")
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model (default: MODEL)")
    add("--api-key", metavar="KEY", help="require this bearer token on every route but /health")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    model_names = tuple(args.served_model_name or [args.model])
    run_server(engine_config(args), ServerConfig(args.host, args.port, model_names, args.api_key))


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
