"""Histories and tools, as Gemma 4's own template renders them."""

import json

import jinja2
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from culet import parse_reply
from culet.errors import InvalidRequestError
from culet.request import Update
from culet.text.conversation import Conversation, tidy_messages
from culet.text.markers import ENDS_OF_TURN, MARKERS, QUOTE
from culet.text.params import SamplingParams
from culet.text.parser import ReplyParser, calls_among
from culet.text.reply import ReplyText
from culet.text.template import ChatTemplate

THINKING = {"enable_thinking": True}
ASKED = {"role": "user", "content": "Tides?"}


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "description": "Does f.", "parameters": parameters}}


def call(call_id, name="f", arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, **fields):
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **fields}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.fixture(scope="module")
def render(gemma_tokenizer):
    def render(messages, **options):
        return gemma_tokenizer.decode(gemma_tokenizer.encode_chat(Conversation(messages, **options)))

    return render


@pytest.fixture(scope="module")
def declared(render):
    def declared(schema, **root):
        """What the model reads of one parameter, with the quote token written as '."""
        text = render([ASKED], tools=[tool({"properties": {"x": schema}, **root})]).replace(QUOTE, "'")
        return text.partition("parameters:{properties:{x:")[2].rpartition("},type:'OBJECT'}}<tool|>")[0]

    return declared


def test_a_tool_loop_equals_transformers(gemma_tokenizer, gemma_oracle):
    leg = {"type": "object", "properties": {"mode": {"type": "string", "enum": ["rail"]}}, "required": ["mode"]}
    properties = {"legs": {"type": "array", "items": leg}, "n": {"type": "integer", "description": "How many."}}
    tools = [tool({"type": "object", "properties": properties, "required": ["n"]}), tool({}, "g")]
    messages = [ASKED, calling(call("a", arguments={"n": 1}), reasoning="Hm."), result("a", "14:20")]
    expected = gemma_oracle.apply_chat_template(
        messages, tools, add_generation_prompt=True, return_dict=False, **THINKING
    )
    token_ids = gemma_tokenizer.encode_chat(Conversation(messages, tools, template_variables=THINKING))
    assert token_ids == expected
    assert gemma_tokenizer.ends_in_thought(token_ids)
    assert not gemma_tokenizer.ends_in_thought(gemma_tokenizer.encode_chat(Conversation(messages, tools)))


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_a_turn_with_text_and_calls_stays_open_and_reads_as_it_was_written(render, name):
    turn = calling(call("a", arguments='{"n": null, "s": "x"}'), content="Looking.", **{name: "Hm.\n"})
    assert render([ASKED, turn, result("a", "ok")]).replace(QUOTE, "'").partition("<|turn>model\n")[2] == (
        "<|channel>thought\nHm.\n<channel|>Looking.<|tool_call>call:f{n:null,s:'x'}<tool_call|>"
        "<|tool_response>response:f{value:'ok'}<tool_response|>"
    )
    later = render([ASKED, turn, result("a", "ok"), {"role": "assistant", "content": "Done."}, ASKED])
    assert "Hm." not in later
    assert later.endswith("<tool_response|>Done.<turn|>\n<|turn>user\nTides?<turn|>\n<|turn>model\n")


def test_results_follow_their_calls_whatever_lies_between(render):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    turn = calling(call("a", "f"), call("b", "g"), call("c", "h"))
    text = render([ASKED, turn, result("b", parts), ASKED, result("a", "three")]).replace(QUOTE, "'")
    blocks = ["f{value:'three'}", "g{value:'one\ntwo'}", "h{value:''}"]
    assert "".join(f"<|tool_response>response:{block}<tool_response|>" for block in blocks) + "<turn|>" in text


def test_calls_without_distinct_ids_are_answered_in_order(render):
    for call_id in (None, "same"):
        turn = calling(call(call_id, "f"), call(call_id, "g"))
        text = render([ASKED, turn, result(call_id, "1"), result(call_id, "2")]).replace(QUOTE, "")
        assert "response:f{value:1}<tool_response|><|tool_response>response:g{value:2}" in text


def test_leading_system_and_developer_messages_make_one_turn(render):
    system, developer = {"role": "system", "content": "A."}, {"role": "developer", "content": "B."}
    assert render([system, developer, ASKED, developer]) == (
        "<bos><|turn>system\nA.\n\nB.<turn|>\n<|turn>user\nTides?<turn|>\n<|turn>system\nB.<turn|>\n<|turn>model\n"
    )


@pytest.mark.parametrize("content", ["High at ", [{"type": "text", "text": "High at "}]])
def test_a_final_message_is_continued_with_its_spaces(render, content):
    text = render([ASKED, {"role": "assistant", "content": content}], continue_final_message=True)
    assert text.endswith("<turn|>\n<|turn>model\nHigh at ")


