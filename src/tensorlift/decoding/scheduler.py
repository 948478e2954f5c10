"""The one decoding loop: which rows go into each pass, and who gets its logits."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter

from tensorlift.backends.protocol import DeviceArray
from tensorlift.decoding.budget import Budget, is_out_of_memory
from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.drafting.pacer import MAX_WIDTH, Allotment, Pacer
from tensorlift.decoding.drafting.source import DraftSource, Grants
from tensorlift.decoding.prefixes import SPACING, Prefixes
from tensorlift.decoding.transcript import Piece
from tensorlift.errors import TensorliftError
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.state import State

# Of a pass's usual work. Streams pause for each chunk of a prompt, and smaller chunks would waste reads of the weights.
_SHARE_BESIDE_STREAMS = 0.04
# Few replies reach their limit, and room for all of one that has none would keep every other out.
_RESERVED_REPLY_TOKENS = 256

_log = logging.getLogger(__name__)

Events = list[tuple[Decoder, Piece | Exception]]
Pacers = Callable[[int], Pacer]  # by the number of replies in a pass


class Scheduler:
    """Decoders join and leave between passes. Since logits do not depend on the batch, neither does a reply.

    Without a `budget`, each sequence's state is its owner's. With one, the scheduler lends the states, shares their
    prefixes, and takes them back when memory is short.
    """

    def __init__(
        self, engine: Engine, pacers: Pacers, slots: int = 1, budget: Budget | None = None, has_streams: bool = True
    ) -> None:
        """It `has_streams` if someone waits for each token."""
        self._engine, self._pacers, self.slots = engine, pacers, slots
        self._share_beside_replies = _SHARE_BESIDE_STREAMS if has_streams else 1.0
        self.budget, self.prefixes = budget, budget.prefixes if budget else Prefixes(0)
        self.counts: Counter[str] = Counter()
        self.waiting: deque[Decoder] = deque()
        self.running: list[Decoder] = []  # oldest first
        self._allotment: Allotment | None = None  # of the round that is being timed

    def add(self, *decoders: Decoder) -> None:
        """Another thread may call this during a step."""
        for decoder in decoders:
            decoder.reused = decoder.sequence.keep_common_prefix(decoder.ids)
            self._forget(decoder)
        self.waiting.extend(decoders)

    def step(self) -> Events:
        """One pass, if there is anything to do.

        Without a budget, a failed pass raises. With one, it ends the running replies, and the waiting go on.
        """
        events: Events = []
        try:
            self._admit()
            self._begin_rounds(events)
            while self.running and not self._try_pass(events):
                self._free_memory(events)
        except Exception as error:
            if not self.budget:
                raise
            _log.exception("a pass failed")
            while self.running:
                self._fail(self.running[0], error, events)
        return events

    def _admit(self) -> None:
        for decoder in filter(attrgetter("is_cancelled"), (*self.running, *self.waiting)):
            (self._release if decoder in self.running else self.waiting.remove)(decoder)
            decoder.abandon()
            self.counts["cancelled"] += 1
        # The oldest always runs, so each one finishes in the end.
        while len(self.running) > 1 and self.budget and self.budget.room(len(x.ids) for x in self.running) < 0:
            self._preempt()
        while self.waiting and len(self.running) < self.slots:
            if self.running and not self._has_reserve(*self.running, self.waiting[0]):
                break
            self.running.append(self.waiting.popleft())

    def _has_reserve(self, *decoders: Decoder) -> bool:
        lengths = (min(len(x.prompt) + x.transcript.budget, len(x.ids) + _RESERVED_REPLY_TOKENS) for x in decoders)
        return not self.budget or self.budget.room(lengths) >= 0

    def _forget(self, decoder: Decoder) -> None:
        """Lends an empty state. It has no slabs, which would keep memory alive that the budget does not see."""
        if self.budget:
            decoder.sequence.borrow(self._engine.new_state(in_slabs=False))
            if decoder.is_reading:
                decoder.reused = 0

    def _release(self, decoder: Decoder) -> None:
        self.prefixes.keep(decoder.ids, decoder.sequence.state)
        self.running.remove(decoder)
        self._forget(decoder)

    def _fail(self, decoder: Decoder, error: Exception, events: Events) -> None:
        events.append((decoder, error))
        self.running.remove(decoder)
        self._forget(decoder)
        decoder.abandon()

    def _preempt(self) -> None:
        """Takes the youngest out. It later reads its tokens again, or those that the prefix cache has lost."""
        self._release(decoder := self.running[-1])
        decoder.lose_state()
        self.waiting.appendleft(decoder)
        self.counts["preempted"] += 1

    def _begin_rounds(self, events: Events) -> None:
        """Drafts are allotted only to a pass of replies alone, whose cost is known, and while memory is ample."""
        beginning = [x for x in self.running if not x.is_in_round]
        grants: Grants = {}
        if beginning:
            self._allotment = None
        if beginning == self.running and not any(map(attrgetter("is_reading"), beginning)):
            offers: dict[DraftSource, int] = {}
            always = False
            for decoder in beginning:
                offers |= decoder.offers(self._rows_until_kept(decoder, len(decoder.ids) - 1, MAX_WIDTH) - 1)
                always |= decoder.always_drafts
            allotment = self._pacers(len(beginning)).allot(offers, always) if offers else None
            if allotment and (not allotment.sources or self._has_reserve(*beginning)):
                self._allotment, grants = allotment, allotment.grants(offers)
        for decoder in beginning:
            try:
                decoder.begin(grants)
            except TensorliftError as error:  # of its grammar, so the others go on
                self._fail(decoder, error, events)

    def _rows_until_kept(self, decoder: Decoder, position: int, rows: int) -> int:
        """A state that forgets must stop at each length at which the prefix cache keeps it."""
        return min(rows, SPACING - position % SPACING) if self.budget and decoder.sequence.state.forgets else rows

    def _free_memory(self, events: Events) -> None:
        """The system may refuse memory that the budget allows. A reply then fails only if it cannot run alone."""
        if self.prefixes.bytes:
            self.prefixes.shrink(0)
        elif len(self.running) > 1:
            self._preempt()
            self.prefixes.shrink(0)  # which has just been given its state
        else:
            self._fail(self.running[0], MemoryError(), events)

    def _try_pass(self, events: Events) -> bool:
        """Whether there was memory for it."""
        try:
            engine, plan = self._plan()
            if self.budget:
                self._make_room(self.budget, plan)
            logits = engine.run(list(plan.values()))
        except Exception as error:
            self._allotment = None
            if not (self.budget and is_out_of_memory(error)):
                raise
            self.budget.lower(self.prefixes.bytes + sum(x.sequence.state_bytes for x in self.running))
            _log.warning("The system refused memory, so fewer requests run at once for a while. See --memory-mb.")
            for decoder in self.running:
                if decoder.sequence.state.is_lost:
                    self._forget(decoder)
                elif (drafting := decoder.feed.sequence).state.is_lost:
                    drafting.rewind(len(drafting))
            return False
        self._deliver(plan, logits, events)
        return True

    def _make_room(self, budget: Budget, plan: dict[Decoder, Work]) -> None:
        """Before the pass, since a recurrent state is lost in one that fails."""
        lengths = (x.sequence.state.length + len(plan[x].ids if x in plan else ()) for x in self.running)
        self.prefixes.shrink(budget.room(lengths), (x.sequence.state for x in self.running))
        for work in plan.values():
            if not work.previews:
                work.state.make_room((work.drafted or 0) + len(work.ids))

    def _plan(self) -> tuple[Engine, dict[Decoder, Work]]:
        """The replies in progress, and then chunks of prompts. Drafts are made first, for one pass to verify them."""
        decoders = list(filter(attrgetter("feed.is_draft"), self.running)) or self.running
        engine = decoders[0].feed.engine
        plan, readers, room = {}, [], engine.image.max_rows
        for decoder in decoders:
            feed = decoder.feed
            if feed.engine is not engine:
                continue
            # A reply lags a little by the tokens that a grammar forced, and far after it is preempted.
            rows = feed.lag + len(feed.block or ()) + feed.wanted
            most = self._rows_until_kept(decoder, feed.sequence.state.length, MAX_WIDTH)
            if decoder.is_reading or (feed.lag and rows > most):
                readers.append(decoder)
            elif rows <= room:
                plan[decoder] = feed.work(room)
                room -= len(plan[decoder].ids)
        if readers:
            plan |= self._chunks(engine, readers, room, self._share_beside_replies if plan else 1.0)
        return engine, plan

    def _chunks(self, engine: Engine, readers: list[Decoder], room: int, share: float) -> dict[Decoder, Work]:
        # A prompt's other choices wait for the first, whose state they then reuse.
        readers = [x for x in readers if x.leader not in readers]
        # Oldest first and shortest first take turns, so that a long prompt neither blocks nor starves.
        if self.counts["passes"] % 2:
            readers.sort(key=lambda x: x.feed.lag)
        plan, taken = {}, 0
        for decoder in readers:
            sequence = decoder.feed.sequence
            if taken < min(room, engine.pass_rows(sequence.state.length, share)):
                self._reuse(decoder)
                if (rows := min(room, engine.pass_rows(sequence.state.length, share)) - taken) > 0:
                    work = decoder.feed.work(self._rows_until_kept(decoder, sequence.state.length, rows))
                    if (taken := taken + len(work.ids)) <= room:
                        plan[decoder] = work
        return plan

    def _reuse(self, decoder: Decoder) -> None:
        """Asked before each chunk, since another may have got further. A token must run if its logits are wanted."""
        length, unwanted = decoder.sequence.state.length, len(decoder.sequence) - max(decoder.feed.wanted, 1)
        state = self.prefixes.longest(decoder.ids[:unwanted], beyond=length)
        if state and not self._engine.is_current(state):
            self.prefixes.shrink(0)  # They were computed with the weights from before an update.
        elif state and self._engine.is_current(decoder.sequence.state):
            decoder.sequence.borrow(state)
            decoder.reused += decoder.is_reading * (state.length - length)
            self.counts["cached_prompt_tokens"] += decoder.is_reading * (state.length - length)

    def _deliver(self, plan: dict[Decoder, Work], logits: DeviceArray, events: Events) -> None:
        self.counts["passes"] += 1
        row, is_regular = 0, True
        for decoder, work in plan.items():
            try:
                self._accept(decoder, work, logits[row : row + work.wanted], events)
            except (TensorliftError, MemoryError) as error:
                self._fail(decoder, error, events)
            row += work.wanted
            is_regular &= work.wanted == len(work.ids) and not decoder.is_in_round
        # A GPU has finished the pass only now that its tokens are drawn.
        if is_regular and self._allotment and len(plan) == self._allotment.pacer.replies:
            is_mixed = any(decoder.mixes_sources for decoder in plan)
            timed = self._allotment._replace(costs=None) if is_mixed else self._allotment
            timed.pacer.record(timed, drafts=row - len(plan))

    def _accept(self, decoder: Decoder, work: Work, logits: DeviceArray, events: Events) -> None:
        self.counts["computed_prompt_tokens"] += decoder.is_reading * len(work.ids)
        drafted, accepted, is_draft = decoder.drafted, decoder.accepted, decoder.feed.is_draft
        pieces = decoder.accept(work, logits)
        events += zip(repeat(decoder), pieces)
        self.counts["generated_tokens"] += len(pieces)
        if decoder.drafted > drafted:
            self.counts.update(drafted_tokens=decoder.drafted - drafted, accepted_tokens=decoder.accepted - accepted)
        if self.budget and not is_draft and _is_worth_keeping(decoder.sequence.state, len(decoder.prompt)):
            self.prefixes.keep(decoder.ids, decoder.sequence.state)
        if pieces and decoder.transcript.finish_reason:
            self._release(decoder)
            if self.budget:
                self.budget.recover()


def _is_worth_keeping(state: State, prompt_tokens: int) -> bool:
    """Before the reply's end. A state that does not forget is kept early only for requests that run beside this one."""
    if state.forgets:
        return state.length % SPACING == 0 or state.length == prompt_tokens
    return state.length <= prompt_tokens
