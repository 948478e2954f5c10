"""A compiled model, ready to run passes."""

from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.image import MAX_BLOCK_ROWS, SHORTLIST_CHUNK, Image
from tensorlift.backends.protocol import Backend, DeviceArray, Pass
from tensorlift.backends.segment import Segment
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.plan import HIDDEN_STATES, LOGITS
from tensorlift.plan.entries import LOGITS_AND_HIDDEN
from tensorlift.runtime.hidden import HiddenStates
from tensorlift.runtime.loaded import LoadedImage, read_image
from tensorlift.runtime.state import State


class Work(NamedTuple):
    """New tokens for one sequence, and for how many of the last ones logits are wanted. `State` explains the rest."""

    state: State
    ids: list[int]
    wanted: int
    rewindable: int | None = None
    previews: bool = False
    drafted: int | None = None  # in a draft pass, the tokens that earlier ones have put after the state's own
    shortlist: np.ndarray | None = None  # whether each chunk of the logits is wanted, if not all are
    hidden_in: np.ndarray | None = None  # a prediction head's input: a row for each token
    hidden_out: HiddenStates | None = None  # takes those of the tokens that it wants

    @property
    def commits(self) -> bool:
        return not self.previews and self.drafted is None

    def begin(self) -> Segment:
        if self.previews:
            return self.state.begin_preview(len(self.ids))
        if self.drafted is not None:
            return self.state.begin_draft(self.drafted, len(self.ids))
        return self.state.begin_pass(len(self.ids), self.rewindable)


def _begin(batch: Sequence[Work]) -> Pass:
    shortlists = [work.shortlist for work in batch if work.shortlist is not None]
    union = np.any(shortlists, axis=0) if len(shortlists) == len(batch) else None
    given = [work.hidden_in for work in batch if work.hidden_in is not None]
    hidden_in = np.ascontiguousarray(np.concatenate(given), np.float32) if given else None
    begun = Pass(array("i"), array("i"), array("q"), [], [], union, hidden_in)
    for work in batch:
        segment = work.begin()
        begun.segments.append(segment._replace(first_row=len(begun.ids)))
        begun.page_tables.append(work.state.page_tables)
        begun.ids.extend(work.ids)
        begun.positions.extend(range(segment.position, segment.position + len(work.ids)))
        begun.wanted_rows.extend(range(len(begun.ids) - work.wanted, len(begun.ids)))
    return begun


def _wanting_hidden(begun: Pass, batch: Sequence[Work], width: int) -> tuple[Pass, list[list[int]]]:
    """Adds the rows that are wanted only for their hidden states. Also gives each work's rows of `hidden_out`."""
    scored, places = 0, []
    for work, segment in zip(batch, begun.segments, strict=True):
        skipped = max(work.hidden_out.first - segment.position, 0) if work.hidden_out else segment.rows
        unscored = range(segment.first_row + skipped, segment.first_row + segment.rows - work.wanted)
        start, scored = len(begun.wanted_rows), scored + work.wanted
        begun.wanted_rows.extend(unscored)
        with_logits = range(scored - min(work.wanted, segment.rows - skipped), scored)
        places.append([*range(start, len(begun.wanted_rows)), *with_logits])
    hidden_out = np.empty((len(begun.wanted_rows), width), np.float32)
    return begun._replace(hidden_out=hidden_out, unscored=len(hidden_out) - scored), places


def _state_layout(image: Image) -> object:
    """Where each mixer keeps its part, and how large the whole is."""
    mixers = [call.arguments for call in image.calls if "segments" in call.arguments]
    offsets = [{name: x for name, x in arguments.items() if name.endswith("_offset")} for arguments in mixers]
    return image.pools, image.recurrent_bytes, image.context, offsets


