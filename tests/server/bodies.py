"""A plain body for each dialect, and for each route one that uses most of its fields."""

from tests.server.scripted import MODEL, TIDE_SCHEMA

HI = [{"role": "user", "content": "Hi"}]
PLAIN = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 99},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
}

FUNCTION = {"name": "f", "description": "F.", "parameters": TIDE_SCHEMA, "strict": True}
TEXT = [{"type": "text", "text": "Hi"}]
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 5, "stream": False, "cache_salt": "s", "model": MODEL}
FORMAT = {"type": "json_schema", "schema": TIDE_SCHEMA, "json_schema": {"schema": TIDE_SCHEMA}}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": TEXT},
        {"role": "assistant", "content": "Hm", "reasoning": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "name": "f", "content": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CALL]}},
    "chat_template_kwargs": {"enable_thinking": True},
    "continue_final_message": False,
}
MESSAGES = {
    "system": TEXT,
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]},
    ],
    "tools": [{"name": "f", "input_schema": TIDE_SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "output_config": {"format": FORMAT},
}
RICH = {
    "/v1/chat/completions": CHAT
    | SAMPLING
    | {"response_format": FORMAT, "n": 1, "logit_bias": {"5": 1}, "stop": ["x"]},
    "/v1/completions": SAMPLING
    | {"prompt": [[2, 5]], "echo": True, "structured_outputs": {"choice": ["a"]}, "seed": 1},
    "/v1/messages": MESSAGES | SAMPLING | {"max_tokens": 9, "stop_sequences": ["x"]},
    "/v1/responses": SAMPLING
    | {
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "reasoning", "summary": [], "encrypted_content": "culet:SGk="},
            {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": TEXT},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "tool_choice": {"type": "function", "name": "f", "namespace": "n"},
        "text": {"format": FORMAT},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [2, 5]},
}
