"""The log probabilities of a prompt's own tokens."""

import numpy as np

from tensorlift.decoding.detokenizer import Detokenizer
from tensorlift.decoding.feed import Feed, Round
from tensorlift.decoding.logprobs import Logprob, logprob_of
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import TensorliftError
from tensorlift.runtime.sequence import Sequence

# Enough rows for the matmuls to be bound by arithmetic, and few enough for their logits to stay small.
# It divides the spacing of the prefix cache.
_ROWS = 64


class Scorer:
    """Scores a prompt from its token number `first`, which is 1 or more, as the prompt is read."""

    def __init__(self, tokenizer: Tokenizer | None, first: int, alternatives: int = 0) -> None:
        self._tokenizer, self._first, self._alternatives = tokenizer, first, alternatives
        self.scores: list[Logprob] = []

    def read(self, sequence: Sequence, prompt: list[int]) -> Round:
        """Feeds all but the last token."""
        detokenizer = Detokenizer(self._tokenizer, prompt[self._first - 1]) if self._tokenizer else None
        bytes_of = detokenizer.bytes_of if detokenizer else lambda token_id: b""
        while (position := self._first + len(self.scores)) < len(prompt):
            end = min(position - 1 + _ROWS - (position - 1) % _ROWS, len(prompt) - 1)
            logits = yield Feed(sequence, prompt[len(sequence) : end], wanted=end - position + 1)
            if not np.isfinite((rows := sequence.engine.to_host(logits)).max(axis=1)).all():
                raise TensorliftError(f"cannot score the tokens from position {position}: their logits are not finite")
            for row, token_id in zip(rows, prompt[position : end + 1], strict=True):
                self.scores.append(logprob_of(row, token_id, self._alternatives, bytes_of))
                if detokenizer:
                    detokenizer.push(token_id)
        return []
