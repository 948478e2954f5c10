"""What OpenAI's chat completions and text completions share: a request for choices, and an answer that lists them."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.transcript import Piece
from tensorlift.server.dialects.asking import ANY_OBJECT, OPENAI_IGNORED, Asking, Stop, Stops, TokenId
from tensorlift.server.dialects.body import missing
from tensorlift.server.dialects.writer import Json, Usage, Writer, new_id
from tensorlift.server.errors import ApiError

Alternatives = Annotated[int, Meta(ge=0, le=20)]
Columns = Mapping[str, Sequence[object]]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None  # where llama.cpp takes it

    def required_schema(self) -> Json | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None and self.type == "json_schema":
            raise missing("response_format.json_schema.schema")
        return ANY_OBJECT if schema is None else schema


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's."""

    json: Json | None = None
    json_object: bool | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: Annotated[list[str], Meta(min_length=1, max_length=10_000)] | None = None


class ChoicesRequest(Asking, kw_only=True):
    ignored = OPENAI_IGNORED | {"prediction"}
    idle: ClassVar = {
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "best_of": [1],
        "suffix": [""],
    }
    advice: ClassVar = {
        "functions": "Use `tools`",
        "function_call": "Use `tool_choice`",
        "json_schema": "Use `response_format`",
        **{f"guided_{x}": f"Use `structured_outputs.{x}`" for x in ("json", "regex", "grammar", "choice")},
    }

    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stop: Stop | Stops = []  # noqa: RUF012
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    regex: str | None = None
    grammar: str | None = None

    @property
    def choices_per_prompt(self) -> int:
        return self.n

    def options(self) -> dict[str, Any]:
        shapes = self._shapes()
        if len(fields := list(shapes)) > 1:
            raise ApiError(400, f"a reply can follow only one of `{fields[0]}` and `{fields[1]}`", fields[1])
        stop = [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]
        return super().options() | dict(shapes.values()) | {"stop": stop, "logit_bias": self.logit_bias}

    def field_of(self, option: str) -> str:
        fields = {name: field for field, (name, _) in self._shapes().items()}
        return fields.get(option) or super().field_of(option)

    def _shapes(self) -> dict[str, tuple[str, object]]:
        """Each given field that constrains the reply, with its option and that option's value."""
        outputs = self.structured_outputs
        choice = outputs.choice and "start: " + " | ".join(json.dumps(x, ensure_ascii=False) for x in outputs.choice)
        shapes = {
            "response_format": ("schema", self.response_format and self.response_format.required_schema()),
            "regex": ("regex", self.regex),
            "grammar": ("grammar", self.grammar or None),  # llama.cpp's clients send "" for none
            "structured_outputs.json": ("schema", outputs.json),
            "structured_outputs.json_object": ("schema", ANY_OBJECT if outputs.json_object else None),
            "structured_outputs.regex": ("regex", outputs.regex),
            "structured_outputs.grammar": ("grammar", outputs.grammar),
            "structured_outputs.choice": ("grammar", choice),
        }
        return {field: (name, value) for field, (name, value) in shapes.items() if value is not None}


class ChoicesWriter(Writer):
    end_of_stream = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request: ChoicesRequest, model: str, decoders: list[Decoder]) -> None:
        super().__init__(model, decoders)
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._streams_usage = request.stream_options.include_usage
        self._pieces: list[list[Piece]] = [[] for _ in decoders]
        self._gathered: list[dict[str, list[msgspec.Raw]]] = [defaultdict(list) for _ in decoders]

    def gather(self, piece: Piece) -> None:
        """Logprobs are encoded as they come: as objects they take ten times the memory."""
        self._pieces[piece.choice].append(piece._replace(logprobs=[]))
        if self.decoders[piece.choice].transcript.alternatives is not None:
            for name, items in self._logprobs(piece).items():
                self._gathered[piece.choice][name] += [msgspec.Raw(msgspec.json.encode(item)) for item in items]

    def whole(self) -> Json:
        choices = [
            choice(index, self._reply(pieces), logprobs, pieces[-1].finish_reason)
            for index, (pieces, logprobs) in enumerate(zip(self._pieces, self._gathered, strict=True))
        ]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def events(self, piece: Piece) -> list[Json]:
        """As with OpenAI, the reason for finishing comes after the last text, where every client looks for it."""
        choices = [choice(piece.choice, delta) for delta in self._deltas(piece)]
        if piece.logprobs:
            choices = choices or [choice(piece.choice, self._no_delta())]
            choices[0]["logprobs"] = self._logprobs(piece)
        if piece.finish_reason:
            choices.append(choice(piece.choice, self._no_delta(), None, piece.finish_reason))
        return [self._chunk([x]) for x in choices]

    def closing(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._streams_usage else []

    def failing(self, error: ApiError) -> list[Json]:
        return [error.body]

    def framed(self, event: Json) -> bytes:
        return b"data: %s\n\n" % msgspec.json.encode(event)

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": choices}

    def _usage(self) -> Json:
        usage = Usage.of(self.decoders)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.reply,
            "total_tokens": usage.prompt + usage.reply,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }

    def _reply(self, pieces: list[Piece]) -> Json:
        raise NotImplementedError

    def _deltas(self, piece: Piece) -> list[Json]:
        raise NotImplementedError

    def _no_delta(self) -> Json:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Columns:
        raise NotImplementedError


def choice(index: int, text: Json, logprobs: Columns | None = None, finish_reason: str | None = None) -> Json:
    return {"index": index, "logprobs": logprobs or None, "finish_reason": finish_reason} | text
