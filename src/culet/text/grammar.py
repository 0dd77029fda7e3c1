"""Structured output: one Lark grammar for a reply's answer and tool calls, and the budget for its thinking."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from culet.errors import InvalidRequestError
from culet.request import Grammar, Thinking
from culet.text.ebnf.lark import ebnf_to_lark
from culet.text.ebnf.syntax import is_ebnf
from culet.text.markers import CLOSE_CALL, CLOSE_THOUGHT, OPEN_CALL, OPEN_THOUGHT, QUOTE
from culet.text.schema.cache import cached_as_json
from culet.text.schema.grammar import Syntax, Writer
from culet.text.tokenizer import Tokenizer
from culet.text.tools import ToolChoice

# No fast-forward tokens: llguidance would need an encoder for them, so the model tokenizes forced text itself.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LABEL_TOKENS = 2  # "thought" and a newline follow the marker that opens a thought.
_MAX_KEPT_FOR_ANSWER = 1024
# Between two tokens of JSON: enough for any usual layout, and too little to idle in.
_WHITESPACE = r"[ ]|\n[ \t]{0,32}"
_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"additionalProperties": False}


@dataclass(frozen=True, slots=True, kw_only=True)
class StructuredOutputsParams:
    """The structured output that a request asks for, with vLLM's names. Give exactly one of the first five."""

    json: str | Mapping[str, Any] | None = None  # A JSON schema.
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # EBNF as llama.cpp writes it, or Lark.
    disable_any_whitespace: bool = False  # JSON has one space after each comma and colon, and no other.
    whitespace_pattern: str | None = None  # A regex for what may stand between two tokens of JSON.
    strict: bool = True  # A JSON schema that cannot be enforced in full is refused. Otherwise, what can be is.
    param: str = "structured_outputs"  # The caller's name for all this, for errors.

    def __post_init__(self) -> None:
        kinds = self.json, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(each is not None for each in kinds) != 1:
            raise self.refusal("give exactly one of json, json_object, regex, choice and grammar")
        for name, kind, expected in (
            ("json", str | Mapping, "a JSON schema"),
            ("json_object", bool, "true or false"),
            ("regex", str, "a string"),
            ("choice", list | tuple, "a list of strings"),
            ("grammar", str, "a string"),
            ("disable_any_whitespace", bool, "true or false"),
            ("whitespace_pattern", str, "a string"),
            ("strict", bool, "true or false"),
        ):
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise self.refusal(f"{name} must be {expected}, not {reprlib.repr(value)}")
        if self.choice is not None and not (self.choice and all(isinstance(text, str) for text in self.choice)):
            raise self.refusal(f"choice must be a list of one or more strings, not {reprlib.repr(self.choice)}")

    def refusal(self, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self.param} is not valid: {reason}.", self.param)


@dataclass(frozen=True, slots=True)
class Turn:
    """The state that the prompt leaves, and what the reply may hold beside an answer."""

    tokenizer: Tokenizer
    may_think: bool = False  # The reply may open a thought with its first token.
    in_thought: bool = False  # The prompt has opened one.
    tools: ToolChoice | None = None

    @property
    def banned_ids(self) -> list[int]:
        return self.marker_ids(OPEN_CALL) if self.tools and self.tools.mode == "none" else []

    def marker_ids(self, *markers: str) -> list[int]:
        """Empty unless the vocabulary has them all."""
        ids = {self.tokenizer.token_text(token_id): token_id for token_id in self.tokenizer.special_ids}
        return [ids[marker] for marker in markers] if ids.keys() >= set(markers) else []


def build_grammar(structured: StructuredOutputsParams | None, turn: Turn | None) -> Grammar | None:
    """None if the reply is free. With `auto`, calls are constrained only if something else asks for it."""
    tools = turn.tools if turn else None
    if not (turn and tools and (calls := _calls(turn, tools, structured is not None))):
        return _grammar("start: @answer", structured) if structured else None
    some_calls = "call+" if tools.parallel else "call"
    if tools.mode == "required":
        return _grammar(f"start: {some_calls}\n{calls}", None)
    start = f"@answer | {some_calls}" if structured else f"TEXT? ({some_calls})?"
    return _grammar(f"start: {start}\n{calls}", structured)


