"""A compiled encoder, ready to read texts. They lie end to end in a pass, with no padding."""

import threading
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tensorlift.backends.cpu.executable import CpuExecutable
from tensorlift.backends.protocol import Backend
from tensorlift.errors import BadValueError
from tensorlift.forks import freed_in_children
from tensorlift.plan import LOGITS
from tensorlift.runtime.loaded import LoadedImage, read_image
from tensorlift.runtime.texts import PassTables, Texts

# Of the usual time for a pass, since a chat stream on the same threads waits for each one.
_PASS_SHARE = 0.4


class EncoderEngine(LoadedImage):
    """Threads may share one. A text's result is the same bits alone or in any batch."""

    executable: CpuExecutable

    def __init__(self, directory: Path, backend: Backend) -> None:
        image = read_image(directory)
        assert image.encoding, "this image is a language model's"
        super().__init__(directory, image, backend)
        self.encoding, self.width = image.encoding, image.entries[LOGITS].width
        self._steps = [call for call in image.calls if call.starts_step]
        # A long text keeps its rows in the buffers while others take their turns on the threads.
        self._buffers = freed_in_children(threading.Lock())

    def encode(self, lengths: ArrayLike, ids: ArrayLike, **marks: ArrayLike) -> np.ndarray:
        """A row for each text or, without pooling, for each token. `ids` and the marks hold all texts, end to end."""
        texts, most_rows = self._checked(lengths, ids, marks), self._most_rows()
        for batch in texts.batches(most_rows):
            with self._buffers:
                if len(batch.ids) <= most_rows:
                    self._run(batch)
                else:
                    self._run_in_steps(batch)
        return texts.output

    def profile(self, lengths: ArrayLike, ids: ArrayLike, **marks: ArrayLike) -> np.ndarray:
        """The cycles that each call takes, in one pass."""
        texts, stamps = self._checked(lengths, ids, marks), np.zeros(len(self.image.calls) + 1, np.int64)
        if not 0 < len(texts.ids) <= self.image.max_rows:
            raise BadValueError(f"a pass takes 1 to {self.image.max_rows} tokens")
        with self._buffers:
            self._run(texts, stamps)
        return np.diff(stamps)

    def _most_rows(self) -> int:
        return self.executable.pass_rows(self.image.max_rows // 2, _PASS_SHARE)

    def _run(self, texts: Texts, profile: np.ndarray | None = None) -> None:
        tables = PassTables(texts, self.image.recurrent_bytes, self.encoding.token)
        with self._lock:
            self.executable.launch(LOGITS, tables.values, profile)

    def _run_in_steps(self, text: Texts) -> None:
        """Each step goes through one long text a pass's rows at a time, so no call keeps the threads for long."""
        tables, length = PassTables(text, self.image.recurrent_bytes, self.encoding.token), len(text.ids)
        for number, call in enumerate(self._steps):
            # A mixer finds its rows through the segment, and so can read all the others.
            is_mixer, rows = "segments" in call.arguments, self.image.max_rows if call.space == "tokens" else length
            for start in range(0, length, rows):
                tables.narrow(start, min(start + rows, length))
                with self._lock:
                    self.executable.launch_step(LOGITS, number, tables.values, 0 if is_mixer else start)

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
        return Texts(lengths, ids, np.stack(columns or [ids], axis=1), output, self.encoding.is_pooled)


def _integers(name: str, given: ArrayLike, least: int, most: int) -> np.ndarray:
    """A copy, which its caller cannot change after the check."""
    values = np.array(given)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise BadValueError(f"{name} must be an integer in a flat list, not {values.dtype} in {values.ndim} dimensions")
    if outside := values[(values < least) | (values > most)][:1].tolist():
        raise BadValueError(f"{name} must be from {least} to {most}, not {outside[0]}")
    return values.astype(np.int32, copy=False)
