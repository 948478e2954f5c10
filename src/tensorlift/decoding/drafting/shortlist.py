"""Which part of the vocabulary head a draft reads.

Tokenizers number their tokens roughly by frequency. So the shortlist is the first ids, and the neighbours of each token
of the text. A token outside it cannot be drafted, so its length weighs the bytes saved against the text's own misses.
"""

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.image import SHORTLIST_CHUNK, Image

# The shares of the vocabulary that it may begin with, and how often a token is first taken to be missed by each.
_SHARES = np.array([1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1])
_PRIOR_MISSES, _PRIOR_TOKENS = np.array([0.12, 0.05, 0.03, 0.015, 0.005, 0]), 32
# A miss ends a run of about two drafts, whereas drafting is only about half of a round's time.
_COST_OF_A_MISS = 3.5
# Ordinary text uses all of these, whatever its first tokens were.
_LEAST_IDS = 4096
# Earlier tokens of a long prompt say little more about the reply.
_PROMPT_TAIL = 2048


class Shortlist:
    def __init__(self, image: Image, ids: list[int]) -> None:
        """`ids` is the decoder's own list."""
        self._ids, self._seen = ids, max(len(ids) - _PROMPT_TAIL, 0)
        head = sum(call.cost.bytes for call in image.calls if call.arguments.get("shortlist"))
        self._head_share = head / max(sum(call.cost.bytes for call in image.calls), 1)
        self._met = np.zeros(ceil_div(image.vocabulary, SHORTLIST_CHUNK), bool)
        self._starts = np.ceil(_SHARES * len(self._met)).astype(int).clip(min=_LEAST_IDS // SHORTLIST_CHUNK)
        self._misses, self._tokens = _PRIOR_MISSES * _PRIOR_TOKENS, _PRIOR_TOKENS

    def chunks(self) -> np.ndarray | None:
        """Whether each chunk of the vocabulary is on it, or None if the whole head is worth reading."""
        for token_id in self._ids[self._seen :]:
            if (chunk := token_id // SHORTLIST_CHUNK) < len(self._met) and not self._met[chunk]:
                self._misses += chunk >= self._starts
                self._met[chunk] = True
        self._tokens, self._seen = self._tokens + len(self._ids) - self._seen, len(self._ids)
        skipped = np.array([np.count_nonzero(~self._met[start:]) for start in self._starts]) / len(self._met)
        gains = self._head_share * skipped - _COST_OF_A_MISS * self._misses / self._tokens
        if gains.max() <= 0:
            return None
        return self._met | (np.arange(len(self._met)) < self._starts[gains.argmax()])
