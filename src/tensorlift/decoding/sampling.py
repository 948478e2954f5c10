"""Choose the next token from a row of logits."""

import hashlib
import math
import os
import struct
from collections.abc import Callable
from numbers import Integral, Real

import msgspec
import numpy as np

from tensorlift.decoding.distribution import Distribution
from tensorlift.decoding.penalties import Penalties
from tensorlift.errors import TensorliftError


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

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self.seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else int(sampling.seed)
        self._penalties = Penalties(
            frequency=sampling.frequency_penalty,
            presence=sampling.presence_penalty,
            repetition=sampling.repetition_penalty,
        )

    def record(self, token_id: int) -> None:
        """Count a generated token towards the penalties."""
        self._penalties.record(token_id)

    def pick(self, logits: np.ndarray, position: int) -> int:
        """The token at index `position` of the sequence, prompt included, from its float32 logits [vocab]."""
        return self.draw(self.penalised(logits), position)

    def penalised(self, logits: np.ndarray) -> np.ndarray:
        return self._penalties.apply(logits)

    @np.errstate(all="ignore")  # overflow to -inf is a weight of 0, and anything worse is reported below
    def draw(self, logits: np.ndarray, position: int) -> int:
        """`pick`, for logits that are already penalised."""
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            problem = "NaN" if math.isnan(logits[best]) else "infinite"
            raise TensorliftError(f"cannot choose the token at position {position}: its logits are {problem}")
        sampling = self._sampling
        if sampling.temperature == 0:
            return best
        distribution = Distribution(logits, float(logits[best]), float(sampling.temperature))
        return distribution.draw(
            _uniforms(self.seed, position), top_k=sampling.top_k, top_p=sampling.top_p, min_p=sampling.min_p
        )


def _uniforms(seed: int, position: int) -> list[float]:
    """Three numbers in [0, 1) that depend on nothing but the arguments."""
    digest = hashlib.blake2b(f"{seed:x}:{position:x}".encode(), digest_size=24).digest()
    return [(word >> 11) / 2**53 for word in struct.unpack("<3Q", digest)]
