"""A run of tokens, and the model's state after them."""

import operator
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tensorlift.backends.protocol import DeviceArray
from tensorlift.errors import BadValueError
from tensorlift.forks import freed_in_children
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.state import State

SNAPSHOT_SPACING = 128
MAX_SNAPSHOTS = 6

# The tokens computed so far, and all that are to be.
Progress = Callable[[int, int], None]


class Sequence:
    """On a CPU, logits are the same bits however the tokens were committed, rewound or forked.

    The state may lag behind the tokens, as after a long rewind. The next passes then replay what is missing. It may
    also be ahead of them, by accepted drafts that a stream has not yet given out.

    Ctrl-C may come at any line, and so may another thread's `os.fork`. So at every line, the state and each snapshot
    hold a start of `_tokens`, or the state is marked as lost. A single assignment to `_length` changes what the
    caller sees.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.context = engine, engine.image.context
        self._tokens: list[int] = []
        self._length = 0  # the tokens beyond it are withheld
        self.state = engine.new_state()
        self._snapshots: list[State] = []
        self._is_borrowing = False
        self.lock = freed_in_children(threading.RLock())  # also held by a generation during its passes
        self.computed_tokens = 0

    def __len__(self) -> int:
        return self._length

    @property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(self._tokens[: self._length])

    @property
    def state_bytes(self) -> int:
        return self.state.bytes

    def commit(
        self, ids: ArrayLike, all_logits: bool = False, progress: Progress | None = None, rewindable: int | None = None
    ) -> np.ndarray:
        """Appends tokens, and returns the logits after the last one [vocab], or after each [len(ids), vocab].

        `rewindable` is a hint: how many of the last tokens may be dropped next. If the commit fails or is interrupted,
        the sequence keeps the tokens that it had before.
        """
        logits = self.engine.to_host(self.advance(ids, all_logits, progress, rewindable))
        return logits if all_logits else logits[0]

    def advance(
        self, ids: ArrayLike, all_logits: bool = False, progress: Progress | None = None, rewindable: int | None = None
    ) -> DeviceArray:
        """`commit`, with logits [rows, vocab] that stay on the device."""
        new = self.engine.checked_ids(ids)
        with self.lock:
            before = len(self)
            self.engine.check_current(self.state)
            self._check_room(len(new))
            try:
                self.extend(new)
                return self._catch_up(len(new) if all_logits else 1, progress, rewindable)
            except BaseException:
                self.rewind(before)
                raise

    def preview(self, ids: ArrayLike) -> np.ndarray:
        """Logits [len(ids), vocab] for a block after the tokens so far. Row t predicts the token at row t itself."""
        return self.engine.to_host(self.look_ahead(ids))

    def look_ahead(self, ids: ArrayLike) -> DeviceArray:
        """`preview`, with logits that stay on the device."""
        block = self.engine.checked_ids(ids)
        self.engine.check_block(len(block))
        with self.lock:
            self._drop_withheld()
            self._check_room(len(block))
            self._catch_up(0)
            return self.engine.run([Work(self.state, block, len(block), previews=True)])

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        with self.lock:
            if not hasattr(length, "__index__") or not 0 <= length <= len(self):
                raise BadValueError(f"cannot rewind a sequence of {len(self)} tokens to {length!r}")
            self._length = length = operator.index(length)
            usable = [state for state in (self.state, *self._snapshots) if state.can_rewind(min(length, state.length))]
            best = max(usable or [self.state.emptied()], key=lambda state: min(length, state.length))
            self.state = best if best is self.state else best.fork()
            self.state.rewind(min(length, best.length))
            self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.length <= length]
            del self._tokens[length:]

    def fork(self) -> "Sequence":
        """An independent copy, which shares memory with this sequence until either changes."""
        twin = Sequence(self.engine)
        with self.lock:
            twin._tokens, twin.state, twin._snapshots = list(self._tokens), self.state.fork(), list(self._snapshots)
            twin._length = self._length
        return twin

    def keep_common_prefix(self, ids: list[int]) -> int:
        """Drops what lies beyond the start of `ids`. Their last must be run, since logits are not stored."""
        differences = (index for index, (a, b) in enumerate(zip(self.token_ids, ids[:-1], strict=False)) if a != b)
        self.rewind(next(differences, min(len(self), len(ids) - 1)))
        return len(self)

    def extend(self, ids: list[int]) -> None:
        """Appends tokens, and leaves the state behind."""
        with self.lock:
            self._drop_withheld()
            self._tokens += ids
            self._length = len(self._tokens)

    def next_work(self, rows: int, wanted: int, rewindable: int | None) -> Work:
        """For the next tokens that the state lacks. The `wanted` ones are the last of the whole sequence."""
        self._take_snapshot()
        start = self.state.length
        ids = self._tokens[start : start + rows]
        later = self._length - start - len(ids)
        return Work(self.state, ids, min(max(wanted - later, 0), len(ids)), rewindable)

    def borrow(self, state: State) -> None:
        """Takes a state that holds a start of the tokens. Its lender keeps earlier ones, so no snapshots are taken."""
        self.state, self._is_borrowing = state, True

    def withhold(self, length: int) -> None:
        """Like `rewind`, but the state stays until something else needs it, so that `release` has nothing to do."""
        with self.lock:
            self._length = min(length, self._length)

    def release(self, token_id: int) -> None:
        """Appends a token without its logits."""
        with self.lock:
            if self._tokens[self._length : self._length + 1] == [token_id]:
                self._length += 1
            else:
                self.extend([token_id])

    def _drop_withheld(self) -> None:
        """Also repairs what an interrupted call left."""
        if len(self._tokens) > self._length or self.state.is_lost:
            self.rewind(len(self))

    def _check_room(self, tokens: int) -> None:
        if len(self) + tokens > self.context:
            raise BadValueError(f"{len(self) + tokens} tokens do not fit in the model's context of {self.context}")

    def _catch_up(self, wanted: int, progress: Progress | None = None, rewindable: int | None = None) -> DeviceArray:
        """Logits that take several passes are gathered on the host."""
        engine, first, row = self.engine, self.state.length, 0
        logits: DeviceArray = None
        while (start := self.state.length) < len(self):
            work = self.next_work(engine.pass_rows(start), wanted, rewindable)
            found = engine.run([work])
            if work.wanted == wanted:
                logits = found
            elif work.wanted:
                logits = logits if row else np.empty((wanted, engine.image.vocabulary), np.float32)
                logits[row : row + work.wanted] = engine.to_host(found)
            row += work.wanted
            self.computed_tokens += len(work.ids)
            if progress:
                progress(self.state.length - first, len(self) - first)
        return logits

    def _take_snapshot(self) -> None:
        snapshots, length = self._snapshots, self.state.length
        gap = length - (snapshots[-1].length if snapshots else 0)
        if self._is_borrowing or gap < SNAPSHOT_SPACING or not self.state.forgets:
            return
        snapshots.append(self.state.fork())
        if len(snapshots) > MAX_SNAPSHOTS:
            # Thinned so that the gaps grow with age: beyond one pass, a rewind replays in proportion to what it drops.
            marks = [0, *(snapshot.length for snapshot in snapshots)]
            del snapshots[min(range(MAX_SNAPSHOTS), key=lambda n: (marks[n + 2] - marks[n]) / (length - marks[n + 1]))]
