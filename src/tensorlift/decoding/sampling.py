"""Choose the next token from a row of logits."""

import hashlib
import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from numbers import Integral, Real

import msgspec
import numpy as np

from tensorlift.backends.protocol import DeviceArray
from tensorlift.decoding.distribution import Distribution
from tensorlift.errors import TensorliftError

# Draws on a device. It gives −1 for a row with NaN, and −2 for one whose largest logit is infinite.
DrawRows = Callable[..., DeviceArray]
# A guess leaves tokens out of its probability that are less than exp(-8) times as likely as the best.
_WEIGHED_DEPTH = 8.0


class Sampling(msgspec.Struct, frozen=True):
    """How tokens are chosen. The defaults are greedy, with every filter and penalty off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        self._require("temperature", Real, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
        self._require("top_k", Integral, lambda x: x >= 0, "an integer, 0 or more")
        self._require("top_p", Real, lambda x: 0 <= x <= 1, "between 0 and 1")
        self._require("min_p", Real, lambda x: 0 <= x <= 1, "between 0 and 1")
        self._require("repetition_penalty", Real, lambda x: 0 < x < math.inf, "a finite number above 0")
        self._require("presence_penalty", Real, math.isfinite, "a finite number")
        self._require("frequency_penalty", Real, math.isfinite, "a finite number")
        if self.seed is not None:
            self._require("seed", Integral, lambda x: True, "an integer or None")

    def _require(self, name: str, kind: type, holds: Callable[[float], bool], expected: str) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, kind) or not holds(getattr(self, name)):
            raise TensorliftError(f"{name} must be {expected}, not {value!r}")


class Sampler:
    """Draws the tokens of one reply. `pick` changes no state, so it can be asked about a draft that is then dropped."""

    def __init__(self, sampling: Sampling, draw_rows: DrawRows | None = None, suppressed: Sequence[int] = ()) -> None:
        self._sampling, self._draw_rows, self._suppressed = sampling, draw_rows, list(suppressed)
        self._recorded: list[int] = []
        self.seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else int(sampling.seed)
        penalties = sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty
        self._has_penalties = penalties != (0, 0, 1)
        # Only for the distinct tokens seen, so that the arithmetic does not scale with the vocabulary.
        self._slots: dict[int, int] = {}
        self._seen, self._counts = np.empty(0, np.intp), np.empty(0, np.float32)

    def record(self, token_id: int) -> None:
        """Count a generated token towards the penalties."""
        if self._has_penalties:
            self._recorded.append(token_id)
            if self._slots.setdefault(token_id, len(self._seen)) == len(self._seen):
                self._seen, self._counts = np.append(self._seen, token_id), np.append(self._counts, np.float32(0))
            self._counts[self._slots[token_id]] += 1

    def forced(self) -> list[int]:
        """The next tokens, where they do not depend on the logits."""
        return []

    def possible(self, drafts: list[int]) -> list[int]:
        """The drafts before the first that could never be picked."""
        return drafts

    def pick(self, logits: np.ndarray, position: int) -> int:
        """The token at index `position` of the sequence, prompt included, from its float32 logits [vocab]."""
        return self.draw(self.penalised(logits), position)

    @np.errstate(all="ignore")
    def guess(self, logits: np.ndarray, position: int, is_greedy: bool = False) -> tuple[int, float]:
        """What `pick` is likely to give, from a drafter's logits, and the probability that they give that token.

        The draw takes the randomness of the token that it guesses, so logits that are alike mostly draw alike.
        """
        best = int(logits.argmax())
        if is_greedy or not math.isfinite(logits[best]):
            return best, 0.0
        logits = self._biased(logits)
        if not math.isfinite(largest := logits.max()):
            return best, 0.0
        token_id, scale = self.draw(logits, position), 1 / (self._sampling.temperature or 1)
        near = logits[logits > largest - _WEIGHED_DEPTH / scale]
        return token_id, float(np.exp((logits[token_id] - largest) * scale) / np.exp((near - largest) * scale).sum())

    def picks(self, rows: DeviceArray, position: int, drafts: Sequence[int] = ()) -> Iterator[int]:
        """`pick` for each row of a pass. The caller records each token, and goes on only while they are the drafts."""
        if self._draw_rows is None or isinstance(rows, np.ndarray):
            yield from map(self.pick, rows, count(position))
            return
        uniforms = [_uniforms(self.seed, position + row)[0] for row in range(len(rows))]
        if self._suppressed:
            rows = rows.clone()
            rows[:, self._suppressed] = -math.inf
        tokens = self._draw_rows(rows, self._sampling, self._recorded, drafts, uniforms).tolist()
        for at, token_id in enumerate(tokens, position):
            if token_id < 0:
                raise _not_finite(at, is_nan=token_id == -1)
            yield token_id

    def penalised(self, logits: np.ndarray) -> np.ndarray:
        """The argument is left as it is."""
        return self._biased(logits)

    def _biased(self, logits: np.ndarray) -> np.ndarray:
        """All of `penalised` that runs no code of the caller's."""
        if not (self._suppressed or self._slots):
            return logits
        logits, sampling = logits.copy(), self._sampling
        logits[self._suppressed] = -math.inf
        with np.errstate(all="ignore"):  # Drawing reports a result that is not finite.
            seen = logits[self._seen] - sampling.frequency_penalty * self._counts - sampling.presence_penalty
            repetition = sampling.repetition_penalty
            logits[self._seen] = np.where(seen < 0, seen * repetition, seen / repetition)
        return logits

    @np.errstate(all="ignore")  # overflow to -inf is a weight of 0, and anything worse is reported below
    def draw(self, logits: np.ndarray, position: int) -> int:
        """`pick`, for logits that are already penalised."""
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise _not_finite(position, math.isnan(logits[best]))
        sampling = self._sampling
        if sampling.temperature == 0:
            return best
        distribution = Distribution(logits, float(logits[best]), float(sampling.temperature))
        return distribution.draw(
            _uniforms(self.seed, position), top_k=sampling.top_k, top_p=sampling.top_p, min_p=sampling.min_p
        )


def _not_finite(position: int, is_nan: bool) -> TensorliftError:
    problem = "NaN" if is_nan else "infinite"
    return TensorliftError(f"cannot choose the token at position {position}: its logits are {problem}")


def _uniforms(seed: int, position: int) -> list[float]:
    """Three numbers in [0, 1) that depend on nothing but the arguments."""
    digest = hashlib.blake2b(f"{seed:x}:{position:x}".encode(), digest_size=24).digest()
    return [(word >> 11) / 2**53 for word in struct.unpack("<3Q", digest)]
