"""From the `decode` option to a decoder, with what a model has learnt about its costs."""

from collections.abc import Callable
from functools import cache, partial
from numbers import Integral
from weakref import WeakKeyDictionary

from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.decoding.decoder import Decoder, Reply
from tensorlift.decoding.diffusion import Block, Denoiser, OwnPreview
from tensorlift.decoding.drafting.lookup import Lookup
from tensorlift.decoding.drafting.own_copy import OwnCopy
from tensorlift.decoding.drafting.pacer import MAX_WIDTH, Pacer
from tensorlift.decoding.drafting.prediction_head import HeadRecord, PredictionHead
from tensorlift.decoding.drafting.smaller_model import SmallerModel
from tensorlift.decoding.drafting.source import DraftSource, id_count
from tensorlift.decoding.drafting.speculator import LossySpeculator, Speculator
from tensorlift.errors import BadValueError
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.hidden import HiddenStates
from tensorlift.runtime.sequence import Sequence

MODES = ("auto", "causal", "draft", "denoise")
# Which drafts pass the lossy rule depends on where rounds begin, so a width that followed the clock would not repeat.
_LOSSY_WIDTH = 8
# The first token comes from the prompt, and a draft must leave room for the token after it.
_TOKENS_WITHOUT_DRAFTS = 2


def check_options(decode: str, has_draft: bool, draft_width: int | None, lossy: bool) -> None:
    if decode not in MODES:
        raise BadValueError(f"decode must be {' or '.join(map(repr, MODES))}, not {decode!r}")
    if draft_width is not None and not (isinstance(draft_width, Integral) and 1 <= draft_width <= MAX_WIDTH):
        raise BadValueError(f"draft_width must be an integer from 1 to {MAX_WIDTH}, not {draft_width!r}")
    if decode in ("causal", "denoise") and (has_draft or draft_width):
        raise BadValueError(f"decode={decode!r} makes no drafts, so it takes neither draft nor draft_width")
    if lossy not in (False, True):
        raise BadValueError(f"lossy must be True or False, not {lossy!r}")
    if lossy and decode != "draft":
        raise BadValueError("lossy changes the reply, so it goes only with decode='draft'")


class Modes:
    def __init__(self, blocks: BlockSettings) -> None:
        self.blocks, self.pacers = blocks, cache(Pacer)
        self._head_record = HeadRecord()
        # A smaller model's sequence beside each of the larger one's, so that a chat reuses both.
        self._drafters: WeakKeyDictionary[Engine, WeakKeyDictionary[Sequence, Sequence]] = WeakKeyDictionary()

    def decoder(
        self,
        reply: Reply,
        decode: str,
        draft: Engine | None = None,
        width: int | None = None,
        lossy: bool = False,
        on_block: Callable[[Block], None] | None = None,
    ) -> Decoder:
        if decode == "causal":
            return Decoder(reply)
        if decode == "denoise":
            return Denoiser(reply, self.blocks, on_block)
        # A lossy reply depends on its drafts, and a head's depend on earlier replies.
        if reply.sequence.engine.head and not lossy and reply.transcript.budget > _TOKENS_WITHOUT_DRAFTS:
            reply = reply._replace(hidden=HiddenStates(len(reply.prompt), self._head_record.reach))
        sources = partial(self._sources, reply, draft)
        if lossy:
            return LossySpeculator(reply, sources, width=width or _LOSSY_WIDTH)
        return Speculator(reply, sources, always=decode == "draft", width=width)

    def _sources(self, reply: Reply, draft: Engine | None, ids: list[int]) -> list[DraftSource]:
        sequence, engine = reply.sequence, reply.sequence.engine
        sources: list[DraftSource] = []
        if draft and draft.verifier is engine:
            sources.append(OwnCopy(ids, reply.sampler, sequence, draft))
        elif draft:
            beside = self._drafters.setdefault(draft, WeakKeyDictionary())
            if sequence not in beside or not draft.is_current(beside[sequence].state):
                beside[sequence] = Sequence(draft)
            sources.append(SmallerModel(ids, reply.sampler, beside[sequence], engine))
        if engine.head and reply.hidden:
            sources.append(PredictionHead(ids, reply, engine.head, self._head_record))
        if engine.image.previews and self.blocks.mask_token_id < id_count(engine):
            sources.append(OwnPreview(ids, sequence, self.blocks))
        return [*sources, Lookup(ids)]
