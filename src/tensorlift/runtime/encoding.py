"""A compiled encoder, ready to read texts. They lie end to end in a pass, with no padding."""

from ctypes import addressof
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tensorlift.backends.cpu.executable import CpuExecutable
from tensorlift.backends.protocol import Backend
from tensorlift.errors import BadValueError
from tensorlift.plan import LOGITS
from tensorlift.runtime.loaded import LoadedImage, read_image
from tensorlift.runtime.texts import PassTables, Texts

# Of the usual time for a pass, since a chat stream on the same threads waits for each one.
_PASS_SHARE = 0.4
# Solo passes stop for whoever waits, so only Ctrl-C limits how long they go on.
_SOLO_SHARE = 0.8
# A solo pass's rows stay in its core's cache.
_SOLO_ROWS = 192
# Of solo passes for each thread. With fewer, too much time goes in waiting for the last.
_FEWEST_SOLO, _MOST_SOLO = 6, 64
# All the texts of a turn have their recurrent states at once.
_MOST_SOLO_STATE_BYTES = 4096


class EncoderEngine(LoadedImage):
    """Threads may share one. A text's result is the same bits alone or in any batch."""

    executable: CpuExecutable

    def __init__(self, directory: Path, backend: Backend) -> None:
        image = read_image(directory)
        assert image.encoding, "this image is a language model's"
        super().__init__(directory, image, backend)
        self.encoding, self.width = image.encoding, image.entries[LOGITS].width

    def encode(self, lengths: ArrayLike, ids: ArrayLike, **marks: ArrayLike) -> np.ndarray:
        """A row for each text or, without pooling, for each token. `ids` and the marks hold all texts, end to end."""
        texts, done = self._checked(lengths, ids, marks), 0
        while done < len(texts.edges) - 1:
            done = self._run_solo(texts, done) or self._run_on_team(texts, done)
        return texts.output

    def profile(self, lengths: ArrayLike, ids: ArrayLike, **marks: ArrayLike) -> np.ndarray:
        """The cycles that each call takes, in one pass."""
        texts, stamps = self._checked(lengths, ids, marks), np.zeros(len(self.image.calls) + 1, np.int64)
        if not 0 < len(texts.ids) <= self.image.max_rows:
            raise BadValueError(f"a pass takes 1 to {self.image.max_rows} tokens")
        self._run_pass(PassTables(self.image, texts, [0, len(texts.edges) - 1]), stamps)
        return np.diff(stamps)

    @property
    def pass_rows(self) -> int:
        """The most tokens in a pass of the whole team."""
        return self.executable.pass_rows(_SOLO_ROWS, _PASS_SHARE)

    @property
    def solo_passes(self) -> int:
        """The most that one turn on the threads runs, or 0 if they do not pay."""
        each = self.executable.rows_in_time(_SOLO_ROWS, _SOLO_SHARE) // (_SOLO_ROWS * self.threads)
        pays = self.threads > 1 and each >= _FEWEST_SOLO and self.image.recurrent_bytes <= _MOST_SOLO_STATE_BYTES
        return min(each, _MOST_SOLO) * self.threads if pays else 0

    def _run_solo(self, texts: Texts, first: int) -> int | None:
        """Returns the first text that is left, if there were enough for solo passes."""
        cuts = texts.cuts(first, _SOLO_ROWS, self.image.max_rows, self.solo_passes)
        if len(cuts) <= _FEWEST_SOLO * self.threads:
            return None
        tables = PassTables(self.image, texts, cuts)
        with self._lock:
            return cuts[self.executable.launch_solo(LOGITS, tables.passes, addressof(self._lock.is_wanted))]

    def _run_on_team(self, texts: Texts, first: int) -> int:
        """Returns the first text that is left."""
        if len(cuts := texts.cuts(first, self.pass_rows)) > 1:
            self._run_pass(PassTables(self.image, texts, cuts))
            return cuts[-1]
        self._run_in_steps(PassTables(self.image, texts, [first, first + 1]), texts.tokens(first, first + 1))
        return first + 1

    def _run_pass(self, tables: PassTables, profile: np.ndarray | None = None) -> None:
        with self._lock:
            self.executable.launch(LOGITS, tables.only_pass, profile)

    def _run_in_steps(self, tables: PassTables, length: int) -> None:
        """Each step goes through one long text a pass's rows at a time, so no call keeps the threads for long."""
        steps = self.executable.long_text(LOGITS, length)
        for number, call in enumerate(call for call in self.image.calls if call.starts_step):
            rows = self.image.max_rows if call.space == "tokens" else length
            for start in range(0, length, rows):
                tables.narrow(start, min(start + rows, length))
                # A mixer finds its rows through the segment, and so can read all the others.
                first_row = 0 if "segments" in call.arguments else start
                with self._lock:
                    steps.run(self.executable.team, number, tables.only_pass, first_row)

    def _checked(self, lengths: ArrayLike, ids: ArrayLike, marks: dict[str, ArrayLike]) -> Texts:
        limits, image = self.encoding.marks, self.image
        if marks.keys() != limits.keys():
            raise BadValueError(f"beside the ids, this encoder takes {list(limits)}, not {list(marks)}")
        lengths = _integers("a text's length in tokens", lengths, 1, image.context).astype(np.int64)
        ids = _integers("a token id", ids, 0, image.id_limit - 1)
        columns = [_integers(f"a value of {name}", marks[name], 0, limit - 1) for name, limit in limits.items()]
        if any(len(x) != lengths.sum() for x in (ids, *columns)):
            raise BadValueError(f"the texts have {lengths.sum()} tokens, and each input needs a value for every one")
        if image.padding and np.isin(ids[lengths.cumsum() - lengths], image.padding).any():
            raise BadValueError(f"a text cannot begin with an id of {list(image.padding)}, which is hidden as padding")
        output = np.empty((len(lengths if self.encoding.is_pooled else ids), self.width), np.float32)
        return Texts(np.append(0, lengths.cumsum()), ids, np.stack(columns or [ids], axis=1), output)


def _integers(name: str, given: ArrayLike, least: int, most: int) -> np.ndarray:
    """A copy, which its caller cannot change after the check."""
    values = np.array(given)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise BadValueError(f"{name} must be an integer in a flat list, not {values.dtype} in {values.ndim} dimensions")
    if outside := values[(values < least) | (values > most)][:1].tolist():
        raise BadValueError(f"{name} must be from {least} to {most}, not {outside[0]}")
    return values.astype(np.int32, copy=False)
