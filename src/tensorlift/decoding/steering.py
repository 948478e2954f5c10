"""What a caller adds to the choice of each token: biases, a function of the logits, and a grammar."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensorlift.backends.protocol import DeviceArray
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.errors import BadOptionError, BadValueError

if TYPE_CHECKING:
    from tensorlift.decoding.constraints.matching import Constraint

# From the ids so far, the prompt's included, and float32 logits [vocab] to the logits to choose from.
LogitsProcessor = Callable[[list[int], np.ndarray], ArrayLike]


class Steering(NamedTuple):
    """In the order in which they apply, after the penalties and before the temperature."""

    bias: tuple[np.ndarray, np.ndarray] | None  # ids, and what to add to their logits
    processor: LogitsProcessor | None
    constraint: "Constraint | None"


def checked_bias(bias: Mapping[int, float] | None, vocabulary: int) -> tuple[np.ndarray, np.ndarray] | None:
    if bias is not None and not isinstance(bias, Mapping):
        raise BadOptionError("logit_bias", f"must be a dict from token ids to numbers, not {type(bias).__name__}")
    for token_id, value in (bias or {}).items():
        if not (isinstance(token_id, Integral) and 0 <= token_id < vocabulary):
            raise BadOptionError("logit_bias", f"has {token_id!r:.40}, and token ids are 0 to {vocabulary - 1}")
        if not (isinstance(value, Real) and value < math.inf):
            raise BadOptionError("logit_bias", f"must give each token a finite number or -inf, not {value!r:.40}")
    return (np.array(list(bias)), np.array(list(bias.values()), np.float32)) if bias else None


class SteeredSampler(Sampler):
    """It draws on the host, one row at a time, since each row's mask depends on the token before."""

    def __init__(
        self,
        sampling: Sampling,
        steering: Steering,
        prompt: list[int],
        to_host: Callable[[DeviceArray], np.ndarray],
        suppressed: Sequence[int] = (),
    ) -> None:
        super().__init__(sampling, suppressed=suppressed)
        self._bias, self._processor, start = steering
        self._constraint = start and start.copy()
        self._ids, self._to_host = list(prompt), to_host

    def record(self, token_id: int) -> None:
        super().record(token_id)
        self._ids.append(token_id)
        if self._constraint:
            self._constraint.advance(token_id)

    def forced(self) -> list[int]:
        return self._constraint.forced() if self._constraint else []

    def possible(self, drafts: list[int]) -> list[int]:
        return drafts[: self._constraint.allowed(drafts)] if self._constraint and drafts else drafts

    def picks(self, rows: DeviceArray, position: int, drafts: Sequence[int] = ()) -> Iterator[int]:
        return super().picks(self._to_host(rows), position, drafts)

    def pick(self, logits: np.ndarray, position: int) -> int:
        if forced := self.forced():
            return forced[0]
        logits = self.penalised(logits)
        if self._constraint:
            # The likeliest token is mostly allowed, and checking one costs far less than a mask.
            if not self._sampling.temperature and self._constraint.allowed([best := self.draw(logits, position)]):
                return best
            logits = self._constraint.masked(logits)
        if logits.max() == -math.inf:
            raise BadValueError(f"no token is left to choose at position {position}: each one is ruled out")
        return self.draw(logits, position)

    def penalised(self, logits: np.ndarray) -> np.ndarray:
        logits = self._biased(logits)
        return self._processed(self._processor, logits) if self._processor else logits

    def _biased(self, logits: np.ndarray) -> np.ndarray:
        logits = super()._biased(logits)
        if self._bias:
            ids, values = self._bias
            logits = logits.copy()
            logits[ids] += values
        return logits

    def _processed(self, processor: LogitsProcessor, logits: np.ndarray) -> np.ndarray:
        """It gets copies, so it may change them in place."""
        result = np.asarray(processor(self._ids.copy(), logits.copy()))
        if result.shape != logits.shape or result.dtype.kind not in "fiu":
            found = "None" if result.shape == () and result.item() is None else f"{result.dtype} {list(result.shape)}"
            raise BadOptionError("logits_processor", f"must return {len(logits)} logits, and returned {found}")
        return result.astype(np.float32, copy=False)