class Engine(LoadedImage):
    """Threads may share an engine: their passes take turns."""

    # Counts the replacements of the weights. A state holds what one version computed, and so goes with no other.
    weights_version = 0
    _is_half_replaced = False
    verifier: "Engine | None" = None  # whose states this one drafts on
    head: "Engine | None" = None  # the checkpoint's prediction head
    _hidden_in_width: int | None = None
    longest_pass = 1.0  # as a share of the usual time. A server lowers it while other models want the threads

    def __init__(
        self,
        directory: Path,
        backend: Backend,
        head_of: "Engine | None" = None,
        verifier: "Engine | None" = None,
    ) -> None:
        """A drafter shares a model's threads, and so takes turns with it.

        A prediction head shares its matrices too. With a `verifier`, it runs only draft passes, on that one's states.
        """
        if head_of and head_of.image.head:
            image, self._hidden_in_width = head_of.image.head, head_of.image.entries[HIDDEN_STATES].width
        else:
            image = read_image(directory)
        if verifier and _state_layout(image) != _state_layout(verifier.image):
            raise TensorliftError("the model's 4-bit copy keeps its state in another layout, so it cannot draft")
        super().__init__(directory, image, backend, head_of or verifier, shares_matrices=head_of is not None)
        self.verifier = verifier
        executable = self.executable
        self.memory, self.to_host, self.draw_rows = executable.memory, executable.to_host, executable.draw_rows
        if self.image.head:
            self.head = Engine(directory / image.stages["head"], backend, head_of=self)

    def new_state(self, in_slabs: bool = True) -> State:
        return State(self.image, self.memory, in_slabs, self.weights_version)

    def replace_weights(self, stored: Mapping[str, np.ndarray]) -> None:
        """Between two passes. `stored` has new bytes for some of the stored files."""
        if any(len(values) != self._stored_bytes[kind] for kind, values in stored.items()):
            raise TensorliftError("the new weights do not fit the model's machine code. Load the model again")
        with self._lock:
            self._is_half_replaced = True
            self.weights_version += 1
            self.executable.replace_stored(stored)
            if self.head and "matrices" in stored:
                self.head.executable.replace_stored({"matrices": stored["matrices"]})
            self._is_half_replaced = False

    def is_current(self, state: State) -> bool:
        return state.weights_version == self.weights_version

    def check_current(self, state: State) -> None:
        if not self.is_current(state):
            raise BadValueError(
                "this sequence is from before update_weights, and holds what the old weights computed. "
                "Commit its token_ids to a new model.sequence()"
            )

    def pass_rows(self, position: int, share: float = 1.0) -> int:
        return self.executable.pass_rows(position, min(share, self.longest_pass))

    def checked_ids(self, ids: object) -> list[int]:
        # After a pass NumPy's code has left the caches, and its checks would cost a few percent of a small step.
        if type(ids) is list and ids and all(type(x) is int and 0 <= x < self.image.id_limit for x in ids):
            return ids.copy()
        try:
            given = np.asarray(ids)
        except (ValueError, TypeError) as error:
            raise BadValueError(f"token ids must be a flat list of integers: {error}") from error
        shape, last = list(given.shape), self.image.id_limit - 1
        if given.ndim != 1 or not given.size:
            raise BadValueError(f"token ids must be a flat list of at least one integer, not of shape {shape}")
        if given.dtype.kind not in "iu":
            raise BadValueError(f"token ids must be integers from 0 to {last}, not {given.dtype} values")
        if outside := given[(given < 0) | (given > last)][:1].tolist():
            raise BadValueError(f"the token id {outside[0]} is outside the vocabulary, 0 to {last}")
        return given.tolist()

    def check_start(self, ids: Sequence[int]) -> None:
        if ids[0] in self.image.padding:
            raise BadValueError(
                f"a sequence cannot begin with the id {ids[0]}: the model hides it as padding, and a token that sees "
                "no key would see the later ones. Leave the padding out"
            )

    def check_block(self, rows: int) -> None:
        if not self.image.previews:
            raise BadValueError("this model cannot preview a block: it has no preview weights, as Clover's have")
        if rows > MAX_BLOCK_ROWS:
            raise BadValueError(f"a block has at most {MAX_BLOCK_ROWS} rows, not {rows}")

    def run(self, batch: Sequence[Work], profile: np.ndarray | None = None, entry: str = LOGITS) -> DeviceArray:
        """One pass. Returns the entry point's wanted rows, in the batch's order and in the device's memory."""
        self._check(batch)
        with self._lock:
            if self._is_half_replaced:
                raise TensorliftError("update_weights was interrupted as it swapped the weights. Call it again")
            for work in batch:
                (self.verifier or self).check_current(work.state)
            begun = _begin(batch)
            if any(work.hidden_out for work in batch):
                output = self._run_giving_hidden(batch, begun)
            else:
                output = self.executable.run(entry, begun, profile)
        for work in batch:
            if work.commits:
                work.state.end_pass(len(work.ids))
        return output

    def _run_giving_hidden(self, batch: Sequence[Work], begun: Pass) -> DeviceArray:
        begun, places = _wanting_hidden(begun, batch, self.image.entries[HIDDEN_STATES].width)
        logits = self.executable.run(LOGITS_AND_HIDDEN, begun, None)
        for work, rows in zip(batch, places, strict=True):
            if work.hidden_out and begun.hidden_out is not None and rows:
                work.hidden_out.put(work.state.length + len(work.ids) - len(rows), begun.hidden_out[rows])
        return logits

    def hidden_states(self, ids: list[int]) -> np.ndarray:
        if HIDDEN_STATES not in self.image.entries:
            raise BadValueError("this model has no hidden states to give: its logits do not come from one linear head")
        state, rows = self.new_state(), np.empty((len(ids), self.image.entries[HIDDEN_STATES].width), np.float32)
        while (start := state.length) < len(ids):
            chunk = ids[start : start + self.pass_rows(start)]
            found = self.run([Work(state, chunk, wanted=len(chunk), rewindable=0)], entry=HIDDEN_STATES)
            rows[start : state.length] = self.to_host(found)
        return rows

    def _check(self, batch: Sequence[Work]) -> None:
        rows, states, owner = 0, set(), self.verifier or self
        for state, ids, wanted, rewindable, previews, drafted, shortlist, hidden_in, hidden_out in batch:
            if (rows := rows + len(self.checked_ids(ids))) > self.image.max_rows:
                raise BadValueError(f"a pass takes at most {self.image.max_rows} tokens")
            if state in states:
                raise BadValueError("a pass takes each sequence once")
            states.add(state)
            if state.image is not owner.image or state.memory is not self.memory or (self.verifier and drafted is None):
                raise BadValueError("this state belongs to another model")
            if not state.length:
                self.check_start(ids)
            if previews:
                self.check_block(len(ids))
            if rewindable is not None and not (type(rewindable) is int and rewindable >= 0):
                raise BadValueError(f"rewindable must be an integer, 0 or more, not {rewindable!r}")
            if drafted is not None and (previews or not 0 <= drafted <= state.draft_room - len(ids)):
                raise BadValueError(f"this state has no room to draft {len(ids)} tokens after {drafted}")
            if shortlist is not None and shortlist.shape != (ceil_div(self.image.vocabulary, SHORTLIST_CHUNK),):
                raise BadValueError(f"a shortlist has one entry for each {SHORTLIST_CHUNK} tokens of the vocabulary")
            if getattr(hidden_in, "shape", None) != (self._hidden_in_width and (len(ids), self._hidden_in_width)):
                raise BadValueError("a prediction head takes a hidden state with each token, and a model takes none")
            if hidden_out and (previews or drafted is not None or LOGITS_AND_HIDDEN not in self.image.entries):
                raise BadValueError("only a model with a prediction head gives hidden states, and only as it commits")
            if state.length + (drafted or 0) + len(ids) > self.image.context or not 0 <= wanted <= len(ids):
                raise BadValueError(f"cannot add {len(ids)} tokens to {state.length} and return logits for {wanted}")
