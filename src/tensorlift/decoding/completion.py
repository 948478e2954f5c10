"""What a finished generation returns."""

import json
from typing import Any, Literal

import msgspec

from tensorlift.decoding.logprobs import Logprob
from tensorlift.decoding.parts import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class Timings(msgspec.Struct, frozen=True):
    """Time spent generating. Time that the caller spends between pieces is not counted."""

    prompt_tokens: int
    reused_tokens: int  # the start of the prompt that the sequence already held
    generated_tokens: int
    decode_steps: int  # the model's passes after the prefill, previews included
    prefill_seconds: float
    decode_seconds: float
    tokens_per_pass: float = 1.0  # in those passes
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def prefill_tokens_per_second(self) -> float:
        return (self.prompt_tokens - self.reused_tokens) / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_tokens_per_second(self) -> float:
        return self.decode_steps * self.tokens_per_pass / self.decode_seconds if self.decode_seconds else 0.0


class Completion(msgspec.Struct, frozen=True):
    text: str  # all that was generated, with the marks around reasoning and calls
    token_ids: list[int]  # generated tokens, without a stop token
    finish_reason: FinishReason
    timings: Timings
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []  # without one that was cut off
    logprobs: list[Logprob] | None = None  # of each of `token_ids`

    @property
    def message(self) -> dict[str, Any]:
        """The reply in OpenAI's form, to append to the chat."""
        calls = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": _json(x.arguments)}}
            for x in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {name: x for name, x in optional.items() if x}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
