"""From a reply's pieces to what the client reads: one body, or server-sent events."""

import secrets
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.transcript import Piece
from tensorlift.server.errors import ApiError

Json = dict[str, Any]


class Usage(NamedTuple):
    """In tokens. A prompt counts once, however many choices it has."""

    prompt: int
    cached: int
    reply: int

    @classmethod
    def of(cls, decoders: Sequence[Decoder]) -> "Usage":
        firsts = [x for x in decoders if x.leader is None]
        reply = sum(len(x.transcript.token_ids) for x in decoders)
        return cls(sum(len(x.prompt) for x in firsts), sum(x.reused for x in firsts), reply)


class Writer:
    """Of one answer. Either each piece is gathered and `whole` is asked for, or each is made into events."""

    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    end_of_stream: ClassVar[bytes] = b""

    def __init__(self, model: str, decoders: list[Decoder]) -> None:
        self._model, self.decoders = model, decoders

    def gather(self, piece: Piece) -> None:
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError

    def opening(self) -> list[Json]:
        return []

    def events(self, piece: Piece) -> list[Json]:
        raise NotImplementedError

    def closing(self) -> list[Json]:
        raise NotImplementedError

    def failing(self, error: ApiError) -> list[Json]:
        """In place of `closing`, when it is too late for a status."""
        raise NotImplementedError

    def framed(self, event: Json) -> bytes:
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
