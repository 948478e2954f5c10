"""The model's own probabilities at one position, before any penalty, temperature or filter."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorlift.decoding.filters import top_k_indices

# OpenAI's stand-in for the logarithm of zero, which JSON cannot hold.
_LOWEST = -9999.0


class Logprob(NamedTuple):
    data: bytes
    logprob: float

    @property
    def text(self) -> str:
        """Bytes of a partial character are escaped, so that different tokens have different texts."""
        return self.data.decode(errors="backslashreplace")


class Logprobs(NamedTuple):
    chosen: Logprob
    likeliest: list[Logprob]


def logprobs_of(logits: np.ndarray, chosen: int, count: int, bytes_of: Callable[[int], bytes]) -> Logprobs:
    shifted = logits - logits.max()
    log_total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))

    def of(token_id: int) -> Logprob:
        return Logprob(bytes_of(token_id), max(float(shifted[token_id]) - log_total, _LOWEST))

    ids = top_k_indices(logits, min(max(count, 1), len(logits)))
    return Logprobs(of(chosen), [of(x) for x in ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()])
