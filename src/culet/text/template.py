"""A checkpoint's chat template, run in a sandbox with the settings that its authors wrote it for."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from culet.errors import CheckpointError, InvalidRequestError

Message = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant")


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` holds the variables that spell special tokens, such as `bos_token`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_format_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"The model's chat template is broken at line {error.lineno}: {error}") from error
        self._named_tokens = dict(named_tokens)
        self._reads_parts = self._renders_parts_as_text()

    def render(self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequestError("messages must be a list of at least one message.", "messages")
        if taken := variables.keys() & {"messages", "tools", "add_generation_prompt", *self._named_tokens}:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
        checked = [self._check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        return self._run(checked, {**variables, "add_generation_prompt": add_generation_prompt})

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, **self._named_tokens, "messages": messages, "tools": None})
        except Exception as error:  # The template is the checkpoint's program, and may fail in any way.
            raise InvalidRequestError(f"The chat template refused the messages: {error}", "messages") from error

    def _renders_parts_as_text(self) -> bool:
        """Some templates walk a list of content parts. The others fail on one, or print its repr."""
        try:
            from_parts = self._run([{"role": "user", "content": [{"type": "text", "text": "probe"}]}], {})
            return from_parts == self._run([{"role": "user", "content": "probe"}], {})
        except InvalidRequestError:
            return False

    def _check_message(self, message: Message, where: str) -> Message:
        if not isinstance(message, Mapping):
            raise InvalidRequestError(f"{where} must be an object with a role and content.", where)
        if (role := message.get("role")) not in _ROLES:
            raise InvalidRequestError(
                f"{where}.role must be one of {', '.join(_ROLES)}, not {reprlib.repr(role)}.", f"{where}.role"
            )
        for name in ("tool_calls", "tool_responses", "function_call", "audio"):
            if message.get(name):
                raise InvalidRequestError(f"{where}.{name} is not supported.", f"{where}.{name}")
        content = message.get("content")
        if content is None and role == "assistant":
            content = ""
        elif isinstance(content, list | tuple):
            texts = [_part_text(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
            content = [{"type": "text", "text": text} for text in texts] if self._reads_parts else "\n".join(texts)
        elif not isinstance(content, str):
            raise InvalidRequestError(f"{where}.content must be a string or a list of parts.", f"{where}.content")
        # "developer" is OpenAI's newer name for "system", and no model was trained on it.
        return {**message, "role": "system" if role == "developer" else role, "content": content}


def _part_text(part: object, where: str) -> str:
    if not isinstance(part, Mapping):
        raise InvalidRequestError(f"{where} must be an object with a type.", where)
    if part.get("type") != "text":
        raise InvalidRequestError(f"{where} has type {reprlib.repr(part.get('type'))}; only text is supported.", where)
    if not isinstance(text := part.get("text"), str):
        raise InvalidRequestError(f"{where}.text must be a string.", f"{where}.text")
    return text


def _to_json(value: object, **options: Any) -> str:
    # Jinja's own filter escapes for HTML and sorts keys, which is not what models saw in training.
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
