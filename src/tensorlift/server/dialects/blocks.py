"""A reply as a list of blocks, which is how OpenAI's responses and Anthropic's messages both give it."""

from dataclasses import dataclass, field

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.parts import Part
from tensorlift.decoding.transcript import Piece
from tensorlift.server.dialects.writer import Json, Writer, new_id


@dataclass
class Block:
    """A run of reasoning, a run of content, or one call."""

    index: int
    first: Part
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    is_cut: bool = False  # by the reply's limit
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def kind(self) -> str:
        return self.first.kind

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    """Of one choice. One block is open at a time, and a reply has at least one."""

    def __init__(self, model: str, decoders: list[Decoder]) -> None:
        super().__init__(model, decoders)
        self._transcript = decoders[0].transcript
        self._blocks: list[Block] = []
        self._reasoning_tokens = self._held_tokens = 0

    def gather(self, piece: Piece) -> None:
        self.events(piece)

    def events(self, piece: Piece) -> list[Json]:
        self._count(piece)
        events = []
        for part in piece.parts:
            if part.kind != "arguments" and (part.kind == "call" or not self._is_open(part.kind)):
                events += self._begin(part)
            if part.kind != "call":
                self._blocks[-1].pieces.append(part.text)
                events.append(self._grown(self._blocks[-1], part.text))
        if piece.finish_reason:
            if not self._blocks:
                events += self._begin(Part("content", ""))
            self._blocks[-1].is_cut = piece.finish_reason == "length"
            events += self._ended(self._blocks[-1])
        return events

    def _count(self, piece: Piece) -> None:
        """A token whose text is held back belongs to the part that comes next."""
        self._held_tokens += 1
        if piece.parts:
            if piece.parts[0].kind == "reasoning":
                total = self._reasoning_tokens + self._held_tokens
                self._reasoning_tokens = min(total, len(self._transcript.token_ids))  # which has no stop token
            self._held_tokens = 0

    def _is_open(self, kind: str) -> bool:
        return bool(self._blocks) and self._blocks[-1].kind == kind

    def _begin(self, part: Part) -> list[Json]:
        ending = self._ended(self._blocks[-1]) if self._blocks else []
        self._blocks.append(Block(len(self._blocks), part))
        return ending + self._begun(self._blocks[-1])

    def _begun(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def _grown(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def _ended(self, block: Block) -> list[Json]:
        raise NotImplementedError
