"""What each grammar lets through, asked of llguidance with the engine's own vocabulary."""

import json
import re

import pytest

from culet import StructuredOutputsParams as Structured
from culet.config.engine import EngineConfig
from culet.engine.grammar import compiler as grammars
from culet.engine.grammar.compiler import Compiler
from culet.errors import InvalidRequestError
from culet.text.grammar import Turn, build_grammar
from culet.text.tokenizer import Tokenizer
from culet.text.tools import ToolChoice
from tests.guided.harness import STOP_IDS


@pytest.fixture(scope="module")
def accepts(folder, tokenizer):
    compiler = Compiler(EngineConfig(str(folder)))

    def accepts(text, structured=None, tools=None):
        matcher = compiler.submit(build_grammar(structured, Turn(tokenizer, tools=tools))).result().matcher
        token_ids = tokenizer.encode_prompt(text)
        whole = {matcher.validate_tokens([*token_ids, stop]) > len(token_ids) for stop in STOP_IDS}
        assert len(whole) == 1
        return whole.pop()

    return accepts


def call(arguments, name="f"):
    """Strings are written between single quotes here."""
    return f"<|tool_call>call:{name}{arguments}<tool_call|>".replace("'", '<|"|>')


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
ANSWERS = [
    (Structured(json=SCHEMA), ['{"a":1}', '{"a": 1}', '{\n    "a": 1\n}'], ['{"a":"1"}', "{}", '{"a":1} ']),
    (Structured(json=json.dumps(SCHEMA)), ['{"a":1}'], ['{"a":  1}', '{\n\n"a":1}', "{\n" + 33 * " " + '"a":1}']),
    (Structured(json={**SCHEMA, "x-grammars": {"whitespace_pattern": " *"}}), ['{"a":1}'], ['{"a":   1}']),
    (Structured(json=SCHEMA, disable_any_whitespace=True), ['{"a": 1}'], ['{ "a": 1}']),
    (Structured(json=SCHEMA, whitespace_pattern="\t"), ['{\t"a":1}'], ['{ "a":1}']),
    (Structured(json_object=True), ['{"é":[null]}'], ["[]", "{", '{"a":"<turn|>"}']),
    (Structured(regex=r"\d+/[a-c]"), ["12/b"], ["12/", "12/bb"]),
    (Structured(choice=["yes", 'a "b"', "", "🦀"]), ["yes", 'a "b"', "", "🦀"], ["ye", "no"]),
    (Structured(grammar='root ::= "a" digit+\ndigit ::= [0-9]'), ["a12"], ["a"]),
    (Structured(grammar='  ?start: "a::=" letter\n  ?letter: "b" | "c"'), ["a::=c"], ["a::="]),
    (Structured(grammar='start: "(" start? ")"'), ["(())"], ["(()"]),
    (Structured(grammar=r'root ::= "\u0041\U0001F980\xe9\[\]\"\\\n" "	"'), ['A🦀é[]"\\\n\t'], ["A"]),
    (Structured(grammar=r"root ::= [^\u0000-\u001f\]] [a&&b~~/-] ."), ["é&\n", "^-a", "a/b"], ["\t&a", "]&a", "aca"]),
    (
        Structured(grammar='\ufeffroot ::= start A a 1-a\r\nstart ::= "s" A ::= "A" a ::= "a" 1-a ::= |"1"'),
        ["sAa"],
        ["sa"],
    ),
    (Structured(grammar='root ::= word " " word # Two.\nword ::= [a-z ]{1, 9}'), ["a b", "a b c"], ["ab"]),
    (Structured(grammar='root ::= item\nitem ::= n | "(" (item |) ")"\nn ::= [0-9]+'), ["((12))", "()"], ["(1"]),
]


@pytest.mark.parametrize(("structured", "good", "bad"), ANSWERS)
def test_answers(accepts, structured, good, bad):
    assert [text for text in good + bad if accepts(text, structured)] == good


def test_an_enum_of_20000_values(accepts):
    structured = Structured(json={"enum": [f"value {7 * index}" for index in range(20_000)]})
    assert accepts('"value 77777"', structured) and not accepts('"value 77778"', structured)


