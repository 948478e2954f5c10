"""A compiled model, ready to run passes."""

import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tensorlift.backends.cpu import ceilings, jit, system
from tensorlift.backends.cpu.executable import Executable
from tensorlift.backends.cpu.targets import select_target
from tensorlift.backends.image import MAX_BLOCK_ROWS, Image
from tensorlift.errors import BadValueError
from tensorlift.forks import freed_in_children
from tensorlift.runtime import files
from tensorlift.runtime.memory import HOST, Memory
from tensorlift.runtime.state import State
from tensorlift.specs import Program

# A pass cannot be interrupted, so each is kept to about a second of one core's work per thread...
PASS_CYCLES_PER_THREAD = 3e9
# ...unless that is too few rows to pay for reading the weights.
MIN_PASS_ROWS = 48

Meter = Callable[[], float]


class Work(NamedTuple):
    """New tokens for one sequence, and for how many of the last ones logits are wanted. `State` explains the rest."""

    state: State
    ids: list[int]
    wanted: int
    rewindable: int | None = None
    previews: bool = False

    def begin(self) -> tuple[int, ...]:
        state, tokens = self.state, len(self.ids)
        return state.begin_preview(tokens) if self.previews else state.begin_pass(tokens, self.rewindable)


class Engine:
    """Threads may share an engine: their passes take turns. This one runs on the CPU."""

    # Where logits stay on a device, this chooses tokens there.
    draw_rows: Callable[..., Any] | None = None

    def __init__(self, directory: Path, threads: int) -> None:
        self.image = msgspec.json.decode((directory / files.IMAGE).read_bytes(), type=Image)
        self.threads = threads
        # Mapped now, since the directory may be gone by the time it is read.
        self._program = system.map_file(directory / files.PROGRAM)
        weights = system.map_file(directory / files.WEIGHTS)
        self.weight_bytes = len(weights)
        self.memory: Memory = HOST
        self._lock = freed_in_children(threading.Lock())
        self._open(directory, weights)

    def _open(self, directory: Path, weights: np.ndarray) -> None:
        self._source = system.map_file(directory / files.SOURCE)
        self._executable = Executable(self.image, (directory / files.CODE).read_bytes(), weights, self.threads)

    @cached_property
    def program(self) -> Program:
        return Program.from_json(self._program.tobytes())

    @property
    def source(self) -> str:
        """The kernels' LLVM IR."""
        return self._source.tobytes().decode()

    def listing(self, assembly: bool) -> str:
        """The kernels' optimised IR, or their assembly."""
        return (jit.assembly if assembly else jit.optimised)(self.source, select_target())

    def meters(self, dtypes: Sequence[str]) -> tuple[Meter, dict[str, Meter]]:
        """Of the bytes read per second, and of the operations per second in each type."""
        return ceilings.bandwidth(self.threads), {dtype: ceilings.arithmetic(self.threads, dtype) for dtype in dtypes}

    def new_state(self) -> State:
        return State(self.image, self.memory)

    def pass_rows(self, position: int, share: float = 1.0) -> int:
        """How many tokens to take at once from this position on, in a share of the usual time."""
        per_row = 1 + self.image.cycles_per_row + position * self.image.cycles_per_key
        rows = int(share * PASS_CYCLES_PER_THREAD * self.threads / per_row)
        return min(max(rows, MIN_PASS_ROWS), self.image.max_rows)

    def checked_ids(self, ids: object) -> list[int]:
        # After a pass NumPy's code has left the caches, and its checks would cost a few percent of a small step.
        if type(ids) is list and ids and all(type(x) is int and 0 <= x < self.image.id_limit for x in ids):
            return ids.copy()
        try:
            given = np.asarray(ids)
        except (ValueError, TypeError) as error:
            raise BadValueError(f"token ids must be a flat list of integers: {error}") from error
        if given.ndim != 1 or not given.size:
            raise BadValueError(
                f"token ids must be a flat list of at least one integer, not of shape {list(given.shape)}"
            )
        if given.dtype.kind not in "iu":
            raise BadValueError(
                f"token ids must be integers from 0 to {self.image.id_limit - 1}, not {given.dtype} values"
            )
        if outside := given[(given < 0) | (given >= self.image.id_limit)][:1].tolist():
            raise BadValueError(f"the token id {outside[0]} is outside the vocabulary, 0 to {self.image.id_limit - 1}")
        return given.tolist()

    def check_block(self, rows: int) -> None:
        if not self.image.previews:
            raise BadValueError("this model cannot preview a block: it has no preview weights, as Clover's have")
        if rows > MAX_BLOCK_ROWS:
            raise BadValueError(f"a block has at most {MAX_BLOCK_ROWS} rows, not {rows}")

    def run(self, batch: Sequence[Work], profile: np.ndarray | None = None) -> Any:
        """One pass. Returns the wanted logits, in the batch's order and in the device's memory."""
        self._check(batch)
        with self._lock:
            logits = self._execute(batch, profile)
        for work in batch:
            if not work.previews:
                work.state.end_pass(len(work.ids))
        return logits

    def to_host(self, logits: Any) -> np.ndarray:
        return logits

    def _execute(self, batch: Sequence[Work], profile: np.ndarray | None) -> Any:
        executable, segments, wanted, row = self._executable, array("q"), array("q"), 0
        for work in batch:
            end, position = row + len(work.ids), work.state.length
            executable.ids[row:end] = array("f", work.ids)
            executable.positions[row:end] = array("f", range(position, position + len(work.ids)))
            segments.extend((row, len(work.ids), *work.begin()))
            wanted.extend(range(end - work.wanted, end))
            row = end
        logits = np.empty((len(wanted), self.image.vocabulary), np.float32)
        executable.run(
            {
                "rows": row,
                "wanted_count": len(wanted),
                "wanted": wanted.buffer_info()[0],
                "segment_count": len(batch),
                "segments": segments.buffer_info()[0],
                "logits": logits.ctypes.data,
            },
            profile,
        )
        return logits

    def _check(self, batch: Sequence[Work]) -> None:
        if sum(len(self.checked_ids(work.ids)) for work in batch) > self.image.max_rows:
            raise BadValueError(f"a pass takes at most {self.image.max_rows} tokens")
        if len({id(work.state) for work in batch}) < len(batch):
            raise BadValueError("a pass takes each sequence once")
        for state, ids, wanted, rewindable, previews in batch:
            if state.image is not self.image or state.memory is not self.memory:
                raise BadValueError("this state belongs to another model")
            if previews:
                self.check_block(len(ids))
            if rewindable is not None and not (type(rewindable) is int and rewindable >= 0):
                raise BadValueError(f"rewindable must be an integer, 0 or more, not {rewindable!r}")
            if state.length + len(ids) > self.image.context or not 0 <= wanted <= len(ids):
                raise BadValueError(f"cannot add {len(ids)} tokens to {state.length} and return logits for {wanted}")