def build_thinking(turn: Turn, budget: int | None, max_tokens: int) -> Thinking | None:
    """The budget is lowered if need be, to leave the answer a quarter of `max_tokens`, up to 1,024 tokens."""
    if not (turn.may_think or turn.in_thought) or not (ids := turn.marker_ids(OPEN_THOUGHT, CLOSE_THOUGHT)):
        return None
    if budget is not None:
        label_tokens, num_markers = (0, 1) if turn.in_thought else (_LABEL_TOKENS, 2)
        room = max_tokens - min(max_tokens // 4, _MAX_KEPT_FOR_ANSWER) - num_markers - label_tokens
        budget = label_tokens + max(min(budget, room), 0)
    return Thinking(ids[0], ids[1], turn.in_thought, budget)


def _calls(turn: Turn, tools: ToolChoice, has_answer: bool) -> str | None:
    is_free = tools.mode == "auto" and tools.parallel and not (tools.strict or tools.is_narrowed or has_answer)
    if tools.mode == "none" or is_free:
        return None
    ids = turn.marker_ids(OPEN_CALL, CLOSE_CALL, QUOTE)
    if ids and tools.schemas:
        return _call_rules(tools, *ids)
    if tools.mode == "required":
        lack = "tools is empty" if ids else "this model lacks Gemma 4's tokens for tool calls"
        raise InvalidRequestError(f"tool_choice asks for a call, but {lack}.", "tool_choice")
    return None


@cached_as_json
def _call_rules(tools: ToolChoice, open_id: int, close_id: int, quote_id: int) -> str:
    """Defines `TEXT`, and `call`, which is one call of any of the tools: <|tool_call>call:NAME{...}<tool_call|>"""
    writer, calls = Writer(Syntax(quote=f"<[{quote_id}]>")), []
    any_object = writer.add(_OBJECT)[0]
    # No tool may use up the budget for the others, and the strict ones have the first claim on it.
    for name in sorted(tools.schemas, key=lambda name: name not in tools.strict):
        rule, unenforced = writer.add(tools.schemas[name] or _NO_PARAMETERS, _OBJECT, share=0.5)
        if unenforced and name in tools.strict:
            raise _strict_refusal(f"The tool {name!r}", unenforced, "tools")
        calls.append(f"{json.dumps(f'call:{name}', ensure_ascii=False)} {rule or any_object}")
    call = f"call: <[{open_id}]> ({' | '.join(calls)}) <[{close_id}]>"
    return "\n".join([call, "TEXT: /(?s:.+)/", *writer.rules])


def _grammar(rules: str, answer: StructuredOutputsParams | None) -> Grammar:
    parts: list[dict[str, str]] = [{"lark_grammar": f"{_OPTIONS}\n{rules}"}]
    parts += [{"name": "answer", "lark_grammar": _answer_rules(answer)}] if answer else []
    return Grammar(json.dumps({"grammars": parts}), answer.param if answer else "tools")


def _answer_rules(params: StructuredOutputsParams) -> str:
    try:
        if params.regex is not None:
            return f"start: /{regex_to_lark(params.regex)}/"
        if params.choice is not None:
            # As one lexeme, since the parser takes at most 2,000 alternatives.
            return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, params.choice))}"
        if params.grammar is not None:
            grammar = params.grammar.removeprefix("\ufeff")
            return ebnf_to_lark(grammar) if is_ebnf(grammar) else grammar
        given = _OBJECT if params.json_object else params.json
        schema = json.loads(given) if isinstance(given, str) else given
        schema = json.loads(json.dumps(schema, allow_nan=False, default=dict))  # Python's may not be plain JSON.
        syntax = Syntax(space=f"/{regex_to_lark(params.whitespace_pattern or _WHITESPACE)}/?")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise params.refusal(str(error)[:500].rstrip(".")) from None
    if not isinstance(schema, Mapping):
        raise params.refusal(f"a schema must be an object, not {reprlib.repr(schema)}")
    return _json_rules(schema, params, Syntax(comma='", "', colon='": "') if params.disable_any_whitespace else syntax)


@cached_as_json
def _json_rules(schema: Mapping[str, Any], params: StructuredOutputsParams, syntax: Syntax) -> str:
    writer = Writer(syntax)
    any_value = None if params.strict else writer.add(True)[0]
    rule, unenforced = writer.add(schema)
    if unenforced and params.strict:
        raise _strict_refusal(params.param, unenforced, params.param)
    return "\n".join([f"start: {rule or any_value}", *writer.rules])


def _strict_refusal(subject: str, reason: str, param: str) -> InvalidRequestError:
    advice = "Change the schema, or set strict to false to enforce as much of it as can be"
    return InvalidRequestError(f"{subject} is strict, but {reason}. {advice}.", param)
