"""A run of tokens, and the model's state after them."""

import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorlift.errors import BadValueError
from tensorlift.forks import freed_in_children
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.state import State

SNAPSHOT_SPACING = 128
MAX_SNAPSHOTS = 6

_Progress = Callable[[int, int], None] | None


class Sequence:
    """On a CPU, logits are the same bits however the tokens were committed, rewound or forked.

    The state may lag behind the tokens after a long rewind. The next commit then replays what is missing. It may also
    be ahead of them, by accepted drafts that a stream has not yet given out.

    Ctrl-C may come at any line, and so may another thread's `os.fork`. So at every line, the state and each snapshot
    hold a start of `_tokens`, or the state is marked as lost. A single assignment to `_length` changes what the
    caller sees.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tokens: list[int] = []
        self._length = 0  # the tokens beyond it are withheld
        self._state = engine.new_state()
        self._snapshots: list[State] = []
        self._lock = freed_in_children(threading.RLock())
        self.computed_tokens = 0

    def __len__(self) -> int:
        return self._length

    @property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(self._tokens[: self._length])

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def context(self) -> int:
        return self._engine.image.context

    @property
    def state_bytes(self) -> int:
        return self._state.bytes

    def commit(
        self,
        ids: ArrayLike,
        all_logits: bool = False,
        progress: Callable[[int, int], None] | None = None,
        rewindable: int | None = None,
    ) -> np.ndarray:
        """Appends tokens, and returns the logits after the last one [vocab], or after each [len(ids), vocab].

        `rewindable` is a hint: how many of the last tokens may be dropped next. If the commit fails or is interrupted,
        the sequence keeps the tokens that it had before.
        """
        logits = self._engine.to_host(self.advance(ids, all_logits, progress, rewindable))
        return logits if all_logits else logits[0]

    def advance(
        self, ids: ArrayLike, all_logits: bool = False, progress: _Progress = None, rewindable: int | None = None
    ) -> Any:
        """`commit`, with logits [rows, vocab] that stay on the device."""
        new = self._engine.checked_ids(ids)
        with self._lock:
            before = len(self)
            self._drop_withheld()
            self._check_room(len(new))
            try:
                self._tokens += new
                self._length = len(self._tokens)
                return self._catch_up(len(new) if all_logits else 1, progress, rewindable)
            except BaseException:
                self.rewind(before)
                raise

    def preview(self, ids: ArrayLike) -> np.ndarray:
        """Logits [len(ids), vocab] for a block after the tokens so far. Row t predicts the token at row t itself."""
        return self._engine.to_host(self.look_ahead(ids))

    def look_ahead(self, ids: ArrayLike) -> Any:
        """`preview`, with logits that stay on the device."""
        block = self._engine.checked_ids(ids)
        self._engine.check_block(len(block))
        with self._lock:
            self._drop_withheld()
            self._check_room(len(block))
            self._catch_up(0)
            return self._engine.run([Work(self._state, block, len(block), previews=True)])

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        with self._lock:
            if not hasattr(length, "__index__") or not 0 <= length <= len(self):
                raise BadValueError(f"cannot rewind a sequence of {len(self)} tokens to {length!r}")
            self._length = length = operator.index(length)
            usable = [state for state in (self._state, *self._snapshots) if state.can_rewind(min(length, state.length))]
            best = max(usable, key=lambda state: min(length, state.length), default=self._engine.new_state())
            self._state = best if best is self._state else best.fork()
            self._state.rewind(min(length, best.length))
            self._snapshots = [snapshot for snapshot in self._snapshots if snapshot.length <= length]
            del self._tokens[length:]

    def fork(self) -> "Sequence":
        """An independent copy, which shares memory with this sequence until either changes."""
        twin = Sequence(self._engine)
        with self._lock:
            twin._tokens, twin._state, twin._snapshots = list(self._tokens), self._state.fork(), list(self._snapshots)
            twin._length = self._length
        return twin

    def withhold(self, length: int) -> None:
        """Like `rewind`, but the state stays until something else needs it, so that `release` has nothing to do."""
        with self._lock:
            self._length = min(length, self._length)

    def release(self, token_id: int) -> None:
        """Appends a token without its logits."""
        with self._lock:
            if self._tokens[self._length : self._length + 1] != [token_id]:
                self._drop_withheld()
                self._tokens.append(token_id)
            self._length += 1

    def _drop_withheld(self) -> None:
        """Also repairs what an interrupted call left."""
        if len(self._tokens) > self._length or self._state.is_lost:
            self.rewind(len(self))

    def _check_room(self, tokens: int) -> None:
        if len(self) + tokens > self.context:
            raise BadValueError(f"{len(self) + tokens} tokens do not fit in the model's context of {self.context}")

    def _catch_up(self, wanted: int, progress: _Progress = None, rewindable: int | None = None) -> Any:
        """Logits that take several passes are gathered on the host."""
        state, first, total = self._state, self._state.length, len(self)
        logits = None
        while (start := state.length) < total:
            self._take_snapshot()
            end = min(total, start + self._engine.pass_rows(start))
            done = max(0, end - (total - wanted))
            count = min(done, end - start)
            found = self._engine.run([Work(state, self._tokens[start:end], count, rewindable)])
            if logits is None and count:
                logits = found if count == wanted else np.empty((wanted, found.shape[1]), np.float32)
            if logits is not None and logits is not found:
                logits[done - count : done] = self._engine.to_host(found)
            self.computed_tokens += end - start
            if progress:
                progress(end - first, total - first)
        return logits

    def _take_snapshot(self) -> None:
        snapshots, length = self._snapshots, self._state.length
        if not self._state.forgets or length - (snapshots[-1].length if snapshots else 0) < SNAPSHOT_SPACING:
            return
        snapshots.append(self._state.fork())
        if len(snapshots) > MAX_SNAPSHOTS:
            # Thinned so that the gaps grow with age: beyond one pass, a rewind replays in proportion to what it drops.
            marks = [0, *(snapshot.length for snapshot in snapshots)]
            del snapshots[min(range(MAX_SNAPSHOTS), key=lambda n: (marks[n + 2] - marks[n]) / (length - marks[n + 1]))]
