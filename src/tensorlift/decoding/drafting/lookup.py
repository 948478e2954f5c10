"""Drafts from the text so far: find where its end occurred before, and copy what followed."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, cycle, islice

from tensorlift.decoding.drafting.source import Source

# How often a match of 1, 2, 3... tokens is taken to go on, until the reply shows otherwise. The last is for any longer.
_PRIOR = (0.1, 0.25, 0.4, 0.55, 0.62, 0.7, 0.78, *[0.85] * 8, 0.93)
_CLASS = tuple(_PRIOR.index(chance) for chance in _PRIOR)
_PRIOR_TRIALS = 4
# These bound the work per token, however long and repetitive the text.
_MOST_MATCHES, _PROMPT_TAIL = 64, 32


class Lookup(Source):
    """A guess is free, so the best match is scored at every token, drafted or not."""

    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids)
        self._seen = max(len(ids) - _PROMPT_TAIL, 0)
        self._positions: dict[int, list[int]] = defaultdict(list)
        for position in range(self._seen):
            self._positions[ids[position]].append(position)
        self._matches: dict[int, int] = {}  # by the position of its last token, a match's length
        self._best: int | None = None
        self._copied_to = 0
        self._hits = [chance * _PRIOR_TRIALS for chance in _PRIOR]
        self._trials = [_PRIOR_TRIALS] * len(_PRIOR)
        while self._seen < len(ids):
            self._extend_matches()

    def chances(self) -> Iterator[float]:
        if self._best is not None:
            for kind in map(_class_of, count(self._matches[self._best])):
                yield self._hits[kind] / self._trials[kind]

    def cost(self, width: int) -> float:
        return 0.0

    def propose(self, count: int) -> list[int]:
        assert self._best is not None
        # A copy that reaches the end of the text goes on with what it has itself copied.
        return list(islice(cycle(self._ids[self._best + 1 : self._best + 1 + count]), count))

    def learn(self, hits: int, trials: int) -> None:
        while self._seen < len(self._ids):
            if self._best is not None:
                kind = _class_of(self._matches[self._best])
                self._hits[kind] += self._ids[self._best + 1] == self._ids[self._seen]
                self._trials[kind] += 1
            self._extend_matches()

    def _extend_matches(self) -> None:
        token_id, earlier = self._ids[self._seen], self._matches
        positions = self._positions[token_id]
        matches = dict.fromkeys(positions[-_MOST_MATCHES:], 1)
        matches |= {end + 1: length + 1 for end, length in earlier.items() if self._ids[end + 1] == token_id}
        if len(matches) > 2 * _MOST_MATCHES:
            matches = dict(sorted(matches.items(), key=lambda match: match[1])[-_MOST_MATCHES:])
        # After an edit, a copy most often resumes near where it broke off.
        longest = max(matches.values(), default=0)
        ends = (end for end, length in matches.items() if length == longest)
        self._best = min(ends, key=lambda end: abs(end - self._copied_to), default=None)
        if self._best is not None and longest > 2:
            self._copied_to = self._best
        positions.append(self._seen)
        self._matches, self._seen = matches, self._seen + 1


def _class_of(length: int) -> int:
    return _CLASS[min(length, len(_CLASS)) - 1]
