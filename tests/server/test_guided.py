"""A real engine under grammars. The model's weights are random, so only a grammar can make it say these things."""

import json

import pytest

openai = pytest.importorskip("openai")

ASKED = [{"role": "user", "content": "Tides?"}]
SCHEMA = {
    "type": "object",
    "properties": {"harbour": {"$ref": "#/$defs/harbour"}, "high": {"type": "boolean"}},
    "required": ["harbour", "high"],
    "additionalProperties": False,
    "$defs": {"harbour": {"enum": ["Brest", "Cork"]}},
}
FUNCTION = {"name": "tide", "parameters": SCHEMA}
FORMAT = {"type": "json_schema", "name": "tide", "schema": SCHEMA}


def fits(value):
    return value in [{"harbour": harbour, "high": high} for harbour in ("Brest", "Cork") for high in (True, False)]


def test_a_chat_tool_loop_with_a_budget_and_a_cached_prefix(gemma):
    tools = [{"type": "function", "function": FUNCTION}]
    options = {"model": "gemma", "tools": tools, "max_tokens": 99, "seed": 0, "reasoning_effort": "low"}
    named = {"type": "function", "function": {"name": "tide"}}
    budget = {"thinking_token_budget": 3}
    (choice,) = gemma.chat.completions.create(messages=ASKED, tool_choice=named, extra_body=budget, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "tide")
    assert fits(json.loads(call.function.arguments))

    history = [*ASKED, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "14:20"}]
    extras = budget | {"guided_choice": ["Soon.", "Later."]}
    final = gemma.chat.completions.create(messages=history, tool_choice="none", extra_body=extras, **options)
    assert final.choices[0].message.content in extras["guided_choice"]
    assert final.usage.completion_tokens_details.reasoning_tokens == 3
    assert final.usage.prompt_tokens_details.cached_tokens > 0


def test_a_responses_tool_loop(gemma):
    options = {"model": "gemma", "tools": [{"type": "function", **FUNCTION, "strict": False}], "max_output_tokens": 99}
    options["extra_body"] = {"seed": 0}
    with gemma.responses.stream(input=ASKED, tool_choice="required", parallel_tool_calls=False, **options) as stream:
        (call,) = stream.get_final_response().output
    assert fits(json.loads(call.arguments))
    history = [*ASKED, call, {"type": "function_call_output", "call_id": call.call_id, "output": "14:20"}]
    final = gemma.responses.create(input=history, tool_choice="none", text={"format": FORMAT}, **options)
    assert fits(json.loads(final.output_text))


def test_a_messages_tool_loop(gemma_server):
    options = {"model": "gemma", "tools": [{"name": "tide", "input_schema": SCHEMA}], "max_tokens": 99}
    options["extra_body"] = {"temperature": 0}  # This dialect has no seed.
    with gemma_server.anthropic_client("secret") as client:
        with client.messages.stream(messages=ASKED, tool_choice={"type": "tool", "name": "tide"}, **options) as stream:
            calling = stream.get_final_message()
        (call,) = calling.content
        assert calling.stop_reason == "tool_use"
        assert fits(call.input)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "14:20"}
        history = [*ASKED, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        final = client.messages.create(
            messages=history, tool_choice={"type": "none"}, output_config={"format": FORMAT}, **options
        )
    assert fits(json.loads(final.content[0].text))


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_does_not_compile_is_a_400(gemma, stream):
    broken = {"type": "json_schema", "json_schema": {"name": "broken", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError) as caught:
        gemma.chat.completions.create(model="gemma", messages=ASKED, response_format=broken, stream=stream)
    assert caught.value.param == "response_format"
