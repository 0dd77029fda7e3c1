"""A request to Anthropic's Messages API, as a job."""

from typing import Annotated, Any, Literal

import msgspec

from culet.errors import InvalidRequestError
from culet.server.body import Json, TokenCount, Unsupported, convert, decode_body
from culet.server.formats import ResponseFormat
from culet.server.parts import with_media
from culet.text.conversation import Conversation
from culet.text.jobs import Job
from culet.text.media.attachments import Field, data_url, image_budget
from culet.text.params import MAX_STOP_CHARS, SamplingParams

_UNSUPPORTED: Unsupported = {"mcp_servers": ([],), "container": ()}

# Claude Code opens its system prompt with this line, which differs between runs and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"

_StopString = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_STOP_CHARS)]


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Base64Source(msgspec.Struct, tag="base64"):
    data: str


class _UrlSource(msgspec.Struct, tag="url"):
    url: str


class _Image(msgspec.Struct, tag="image"):
    source: _Base64Source | _UrlSource


class _ToolReference(msgspec.Struct, tag="tool_reference"):
    tool_name: str


class _Thinking(msgspec.Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(msgspec.Struct, tag="redacted_thinking"):
    """Another model's thought, which only its maker can read."""


class _ToolUse(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image | _ToolReference] | None = None
    is_error: bool | None = None


class _User(msgspec.Struct, tag_field="role", tag="user"):
    content: str | list[_Text | _Image | _ToolResult]


class _Assistant(msgspec.Struct, tag_field="role", tag="assistant"):
    content: str | list[_Text | _Thinking | _RedactedThinking | _ToolUse]


class _System(msgspec.Struct, tag_field="role", tag="system"):
    content: str | list[_Text]


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenCount | None = None


class _OutputConfig(msgspec.Struct):
    format: ResponseFormat | None = None


class MessagesBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    messages: Annotated[list[_User | _Assistant | _System], msgspec.Meta(min_length=1)]
    system: str | list[_Text] = ""
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: ResponseFormat | None = None  # The older place of `output_config.format`.
    stream: bool = False
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop_sequences: list[_StopString] | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    mm_processor_kwargs: Json | None = None

    @staticmethod
    def decode(fields: Json) -> "MessagesBody":
        return decode_body(fields, MessagesBody, _UNSUPPORTED)

    def job(self) -> Job:
        form = self.output_config.format or self.output_format
        param = "output_config.format" if self.output_config.format else "output_format"
        params = SamplingParams(
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,  # The engine always yields a token.
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            stop=self.stop_sequences,
            structured_outputs=form.form(param) if form else None,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
        )
        return Job([self.conversation()], params, self.cache_salt, clamps_max_tokens=True)

    def conversation(self) -> Conversation:
        messages = self._messages()
        last, choice = messages[-1], self.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return Conversation(
            messages,
            [_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            named if choice.type == "tool" else "required" if choice.type == "any" else choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
            template_variables=thinking | self.chat_template_kwargs,
            image_budget=image_budget(self.mm_processor_kwargs),
        )

    def _messages(self) -> list[Json]:
        system = _text([block for block in _blocks(self.system) if not block.text.startswith(_BILLING_HEADER)])
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        call_ids: list[str] = []
        for index, message in enumerate(self.messages):
            blocks = _blocks(message.content)
            if isinstance(message, _Assistant):
                messages.append(_assistant_message(blocks))
                call_ids = [call["id"] for call in messages[-1]["tool_calls"]] or call_ids
                continue
            where = f"messages[{index}].content"
            results = {place: block for place, block in enumerate(blocks) if isinstance(block, _ToolResult)}
            for place, result in results.items():
                if result.tool_use_id not in call_ids:
                    raise InvalidRequestError(f"{where} has a tool_use_id that answers no recent tool_use.", where)
                messages.append(_result_message(result, f"{where}[{place}].content"))
            if (content := with_media(_pieces(blocks, where))) or not results:
                messages.append({"role": "user" if isinstance(message, _User) else "system", "content": content})
        return messages


def _assistant_message(blocks: list[Any]) -> Json:
    calls = [block for block in blocks if isinstance(block, _ToolUse)]
    return {
        "role": "assistant",
        "content": _text(blocks),
        "reasoning": "\n\n".join(block.thinking for block in blocks if isinstance(block, _Thinking)),
        "tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls],
    }


def _result_message(result: _ToolResult, where: str) -> Json:
    pieces = _pieces(_blocks(result.content or ""), where)
    text = "Error: " * bool(result.is_error) + "\n\n".join(piece for piece in pieces if isinstance(piece, str))
    images = [piece for piece in pieces if not isinstance(piece, str)]
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": with_media([text, *images])}


def _pieces(blocks: list[Any], where: str) -> list[str | Json]:
    pieces: list[str | Json] = []
    for index, block in enumerate(blocks):
        match block:
            case _Text(text) | _ToolReference(text):
                pieces.append(text)
            case _Image(source):
                url = source.url if isinstance(source, _UrlSource) else data_url(source.data)
                pieces.append({"type": "image_url", "image_url": url, "field": Field(f"{where}[{index}]")})
    return pieces


def _tool(given: Json, where: str) -> Json:
    if given.get("type") not in (None, "custom"):
        raise InvalidRequestError(f"{where} is one of Anthropic's own tools; give it an input_schema instead.", where)
    tool: _Tool = convert(given, _Tool, where)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}


def _blocks(content: str | list[Any]) -> list[Any]:
    return [_Text(content)] if isinstance(content, str) else content


def _text(blocks: list[Any]) -> str:
    return "\n\n".join(block.text for block in blocks if isinstance(block, _Text))
