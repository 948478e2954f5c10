"""An embedder or a reranker as it is served, with every check of a request that needs it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np

from tensorlift.encoding.encoder import Encoded, Encoder
from tensorlift.encoding.tokenizer import Tokens
from tensorlift.errors import BadInputError, TensorliftError
from tensorlift.server import settings as limits
from tensorlift.server.batcher import joined
from tensorlift.server.dialects.encoding import EncodingRequest
from tensorlift.server.dialects.tokens import DetokenizeRequest, TokenizeRequest
from tensorlift.server.dialects.writer import Json
from tensorlift.server.encoder_runner import EncoderRunner
from tensorlift.server.errors import ApiError
from tensorlift.server.listed import Listed
from tensorlift.server.settings import Settings


class ServedEncoder(Listed):
    runner: EncoderRunner

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        if (task := encoder.methods[0]) == "classify":
            raise TensorliftError(
                f"{settings.name} is a classifier, and the server has routes only for language models, embedders and "
                "rerankers. Use tensorlift.load_encoder(...).classify"
            )
        super().__init__(settings.name, task, encoder.context)
        self.encoder, self.runner = encoder, EncoderRunner(encoder, settings)

    @property
    def card(self) -> Json:
        return super().card | ({"dimensions": self.encoder.size} if self.task == "embed" else {})

    def token_ids(self, body: TokenizeRequest) -> list[int]:
        return body.encoder_ids(self.encoder.tokenizer.backend)

    def text(self, body: DetokenizeRequest) -> str:
        backend = self.encoder.tokenizer.backend
        return backend.decode_batch([body.checked_ids(backend.get_vocab_size())], skip_special_tokens=False)[0]

    def room_for(self, size: int) -> AbstractContextManager[None]:
        """A large request takes several places, so that a full queue is not a full memory."""
        return self.runner.room_for(1 + min(size // limits.BYTES_PER_PLACE, self.runner.capacity // 4))

    async def encoded(self, body: EncodingRequest, off_the_loop: Callable[..., Awaitable[Tokens | None]]) -> Encoded:
        """All is tokenised first, so that a refusal comes before any pass. A slice at a time, to give others a turn."""
        slices, parts = self._slices(body), list[Tokens]()
        while sum(len(x.lengths) for x in parts) < body.count and (part := await off_the_loop(next, slices, None)):
            parts.append(part)
        if not parts:
            return Encoded(np.empty(0, np.float32), np.empty(0, np.int32), 0)
        tokens = joined(parts)
        parts.clear()
        rows = await self.runner.rows(tokens)
        if not np.isfinite(rows).all():
            raise ApiError(500, "the model gave NaN or infinite values")
        return Encoded(self.encoder.scores(rows) if self.task == "rerank" else rows, tokens.lengths, tokens.cut)

    def _slices(self, body: EncodingRequest) -> Iterator[Tokens]:
        encoder, field = self.encoder, body.inputs_field
        if body.prompt_name is not None and body.prompt_name not in encoder.prompts:
            known = ", ".join(f"`{x}`" for x in encoder.prompts) or "none"
            raise ApiError(400, f"`prompt_name` must name one of the model's prompts. It has {known}", "prompt_name")
        try:
            yield from encoder.tokenize(encoder.methods[0], body.inputs(encoder), prompt_name=body.prompt_name)
        except ApiError:
            raise
        except BadInputError as error:
            raise ApiError(400, f"`{field}[{error.place}]` {error.problem}", field) from error
        except TensorliftError as error:
            raise ApiError(400, str(error), field) from error
