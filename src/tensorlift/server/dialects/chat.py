"""OpenAI's chat completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.logprobs import Logprob
from tensorlift.decoding.parts import Parsed, Part
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.decoding.transcript import Piece
from tensorlift.model import Prompt
from tensorlift.server.dialects.asking import MESSAGES, TOOLS, Count, Effort, template_args
from tensorlift.server.dialects.body import missing, unsupported
from tensorlift.server.dialects.choices import Alternatives, ChoicesRequest, ChoicesWriter, Columns, choice
from tensorlift.server.dialects.conversation import tool_call
from tensorlift.server.dialects.writer import Json, Writer
from tensorlift.server.errors import ApiError

Refused = Annotated[object, Meta(description="Refused, unless it is empty.")]


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Function(msgspec.Struct):
    name: str
    arguments: str | Json = "{}"


class ToolCall(msgspec.Struct):
    function: Function
    id: str = ""
    type: Literal["function"] = "function"


class Message(msgspec.Struct):
    """Clients send a reply back with all its fields, so those that are not listed are passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Refused = None
    audio: Refused = None
    images: Refused = None
    prefix: Refused = None

    def for_template(self, place: str) -> Json:
        for name in ("function_call", "audio", "images", "prefix"):
            if getattr(self, name):
                raise unsupported(f"{place}.{name}")
        reasoning = self.reasoning_content or self.reasoning or self.thinking
        if self.content is None and not (self.tool_calls or reasoning):
            raise missing(f"{place}.content")
        calls = [tool_call(x.id, x.function.name, x.function.arguments) for x in self.tool_calls or ()]
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "" if self.content is None else msgspec.to_builtins(self.content),
            "name": self.name,
            "reasoning_content": reasoning,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
        }


class ChatRequest(ChoicesRequest, kw_only=True):
    prompt_field = "messages"
    idle: ClassVar = {**ChoicesRequest.idle, "echo": [False], "verbosity": ["medium"]}

    messages: Annotated[list[Message], MESSAGES]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Json], TOOLS] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    # These are vLLM's.
    chat_template_kwargs: Json | None = None
    documents: list[Json] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def prompts(self) -> Sequence[Prompt]:
        return [[message.for_template(f"messages[{place}]") for place, message in enumerate(self.messages)]]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        if self.add_generation_prompt == self.continue_final_message:
            message = "`add_generation_prompt` must be false with `continue_final_message`, and true without it"
            raise ApiError(400, message, "add_generation_prompt")
        documents = self.documents or None
        return super().options() | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_args": template_args(self.chat_template_kwargs, self.reasoning_effort, documents=documents),
            "continue_final_message": self.continue_final_message,
        }

    def writer(self, model: str, tokenizer: Tokenizer, decoders: list[Decoder]) -> Writer:
        return _ChatWriter(self, model, decoders)


class _ChatWriter(ChoicesWriter):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: str, decoders: list[Decoder]) -> None:
        super().__init__(request, model, decoders)
        self._calls: Counter[int] = Counter()  # that each choice has begun

    def opening(self) -> list[Json]:
        start = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([choice(index, start)]) for index in range(len(self.decoders))]

    def _reply(self, pieces: list[Piece]) -> Json:
        parsed = Parsed.of(part for piece in pieces for part in piece.parts)
        message: Json = {"role": "assistant", "content": parsed.content, "refusal": None}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["content"] = parsed.content or None
            message["tool_calls"] = [tool_call(call.call_id, call.text, arguments) for call, arguments in parsed.calls]
        return {"message": message}

    def _deltas(self, piece: Piece) -> list[Json]:
        return [{"delta": self._delta(part, piece.choice)} for part in piece.parts]

    def _delta(self, part: Part, index: int) -> Json:
        if part.kind == "content":
            return {"content": part.text}
        if part.kind == "reasoning":
            return {"reasoning_content": part.text}
        self._calls[index] += part.kind == "call"
        call = tool_call(part.call_id, part.text, "") if part.kind == "call" else {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._calls[index] - 1} | call]}

    def _no_delta(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, piece: Piece) -> Columns:
        def entry(token: Logprob) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

        content = [entry(x) | {"top_logprobs": list(map(entry, x.alternatives))} for x in piece.logprobs]
        return {"content": content, "refusal": []}
