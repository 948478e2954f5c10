"""Plain decoding, one token per pass, and what the other ways of decoding share with it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorlift.decoding.sampling import Sampler
from tensorlift.runtime.sequence import Sequence as ModelSequence


class Request(NamedTuple):
    sequence: ModelSequence
    prompt: list[int]
    sampler: Sampler
    budget: int  # the most tokens to choose, which fit in the context
    stop_ids: frozenset[int]
    progress: Callable[[int, int], None] | None


class Decoder:
    """Chooses a reply's tokens. A token is fed to the model only when one after it is wanted, so no pass is wasted."""

    def __init__(self, request: Request) -> None:
        self._request, self._sequence, self._sampler = request, request.sequence, request.sampler
        self._ids = list(request.prompt)  # and every token chosen since
        self.reused = self.passes = self.drafted = self.accepted = 0

    def start(self) -> list[int]:
        """Reads the prompt, and returns the tokens that this alone gives."""
        return [self._choose(self._prefill())]

    def advance(self) -> list[int]:
        """The next tokens, if any are ready after one more round. They end at a stop token or with the budget."""
        self.passes += 1
        return [self._choose(self._sequence.advance(self._ids[-1:]))]

    def report(self) -> None:
        """Tells the caller about the last round. The time that this takes is the caller's."""

    @property
    def _generated(self) -> int:
        return len(self._ids) - len(self._request.prompt)

    @property
    def _room(self) -> int:
        return self._request.budget - self._generated

    def _prefill(self) -> Any:
        self.reused = keep_common_prefix(self._sequence, self._ids)
        return self._sequence.advance(self._ids[self.reused :], progress=self._request.progress)

    def _choose(self, logits: Any) -> int:
        return self._append(next(self._sampler.picks(logits, len(self._ids))))

    def _append(self, token_id: int) -> int:
        self._ids.append(token_id)
        self._sampler.record(token_id)
        return token_id


def keep_common_prefix(sequence: ModelSequence, ids: Sequence[int]) -> int:
    """Drops what the sequence holds beyond the start of `ids`. Their last must be run, since logits are not stored."""
    held = sequence.token_ids
    differences = (index for index, (a, b) in enumerate(zip(held, ids[:-1], strict=False)) if a != b)
    if (length := next(differences, min(len(held), len(ids) - 1))) < len(held):
        sequence.rewind(length)
    return length
