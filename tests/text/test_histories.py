"""Random conversations, against transformers' rendering of the same template.

Culet differs on purpose in these ways and no others. The first four are applied to transformers' input or output here.

1. Neighbouring texts are joined by a blank line, where the template would run them together: the parts of a message,
   the leading system messages, and consecutive assistant messages, which make one message.
2. Text beside calls comes before them, as the model wrote it, and not after their results.
3. Results come in the order of their calls, and a missing one is empty.
4. A later developer message is a system message, and a thought is trimmed.
5. Special tokens in a client's text stay text, but for the thinking switch and the thoughts that are stripped.
6. What transformers refuses or drops is shown: arguments that are no object, and results that follow no call.
"""

import copy
import itertools
import json
import re

import pytest

from culet.text.conversation import Conversation
from culet.text.tokenizer import Tokenizer
from tests.mutations import cases

TEXTS = ["12\n", "34 items", " Is 1 < 2? ", "<b>é</b> 🦙", "a\n\nb", "{x:1}"]
INLINE_THOUGHTS = ["<|channel>thought\nHm.<channel|>Oak.", "Elm.<|channel>thought\nHm"]
VALUES = [None, True, -1, 2.5e-7, 2**70, "", " <a> ", [], {}, [1, "x", [False]], {"b": 1, "A": {"<": None}, "a": 2}]
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "1 < 2"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does f.", "parameters": PARAMETERS}}]


def as_parts(texts):
    return [{"type": "text", "text": text} for text in texts]


def random_content(rng, texts=TEXTS):
    """Ours, and transformers'."""
    chosen = rng.choices(texts, k=rng.choice([1, 1, 2, 3]))
    joined = "\n\n".join(chosen)
    return (joined, joined) if rng.random() < 0.5 else (as_parts(chosen), as_parts([joined]))


def random_calling_turn(rng, ids):
    calls = [
        {
            "id": str(next(ids)),
            "type": "function",
            "function": {
                "name": rng.choice("fg"),
                "arguments": {key: rng.choice(VALUES) for key in rng.sample("aBc", 2)},
            },
        }
        for _ in range(rng.randint(1, 3))
    ]
    sent = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in calls
    ]
    text, thought, cut = rng.choice(["", "Looking."]), rng.choice(["", "Hm."]), rng.randint(0, len(calls))
    ours = [
        {"role": "assistant", "content": text or None, "reasoning_content": thought + "\n", "tool_calls": sent[:cut]}
    ]
    ours += [{"role": "assistant", "tool_calls": sent[cut:]}] * (cut < len(calls))
    theirs = [{"role": "assistant", "content": text}] * bool(text)
    theirs.append({"role": "assistant", "reasoning": thought, "tool_calls": calls})
    results = []
    for index, call in enumerate(calls):
        own, other = random_content(rng) if index == 0 or rng.random() < 0.8 else (None, "")
        results += [{"role": "tool", "tool_call_id": call["id"], "content": own}] * bool(own)
        theirs.append({"role": "tool", "tool_call_id": call["id"], "content": other})
    return ours + rng.sample(results, len(results)), theirs


def random_history(rng):
    ours, theirs, ids = [], [], itertools.count()

    def add(role, contents, their_role=None, **fields):
        ours.append({"role": role, "content": contents[0], **fields})
        theirs.append({"role": their_role or role, "content": contents[1], **fields})

    if rng.random() < 0.6:
        add(rng.choice(["system", "developer"]), random_content(rng))
    for _ in range(rng.randint(1, 3)):
        add("user", random_content(rng))
        if rng.random() < 0.1:
            add("developer", random_content(rng), "system")
        for _ in range(rng.choice([0, 0, 1, 2])):
            own, other = random_calling_turn(rng, ids)
            ours += own
            theirs += other
        if rng.random() < 0.7:
            inline = rng.choice(INLINE_THOUGHTS)
            contents = rng.choice([random_content(rng), (inline, inline), (as_parts([inline]),) * 2])
            add("assistant", contents, reasoning=rng.choice(["", "So."]))
    return ours, theirs


@pytest.mark.parametrize(
    ("files", "template_of"),
    [("small_e4b", None), ("published_e4b", None), ("small_e4b", "gemma-4-31B-it")],
)
def test_conversations_render_as_in_transformers(request, files, template_of):
    from transformers import PreTrainedTokenizerFast

    folder, template = request.getfixturevalue(files), None
    if template_of:
        template = (
            request.getfixturevalue("shared") / "gemma4/configs" / template_of / "chat_template.jinja"
        ).read_text()
    tokenizer, oracle = Tokenizer(folder, template), PreTrainedTokenizerFast.from_pretrained(folder)
    for rng in cases(150):
        (ours, theirs), tools, opens_turn = random_history(rng), rng.choice([[], TOOLS]), rng.random() < 0.8
        variables = {name: True for name in ("enable_thinking", "preserve_thinking") if rng.random() < 0.5}
        text = oracle.apply_chat_template(
            theirs, tools or None, chat_template=template, add_generation_prompt=opens_turn, tokenize=False, **variables
        )
        text = re.sub(r"(Looking\.)(<\|channel>thought\nHm\.\n<channel\|>)", r"\2\1", text)
        given = copy.deepcopy(ours)
        conversation = Conversation(ours, tools, add_generation_prompt=opens_turn, template_variables=variables)
        token_ids = tokenizer.encode_chat(conversation)
        assert tokenizer.decode(token_ids) == text, ours
        assert token_ids == oracle.encode(text, add_special_tokens=False)
        assert ours == given


def test_the_tests_template_renders_as_googles(gemma_tokenizer, published_tokenizer):
    leaves = [{}, {"enum": ["a", None]}, {"enum": [1], "description": "One."}, {"type": ["string", "number"]}]
    arrays = [{"type": "array", "items": each} for each in (*leaves, PARAMETERS, {"items": {"minimum": 0}})]
    schemas = [*leaves, *arrays, {"type": "object"}, PARAMETERS]
    media = [{"type": "image_url", "image_url": "data:,"}, "Look.", {"type": "audio_url", "audio_url": "data:,"}]
    for rng in cases(100):
        messages, _ = random_history(rng)
        messages = rng.choice([messages, rng.choices(messages, k=len(messages))])
        messages = [each | {"content": media} if rng.random() < 0.1 else each for each in messages]
        parameters = rng.choice([{}, {"properties": {key: rng.choice(schemas) for key in "aBc"}, "required": ["a"]}])
        tools = rng.choice(
            [[], [{"function": {"name": "f", "parameters": parameters}}, TOOLS[0] | {"function": {"name": "g"}}]]
        )
        variables = {name: rng.random() < 0.5 for name in ("enable_thinking", "preserve_thinking")}
        conversation = Conversation(messages, tools, template_variables=variables)
        ours, googles = (each.decode(each.encode_chat(conversation)) for each in (gemma_tokenizer, published_tokenizer))
        assert ours == googles


def test_no_order_of_messages_is_refused_or_loses_a_result(gemma_tokenizer):
    for rng in cases(100):
        messages, _ = random_history(rng)
        messages = rng.choices(messages, k=len(messages))
        messages = [
            message | {"content": f"result {index}."} if message["role"] == "tool" else message
            for index, message in enumerate(messages)
        ]
        text = gemma_tokenizer.decode(gemma_tokenizer.encode_chat(Conversation(messages)))
        assert all(text.count(message["content"]) == 1 for message in messages if message["role"] == "tool"), messages
