"""`culet run-batch`: answer a file of requests."""

import argparse
import logging
from contextlib import aclosing
from pathlib import Path

import uvloop

from culet.batch.identity import model_identity
from culet.batch.remote import local_input, local_output
from culet.batch.runner import Runner, open_batch, wait_until_warm
from culet.checkpoint.hub import pin_revision
from culet.cli.flags import add_engine_flags, engine_config
from culet.cli.values import json_object, size
from culet.config.engine import EngineConfig
from culet.engine.logs import running_logger
from culet.errors import ConfigError
from culet.server.service import Service
from culet.text.tokenizer_files import read_given_template

logger = logging.getLogger(__name__)

# A run resumes only with the same values of these, since they change results. The rest tune speed and memory.
_DECIDING = (
    *("served_model_name", "tokenizer", "load_format", "dtype", "quantization", "kv_cache_dtype", "hf_overrides"),
    *("lora_modules", "seed", "generation_config", "override_generation_config", "structured_outputs_config"),
    *("default_chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs", "return_tokens_as_token_ids"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument_group("batch").add_argument, argparse.BooleanOptionalAction
    add("--input-file", "-i", required=True, metavar="FILE", help="a request on each line; a path or a URL to GET")
    add("--output-file", "-o", required=True, metavar="FILE", help="made or resumed; a path or a URL to PUT")
    add("--output-tmp-dir", type=Path, metavar="FOLDER", help="where results wait for their upload (default: .)")
    add("--max-inflight", type=size, metavar="N", help="replies open at once (default: twice --max-num-seqs)")
    add("--served-model-name", nargs="+", metavar="NAME", help="what the lines call the model (default: MODEL)")
    add("--chat-template", metavar="FILE", help="a Jinja file, or its text, in place of the checkpoint's template")
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON", help='such as {"enable_thinking": true}')
    add("--return-tokens-as-token-ids", action=switch, default=False, help="logprobs name tokens token_id:N")
    add("--disable-log-stats", action="store_true", help="leave the lines on load and speed out of the log")
    add("--max-logprobs", help=argparse.SUPPRESS)  # It protects a server's other clients.
    for flag in "--enable-metrics", "--enable-force-include-usage", "--enable-tokenizer-info-endpoint":
        add(flag, action=switch, help=argparse.SUPPRESS)  # vLLM's batches take them, but ours has no port or stream.
    add("--host", "--port", "--url", dest="metrics_address", help=argparse.SUPPRESS)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    config = pin_revision(engine_config(args))
    running_logger().setLevel(logging.WARNING if args.disable_log_stats else logging.NOTSET)
    if args.enable_metrics:
        logger.warning("--enable-metrics is not followed: a batch opens no port, and logs its progress.")
    try:
        uvloop.run(_run(args, config))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot write the results: {error}. Those that were written are kept.") from error


async def _run(args: argparse.Namespace, config: EngineConfig) -> None:
    names = tuple(args.served_model_name or [config.model])
    model = str(Path(config.model).resolve()) if Path(config.model).exists() else config.model
    template = args.chat_template and read_given_template(args.chat_template)
    settings = repr([model, model_identity(config), template, *(getattr(args, name) for name in _DECIDING)])
    async with (
        local_input(args.input_file, args.output_tmp_dir) as source,
        local_output(args.output_file, args.output_tmp_dir) as target,
    ):
        with open_batch(source, target, settings) as (queue, results):
            if results.num_results:
                logger.info("%s already answers %d of %d lines.", target, results.num_results, queue.num_lines)
            if results.num_results < queue.num_lines:
                service = await Service.start(config, args.chat_template, args.default_chat_template_kwargs)
                async with aclosing(service):
                    await wait_until_warm(service)
                    await Runner(service, names, args.max_inflight, args.return_tokens_as_token_ids).run(queue, results)
    logger.info("All %d lines are answered, %d of them with an error.", queue.num_lines, results.num_errors)
