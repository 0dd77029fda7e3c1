"""A request to OpenAI's Responses API, as a job."""

import logging
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

import msgspec

from culet.errors import InvalidRequestError
from culet.server.body import Json, TokenCount, Unsupported, convert, decode_body
from culet.server.formats import Effort, ResponseFormat, thinking_variables
from culet.server.openai import UNSUPPORTED, SamplingFields
from culet.server.responses_items import as_messages, chat_function, flat_tool_name, is_unfinished, read_items
from culet.text.conversation import Conversation
from culet.text.jobs import Job
from culet.text.media.attachments import image_budget

logger = logging.getLogger(__name__)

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
_CUSTOM_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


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
        items = read_items(self.input)
        tools, names = _flatten_tools(convert(self.tools, list[_Tool], "tools"))
        effort = convert(self.reasoning, _ReasoningConfig, "reasoning").effort
        conversation = Conversation(
            as_messages(items, self.instructions),
            tools,
            self._tool_choice(),
            self.parallel_tool_calls,
            continue_final_message=is_unfinished(items[-1]),
            template_variables=thinking_variables(effort) | self.chat_template_kwargs,
            image_budget=image_budget(self.mm_processor_kwargs),
        )
        return Job([conversation], params, self.cache_salt, clamps_max_tokens=True), names

    def _tool_choice(self) -> str | Json:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        choice: _NamedTool = convert(self.tool_choice, _NamedTool, "tool_choice")
        named = [chat_function(flat_tool_name(tool.name or "", tool.namespace)) for tool in choice.tools or [choice]]
        if choice.type != "allowed_tools":
            return named[0]
        return {"type": choice.type, choice.type: {"mode": choice.mode or "auto", "tools": named}}


def _flatten_tools(given: list[_Tool]) -> tuple[list[Json], dict[str, ToolName]]:
    tools, names = [], {}
    for outer in given:
        namespace = outer.name if outer.type == "namespace" else None
        preface = outer.description if namespace else None  # Said once, with the namespace's first tool.
        for tool in (outer.tools or []) if namespace else [outer]:
            if tool.type not in ("function", "custom"):
                _note_skipped(tool.type[:40])
                continue
            flat_name, is_custom = flat_tool_name(tool.name or "", namespace), tool.type == "custom"
            definition = (tool.format or {}).get("definition")
            words = [preface, tool.description, definition and f"The input follows this grammar:\n{definition}"]
            description, preface = "\n\n".join(filter(None, words)), None
            parameters = _CUSTOM_SCHEMA if is_custom else tool.parameters
            tools.append(chat_function(flat_name, description=description, parameters=parameters, strict=tool.strict))
            names[flat_name] = ToolName(tool.name or "", namespace, is_custom)
    return tools, names


@lru_cache(maxsize=32)  # An agent lists the same tools with every request.
def _note_skipped(tool_type: str) -> None:
    logger.info("Tools of the type %r run on OpenAI's servers, so the model is not offered them.", tool_type)
