"""OpenAI's responses, without stored state."""

import time
from collections.abc import Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.model import Prompt
from tensorlift.server.dialects import asking
from tensorlift.server.dialects.asking import MESSAGES, TOOLS, Asking, Count, Effort
from tensorlift.server.dialects.blocks import Block, BlockWriter
from tensorlift.server.dialects.body import missing, unsupported
from tensorlift.server.dialects.conversation import Conversation
from tensorlift.server.dialects.writer import Json, Usage, Writer, new_id
from tensorlift.server.errors import ApiError

_STATELESS = "This server stores nothing: send the whole conversation as `input`"
_ITEM_FIELDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}
# By a block's kind: the stem of its events' names, and the start of its id.
_STEMS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}


class TextPart(msgspec.Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Item(msgspec.Struct):
    """One struct for all types, since a message may leave its type out."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[TextPart] | None = None
    summary: list[TextPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[TextPart] | None = None

    def add_to(self, conversation: Conversation, place: str) -> None:
        for name in _ITEM_FIELDS[self.type]:
            if getattr(self, name) is None:
                raise missing(f"{place}.{name}")
        if self.type == "message":
            conversation.say("system" if self.role == "developer" else str(self.role), _texts(self.content))
        elif self.type == "reasoning":
            conversation.think(_texts(self.content or self.summary))
        elif self.type == "function_call":
            conversation.call(str(self.call_id), str(self.name), str(self.arguments))
        else:
            conversation.result(str(self.call_id), _texts(self.output))


class Tool(msgspec.Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Format(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None

    def required_schema(self) -> Json | None:
        if self.type == "json_schema" and self.schema is None:
            raise missing("text.format.schema")
        return {"text": None, "json_object": asking.ANY_OBJECT, "json_schema": self.schema}[self.type]


class Text(msgspec.Struct):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(msgspec.Struct):
    effort: Effort | None = None


class ResponsesRequest(Asking, kw_only=True):
    prompt_field = "input"
    option_fields: ClassVar = {**Asking.option_fields, "schema": "text.format.schema"}
    # A prompt that is too long is refused whatever `truncation` says, and `max_tool_calls` counts hosted tools.
    ignored = asking.OPENAI_IGNORED - {"metadata"} | {"stream_options", "truncation", "max_tool_calls"}
    idle: ClassVar = {"background": [False], "top_logprobs": [0], "context_management": [[]]}
    advice: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS),
        "max_tokens": "Use `max_output_tokens`",
        "messages": "Use `input`",
        "response_format": "Use `text.format`",
    }

    input: str | Annotated[list[Item], MESSAGES]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[Tool], TOOLS] = []  # noqa: RUF012
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = msgspec.field(default_factory=Text)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    include: list[str] = []  # noqa: RUF012
    metadata: Json = {}  # noqa: RUF012
    chat_template_kwargs: Json | None = None

    def prompts(self) -> Sequence[Prompt]:
        conversation = Conversation()
        if self.instructions:
            conversation.say("system", [self.instructions])
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for place, item in enumerate(items):
            item.add_to(conversation, f"input[{place}]")
        return [conversation.messages(self.prompt_field)]

    def options(self) -> dict[str, Any]:
        # All else that can be included is of hosted tools, or is reasoning, which comes as plain text.
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "Chat completions give logprobs")
        return super().options() | {
            "max_tokens": self.max_output_tokens,
            "tools": [asking.function_tool(x.name, x.description, x.parameters, x.strict) for x in self.tools] or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "schema": self.text.format and self.text.format.required_schema(),
            "template_args": asking.template_args(self.chat_template_kwargs, self.reasoning.effort),
        }

    def writer(self, model: str, tokenizer: Tokenizer, decoders: list[Decoder]) -> Writer:
        return _ResponseWriter(self, model, decoders)


class _ResponseWriter(BlockWriter):
    def __init__(self, request: ResponsesRequest, model: str, decoders: list[Decoder]) -> None:
        super().__init__(model, decoders)
        echoed = "instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p", "text"
        echoed_of_tools = "tools", "tool_choice", "parallel_tool_calls"
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= {name: getattr(request, name) for name in echoed + echoed_of_tools} | {"store": False}
        self._numbers = count()

    def whole(self) -> Json:
        output, usage = [_item(block) for block in self._blocks], Usage.of(self.decoders)
        is_cut = self._transcript.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.reply,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.prompt + usage.reply,
            },
        }

    def opening(self) -> list[Json]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failing(self, error: ApiError) -> list[Json]:
        """The SDKs raise on an event that holds `error`, and other clients wait for the failed response."""
        fields = error.body["error"]
        event = fields | {"type": "error", "error": fields, "sequence_number": next(self._numbers)}
        cause = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": str(error)}
        return [event, self._event("failed", response=self._response("failed") | {"error": cause})]

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": [], "error": None, "incomplete_details": None, "usage": None}

    def _begun(self, block: Block) -> list[Json]:
        item = _item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return [self._event("output_item.added", output_index=block.index, item=item)]
        added = self._event("output_item.added", output_index=block.index, item=item | {"content": []})
        return [added, self._event("content_part.added", **_place(block), part=_part(block))]

    def _grown(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta", delta=text)

    def _ended(self, block: Block) -> list[Json]:
        if block.kind == "call":
            events = [self._text_event(block, "done", arguments=block.text, name=block.first.text)]
        else:
            events = [self._text_event(block, "done", text=block.text)]
            events.append(self._event("content_part.done", **_place(block), part=_part(block)))
        return [*events, self._event("output_item.done", output_index=block.index, item=_item(block))]

    def _text_event(self, block: Block, stage: str, **fields: object) -> Json:
        event = self._event(f"{_STEMS[block.kind]}.{stage}", **_place(block), **fields)
        return event | {"logprobs": []} if block.kind == "content" else event

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields


def _item(block: Block) -> Json:
    item = {"id": _item_id(block), "status": "incomplete" if block.is_cut else "completed"}
    if block.kind == "call":
        call = block.first
        return item | {"type": "function_call", "call_id": call.call_id, "name": call.text, "arguments": block.text}
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _part(block: Block) -> Json:
    part: Json = {"type": _STEMS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part


def _place(block: Block) -> Json:
    place: Json = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _texts(content: str | list[TextPart] | None) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content or ()]
