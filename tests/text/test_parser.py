"""The inputs in model_output.jsonl were written for these tests, and their expected values are model-labelled."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from culet import parse_reply
from culet.text.markers import ENDS_OF_TURN, MARKERS, QUOTE

CASES = list(map(json.loads, Path(__file__).with_name("model_output.jsonl").read_text().splitlines()))
SCHEMA = {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def parse(raw, tools=TOOLS, in_thought=False):
    """Whole, having checked that pieces of several sizes give exactly the same."""
    whole = parse_reply([raw], tools, in_thought)
    for size in (1, 2, 3, 5, 8, 13):
        assert parse_reply([raw[at : at + size] for at in range(0, len(raw), size)], tools, in_thought) == whole
    return whole


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_model_output(case):
    reply = parse(case["raw"], case.get("tools"), case["id"].startswith("prefilled-"))
    reply |= {name: (reply[name] or "").strip() or None for name in ("content", "reasoning")}
    assert json.dumps(reply, sort_keys=True) == json.dumps(case["expect"], sort_keys=True)  # Tells 1 from true.


@pytest.mark.parametrize(
    ("raw", "arguments"),
    [
        ('<|tool_call>call:f(n=1, zip="a\\n")<tool_call|>', {"n": 1, "zip": "a\n"}),
        ("<|tool_call>:f{n:1}<tool_call|>", {"n": 1}),
        ("<|tool_call>call : f{n:1}<tool_call|>", {"n": 1}),
        ("<|tool_call>call:f{n=1,}<tool_call|>", {"n": 1}),
        ("<|tool_call>f{zip:10115}<tool_call|>", {"zip": "10115"}),
        ("\ncall:f{n:1}<tool_call|><turn|>", {"n": 1}),
        ("<|tool_call>call:f{n:1}<|tool_response>", {"n": 1}),
    ],
)
def test_a_stray_call_is_recovered_if_its_meaning_is_certain(raw, arguments):
    assert parse(raw) == {"content": None, "reasoning": None, "tool_calls": [{"name": "f", "arguments": arguments}]}


@pytest.mark.parametrize(
    "raw",
    [
        "<|tool_call>call:f{n:12",
        "<|tool_call>call:f{n:12}",
        '<|tool_call>call:f{zip:<|"|>10',
        "<|tool_call>call:f{n:12<turn|>",
        "<|tool_call>call:f{n:1 zip:2}<tool_call|>",
        "<|tool_call>call:f(12)<tool_call|>",
        "<|tool_call>call:f{n:[1,2<tool_call|>",
        "<|tool_call>call:f{n:1e999}<tool_call|>",
        '<|tool_call>call:f{zip:"\\ud800"}<tool_call|>',
        pytest.param("<|tool_call>call:f{n:" + "[" * 2000 + "]" * 2000 + "}<tool_call|>", id="deep"),
        "call:f{n:1} is how I would write it<turn|>",
        "call:",
    ],
)
def test_a_call_that_is_cut_or_in_doubt_comes_back_as_text(raw):
    text = re.sub(r"<\|tool_call>|<tool_call\|>|<turn\|>", "", raw).replace(QUOTE, '"')
    assert parse(raw) == {"content": text, "reasoning": None, "tool_calls": []}


def test_nothing_is_a_call_where_the_list_of_tools_is_empty():
    raw = "<|tool_call>call:g{}<tool_call|>"
    assert parse(raw, tools=[])["content"] == "call:g{}"
    assert parse(raw, tools=None)["tool_calls"] == [{"name": "g", "arguments": {}}]


def test_a_prompted_thought_that_ends_the_turn_is_also_the_answer():
    assert parse("It is 14:20.<turn|>", in_thought=True)["content"] == "It is 14:20."
    assert parse("It is 14:", in_thought=True) == {"content": None, "reasoning": "It is 14:", "tool_calls": []}


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_whitespace_is_dropped_only_after_a_thought(tools):
    assert parse("  indented\n", tools)["content"] == "  indented\n"
    assert parse(" \n", tools)["content"] == " \n"
    assert parse("<|channel>thought\nHm<channel|>\n\nYes", tools)["content"] == "Yes"


FRAGMENTS = [*MARKERS, *ENDS_OF_TURN, "call:f{", "thought", "<|", *"\n {}[]():=,\"'\\<n1"]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=16).map("".join), st.booleans())
def test_any_output_parses_alike_in_pieces_and_shows_no_marker(raw, in_thought):
    reply = parse(raw, in_thought=in_thought)
    assert QUOTE.encode() not in f"{reply['content']} {reply['reasoning']}".encode()
