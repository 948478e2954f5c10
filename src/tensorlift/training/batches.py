"""Which examples make up a step, and how they are spread over ranks and passes.

A step's examples depend on the seed and its number alone, so a run resumes at any number of ranks.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorlift.training.examples import Example
from tensorlift.training.ranks import Ranks

IGNORED = -100
# An evaluation should stay short beside the training between two of them.
MOST_HELD_OUT = 500


class Pass(NamedTuple):
    """Examples end to end, as one row [T]. A target is the next token, where that one is learnt."""

    ids: Tensor
    positions: Tensor
    targets: Tensor

    @staticmethod
    def of(examples: Sequence[Example], device: torch.device) -> "Pass":
        """A rank without examples still has to serve its experts, and transformers needs a token to run on."""
        rows = [(x.ids[:-1], np.arange(len(x.ids) - 1), np.where(x.learnt[1:], x.ids[1:], IGNORED)) for x in examples]
        idle = np.array([0]), np.array([0]), np.array([IGNORED])
        return Pass(*torch.from_numpy(np.concatenate(rows or [idle], axis=1)).to(device, torch.int64))

    @property
    def is_idle(self) -> bool:
        return bool((self.targets == IGNORED).all())


Passes = Callable[[Sequence[Example]], list[Pass]]


def split(examples: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Those to train on, and those held out."""
    count = min(int(share * len(examples)), MOST_HELD_OUT)
    held = set(_shuffled(len(examples), -1, seed)[:count].tolist())
    return [x for n, x in enumerate(examples) if n not in held], [x for n, x in enumerate(examples) if n in held]


def of_step(examples: Sequence[Example], step: int, size: int, seed: int) -> list[Example]:
    """Steps count from 1, and run on through one shuffled epoch after another."""
    places = (divmod(place, len(examples)) for place in range((step - 1) * size, step * size))
    return [examples[_shuffled(len(examples), epoch, seed)[place]] for epoch, place in places]


@lru_cache(maxsize=2)
def _shuffled(count: int, epoch: int, seed: int) -> np.ndarray:
    """NumPy promises that this generator, unlike its newer ones, never changes its numbers."""
    return np.random.RandomState([seed, 1 + epoch]).permutation(count)


def passes(examples: Sequence[Example], ranks: Ranks, most_tokens: int) -> list[Pass]:
    """This rank's. Every rank has equally many, and an example that is longer than a pass gets one to itself."""
    shares: list[list[list[Example]]] = [[] for _ in range(ranks.size)]
    loads, room = [0] * ranks.size, [0] * ranks.size
    for example in sorted(examples, key=lambda x: -len(x.ids)):
        rank, tokens = loads.index(min(loads)), len(example.ids) - 1
        if tokens > room[rank]:
            shares[rank].append([])
            room[rank] = most_tokens
        shares[rank][-1].append(example)
        loads[rank] += tokens
        room[rank] -= tokens
    return [Pass.of(together[ranks.rank], ranks.device) for together in zip_longest(*shares, fillvalue=())]
