"""The work that a decoder asks of the scheduler."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from tensorlift.backends.protocol import DeviceArray
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.hidden import HiddenStates
from tensorlift.runtime.sequence import Sequence


class Feed(NamedTuple):
    """Tokens to append to a sequence, and for how many of the last ones logits are wanted. It may take many passes."""

    sequence: Sequence
    ids: list[int]
    wanted: int = 0
    rewindable: int = 0
    block: list[int] | None = None  # to preview after them, for its logits instead
    is_draft: bool = False
    # With this, the block is not previewed. It is drafted on the sequence's state, after so many earlier drafts.
    drafter: Engine | None = None
    drafted: int = 0
    shortlist: np.ndarray | None = None
    hidden_in: np.ndarray | None = None  # a row for each of `ids`, if the sequence is a prediction head's
    hidden_out: HiddenStates | None = None

    @property
    def engine(self) -> Engine:
        return self.drafter or self.sequence.engine

    @property
    def lag(self) -> int:
        """How many tokens the state lacks before the wanted ones, once `ids` are appended."""
        return len(self.sequence) - self.sequence.state.length - self.wanted

    def work(self, rows: int) -> Work:
        """The next pass's part: at most `rows` tokens while there is a lag. The wanted rows are never parted."""
        lag = self.lag
        if self.block and self.drafter:
            return Work(self.sequence.state, self.block, 1, drafted=self.drafted, shortlist=self.shortlist)
        if self.block and not lag:
            return Work(self.sequence.state, self.block, len(self.block), previews=True)
        if not lag or lag + self.wanted <= rows:
            return self._part(lag + self.wanted, self.wanted, self.rewindable)
        later = self.wanted + max(lag - rows, 0)
        return self._part(min(rows, lag), 0, max(self.rewindable - later, 0))

    def _part(self, rows: int, wanted: int, rewindable: int) -> Work:
        work = self.sequence.next_work(rows, wanted, rewindable)
        if self.shortlist is None and self.hidden_out is None:
            return work
        hidden_in = None if self.hidden_in is None else self.hidden_in[-(self.lag + self.wanted) :][:rows]
        return work._replace(shortlist=self.shortlist, hidden_in=hidden_in, hidden_out=self.hidden_out)


# Yields feeds, is sent the logits [rows, vocab] of each, and returns tokens.
Round = Generator[Feed, DeviceArray, list[int]]