def test_a_long_chain_of_ebnf_rules_is_written():
    chain = "".join(f'r{index} ::= "a" r{index + 1}\n' for index in range(10_000))
    grammar = build_grammar(Structured(grammar=f'root ::= r0\n{chain}r10000 ::= "b"'), None)
    assert grammar.source.count(r"\"a\"") == 10_000


NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
VALUES = [
    ({"type": "string"}, ["''", "'a\"\\\n{é}'"], ["1", '"a"', "'a<turn|>'"]),
    ({"type": "STRING", "nullable": True}, ["'a'", "null"], ["1"]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["'ab'", "'éé\n'"], ["'a'", "'abcd'"]),
    ({"type": "string", "maxLength": 1}, ["''", "'a'"], ["'ab'"]),
    ({"type": "string", "pattern": r"^\d+/[$^]$"}, ["'1/$'"], ["'a1/$'", "'1/$a'"]),
    ({"pattern": "b"}, ["'abc'"], ["'ac'"]),
    ({"type": "string", "pattern": "^(?!a)"}, ["'b'"], ["1"]),
    ({"type": "integer", "minimum": 3, "maximum": 12}, ["3", "12"], ["2", "13", "3.5"]),
    ({"type": ["number", "boolean", "null"]}, ["-1.5e3", "true", "null"], ["'1'"]),
    ({"enum": ["a", "ab", "é🦀", "", 1, None, {"k": ["v"]}]}, ["'ab'", "'é🦀'", "''", "1", "{k:['v']}"], ["'b'", "2"]),
    ({"const": False}, ["false"], ["true"]),
    ({}, ["[1,{a:'b','c d':[]}]", "'a'", "{}"], ["[1,]", "a"]),
    ({"type": "array", "items": {"type": "integer"}}, ["[]", "[1,22,3]"], ["[1,]", "['a']", "[1, 2]"]),
    ({"items": {"type": "integer"}, "minItems": 2, "maxItems": 3}, ["[1,2]", "[1,2,3]"], ["[]", "[1]", "[1,2,3,4]"]),
    (
        {"prefixItems": [{"const": 1}, {"const": 2}], "items": False, "minItems": 1},
        ["[1]", "[1,2]"],
        ["[2]", "[1,2,3]"],
    ),
    ({"$ref": "#/$defs/node"}, ["{}", "{next:{next:null}}"], ["{next:1}", "{other:null}"]),
    ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, ["1", "'a'"], ["null"]),
    ({"allOf": [SCHEMA, {"properties": {"b": {"const": 2}}, "required": ["b"]}]}, ["{a:1,b:2}"], ["{a:1}", "{b:2}"]),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, ["{}", "{x:1,y:2}"], ["{x:'a'}"]),
    (SCHEMA | {"additionalProperties": True}, ["{a:1,ab:'x'}"], ["{a:1,a:2}", "{b:1}"]),
    ({"properties": {"b": {}, "A": {}, "c d": {}}}, ["{}", "{b:1}", "{A:1,'c d':2}"], ["{,b:1}", "{b:1,b:1}"]),
    ({"properties": {"type": {}, "required": {}}, "required": ["type"]}, ["{required:1,type:2}"], ["{required:1}"]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), VALUES)
def test_arguments(accepts, schema, good, bad):
    parameters = {"properties": {"v": schema}, "required": ["v"], "$defs": {"node": NODE}}
    tools = ToolChoice({"f": parameters}, "required")
    assert [text for text in good + bad if accepts(call(f"{{v:{text}}}"), tools=tools)] == good


