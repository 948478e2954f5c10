"""The bodies that the API sends, whole or as a stream's chunks."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar

import msgspec

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.logprobs import Logprob
from tensorlift.decoding.transcript import Piece

Json = dict[str, object]
Columns = Mapping[str, Sequence[object]]


class Bodies:
    """Of one answer."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, model: str, decoders: list[Decoder]) -> None:
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._decoders = decoders
        self._offsets: Counter[int] = Counter()
        self._pieces: list[list[Piece]] = [[] for _ in decoders]
        self._gathered: list[dict[str, list[msgspec.Raw]]] = [defaultdict(list) for _ in decoders]

    def gather(self, piece: Piece) -> None:
        """Logprobs are encoded as they come: as objects they take ten times the memory."""
        self._pieces[piece.choice].append(piece._replace(logprobs=[]))
        if self._decoders[piece.choice].transcript.alternatives is not None:
            for name, items in self._logprobs(piece).items():
                self._gathered[piece.choice][name] += [msgspec.Raw(msgspec.json.encode(item)) for item in items]

    def whole(self) -> Json:
        """Of all that was gathered."""
        choices = []
        for pieces, logprobs in zip(self._pieces, self._gathered, strict=True):
            text = self._text("".join(piece.text for piece in pieces), is_chunk=False)
            choices.append(_choice(pieces[-1], logprobs) | text)
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        return []

    def chunks(self, piece: Piece) -> list[Json]:
        """As with OpenAI, the reason for finishing comes after the last text, where every client looks for it."""
        parts = [piece._replace(finish_reason=None)] if piece.text or piece.logprobs else []
        parts += [piece._replace(text="", logprobs=[])] if piece.finish_reason else []
        return [
            self._chunk([_choice(x, self._logprobs(x) if x.logprobs else None) | self._text(x.text, is_chunk=True)])
            for x in parts
        ]

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": choices}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [x for x in self._decoders if x.leader is None]
        prompt = sum(len(x.prompt) for x in firsts)
        completion = sum(len(x.transcript.token_ids) for x in self._decoders)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(x.reused for x in firsts)},
        }

    def _text(self, text: str, is_chunk: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Columns:
        raise NotImplementedError


class ChatBodies(Bodies):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        start: Json = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": choice} | start]) for choice in range(len(self._decoders))]

    def _text(self, text: str, is_chunk: bool) -> Json:
        if is_chunk:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, piece: Piece) -> Columns:
        def entry(token: Logprob) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

        content = [entry(x) | {"top_logprobs": list(map(entry, x.alternatives))} for x in piece.logprobs]
        return {"content": content, "refusal": []}


class TextBodies(Bodies):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _text(self, text: str, is_chunk: bool) -> Json:
        return {"text": text}

    def _logprobs(self, piece: Piece) -> Columns:
        offsets = []
        for chosen in piece.logprobs:
            offsets.append(self._offsets[piece.choice])
            # Every byte starts a character, except those that continue one.
            self._offsets[piece.choice] += sum(byte >> 6 != 0b10 for byte in chosen.data)
        return {
            "tokens": [x.text for x in piece.logprobs],
            "token_logprobs": [x.logprob for x in piece.logprobs],
            "top_logprobs": [{y.text: y.logprob for y in (*x.alternatives, x)} for x in piece.logprobs],
            "text_offset": offsets,
        }


def _choice(piece: Piece, logprobs: Columns | None) -> Json:
    return {"index": piece.choice, "logprobs": logprobs or None, "finish_reason": piece.finish_reason}
