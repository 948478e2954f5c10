"""What every request to an encoder has, whichever its dialect."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

import msgspec

from tensorlift.encoding.encoder import Encoded, Encoder
from tensorlift.encoding.inputs import Input
from tensorlift.server import settings
from tensorlift.server.dialects.body import Body
from tensorlift.server.dialects.writer import Json
from tensorlift.server.errors import ApiError


class EncodingRequest(Body, kw_only=True):
    inputs_field: ClassVar[str]
    most_bytes = settings.MAX_ENCODER_BODY_BYTES

    # One of the checkpoint's own prompts, as in sentence-transformers.
    prompt_name: str | None = None

    @property
    def count(self) -> int:
        """Of the inputs."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """Roughly, the bytes that they take."""
        raise NotImplementedError

    def inputs(self, encoder: Encoder) -> Iterable[Input]:
        raise NotImplementedError

    def answer(self, model: str, encoded: Encoded) -> Iterator[bytes]:
        """The JSON in parts, each of which is quick to make."""
        raise NotImplementedError

    def check_count(self) -> None:
        if self.count > settings.MAX_ENCODED_TEXTS:
            field, most = self.inputs_field, settings.MAX_ENCODED_TEXTS
            raise ApiError(400, f"`{field}` has {self.count:,} items, and a request may have {most:,}", field)


def json_in_parts(fields: Json, name: str, parts: Iterable[list[Json]]) -> Iterator[bytes]:
    """An object with these fields, and then a long list under `name`."""
    yield msgspec.json.encode(fields | {name: []}).removesuffix(b"]}")
    for number, items in enumerate(parts):
        yield (b"," if number else b"") + msgspec.json.encode(items)[1:-1]
    yield b"]}"
