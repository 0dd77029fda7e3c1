"""A checkpoint's chat template, run in a sandbox with the settings that its authors wrote it for."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes

from culet.errors import CheckpointError, ConfigError, InvalidRequestError
from culet.text.conversation import Message
from culet.text.sandbox import Sandbox, render_bounded
from culet.text.tools import Tool


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` holds the variables that spell special tokens, such as `bos_token`."""
        environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_format_now)
        try:
            self._template = environment.load(_break_finished_scans(environment.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"The chat template is broken at line {error.lineno}: {error}") from error
        except (RecursionError, SyntaxError) as error:  # From Python, which compiles what Jinja makes of it.
            raise CheckpointError(f"The chat template cannot be compiled: {error}") from error
        self._named_tokens = dict(named_tokens)
        self.reads_parts = self._renders_parts_as_text()

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        if taken := variables.keys() & {"messages", "tools", "add_generation_prompt", *self._named_tokens}:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        try:
            return render_bounded(self._template, {**variables, **self._named_tokens, **given})
        except Exception as error:  # The template is the checkpoint's program, and may fail in any way.
            raise InvalidRequestError(f"The chat template refused the messages: {error}", "messages") from error

    def _renders_parts_as_text(self) -> bool:
        """Some templates walk a list of content parts. The others fail on one, or print its repr."""
        try:
            from_parts, from_string = (
                self.render([{"role": "user", "content": content}], (), False, {})
                for content in ([{"type": "text", "text": "probe"}], "probe")
            )
        except InvalidRequestError:
            return False
        return from_parts == from_string


def read_given_template(given: str | os.PathLike[str]) -> str:
    """A user's template, given as its source or as a file's path."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"chat_template is neither Jinja source nor a file that can be read: {error}") from error


def _break_finished_scans(tree: nodes.Template) -> nodes.Template:
    """Leaves a loop once it can do nothing more, which changes no output.

    Plain Jinja has no `break`, so Gemma 4's template looks ahead from each message with a loop that is one `if` on a
    flag, and idles to the end of the conversation once that flag is set. Its time would grow with the square.
    """
    for loop in tree.find_all(nodes.For):
        match loop:
            case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as branch], test=None, else_=[]):
                if _is_flag(branch.test, item) and not branch.body:
                    branch.body = [nodes.Break()]
                elif _is_flag(branch.test, item) and not branch.elif_ and not branch.else_:
                    branch.else_ = [nodes.Break()]
    return tree


def _is_flag(test: nodes.Node, loop_item: str) -> bool:
    """Whether a test reads one attribute of something that the loop's own advance does not change."""
    match test:
        case nodes.Not(node=operand):
            return _is_flag(operand, loop_item)
        case nodes.Getattr(node=nodes.Name(name=owner)):
            return owner not in (loop_item, "loop")
    return False


def _to_json(value: object, **options: Any) -> str:
    # Jinja's own filter escapes for HTML and sorts keys, which is not what models saw in training.
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
