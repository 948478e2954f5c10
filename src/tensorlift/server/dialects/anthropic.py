"""Anthropic's messages."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.parts import Parsed
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.model import Prompt
from tensorlift.server.dialects import asking
from tensorlift.server.dialects.asking import MESSAGES, TOOLS, Asking, Count, Effort, Stops
from tensorlift.server.dialects.blocks import Block, BlockWriter
from tensorlift.server.dialects.body import missing
from tensorlift.server.dialects.conversation import Conversation
from tensorlift.server.dialects.writer import Json, Usage, Writer, new_id
from tensorlift.server.errors import ApiError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# By a block's kind: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Nothing checks it, but clients drop a thinking block that has none.
_SIGNATURE = "unsigned"


class Text(msgspec.Struct, tag="text"):
    text: str


class Thought(msgspec.Struct, tag="thinking"):
    thinking: str


class RedactedThought(msgspec.Struct, tag="redacted_thinking"):
    """From a conversation that began with another server."""


class ToolUse(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResult(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text] | None = None
    is_error: bool | None = None


class Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Text | Thought | RedactedThought | ToolUse | ToolResult]

    def add_to(self, conversation: Conversation) -> None:
        for block in [Text(self.content)] if isinstance(self.content, str) else self.content:
            match block:
                case Text(text):
                    conversation.say(self.role, [text])
                case Thought(text):
                    conversation.think([text])
                case ToolUse(call_id, name, arguments):
                    conversation.call(call_id, name, arguments)
                case ToolResult(call_id, content, is_error):
                    texts = _texts(content)
                    # A chat template has no flag for a failure.
                    conversation.result(call_id, ["Error: " + "\n".join(texts)] if is_error else texts)


class Tool(msgspec.Struct):
    name: str
    input_schema: Json
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_option(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise missing("tool_choice.name")
        return {"type": "function", "function": {"name": self.name}}


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: Format | None = None


class MessagesRequest(Asking, kw_only=True):
    prompt_field = "messages"
    option_fields: ClassVar = {
        **Asking.option_fields,
        "schema": "output_config.format.schema",
        "continue_final_message": "messages",
    }
    # `context_management` lets a server shorten a long prompt, which this one refuses instead.
    ignored = frozenset({
        *("cache_control", "context_management", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"),
        *("user_profile_id", "workspace_id"),
    })  # fmt: skip
    advice: ClassVar = {"output_format": "Use `output_config.format`", "stop": "Use `stop_sequences`"}

    messages: Annotated[list[Message], MESSAGES]
    system: str | list[Text] | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops = []  # noqa: RUF012
    tools: Annotated[list[Tool], TOOLS] = []  # noqa: RUF012
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    chat_template_kwargs: Json | None = None

    def prompts(self) -> Sequence[Prompt]:
        conversation = Conversation()
        if self.system:
            conversation.say("system", _texts(self.system))
        for message in self.messages[:-1] if self._has_empty_prefill else self.messages:
            message.add_to(conversation)
        return [conversation.messages(self.prompt_field)]

    def options(self) -> dict[str, Any]:
        config, thinks = self.output_config, self.thinking.type != "disabled"
        tools = [asking.function_tool(x.name, x.description, x.input_schema, x.strict) for x in self.tools]
        return super().options() | {
            "max_tokens": self.max_tokens,
            "stop": [text for text in self.stop_sequences if text],
            "tools": tools or None,
            "tool_choice": self.tool_choice.as_option(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "schema": config.format and config.format.schema,
            "template_args": asking.template_args(self.chat_template_kwargs, config.effort, thinks),
            "continue_final_message": self.messages[-1].role == "assistant" and not self._has_empty_prefill,
        }

    def writer(self, model: str, tokenizer: Tokenizer, decoders: list[Decoder]) -> Writer:
        return _MessageWriter(self, model, decoders)

    @property
    def _has_empty_prefill(self) -> bool:
        return self.messages[-1].role == "assistant" and not self.messages[-1].content


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class _MessageWriter(BlockWriter):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, request: MessagesRequest, model: str, decoders: list[Decoder]) -> None:
        super().__init__(model, decoders)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._max_tokens, self._stop_sequences = request.max_tokens, request.stop_sequences

    def whole(self) -> Json:
        content = []
        for block in self._blocks:
            if block.kind != "call":
                content.append(_content(block))
            else:  # A call that was cut off has no object to give as its input.
                calls = Parsed("", None, [(block.first, block.text)]).whole_calls()
                content += [_content(block) | {"input": call.arguments} for call in calls]
        return self._head | {"content": content, "usage": self._usage()} | self._stop()

    def opening(self) -> list[Json]:
        usage = {"input_tokens": Usage.of(self.decoders).prompt, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | empty}]

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def failing(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def _begun(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _grown(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: text})

    def _ended(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        signature = _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        return [signature, stop] if block.kind == "reasoning" else [stop]

    def _stop(self) -> Json:
        transcript = self._transcript
        if transcript.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": transcript.stop_string}
        is_context_full = len(transcript.token_ids) != self._max_tokens
        limit = "model_context_window_exceeded" if is_context_full else "max_tokens"
        reasons = {"stop": "end_turn", "tool_calls": "tool_use", "length": limit}
        return {"stop_reason": reasons[str(transcript.finish_reason)], "stop_sequence": None}

    def _usage(self) -> Json:
        """Here, unlike with OpenAI, the input leaves out what was cached."""
        usage = Usage.of(self.decoders)
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.reply,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.first.call_id, "name": block.first.text, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _texts(content: str | list[Text] | None) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content or ()]
