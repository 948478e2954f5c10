"""What a finished generation returns."""

from typing import Literal

import msgspec

FinishReason = Literal["stop", "length"]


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
    text: str
    token_ids: list[int]  # generated tokens, without a stop token
    finish_reason: FinishReason
    timings: Timings
