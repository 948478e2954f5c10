"""OpenAI's text completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.detokenizer import Detokenizer
from tensorlift.decoding.logprobs import Logprob
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.decoding.transcript import Piece
from tensorlift.server.dialects.asking import TokenId
from tensorlift.server.dialects.choices import Alternatives, ChoicesRequest, ChoicesWriter, Columns
from tensorlift.server.dialects.writer import Json, Writer
from tensorlift.server.errors import ApiError

# In place of the logprob of a token that has none.
_UNSCORED = float("inf")


class TextRequest(ChoicesRequest, kw_only=True):
    prompt_field = "prompt"
    ignored = ChoicesRequest.ignored | {"parallel_tool_calls"}
    idle: ClassVar = {**ChoicesRequest.idle, "tools": [[]], "tool_choice": ["none", "auto"]}

    prompt: str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 16
    logprobs: Alternatives | None = None
    echo: bool = False

    def prompts(self) -> Sequence[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids, whole = [x for x in self.prompt if isinstance(x, int)], [x for x in self.prompt if not isinstance(x, int)]
        if ids and whole:
            raise ApiError(400, "`prompt` mixes token ids with whole prompts", "prompt")
        return whole or [ids]

    def options(self) -> dict[str, Any]:
        return super().options() | {"max_tokens": self.max_tokens, "logprobs": self.logprobs}

    def writer(self, model: str, tokenizer: Tokenizer, decoders: list[Decoder]) -> Writer:
        return _EchoWriter(self, model, tokenizer, decoders) if self.echo else _TextWriter(self, model, decoders)

    @property
    def prompt_count(self) -> int:
        return 1 if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else len(self.prompt)

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


class _TextWriter(ChoicesWriter):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: TextRequest, model: str, decoders: list[Decoder]) -> None:
        super().__init__(request, model, decoders)
        self._offsets: Counter[int] = Counter()

    def _reply(self, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def _deltas(self, piece: Piece) -> list[Json]:
        return [{"text": piece.text}] if piece.text else []

    def _no_delta(self) -> Json:
        return {"text": ""}

    def _logprobs(self, piece: Piece) -> Columns:
        offsets = []
        for token in piece.logprobs:
            offsets.append(max(self._offsets[piece.choice], 0))
            self._offsets[piece.choice] += _characters(token)
        return {
            "tokens": [x.text for x in piece.logprobs],
            "token_logprobs": [None if x.logprob == _UNSCORED else x.logprob for x in piece.logprobs],
            "top_logprobs": [None if x.logprob == _UNSCORED else _likeliest(x) for x in piece.logprobs],
            "text_offset": offsets,
        }


class _EchoWriter(_TextWriter):
    """Each choice begins with its prompt."""

    def __init__(self, request: TextRequest, model: str, tokenizer: Tokenizer, decoders: list[Decoder]) -> None:
        super().__init__(request, model, decoders)
        texts = [x if isinstance(x, str) else tokenizer.decode(x) for x in request.prompts()]
        self._unsent = {index: texts[index // request.n] for index in range(len(decoders))}
        self._tokenizer = tokenizer

    def gather(self, piece: Piece) -> None:
        super().gather(self._echoing(piece))

    def events(self, piece: Piece) -> list[Json]:
        return super().events(self._echoing(piece))

    def _echoing(self, piece: Piece) -> Piece:
        decoder = self.decoders[piece.choice]
        text, logprobs = self._unsent.pop(piece.choice, None), piece.logprobs
        if decoder.scorer and piece.finish_reason == "stop" and not decoder.transcript.stop_string:
            # Evaluation harnesses drop the last entry as the generated token's, so a stop token needs one too.
            logprobs = [*logprobs, Logprob(decoder.ids[-1], b"", _UNSCORED)]
        if decoder.scorer and text is not None:
            first = decoder.prompt[0]
            prompt = [Logprob(first, Detokenizer(self._tokenizer, first).bytes_of(first), _UNSCORED)]
            prompt += decoder.scorer.scores
            # Offsets start below 0 by what the tokenizer put before the text, such as a start token.
            self._offsets[piece.choice] = len(text) - sum(map(_characters, prompt))
            logprobs = prompt + logprobs
        return piece._replace(text=(text or "") + piece.text, logprobs=logprobs)


def _likeliest(token: Logprob) -> dict[str, float]:
    return {x.text: x.logprob for x in (*token.alternatives, token)}


def _characters(token: Logprob) -> int:
    """Every byte starts a character, except those that continue one."""
    return sum(byte >> 6 != 0b10 for byte in token.data)
