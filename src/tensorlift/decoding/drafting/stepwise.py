"""What sources share that draft one token for each pass."""

from abc import abstractmethod
from bisect import bisect

import numpy as np

from tensorlift.decoding.drafting.shortlist import Shortlist
from tensorlift.decoding.drafting.source import Grant, NeuralSource, Odds, id_count
from tensorlift.decoding.feed import Feed, Round
from tensorlift.decoding.sampling import Sampler
from tensorlift.runtime.engine import Engine

# Drafts fall into classes by the probability that their source gives them. Each class has a chance to begin with.
_CONFIDENCES = (0.1, 0.25, 0.4, 0.6, 0.8)
_PRIOR = (0.5, 0.6, 0.68, 0.82, 0.92, 0.98)


class StepwiseSource(NeuralSource):
    """It draws each draft as the reply's own token would be drawn, and stops where the next is unlikely to stand."""

    def __init__(self, ids: list[int], sampler: Sampler, drafter: Engine, verifier: Engine) -> None:
        super().__init__(ids)
        self._sampler, self._to_host = sampler, drafter.to_host
        self._vocabulary, self._shared_ids = verifier.image.vocabulary, min(id_count(drafter), id_count(verifier))
        self._shortlist = Shortlist(drafter.image, ids)
        self._odds = Odds(_PRIOR)
        self._classes: list[int] = []  # of this round's drafts

    @abstractmethod
    def _feed(self, drafts: list[int]) -> Feed:
        """For one row of logits, which follows the text and these drafts."""

    def propose(self, grant: Grant) -> Round:
        drafts: list[int] = []
        self._classes, self.survival = [], 1.0
        shortlist = None if grant.is_greedy else self._shortlist.chunks()
        while len(drafts) < max(grant.drafts, grant.most):
            logits = yield self._feed(drafts)._replace(shortlist=shortlist)
            # Vocabularies are padded to different sizes.
            row = np.full(self._vocabulary, -np.inf, np.float32)
            row[: self._shared_ids] = self._to_host(logits)[0, : self._shared_ids]
            token_id, confidence = self._sampler.guess(row, len(self._ids) + len(drafts), grant.is_greedy)
            drafts.append(token_id)
            self._classes.append(bisect(_CONFIDENCES, confidence))
            self.survival *= self._odds[self._classes[-1]]
            if self.survival * self._chance < grant.least_survival or self._sampler.possible(drafts) != drafts:
                break
        return drafts

    def learn(self, hits: int, trials: int) -> None:
        super().learn(hits, trials)
        for number, kind in enumerate(self._classes[:trials]):
            self._odds.record(kind, number < hits)
