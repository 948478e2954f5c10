"""Text to token ids and back, with the fields of both vLLM and llama.cpp."""

from typing import ClassVar

from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import PromptTooLongError
from tensorlift.server.dialects.asking import TokenId
from tensorlift.server.dialects.body import Body
from tensorlift.server.dialects.chat import ChatRequest, Message
from tensorlift.server.dialects.writer import Json
from tensorlift.server.errors import ApiError

# Clients count a text to learn how much of it to cut, so it may be longer than the context.
_MOST_TOKENS = 1 << 18


class TokenizeRequest(ChatRequest, kw_only=True):
    """Messages are tokenised as chat completions would, with their tools and template arguments."""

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

    def text_ids(self, tokenizer: Tokenizer, context: int) -> list[int]:
        field = "content" if self.prompt is None else "prompt"
        adds_special = self.add_special if self.prompt is None else self.add_special_tokens
        text, limit = getattr(self, field), max(context, _MOST_TOKENS)
        try:
            return (
                tokenizer.encode(text, limit=limit) if adds_special else tokenizer.encode_after([], text, limit=limit)
            )
        except PromptTooLongError as error:
            raise ApiError(400, f"`{field}` has more than {limit:,} tokens", field) from error


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[TokenId]

    def answer(self, tokenizer: Tokenizer) -> Json:
        if len(self.tokens) > _MOST_TOKENS:
            raise ApiError(400, f"`tokens` has more than {_MOST_TOKENS:,} ids", "tokens")
        if (largest := max(self.tokens, default=0)) >= tokenizer.size:
            raise ApiError(400, f"`tokens` has {largest}, and token ids are 0 to {tokenizer.size - 1}", "tokens")
        return dict.fromkeys(("prompt", "content"), tokenizer.decode(self.tokens))
