"""The bodies that the API takes. A null is an absent field."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta

from tensorlift.model import Prompt
from tensorlift.server.errors import ApiError

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=256)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Refused = Annotated[object, Meta(description="Refused, unless it is empty.")]

# These cannot change an answer.
_IGNORED = {
    *("metadata", "parallel_tool_calls", "prediction", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# These would, except at the values that clients send when they are not in use.
_UNSUPPORTED: dict[str, list[object]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Shared(msgspec.Struct, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Share = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    # OpenAI has none of these, and other local servers do.
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        self.top_k = max(self.top_k, 0)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = msgspec.json.decode(body.decode("utf-8-sig"), type=dict[str, object])
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body must be a JSON object in UTF-8: {error}", code="invalid_json") from error
        fields = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        for name, value in fields.items():
            if name not in cls.__struct_fields__ and value not in _UNSUPPORTED.get(name, []):
                raise _unsupported(name, get_close_matches(name[:50], cls.__struct_fields__, 1, 0.85))
            if isinstance(value, float) and value.is_integer():  # JSON does not tell 2.0 from 2.
                fields[name] = int(value)
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            place = re.search(r"at `\$\.([^`]+)`|field `(\w+)`$", str(error))
            message = str(error).replace("`$.", "`").replace("Invalid enum value", "This server does not support")
            raise ApiError(400, message, place and (place[1] or place[2])) from error


class Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    """Clients send a reply back with all its fields, so those that are not listed are passed over."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Refused = None
    function_call: Refused = None
    audio: Refused = None
    images: Refused = None
    prefix: Refused = None

    def for_template(self, place: str) -> dict[str, object]:
        for name in ("tool_calls", "function_call", "audio", "images", "prefix"):
            if getattr(self, name):
                raise _unsupported(f"{place}.{name}")
        if self.content is None:
            raise ApiError(400, f"`{place}.content` is missing", f"{place}.content")
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": msgspec.to_builtins(self.content),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning or self.thinking,
        }


class ChatRequest(_Shared):
    prompt_field = "messages"

    messages: Annotated[list[Message], Meta(min_length=1, max_length=10_000)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def prompts(self) -> Sequence[Prompt]:
        return [[message.for_template(f"messages[{place}]") for place, message in enumerate(self.messages)]]

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report at each position, or None for no logprobs."""
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class TextRequest(_Shared):
    prompt_field = "prompt"

    prompt: str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]
    max_tokens: Count = 16
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> Sequence[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids, whole = [x for x in self.prompt if isinstance(x, int)], [x for x in self.prompt if not isinstance(x, int)]
        if ids and whole:
            raise ApiError(400, "`prompt` mixes token ids with whole prompts", "prompt")
        return whole or [ids]

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


CompletionRequest = ChatRequest | TextRequest


def _unsupported(name: str, similar: Sequence[str] = ()) -> ApiError:
    message = f"`{name}` is not supported, and ignoring it could change the answer"
    message += "".join(f". Did you mean `{other}`?" for other in similar)
    return ApiError(400, message, name, "unsupported_parameter")
