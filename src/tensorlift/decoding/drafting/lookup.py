"""Drafts from the text so far: find where its end occurred before, and copy what followed."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, cycle, islice, takewhile
from operator import eq

from tensorlift.decoding.drafting.source import DraftSource, Grant, Odds
from tensorlift.decoding.feed import Round

# By its strength, how often a match is taken to go on, until the reply shows otherwise. The last is for any stronger.
# These lie between what edits and prose show. An edit soon proves better, and in prose each miss costs a row.
_PRIOR = (0.12, 0.25, 0.35, *[0.55] * 4, *[0.85] * 8, 0.97)
_CLASS = tuple(_PRIOR.index(chance) for chance in _PRIOR)
# A match's strength is its length. An edited copy of the prompt resumes just past where it broke off, so a match
# there gets more.
_COPY_LENGTH, _RESUMES_WITHIN, _RESUMING_BONUS = 4, 12, 2
# A round whose drafts all miss lowers every chance by this factor, and each round without drafts restores a little.
_TRUST_AFTER_MISS, _TRUST_PER_ROUND = 0.8, 0.02
# These bound the work per token, however long and repetitive the text.
_MOST_MATCHES, _PROMPT_TAIL = 64, 32


class Lookup(DraftSource):
    """A guess is free, so the best match is scored at every token, drafted or not."""

    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids)
        self._prompt_length, self._seen = len(ids), max(len(ids) - _PROMPT_TAIL, 0)
        self._positions: dict[int, list[int]] = defaultdict(list)
        for position in range(self._seen):
            self._positions[ids[position]].append(position)
        self._matches: dict[int, int] = {}  # strengths, by the position of a match's last token
        self._best: int | None = None
        self._copied_to = self._copied_at = -_PROMPT_TAIL
        self._odds, self._trust = Odds(_PRIOR), 1.0
        while self._seen < len(ids):
            self._extend_matches()

    def chances(self) -> Iterator[float]:
        if self._best is not None:
            yield from self._chances_from(self._matches[self._best])

    def propose(self, grant: Grant) -> Round:
        yield from ()  # It needs no pass.
        assert self._best is not None
        # A copy that reaches the end of the text goes on with what it has itself copied.
        return list(islice(cycle(self._ids[self._best + 1 : self._best + 1 + grant.drafts]), grant.drafts))

    def extension(self, drafts: list[int]) -> Iterator[tuple[int, float]]:
        ids, tail = self._ids, (self._ids[-len(_PRIOR) :] + drafts)[::-1]

        def strength(end: int) -> int:
            return sum(takewhile(bool, map(eq, tail, (ids[n] for n in range(end, -1, -1)))))

        end = max(self._positions.get(drafts[-1], [])[: -_MOST_MATCHES - 1 : -1], key=strength, default=None)
        if end is not None:
            following = (ids[n] for n in range(end + 1, len(ids)))
            yield from zip(following, self._chances_from(strength(end)), strict=False)

    def _chances_from(self, strength: int) -> Iterator[float]:
        return (self._trust * self._odds[_class_of(n)] for n in count(strength))

    def learn(self, hits: int, trials: int) -> None:
        if trials:
            self._trust = 1.0 if hits else self._trust * _TRUST_AFTER_MISS
        else:
            self._trust = min(self._trust + _TRUST_PER_ROUND, 1.0)
        while self._seen < len(self._ids):
            if self._best is not None:
                has_stood = self._ids[self._best + 1] == self._ids[self._seen]
                self._odds.record(_class_of(self._matches[self._best]), has_stood)
            self._extend_matches()

    def _extend_matches(self) -> None:
        ids, now = self._ids, self._seen
        positions = self._positions[ids[now]]
        matches = dict.fromkeys(positions[-_MOST_MATCHES:], 1)
        if now - self._copied_at <= _RESUMES_WITHIN:
            nearby = range(self._copied_to + 1, min(self._copied_to + 1 + _RESUMES_WITHIN, now))
            matches |= {end: 1 + _RESUMING_BONUS for end in nearby if ids[end] == ids[now]}
        for end, strength in self._matches.items():
            if ids[end + 1] == ids[now]:
                matches[end + 1] = max(strength + 1, matches.get(end + 1, 0))
        if len(matches) > 2 * _MOST_MATCHES:
            matches = dict(sorted(matches.items(), key=lambda match: match[1])[-_MOST_MATCHES:])
        strongest = max(matches.values(), default=0)
        ends = (end for end, strength in matches.items() if strength == strongest)
        self._best = min(ends, key=lambda end: abs(end - self._copied_to), default=None)
        if self._best is not None and strongest >= _COPY_LENGTH and self._best < self._prompt_length:
            self._copied_to, self._copied_at = self._best, now
        positions.append(now)
        self._matches, self._seen = matches, now + 1


def _class_of(strength: int) -> int:
    return _CLASS[min(strength, len(_CLASS)) - 1]
