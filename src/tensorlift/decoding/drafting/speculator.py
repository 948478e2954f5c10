"""Draft and verify. A draft stands only if it is the token that plain decoding would have drawn."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile
from operator import eq

import numpy as np

from tensorlift.backends.protocol import DeviceArray
from tensorlift.decoding.decoder import Decoder, Reply
from tensorlift.decoding.drafting.source import DraftSource, Grant, Grants
from tensorlift.decoding.feed import Round

# Makes a reply's sources, given the decoder's own list of ids.
Sources = Callable[[list[int]], list[DraftSource]]


class Speculator(Decoder):
    _drafts_greedily = False

    def __init__(self, reply: Reply, sources: Sources, always: bool = False, width: int | None = None) -> None:
        """`width` is the rows per pass, if they are not to be chosen by measurement."""
        super().__init__(reply)
        self._make_sources, self.always_drafts, self._width = sources, always, width
        self._sources: list[DraftSource] = []

    def lose_state(self) -> None:
        super().lose_state()
        for source in self._sources:
            source.lose_state()

    def offers(self, most: int) -> dict[DraftSource, int]:
        if self._width:
            return {}
        most = min(most, self._room - 1)
        return dict.fromkeys(self._first_drafts(most) if self.always_drafts else self._sources, most)

    def _first_drafts(self, most: int) -> list[DraftSource]:
        """The first source that has any, once for each."""
        return next(filter(None, ([x for _ in islice(x.chances(), most)] for x in self._sources)), [])

    def _next_round(self, grants: Grants) -> Round:
        if self.is_reading:
            first = yield from self._verify([])
            self._sources = self._make_sources(self.ids)
            return first
        if self._width:
            counts = Counter(self._first_drafts(min(self._width, self._room) - 1))
            grants = {source: Grant(count, is_greedy=self._drafts_greedily) for source, count in counts.items()}
        own = next((source for source in self._sources if source in grants), None)
        proposed = (yield from own.propose(grants[own])) if own else []
        extension = self._extension(proposed, own.survival, grants[own]) if own else []
        drafts = self._sampler.possible(self._before_stop(proposed + extension))
        self.mixes_sources = len(drafts) > len(proposed)
        tokens = yield from self._verify(drafts)
        hits = len(list(takewhile(bool, map(eq, tokens, drafts))))
        self.drafted, self.accepted = self.drafted + len(drafts), self.accepted + hits
        # A draft that was cut off, as a stop token or by a grammar, is a miss too if the reply goes on.
        for source in self._sources:
            source.learn(*((min(hits, len(proposed)), min(hits + 1, len(proposed))) if source is own else (0, 0)))
        return tokens

    def _extension(self, drafts: list[int], survival: float, grant: Grant) -> list[int]:
        more: list[int] = []
        if survival > grant.least_free_survival:
            offered = chain.from_iterable(source.extension(drafts) for source in self._sources)
            for token_id, chance in islice(offered, max(grant.most_with_free - len(drafts), 0)):
                if (survival := survival * chance) < grant.least_free_survival:
                    break
                more.append(token_id)
        return more


class LossySpeculator(Speculator):
    _drafts_greedily = True  # Its rule is for likely drafts, and the reply depends on them.

    def _picks(self, logits: DeviceArray, drafts: list[int]) -> Iterator[int]:
        rows = self.sequence.engine.to_host(logits)
        for row, token_id, draft in zip(rows, super()._picks(rows, drafts), [*drafts, None], strict=True):
            yield draft if draft is not None and is_plausible(self._sampler.penalised(row), draft) else token_id


@np.errstate(all="ignore")  # Logits that are not finite fail the test, and drawing from them reports it.
def is_plausible(logits: np.ndarray, draft: int) -> bool:
    """Clover's lossy rule: p(draft) ≥ min(0.9, 0.6·exp(−entropy(p))), at temperature 1."""
    p = np.exp(logits - logits.max())
    p /= p.sum()
    entropy = -p @ np.log(p, where=p > 0, out=np.zeros_like(p))
    return draft < len(p) and bool(p[draft] >= min(0.9, 0.6 * np.exp(-entropy)))
