"""The special tokens and token types that a tokenizer puts around one text or two.

The tokenizers library would add them as it truncates. But it keeps what it cuts off, and for a pair it keeps every
combination of the two texts' leftovers, which takes memory in the product of their lengths.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import tokenizers

# No vocabulary has these ids, so they show where the texts go.
_STAND_INS = (2**32 - 1, 2**32 - 2)


class Part(NamedTuple):
    """One of the texts, by its number, or else a run of special tokens."""

    text: int | None
    ids: list[int]
    token_type: int


class Frame(NamedTuple):
    parts: list[Part]

    @staticmethod
    def of(backend: tokenizers.Tokenizer, texts: int) -> "Frame":
        encodings = [backend.encode("", add_special_tokens=False) for _ in range(texts)]
        for number, encoding in enumerate(encodings):
            encoding.pad(1, pad_id=_STAND_INS[number], pad_type_id=number)
        framed = backend.post_process(encodings[0], encodings[1] if texts == 2 else None)
        numbers = [_STAND_INS.index(x) if x in _STAND_INS else None for x in framed.ids]
        runs = groupby(zip(numbers, framed.type_ids, framed.ids, strict=True), key=lambda token: token[:2])
        return Frame([Part(text, [x for *_, x in run] if text is None else [], kind) for (text, kind), run in runs])

    @property
    def special_count(self) -> int:
        return sum(len(part.ids) for part in self.parts)

    def pieces(self, texts: Sequence[list[int]]) -> list[list[int]]:
        """The ids of each part."""
        return [ids if text is None else texts[text] for text, ids, _ in self.parts]


def shared_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that two texts of these lengths keep, if the longer loses them first."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
