"""Draft and verify. A draft stands only if it is the token that plain decoding would have drawn."""

from collections.abc import Callable
from itertools import islice, takewhile
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tensorlift.decoding.decoder import Decoder, Request
from tensorlift.decoding.drafting.costs import WIDTHS, Costs, Step
from tensorlift.decoding.drafting.source import Source

MAX_WIDTH = WIDTHS[-1]
# Chances and costs are estimates, so a draft must promise this much more than a plain step.
_MARGIN = 1.05


class Policy(NamedTuple):
    always: bool = False  # draft even where a plain step promises more
    width: int | None = None  # rows per pass, if they are not to be chosen by measurement
    lossy: bool = False


class Speculator(Decoder):
    def __init__(
        self, request: Request, sources: Callable[[list[int]], list[Source]], policy: Policy, step: Step, costs: Costs
    ) -> None:
        super().__init__(request)
        self._make_sources, self._policy, self._step, self._costs = sources, policy, step, costs
        self._sources: list[Source] = []

    def start(self) -> list[int]:
        first = super().start()
        self._sources = self._make_sources(self._ids)
        return first

    def advance(self) -> list[int]:
        source, count = self._plan()
        drafts = []
        if source:
            self.passes += source.model_passes
            drafts = list(takewhile(lambda x: x not in self._request.stop_ids, source.propose(count)))
        tokens = self._verify(drafts)
        hits = len(tokens) - 1
        self.passes, self.drafted, self.accepted = self.passes + 1, self.drafted + len(drafts), self.accepted + hits
        # A stop token that was drafted and cut off is a miss too, if the reply goes on.
        for each in self._sources:
            each.learn(*((hits, min(hits + 1, count)) if each is source else (0, 0)))
        return tokens

    def _plan(self) -> tuple[Source | None, int]:
        """The source, and the number of drafts, that promise the most tokens per second."""
        policy, most = self._policy, min(self._policy.width or MAX_WIDTH, self._room) - 1
        sources = self._sources
        if policy.width or policy.always:
            offers = ((source, len(list(islice(source.chances(), most)))) for source in sources)
            first, offered = next((offer for offer in offers if offer[1]), (None, 0))
            if policy.width or not first:
                return first, offered
            sources = [first]
        best: tuple[Source | None, int] = None, 0
        best_rate, costs = 0 if policy.always else _MARGIN, self._costs.by_width
        for source in () if self._step.is_due else sources:
            chances, count, survival, tokens = islice(source.chances(), most), 0, 1.0, 1.0
            for width in WIDTHS:
                for chance in islice(chances, width - 1 - count):
                    count, survival = count + 1, survival * chance
                    tokens += survival
                if count and (rate := tokens / (costs[width] + source.cost(width))) > best_rate:
                    best, best_rate = (source, count), rate
                if count < width - 1 or survival < 0.05:
                    break
        return best

    def _verify(self, drafts: list[int]) -> list[int]:
        """The accepted drafts, and one token more."""
        started, rows = perf_counter(), [self._ids[-1], *drafts]
        # The lossy rule reads logits on the host.
        run = self._sequence.commit if (is_lossy := self._policy.lossy) else self._sequence.advance
        logits = run(rows, all_logits=True, rewindable=len(drafts))
        tokens, picks = [], self._sampler.picks(logits, len(self._ids), drafts)
        for row, (token_id, draft) in enumerate(zip(picks, [*drafts, None], strict=True)):
            if is_lossy and draft is not None and is_plausible(self._sampler.penalised(logits[row]), draft):
                token_id = draft
            tokens.append(self._append(token_id))
            if token_id != draft:
                break
        # A GPU has finished the pass only now.
        seconds = perf_counter() - started
        self._step.record(len(rows), seconds)
        self._costs.record(len(rows), seconds)
        if len(tokens) < len(rows):
            self._sequence.rewind(len(self._ids) - 1)
        return tokens


@np.errstate(all="ignore")  # Logits that are not finite fail the test, and drawing from them reports it.
def is_plausible(logits: np.ndarray, draft: int) -> bool:
    """Clover's lossy rule: p(draft) ≥ min(0.9, 0.6·exp(−entropy(p))), at temperature 1."""
    p = np.exp(logits - logits.max())
    p /= p.sum()
    entropy = -p @ np.log(p, where=p > 0, out=np.zeros_like(p))
    return draft < len(p) and bool(p[draft] >= min(0.9, 0.6 * np.exp(-entropy)))
