"""The bodies that the API sends, whole or as a stream's chunks."""

import secrets
import time
from collections import Counter, defaultdict
from typing import Any, ClassVar

import msgspec

from tensorlift.server.job import Job, Piece
from tensorlift.server.logprobs import Logprob

Json = dict[str, Any]


class Bodies:
    """Of one answer."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, model: str, jobs: list[Job], has_logprobs: bool) -> None:
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._jobs, self._has_logprobs = jobs, has_logprobs
        self._offsets: Counter[int] = Counter()
        self._pieces: list[list[Piece]] = [[] for _ in jobs]
        self._gathered: list[Json] = [defaultdict(list) for _ in jobs]

    def gather(self, piece: Piece) -> None:
        """Logprobs are encoded as they come: as objects they take ten times the memory."""
        self._pieces[piece.choice].append(piece._replace(logprobs=[]))
        if self._has_logprobs:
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
        firsts = [job for job in self._jobs if job.leader is None]
        prompt = sum(len(job.prompt) for job in firsts)
        completion = sum(len(job.transcript.token_ids) for job in self._jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)},
        }

    def _text(self, text: str, is_chunk: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Json:
        raise NotImplementedError


class ChatBodies(Bodies):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": job.choice} | start]) for job in self._jobs]

    def _text(self, text: str, is_chunk: bool) -> Json:
        if is_chunk:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, piece: Piece) -> Json:
        def entry(token: Logprob) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

        content = [entry(x.chosen) | {"top_logprobs": list(map(entry, x.likeliest))} for x in piece.logprobs]
        return {"content": content, "refusal": []}


class TextBodies(Bodies):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _text(self, text: str, is_chunk: bool) -> Json:
        return {"text": text}

    def _logprobs(self, piece: Piece) -> Json:
        offsets = []
        for chosen, _ in piece.logprobs:
            offsets.append(self._offsets[piece.choice])
            # Every byte starts a character, except those that continue one.
            self._offsets[piece.choice] += sum(byte >> 6 != 0b10 for byte in chosen.data)
        return {
            "tokens": [x.chosen.text for x in piece.logprobs],
            "token_logprobs": [x.chosen.logprob for x in piece.logprobs],
            "top_logprobs": [{y.text: y.logprob for y in (*x.likeliest, x.chosen)} for x in piece.logprobs],
            "text_offset": offsets,
        }


def _choice(piece: Piece, logprobs: Json | None) -> Json:
    return {"index": piece.choice, "logprobs": logprobs or None, "finish_reason": piece.finish_reason}
