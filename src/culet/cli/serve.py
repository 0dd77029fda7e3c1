"""`culet serve`: the HTTP server."""

import argparse
import logging
import os

from culet.cli.flags import add_engine_flags, engine_config
from culet.cli.parser import json_object, json_value
from culet.engine.logs import running_logger
from culet.server.config import ServerConfig
from culet.server.run import run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes any free port (default: %(default)s)")
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model (default: MODEL)")
    add("--api-key", nargs="+", metavar="KEY", help="require one of these keys of clients (default: $VLLM_API_KEY)")
    add("--chat-template", metavar="FILE", help="a Jinja file, or its text, in place of the checkpoint's template")
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON", help='such as {"enable_thinking": true}')
    for what in ("origins", "methods", "headers"):
        add(f"--allowed-{what}", type=_names, default=("*",), metavar="JSON", help='for CORS (default: ["*"])')
    add("--allow-credentials", action=argparse.BooleanOptionalAction, default=False, help="for CORS")
    add("--disable-log-stats", action="store_true", help="leave the lines on load and speed out of the log")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    config = engine_config(args)
    running_logger().setLevel(logging.WARNING if args.disable_log_stats else logging.NOTSET)
    server = ServerConfig(
        host=args.host,
        port=args.port,
        model_names=tuple(args.served_model_name or [config.model]),
        api_keys=tuple(filter(None, args.api_key or [os.environ.get("VLLM_API_KEY")])),
        allowed_origins=args.allowed_origins,
        allowed_methods=args.allowed_methods,
        allowed_headers=args.allowed_headers,
        allow_credentials=args.allow_credentials,
        chat_template=args.chat_template,
        default_chat_template_kwargs=args.default_chat_template_kwargs or {},
    )
    run_server(config, server)


def _names(text: str) -> tuple[str, ...]:
    names = json_value(text)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise argparse.ArgumentTypeError(f'{text!r} is not a JSON list of strings, such as ["*"]')
    return tuple(names)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