def test_tool_choices(accepts, tokenizer):
    schemas, one, other, answer = {"f": SCHEMA, "f2": None}, call("{a:1}"), call("{}", "f2"), '{"a":1}'
    texts = [one, other + one, "Hi" + one, "Hi", answer, "", call("{}"), call("{}", "g")]
    for tools, structured, good in [
        (ToolChoice(schemas, "required"), None, [one, other + one]),
        (ToolChoice(schemas, "required", parallel=False), Structured(json=SCHEMA), [one]),
        (ToolChoice(schemas, parallel=False), None, [one, "Hi" + one, "Hi", answer, ""]),
        (ToolChoice(schemas, strict={"f"}), None, [one, other + one, "Hi" + one, "Hi", answer, ""]),
        (ToolChoice(schemas, is_narrowed=True), None, [one, other + one, "Hi" + one, "Hi", answer, ""]),
        (ToolChoice(schemas), Structured(json=SCHEMA), [one, other + one, answer]),
        (ToolChoice(schemas, "none"), Structured(json=SCHEMA), [answer]),
    ]:
        assert [text for text in texts if accepts(text, structured, tools)] == good
    assert build_grammar(None, Turn(tokenizer, tools=ToolChoice(schemas))) is None


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"regex": "a", "choice": ["a"]},
        {"choice": []},
        {"choice": "ab"},
        {"choice": ["\ud800"]},
        {"json": "{"},
        {"json": "[]"},
        {"json": {"const": float("nan")}},
        {"json": {"type": "strong"}},
        {"json": {"$ref": "#/$defs/missing"}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"grammar": "start: r0\n" + "".join(f'r{index}: "a" r{index + 1}\n' for index in range(20_000))},
        {"regex": "("},
        {"regex": "\ud800"},
        {"grammar": "root ::= missing"},
        *({"grammar": f"root ::= {body}"} for body in ('"a', "[a", '("a"', r'"\q"', r'"\UFFFFFFFF"', r"[\ud800]")),
        {"json": {"$ref": "#"}},
        {"grammar": "start: a\na: a"},  # llguidance finds fault with this one only at the first mask.
    ],
)
def test_a_bad_form_is_refused_by_name(accepts, form):
    with pytest.raises(InvalidRequestError, match=r"^response_format") as caught:
        accepts("", Structured(**form, param="response_format"))
    assert caught.value.param == "response_format" and len(str(caught.value)) < 700


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#/missing"}, {"type": 3}, {"properties": 3}, {"items": {}, "minItems": "a"}, {"$ref": "#/properties/v"}],
)
def test_bad_parameters_are_refused_by_name_only_if_strict(accepts, schema):
    schemas = {"f": {"properties": {"v": schema}, "required": ["v"]}}
    with pytest.raises(InvalidRequestError, match="'f'") as caught:
        accepts("", tools=ToolChoice(schemas, "required", strict=["f"]))
    assert caught.value.param == "tools"
    assert any(accepts(call(text), tools=ToolChoice(schemas, "required")) for text in ("{v:[]}", "{v:{}}"))


@pytest.mark.parametrize("source", ["small_e4b", "published_e4b", "smollm2"])
def test_real_vocabularies(request, source):
    folder = request.getfixturevalue(source)
    tokenizer = Tokenizer(folder)
    required = Turn(tokenizer, tools=ToolChoice({"f": {"properties": {"v": {"type": "string"}}}}, "required"))
    if source == "smollm2":
        with pytest.raises(InvalidRequestError, match=re.escape("lacks Gemma 4's tokens")):
            build_grammar(None, required)
        grammar, text = build_grammar(Structured(json_object=True), None), '{"é 🦀": [1.5]}<|im_end|>'
    else:
        grammar, text = build_grammar(None, required), call("{v:'é 🦀'}") + "<|tool_response>"
    token_ids = tokenizer.encode_prompt(text)[source != "smollm2" :]  # Without the BOS.
    assert Compiler(EngineConfig(str(folder))).submit(grammar).result().matcher.consume_tokens(token_ids)


def test_requests_with_one_grammar_get_matchers_that_are_not_copies(folder, monkeypatch):
    """Copies would share a lock, and a slow mask of one would stop every thread."""
    built, build = [], grammars.LLMatcher
    monkeypatch.setattr(
        grammars, "LLMatcher", lambda *args, **options: built.append(build(*args, **options)) or built[-1]
    )
    compiler, grammar = Compiler(EngineConfig(str(folder))), build_grammar(Structured(json_object=True), None)
    assert [compiler.submit(grammar).result().matcher for _ in range(2)] == built


def test_a_trial_is_remembered_only_for_its_cache_salt(folder, monkeypatch):
    tried = []
    monkeypatch.setattr(grammars.Trials, "passes", lambda _, source: tried.append(source) or True)
    compiler, grammar = Compiler(EngineConfig(str(folder))), build_grammar(Structured(json_object=True), None)
    assert [compiler.submit(grammar, salt).result() and len(tried) for salt in ("a", "a", "b")] == [1, 1, 2]
