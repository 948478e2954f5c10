"""Cohere's rerank, in both of its versions."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import msgspec
import numpy as np
from msgspec import Meta

from tensorlift.encoding.encoder import Encoded, Encoder
from tensorlift.server import settings
from tensorlift.server.dialects.asking import Count
from tensorlift.server.dialects.encoding import EncodingRequest, json_in_parts
from tensorlift.server.dialects.writer import Json, new_id
from tensorlift.server.errors import ApiError

_RESULTS_PER_PART = 256
# More than a token of any ordinary text has.
_CHARACTERS_PER_TOKEN = 32


class RerankRequest(EncodingRequest, kw_only=True):
    task, inputs_field = "rerank", "documents"
    ignored = frozenset({"priority", "user"})
    idle: ClassVar = {"max_chunks_per_doc": [1]}
    advice: ClassVar = {"max_chunks_per_doc": "A long document is cut to fit, so split it before you send it"}

    query: Annotated[str, Meta(max_length=settings.MAX_QUERY_CHARACTERS)]
    documents: list[str | Json]
    top_n: Count | None = None
    return_documents: bool = False
    rank_fields: Annotated[list[str], Meta(max_length=64)] | None = None
    max_tokens_per_doc: Count | None = None

    def __post_init__(self) -> None:
        self.check_count()
        if len(self.query) * self.count > (most := settings.MAX_REPEATED_QUERY_CHARACTERS):
            message = f"`query` is read with each document, which makes over {most:,} characters. Send fewer documents"
            raise ApiError(400, message, "documents")

    @property
    def count(self) -> int:
        return len(self.documents)

    @property
    def size(self) -> int:
        return sum(len(self.query) + len(x if isinstance(x, str) else msgspec.json.encode(x)) for x in self.documents)

    def inputs(self, encoder: Encoder) -> Iterator[tuple[str, str]]:
        for place, document in enumerate(self.documents):
            text = document if isinstance(document, str) else self._text(document, f"documents[{place}]")
            if self.max_tokens_per_doc and self.max_tokens_per_doc < encoder.context:
                text = _first_tokens(text, self.max_tokens_per_doc, encoder)
            yield self.query, text

    def _text(self, document: Json, place: str) -> str:
        """Several fields become lines of `name: value`, which is how Cohere advises writing a record."""
        names = list(dict.fromkeys(self.rank_fields or ())) or ["text"]
        for name in names:
            if not isinstance(document.get(name), str):
                raise ApiError(400, f"`{place}` needs a string as `{name}`. `rank_fields` names the fields", place)
        return "\n".join(f"{name}: {document[name]}" for name in names) if names[1:] else document[names[0]]

    def answer(self, model: str, encoded: Encoded) -> Iterator[bytes]:
        scores, tokens = encoded.values.tolist(), int(encoded.lengths.sum())
        meta: Json = {"tokens": {"input_tokens": tokens}}
        if encoded.cut:
            meta["warnings"] = [f"{encoded.cut} of {self.count} pairs of the query and a document were cut to fit"]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
        fields = {"id": new_id("rerank-"), "model": model, "meta": meta, "usage": usage, "truncated": encoded.cut}
        best, step = np.argsort(-encoded.values, kind="stable")[: self.top_n].tolist(), _RESULTS_PER_PART
        parts = (
            [self._result(x, scores[x]) for x in best[start : start + step]] for start in range(0, len(best), step)
        )
        return json_in_parts(fields, "results", parts)

    def _result(self, index: int, score: float) -> Json:
        result, document = {"index": index, "relevance_score": score}, self.documents[index]
        if not self.return_documents:
            return result
        return result | {"document": {"text": document} if isinstance(document, str) else document}


def _first_tokens(text: str, count: int, encoder: Encoder) -> str:
    start = text[: _CHARACTERS_PER_TOKEN * (count + 1)]
    spans = encoder.tokenizer.backend.encode_batch([start], add_special_tokens=False)[0].offsets
    return start[: spans[count - 1][1]] if len(spans) > count else start
