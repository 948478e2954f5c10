"""OpenAI's embeddings."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta

from tensorlift.arithmetic import ceil_div
from tensorlift.encoding.encoder import Encoded, Encoder
from tensorlift.server.dialects.asking import Count, TokenId
from tensorlift.server.dialects.encoding import EncodingRequest, json_in_parts
from tensorlift.server.dialects.writer import Json
from tensorlift.server.errors import ApiError

# They take a few milliseconds to write.
_NUMBERS_PER_PART = 1 << 15
# Of an entry in a list.
_ID_BYTES = 8


class EmbeddingsRequest(EncodingRequest, kw_only=True):
    task, inputs_field = "embed", "input"
    ignored = frozenset({"user"})
    idle: ClassVar = {"add_special_tokens": [True]}

    input: str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None

    def __post_init__(self) -> None:
        self.check_count()

    @property
    def count(self) -> int:
        return len(self._items)

    @property
    def size(self) -> int:
        return sum(_ID_BYTES * len(x) if isinstance(x, list) else len(str(x)) for x in self._items)

    @property
    def _items(self) -> list[Any]:
        return [self.input] if isinstance(self.input, str) or isinstance(self.input[0], int) else self.input

    def inputs(self, encoder: Encoder) -> list[Any]:
        if self.dimensions and self.dimensions > encoder.size:
            raise ApiError(400, f"`dimensions` is {self.dimensions}, and the model has {encoder.size}", "dimensions")
        if isinstance(self.input, list) and len(set(map(type, self.input))) > 1:
            raise ApiError(400, "`input` must be all strings, all token ids, or all lists of token ids", "input")
        if isinstance(self._items[0], list):
            if self.prompt_name is not None:
                raise ApiError(400, "`prompt_name` goes with text, and `input` is token ids", "prompt_name")
            _check_own_ids(self._items, encoder)
        return self._items

    def answer(self, model: str, encoded: Encoded) -> Iterator[bytes]:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), int(encoded.lengths.sum()))
        fields = {"object": "list", "model": model, "usage": usage, "truncated": encoded.cut}
        rows, step = encoded.values, ceil_div(_NUMBERS_PER_PART, encoded.values.shape[1])
        parts = (self._data(rows[start : start + step], start) for start in range(0, len(rows), step))
        return json_in_parts(fields, "data", parts)

    def _data(self, rows: np.ndarray, start: int) -> list[Json]:
        if self.dimensions and self.dimensions < rows.shape[1]:
            rows = _shortened(rows, self.dimensions)
        # msgspec writes bytes in base64.
        vectors = rows.tolist() if self.encoding_format == "float" else [x.astype("<f4").tobytes() for x in rows]
        return [{"object": "embedding", "index": index, "embedding": x} for index, x in enumerate(vectors, start)]


def _shortened(rows: np.ndarray, dimensions: int) -> np.ndarray:
    """A unit vector stays one, as OpenAI's do."""
    kept = rows[:, :dimensions]
    whole, length = (np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, kept))
    return kept / np.where((abs(whole - 1) < 1e-4) & (length > 0), length, 1)


def _check_own_ids(inputs: list[list[int]], encoder: Encoder) -> None:
    """LangChain sends tiktoken's ids unless it is told not to. They lack the model's special tokens, which shows it."""
    if encoder.tokenizer.text.chat_template:
        return
    parts = encoder.tokenizer.frames[1].parts
    first, last = parts[0].ids, parts[-1].ids
    for place, ids in enumerate(inputs):
        if ids[: len(first)] != first or ids[len(ids) - len(last) :] != last:
            shape = ", ".join(map(str, [*first, "...", *last]))
            message = (
                f"`input[{place}]` must be this model's own token ids with its special tokens, as in [{shape}]. "
                "Another tokenizer's would mean other words. Send text, or ids from /tokenize. In LangChain's "
                "OpenAIEmbeddings, which sends tiktoken's, set check_embedding_ctx_length=False"
            )
            raise ApiError(400, message, "input", "foreign_token_ids")