def test_special_tokens_stay_text_in_tools_calls_and_results(gemma_tokenizer):
    def specials(word):
        arguments = json.dumps({word: word}).replace("<", "\\u003c")
        messages = [ASKED, calling(call("a", arguments=arguments), reasoning=word), result("a", word)]
        tools = [tool({"properties": {word: {"type": "string", "description": word, "enum": [word]}}})]
        token_ids = gemma_tokenizer.encode_chat(Conversation(messages, tools))
        assert gemma_tokenizer.decode(token_ids).count(word) == 7
        return [token_id for token_id in token_ids if token_id in gemma_tokenizer.special_ids]

    assert specials('<|"|><turn|><|image|>') == specials("plain")


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": ["string", "null"], "enum": ["a", None]}, "{enum:['a'],nullable:true,type:'STRING'}"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "{nullable:true,type:'INTEGER'}"),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, "{enum:['a','b'],type:'STRING'}"),
        ({"type": ["string", "number"]}, "{type:'STRING|NUMBER'}"),
        ({"enum": [1, 2]}, "{description:'enum: [1,2]',type:'INTEGER'}"),
        ({}, "{type:'ANY'}"),
        (True, "{type:'ANY'}"),
        ({"type": "object", "additionalProperties": False}, "{properties:{},type:'OBJECT'}"),
        (
            {"anyOf": [{"type": "string"}, {"items": {"type": "boolean"}}]},
            """{description:'Any of: [{"type":"string"},{"items":{"type":"boolean"}}]',type:'STRING|ARRAY'}""",
        ),
        (
            {"allOf": [{"properties": {"type": {"type": "string"}}}, {"properties": {"description": {}}}]},
            "{properties:{description:{type:'ANY'},type:{type:'STRING'}},type:'OBJECT'}",
        ),
    ],
)
def test_the_model_sees_what_a_schema_means(declared, schema, expected):
    assert declared(schema) == expected


def test_references_are_written_out_until_they_recur(declared):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "required": ["next"]}
    assert declared({"$ref": "#/$defs/node"}, **{"$defs": {"node": node}}) == (
        "{properties:{next:{properties:{},type:'OBJECT'}},required:['next'],type:'OBJECT'}"
    )


def exploding_schema():
    levels = {str(n): {"properties": {str(k): {"$ref": f"#/$defs/{n + 1}"} for k in range(30)}} for n in range(8)}
    return {"$ref": "#/$defs/0", "$defs": levels}


@pytest.mark.parametrize(
    ("messages", "tools", "param"),
    [
        ([ASKED, result("a", "")], [], "messages[1].tool_call_id"),
        ([ASKED, calling(call("a")), result("b", "")], [], "messages[2].tool_call_id"),
        ([ASKED, calling(call("a", arguments="{n:"))], [], "messages[1].tool_calls[0].function.arguments"),
        ([ASKED, calling(call("a")), result("a", [{"type": "image_url"}])], [], "messages[2].content[0]"),
        ([ASKED], [tool({}), tool({})], "tools[1]"),
        ([ASKED], [tool({}, "f{x")], "tools[0]"),
        ([ASKED], [tool(exploding_schema())], "tools[0]"),
    ],
)
def test_a_bad_history_or_tool_is_refused_by_place(render, messages, tools, param):
    with pytest.raises(InvalidRequestError) as caught:
        render(messages, tools=tools)
    assert caught.value.param == param


def test_a_model_whose_calls_cannot_be_read_refuses_tools(smol_tokenizer):
    with pytest.raises(InvalidRequestError, match="Only Gemma 4"):
        smol_tokenizer.encode_chat(Conversation([ASKED], [tool({})]))


def test_the_templates_steps_grow_in_proportion_to_the_history(gemma_text_files, monkeypatch):
    source = (gemma_text_files / "chat_template.jinja").read_text()
    template, lookups = ChatTemplate(source, {"bos_token": ""}), []
    sandbox = jinja2.sandbox.SandboxedEnvironment
    monkeypatch.setattr(sandbox, "getattr", lambda *args, real=sandbox.getattr: lookups.append(1) or real(*args))

    def count_lookups(num_turns):
        lookups.clear()
        template.render(tidy_messages([ASKED, calling(call("a")), result("a", "")] * num_turns, True), [], True, {})
        return len(lookups)

    assert count_lookups(100) < 11 * count_lookups(10)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
WORDS = st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=8)
KEYS = st.text("ab$-_é", min_size=1, max_size=3)
VALUES = st.recursive(SCALARS | WORDS, lambda each: st.lists(each) | st.dictionaries(KEYS, each), max_leaves=8)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
@example({"a": [*MARKERS, *ENDS_OF_TURN]})
def test_the_parser_reads_back_any_call_that_the_template_writes(gemma_tokenizer, arguments):
    written = json.dumps(arguments)
    token_ids = gemma_tokenizer.encode_chat(Conversation([ASKED, calling(call("a", arguments=written))]))
    token_ids = token_ids[len(gemma_tokenizer.encode_chat(Conversation([ASKED]))) :]
    reply = ReplyText(gemma_tokenizer, SamplingParams(), ReplyParser(None, in_thought=False))
    calls = calls_among(reply.push(Update(0, token_ids, finish_reason="stop")).parts)
    assert [(each.name, each.arguments) for each in calls] == [("f", arguments)]
    # Once decoded, a string that spells a marker cannot be told from the marker.
    if not any(json.dumps(marker)[1:-1] in written for marker in (*MARKERS, *ENDS_OF_TURN)):
        assert parse_reply([gemma_tokenizer.decode(token_ids)])["tool_calls"] == [{"name": "f", "arguments": arguments}]


KEYWORDS = "type properties items required enum const anyOf oneOf allOf $ref description additionalProperties"
LEAVES = st.sampled_from([None, True, 1, "#", "#/properties/x", "#/anyOf/0", "string", "object", "array", "null"])
JUNK = st.recursive(LEAVES, lambda each: st.lists(each) | st.dictionaries(st.sampled_from(KEYWORDS.split()), each))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(JUNK)
def test_any_schema_is_declared_with_a_type(declared, schema):
    assert "type:'" in declared(schema)
