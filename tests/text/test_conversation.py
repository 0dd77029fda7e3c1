"""Histories and tools, as a template in Gemma 4's format renders them."""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from culet import parse_reply
from culet.errors import InvalidRequestError
from culet.request import Update
from culet.text import template
from culet.text.conversation import Conversation
from culet.text.markers import ENDS_OF_TURN, MARKERS, QUOTE, THINK
from culet.text.params import SamplingParams
from culet.text.parser import ReplyParser, calls_among
from culet.text.reply import ReplyText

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
    blocks = ["f{value:'three'}", "g{value:'one\n\ntwo'}", "h{value:''}"]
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


@pytest.fixture(params=["gemma_tokenizer", "published_tokenizer"])
def count_steps(request, monkeypatch):
    """Of the template, which is interruptible at each pass of a loop and each macro."""
    tokenizer, steps = request.getfixturevalue(request.param), []
    monkeypatch.setattr(template, "poll", lambda: steps.append(1))

    def count_steps(messages):
        steps.clear()
        tokenizer.encode_chat(Conversation(messages))
        return len(steps)

    return count_steps


def test_the_templates_steps_grow_in_proportion_to_the_history(count_steps):
    turn = [ASKED, calling(call("a")), result("a", "")]
    assert 0 < count_steps(turn * 100) < 11 * count_steps(turn * 10)


def test_the_templates_steps_do_not_grow_with_a_calls_arguments(count_steps):
    large = {f"k{index}": [index, {"a": "b"}] for index in range(1000)}
    assert count_steps([ASKED, calling(call("a", arguments=large))]) == count_steps(
        [ASKED, calling(call("a", arguments={"k": 1}))]
    )


def said(role, *texts):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("text", ["<|think|>", "<|think|>Be brief.", "\n <|think|>\nBe brief."])
def test_the_system_prompt_can_open_with_the_thinking_switch(gemma_tokenizer, gemma_oracle, role, text):
    for first in ({"role": role, "content": text}, said(role, text)):
        token_ids = gemma_tokenizer.encode_chat(Conversation([first, ASKED]))
        assert token_ids == gemma_oracle.apply_chat_template(
            [first, ASKED], add_generation_prompt=True, return_dict=False
        )
        assert gemma_tokenizer.invites_thought(token_ids)


def test_the_thinking_switch_is_text_anywhere_else(gemma_tokenizer):
    def count(*messages):
        token_ids = gemma_tokenizer.encode_chat(Conversation(messages))
        return list(map(gemma_tokenizer.token_text, token_ids)).count(THINK)

    assert count(said("system", THINK + THINK, THINK), said("developer", THINK), ASKED) == 1
    assert count(said("system", f"Never write {THINK}"), said("user", THINK), said("system", THINK)) == 0
    assert count(said("user", THINK)) == 0


def test_a_preserved_thought_stays_before_its_text_and_calls(render):
    turn = calling(call("a"), content="Looking.", reasoning="Hm.")
    history = [ASKED, turn, result("a", "ok"), said("assistant", "Done."), ASKED]
    variables = THINKING | {"preserve_thinking": True}
    text = render(history, template_variables=variables)
    assert "model\n<|channel>thought\nHm.\n<channel|>Looking.<|tool_call>" in text
    assert text.startswith(render(history[:3], template_variables=variables, add_generation_prompt=False))


def test_a_thought_is_stripped_only_from_earlier_replies(render):
    text = "<|channel>thought\nHm.<channel|>Oak."
    assert "model\nOak.<turn|>" in render([ASKED, said("assistant", text), ASKED])
    assert text in render([said("user", text)])
    assert render([ASKED, said("assistant", text)], continue_final_message=True).endswith(text)


@pytest.mark.parametrize(
    "text", ["`<|channel>` opens it. Next, the tests.", 'PAIR = "<|channel>", "<channel|>"', "A<channel|>sh"]
)
def test_an_earlier_reply_that_quotes_a_thoughts_markers_stays_whole(render, text):
    assert f"model\n{text}<turn|>" in render([ASKED, said("assistant", text), ASKED])


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_texts_never_run_together(render, role):
    message = said(role, "Amount: 12\n", "34 items")
    for messages in ([message, ASKED], [ASKED, calling(call("a")), message]):
        assert "Amount: 12\n\n\n34 items" in render(messages)
    assert "1234" not in render([said(role, "Amount: 12\n"), said(role, "34 items"), ASKED])


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"line": "Fragi', """invalid_arguments:'{"line": "Fragi'"""),
        ("[1, 2]", "invalid_arguments:'[1, 2]'"),
        ([1, 2], "invalid_arguments:[1,2]"),
        ('{"a": 1e999}', """invalid_arguments:'{"a": 1e999}'"""),
        ('{"a":' * 200 + "1" + "}" * 200, "invalid_arguments:'" + '{"a":' * 200 + "1" + "}" * 200 + "'"),
        (json.dumps('{"a": 1}'), "a:1"),
        ("null", ""),
        (" ", ""),
    ],
    ids=range(8),
)
def test_past_arguments_are_shown_whatever_they_are(render, arguments, shown):
    text = render([ASKED, calling(call("a", arguments=arguments)), result("a", "no")])
    assert f"call:f{{{shown}}}<tool_call|>" in text.replace(QUOTE, "'")


def test_consecutive_assistant_messages_are_one_turn(render):
    results = [result("b", "2"), result("a", "1")]
    split = [said("assistant", "One."), calling(call("a", "f")), calling(call("b", "g")), said("assistant", "Two.")]
    whole = calling(call("a", "f"), call("b", "g"), content="One.\n\nTwo.")
    assert render([ASKED, *split, *results]) == render([ASKED, whole, *results])


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_media_from_a_role_that_cannot_have_any_is_named_and_left_out(render, role):
    messages = [{"role": role, "content": ["See:", {"type": "image_url", "image_url": "data:,"}]}, ASKED]
    assert "See:\n\n[image omitted]" in render(messages)
    assert Conversation(messages).attachments() == []


def test_no_result_is_lost(render):
    def blocks(*messages):
        return re.findall(r"response:(\w+)\{value:(.*?)\}", render([ASKED, *messages]).replace(QUOTE, ""))

    first, second = calling(call("a", "f")), calling(call("b", "g"))
    assert blocks(first, ASKED, second, result("b", "2"), result("a", "1")) == [("f", "1"), ("g", "2")]
    assert blocks(first, result("a", "1"), result("a", "2"), result("z", "3")) == [
        ("f", "1"),
        ("f", "2"),
        ("unknown", "3"),
    ]
    many = calling(*(call(str(index)) for index in range(130)))
    assert blocks(many, *(result(str(n), str(n)) for n in reversed(range(130)))) == [("f", str(n)) for n in range(130)]
    legacy = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    assert blocks(legacy, {"role": "function", "name": "f", "content": "1"}) == [("f", "1")]
    assert "user\n[Result of an earlier call of the tool unknown]\n\n14:20<turn|>" in render([result("z", "14:20")])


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
