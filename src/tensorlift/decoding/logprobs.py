"""The model's own probabilities at one position, before any penalty, temperature or filter."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorlift.decoding.filters import top_k_indices

# OpenAI's stand-in for the logarithm of zero, which JSON cannot hold.
_LOWEST = -9999.0


class Logprob(NamedTuple):
    token_id: int
    data: bytes  # what the token adds to the text
    logprob: float
    alternatives: tuple["Logprob", ...] = ()  # the likeliest tokens at its position, best first

    @property
    def text(self) -> str:
        """Bytes of a partial character are escaped, so that different tokens have different texts."""
        return self.data.decode(errors="backslashreplace")


def logprob_of(logits: np.ndarray, chosen: int, alternatives: int, bytes_of: Callable[[int], bytes]) -> Logprob:
    shifted = logits - logits.max()
    log_total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))

    def of(token_id: int) -> Logprob:
        # A model may read ids that it cannot write.
        value = float(shifted[token_id]) - log_total if token_id < len(logits) else _LOWEST
        return Logprob(token_id, bytes_of(token_id), max(value, _LOWEST))

    if not alternatives:
        return of(chosen)
    ids = top_k_indices(logits, min(alternatives, len(logits)))
    return of(chosen)._replace(alternatives=tuple(map(of, ids[np.argsort(-logits[ids], kind="stable")].tolist())))
