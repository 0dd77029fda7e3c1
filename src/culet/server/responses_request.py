"""A request to OpenAI's Responses API, as a job."""

import base64
import logging
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from culet.errors import InvalidRequestError
from culet.server.body import Json, TokenCount, Unsupported, convert, decode_body
from culet.server.formats import Effort, ResponseFormat, thinking_variables
from culet.server.openai import UNSUPPORTED, SamplingFields
from culet.server.parts import with_media
from culet.text.conversation import Conversation
from culet.text.jobs import Job
from culet.text.media.attachments import Field, image_budget

_log = logging.getLogger(__name__)

_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED,
    # Nothing is stored, so nothing can be referred to.
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    # Nor are these built for this dialect.
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "n": (1,),
    "structured_outputs": ({},),
    **dict.fromkeys(("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}
_SEAL = "culet:"  # Begins the `encrypted_content` that this server wrote, which is plain Base64.
_CUSTOM_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Part(msgspec.Struct):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image", "input_audio"
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    input_audio: Json | None = None


class _Message(msgspec.Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    status: str | None = None


class _Reasoning(msgspec.Struct, tag="reasoning"):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _Call(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None = None


class _CustomCall(_Call, tag="custom_tool_call"):
    input: str | None = None


class _Output(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: str | list[_Part]


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


class _HostedCall(msgspec.Struct, tag="web_search_call"):
    """Left by another server. It holds no result."""


_Item = _Message | _Reasoning | _Call | _CustomCall | _Output | _CustomOutput | _HostedCall


class _Tool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None  # Of a custom tool's input.
    tools: "list[_Tool] | None" = None  # Of a namespace.


class _NamedTool(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[_NamedTool] | None" = None


class _ReasoningConfig(msgspec.Struct):
    effort: Effort | None = None


class _TextConfig(msgspec.Struct):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ToolName(NamedTuple):
    """How the client knows a tool. The model sees one flat list of functions."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # It takes free text, which the model gives as the one argument, `input`.


class ResponsesBody(SamplingFields, kw_only=True):
    model: str | None = None
    input: str | Annotated[list[Json], msgspec.Meta(min_length=1)]
    instructions: str | None = None
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = msgspec.field(default_factory=dict)
    text: Json = msgspec.field(default_factory=dict)
    include: list[str] = msgspec.field(default_factory=list)
    metadata: Json = msgspec.field(default_factory=dict)
    stream: bool = False
    max_output_tokens: TokenCount | None = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    mm_processor_kwargs: Json | None = None
    cache_salt: str | None = None
    prompt_cache_options: Json = msgspec.field(default_factory=dict)

    @staticmethod
    def decode(fields: Json) -> "ResponsesBody":
        return decode_body(fields, ResponsesBody, _UNSUPPORTED)

    def job(self) -> tuple[Job, dict[str, ToolName]]:
        """Also the client's name for each tool, by the name that the model sees."""
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequestError("include cannot ask for logprobs; /v1/chat/completions has them.", "include")
        if self.prompt_cache_options.get("prewarm"):
            param = "prompt_cache_options.prewarm"
            raise InvalidRequestError(f"{param} is not supported; set max_output_tokens to 1 instead.", param)
        form = convert(self.text, _TextConfig, "text").format
        params = self.params(max_tokens=self.max_output_tokens, structured_outputs=form and form.form("text.format"))
        items = self._items()
        tools, names = _flatten_tools(convert(self.tools, list[_Tool], "tools"))
        effort = convert(self.reasoning, _ReasoningConfig, "reasoning").effort
        last = items[-1]
        conversation = Conversation(
            _messages(items, self.instructions),
            tools,
            self._tool_choice(),
            self.parallel_tool_calls,
            continue_final_message=isinstance(last, _Message)
            and last.role == "assistant"
            and last.status != "completed",
            template_variables=thinking_variables(effort) | self.chat_template_kwargs,
            image_budget=image_budget(self.mm_processor_kwargs),
        )
        return Job([conversation], params, self.cache_salt, clamps_max_tokens=True), names

    def _items(self) -> list[_Item]:
        if isinstance(self.input, str):
            return [_Message("user", self.input)]
        typed = [item | {"type": item.get("type") or "message"} for item in self.input]
        items: list[_Item] = convert(typed, list[_Item], "input")
        return items

    def _tool_choice(self) -> str | Json:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        choice: _NamedTool = convert(self.tool_choice, _NamedTool, "tool_choice")
        named = [_function(_flat_name(tool.name or "", tool.namespace)) for tool in choice.tools or [choice]]
        if choice.type != "allowed_tools":
            return named[0]
        return {"type": choice.type, choice.type: {"mode": choice.mode or "auto", "tools": named}}


def seal(thought: str) -> str:
    """The form in which a client that keeps no state on the server hands a thought back."""
    return _SEAL + base64.b64encode(thought.encode()).decode()


def _unseal(sealed: str | None) -> str:
    try:
        return base64.b64decode(sealed.removeprefix(_SEAL)).decode() if sealed and sealed.startswith(_SEAL) else ""
    except ValueError:
        return ""


def _messages(items: list[_Item], instructions: str | None) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    call_ids = set()

    def turn() -> Json:
        """The items that the model wrote in a row make one message."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        match item:
            case _Message(role="assistant"):
                turn()["content"] += _pieces(item.content, f"input[{index}].content")
            case _Message():
                content = with_media(_pieces(item.content, f"input[{index}].content"))
                messages.append({"role": item.role, "content": content})
            case _Reasoning():
                turn()["reasoning"].append(
                    _text(item.content) or _unseal(item.encrypted_content) or _text(item.summary)
                )
            case _Call():
                arguments = {"input": item.input or ""} if isinstance(item, _CustomCall) else item.arguments
                function = _function(_flat_name(item.name, item.namespace), arguments=arguments)
                turn()["tool_calls"].append({"id": item.call_id, **function})
                call_ids.add(item.call_id)
            case _Output() if item.call_id not in call_ids:
                where = f"input[{index}].call_id"
                raise InvalidRequestError(f"{where} answers no earlier call; send the calls back too.", where)
            case _Output():
                content = with_media(_pieces(item.output, f"input[{index}].output"))
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
    for message in messages:
        if message["role"] == "assistant":
            message |= {name: with_media(message[name]) for name in ("content", "reasoning")}
    return messages


def _flatten_tools(given: list[_Tool]) -> tuple[list[Json], dict[str, ToolName]]:
    tools, names = [], {}
    for outer in given:
        namespace = outer.name if outer.type == "namespace" else None
        preface = outer.description if namespace else None  # Said once, with the namespace's first tool.
        for tool in (outer.tools or []) if namespace else [outer]:
            if tool.type not in ("function", "custom"):
                _note_skipped(tool.type[:40])
                continue
            flat_name, is_custom = _flat_name(tool.name or "", namespace), tool.type == "custom"
            definition = (tool.format or {}).get("definition")
            words = [preface, tool.description, definition and f"The input follows this grammar:\n{definition}"]
            description, preface = "\n\n".join(filter(None, words)), None
            parameters = _CUSTOM_SCHEMA if is_custom else tool.parameters
            tools.append(_function(flat_name, description=description, parameters=parameters, strict=tool.strict))
            names[flat_name] = ToolName(tool.name or "", namespace, is_custom)
    return tools, names


@lru_cache(maxsize=32)  # An agent lists the same tools with every request.
def _note_skipped(tool_type: str) -> None:
    _log.info("Tools of the type %r run on OpenAI's servers, so the model is not offered them.", tool_type)


def _function(name: str, **fields: Any) -> Json:
    return {"type": "function", "function": {"name": name, **fields}}


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _pieces(content: str | list[_Part], where: str) -> list[str | Json]:
    if isinstance(content, str):
        return [content]
    return [_piece(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _piece(part: _Part, where: str) -> str | Json:
    if part.type == "input_audio":
        return {"type": "input_audio", "input_audio": part.input_audio, "field": Field(where)}
    if part.type != "input_image":
        return _text([part])
    if part.image_url is None:
        raise InvalidRequestError(f"{where} needs an image_url; this server stores no files.", where)
    return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}, "field": Field(where)}


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(part.text or part.refusal or "" for part in content or ())
