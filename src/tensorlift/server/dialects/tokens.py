"""Text to token ids and back, with the fields of both vLLM and llama.cpp."""

from typing import ClassVar

import tokenizers

from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import PromptTooLongError
from tensorlift.server.dialects.asking import TokenId
from tensorlift.server.dialects.body import Body, Task
from tensorlift.server.dialects.chat import ChatRequest, Message
from tensorlift.server.errors import ApiError

# Clients count a text to learn how much of it to cut, so it may be longer than the context.
_MOST_TOKENS = 1 << 18
# For an encoder. Each takes the tokenizer over 100 bytes.
_MOST_CHARACTERS = 1 << 21


class TokenizeRequest(ChatRequest, kw_only=True):
    """Messages are tokenised as chat completions would, with their tools and template arguments."""

    task = None
    idle: ClassVar = {**ChatRequest.idle, "return_token_strs": [False], "with_pieces": [False], "parse_special": [True]}

    messages: list[Message] = []  # noqa: RUF012
    prompt: str | None = None
    add_special_tokens: bool = True
    content: str | None = None
    add_special: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.messages) + (self.prompt is not None) + (self.content is not None) != 1:
            raise ValueError("give one of `prompt`, `content` and `messages`")

    @property
    def needs(self) -> Task | None:
        return ChatRequest.task if self.messages else None

    @property
    def _text(self) -> tuple[str, str, bool]:
        """Its field, the text, and whether it gets special tokens."""
        if self.prompt is None:
            return "content", self.content or "", self.add_special
        return "prompt", self.prompt, self.add_special_tokens

    def encoder_ids(self, backend: tokenizers.Tokenizer) -> list[int]:
        field, text, adds_special = self._text
        if len(text) > _MOST_CHARACTERS:
            raise ApiError(400, f"`{field}` has more than {_MOST_CHARACTERS:,} characters", field)
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=adds_special)
        if len(encoding) > _MOST_TOKENS:
            raise ApiError(400, f"`{field}` has more than {_MOST_TOKENS:,} tokens", field)
        return encoding.ids

    def text_ids(self, tokenizer: Tokenizer, context: int) -> list[int]:
        (field, text, adds_special), limit = self._text, max(context, _MOST_TOKENS)
        try:
            return (
                tokenizer.encode(text, limit=limit) if adds_special else tokenizer.encode_after([], text, limit=limit)
            )
        except PromptTooLongError as error:
            raise ApiError(400, f"`{field}` has more than {limit:,} tokens", field) from error


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[TokenId]

    def checked_ids(self, vocabulary: int) -> list[int]:
        if len(self.tokens) > _MOST_TOKENS:
            raise ApiError(400, f"`tokens` has more than {_MOST_TOKENS:,} ids", "tokens")
        if (largest := max(self.tokens, default=0)) >= vocabulary:
            raise ApiError(400, f"`tokens` has {largest}, and token ids are 0 to {vocabulary - 1}", "tokens")
        return self.tokens
