"""A checkpoint's chat template, rendered in a sandbox with transformers' Jinja settings."""

import json
import time
from collections.abc import Mapping, Sequence, Sized
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from culet.errors import CheckpointError, CuletError, InvalidRequestError
from culet.text.conversation import Message
from culet.text.interrupts import poll
from culet.text.tools import Tool

_MAX_CPU_S = 10.0
_MAX_CHARS = 1 << 26  # More than the largest request holds.
_MAX_INTEGER_BITS = 1 << 16
_DEADLINES = "the deadlines"  # A variable that no template can name.
_GET = "the get method"  # Likewise a filter.
_PLAIN_ATTRIBUTES = {(dict, "get"), (str, "split"), (LoopContext, "index0")}


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` holds the variables that spell special tokens, such as `bos_token`."""
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_raise_exception, strftime_now=lambda spec: datetime.now().strftime(spec)
        )
        try:
            tree = environment.parse(source)
            is_constant = all(isinstance(node, nodes.Output | nodes.TemplateData) for node in tree.find_all(nodes.Node))
            self._template = environment.load(_break_finished_scans(tree))
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"The chat template is broken at line {error.lineno}: {error}") from error
        except (RecursionError, SyntaxError) as error:  # From Python, which compiles what Jinja makes of it.
            raise CheckpointError(f"The chat template cannot be compiled: {error}") from error
        if is_constant:
            found = f"has no Jinja tags (it starts {source[:40]!r})" if source.strip() else "is empty"
            raise CheckpointError(f"The chat template {found}, so no prompt would hold its messages. Give another.")
        self._named_tokens = dict(named_tokens)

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
        deadlines = time.monotonic() + _MAX_CPU_S, time.thread_time() + _MAX_CPU_S
        pieces, num_chars = [], 0
        try:
            for piece in self._template.generate({**variables, **self._named_tokens, **given, _DEADLINES: deadlines}):
                if (num_chars := num_chars + len(piece)) > _MAX_CHARS:
                    raise SecurityError(f"it wrote more than {_MAX_CHARS} characters.")
                pieces.append(piece)
            return "".join(pieces)
        except CuletError:
            raise
        except Exception as error:  # The template is the checkpoint's program, and may fail in any way.
            raise InvalidRequestError(f"The chat template refused the messages: {error}", "messages") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from files and code. This one also bounds its time and memory."""

    intercepted_binops = frozenset({"*", "**"})  # One of these can take hours, and nothing interrupts it.

    def load(self, tree: nodes.Template) -> jinja2.Template:
        """Compiles a template with a deadline check in each loop, macro and block."""
        self.filters.update({"check_time": _check_time, _GET: _get})
        self.globals["namespace"] = _Namespace
        for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Block))):
            assert isinstance(node, nodes.For | nodes.Macro | nodes.Block)
            check = nodes.ExprStmt(nodes.Filter(nodes.Const(None), "check_time", [], [], None, None))
            node.body.insert(0, check.set_lineno(node.lineno).set_environment(self))
        return self.from_string(_GetsAsFilters().visit(tree).set_environment(self))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Templates spend most of their time on these lookups, whose safety needs no general check."""
        if type(obj) is _Namespace and attribute[0] != "_":
            value = obj.__dict__.get(attribute, self)
            if value is not self and not callable(value):
                return value
        elif (type(obj), attribute) in _PLAIN_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        is_plain = kind is BuiltinMethodType and (type(function.__self__), function.__name__) in _PLAIN_ATTRIBUTES
        if is_plain or function is _Namespace or function is safe_range or kind is Macro:
            kwargs.pop("_loop_vars", None)  # Jinja adds these two, for functions that take the context.
            kwargs.pop("_block_vars", None)
            return function(context.eval_ctx, *args, **kwargs) if kind is Macro else function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case ("*", Sized() as items, int(count)) | ("*", int(count), Sized() as items):
                is_too_large = len(items) * count > _MAX_CHARS
            case "*", int(), int():
                is_too_large = left.bit_length() + right.bit_length() > _MAX_INTEGER_BITS
            case "**", int(), int():
                is_too_large = left.bit_length() * right > _MAX_INTEGER_BITS
            case _:
                is_too_large = False
        if is_too_large:
            raise SecurityError(f"the result of its {operator} is too large.")
        return super().call_binop(context, operator, left, right)


class _Namespace(Namespace):
    """Keeps its values as ordinary attributes, where Jinja's own runs Python for every lookup."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(*args, **kwargs)

    def __setitem__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _GetsAsFilters(NodeTransformer):
    """`message.get("key")` takes two trips through the sandbox, and a filter none."""

    def visit_Call(self, call: nodes.Call) -> nodes.Node:
        match self.generic_visit(call):
            case nodes.Call(
                node=nodes.Getattr(node=owner, attr="get"), args=[key], kwargs=[], dyn_args=None, dyn_kwargs=None
            ):
                return nodes.Filter(owner, _GET, [key], [], None, None, lineno=call.lineno)
        return call

    def visit_CallBlock(self, block: nodes.CallBlock) -> nodes.Node:
        return block  # Its call must stay one.


@jinja2.pass_context
def _get(context: Context, owner: Any, key: Any) -> Any:
    if type(owner) is dict:
        return owner.get(key)
    sandbox: Any = context.environment
    return sandbox.call(context, sandbox.getattr(owner, "get"), key)


@jinja2.pass_context
def _check_time(context: Context, _: None) -> None:
    poll()
    wall_deadline, cpu_deadline = context.parent[_DEADLINES]
    # The limit is on CPU time. Reading that is a system call, so the wall clock is checked first.
    if time.monotonic() > wall_deadline and time.thread_time() > cpu_deadline:
        raise SecurityError(f"it ran for more than {_MAX_CPU_S:g} s.")


class _GenerationTag(Extension):
    """`{% generation %}` tells a trainer which text is the model's. It renders its body in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _break_finished_scans(tree: nodes.Template) -> nodes.Template:
    """Adds a `break` to loops that can do nothing more, which changes no output.

    Plain Jinja has no `break`, so Gemma 4's template looks ahead from each message with a loop that is one `if` on a
    flag, and idles to the end of the conversation once that flag is set. That takes quadratic time.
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
