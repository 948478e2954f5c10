"""The bodies that the API sends, whole or as a stream's chunks."""

import secrets
import time
from collections import Counter
from typing import Any, ClassVar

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

    def whole(self, pieces: list[Piece]) -> Json:
        by_choice: list[list[Piece]] = [[] for _ in self._jobs]
        for piece in pieces:
            by_choice[piece.choice].append(piece)
        choices = [self._choice(_joined(own), is_chunk=False) for own in by_choice]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        return []

    def chunks(self, piece: Piece) -> list[Json]:
        """As with OpenAI, the reason for finishing comes after the last text, where every client looks for it."""
        parts = [piece._replace(finish_reason=None)] if piece.text or piece.logprobs else []
        parts += [piece._replace(text="", logprobs=[])] if piece.finish_reason else []
        return [self._chunk([self._choice(part, is_chunk=True)]) for part in parts]

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": choices}

    def _choice(self, piece: Piece, is_chunk: bool) -> Json:
        logprobs = self._logprobs(piece) if self._has_logprobs and (piece.logprobs or not is_chunk) else None
        common = {"index": piece.choice, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        return common | self._text(piece.text, is_chunk)

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = {id(job.prompt): job for job in reversed(self._jobs)}.values()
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
        return {"content": content, "refusal": None}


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


def _joined(pieces: list[Piece]) -> Piece:
    text, logprobs = "".join(piece.text for piece in pieces), [x for piece in pieces for x in piece.logprobs]
    return pieces[-1]._replace(text=text, logprobs=logprobs)
