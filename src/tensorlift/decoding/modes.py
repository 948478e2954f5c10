"""From the `decode` option to a decoder, with what a model has learnt about its costs."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from weakref import WeakKeyDictionary

from tensorlift.checkpoint.blocks import BlockSettings, Denoising
from tensorlift.decoding.decoder import Decoder, Request
from tensorlift.decoding.denoising import Block, Denoiser
from tensorlift.decoding.drafting.costs import Costs, Step
from tensorlift.decoding.drafting.lookup import Lookup
from tensorlift.decoding.drafting.loop import MAX_WIDTH, Policy, Speculator
from tensorlift.decoding.drafting.neural import OwnPreview, SmallerModel
from tensorlift.decoding.drafting.source import Source
from tensorlift.errors import BadValueError
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.sequence import Sequence

MODES = ("auto", "causal", "draft", "denoise")
# Which drafts pass the lossy rule depends on where rounds begin, so a width that followed the clock would not repeat.
_LOSSY_WIDTH = 8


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
    def __init__(self, engine: Engine, blocks: BlockSettings) -> None:
        self._engine, self.blocks = engine, blocks
        self._step = Step()
        self._verifying, self._previewing = Costs(self._step), Costs(self._step)
        self._drafters: WeakKeyDictionary[Engine, _Drafter] = WeakKeyDictionary()

    def denoising(self, on_block: Callable[[Block], None] | None) -> Callable[[Request], Decoder]:
        self._engine.check_block(self.blocks.block_size)
        if on_block is not None and not callable(on_block):
            raise BadValueError(f"on_block must be a function, not {on_block!r}")
        if (algorithm := self.blocks.denoising_config.algorithm) != Denoising().algorithm:
            raise BadValueError(f"the model denoises by {algorithm!r}, but only {Denoising().algorithm!r} is supported")
        for name in "mask_token_id", "dllm_think_end_token_id":
            if not self._is_token(token_id := getattr(self.blocks, name) or 0):
                raise BadValueError(f"the model's {name}, {token_id}, is outside its vocabulary")
        return partial(Denoiser, settings=self.blocks, on_block=on_block)

    def drafting(
        self, always: bool, draft: Engine | None, width: int | None, lossy: bool
    ) -> Callable[[Request], Decoder]:
        policy = Policy(always, int(width) if width else _LOSSY_WIDTH if lossy else None, lossy)

        def decoder(request: Request) -> Decoder:
            sources = partial(self._sources, request.sequence, draft)
            return Speculator(request, sources, policy, self._step, self._verifying)

        return decoder

    def _sources(self, sequence: Sequence, draft: Engine | None, ids: list[int]) -> list[Source]:
        sources: list[Source] = []
        if draft:
            drafter = self._drafters.setdefault(draft, _Drafter(self._engine, draft, self._step))
            if sequence not in drafter.sequences:
                drafter.sequences[sequence] = Sequence(draft)
            sources.append(SmallerModel(ids, drafter.sequences[sequence], drafter.shared_ids, drafter.costs))
        if self._engine.image.previews and self._is_token(self.blocks.mask_token_id):
            sources.append(OwnPreview(ids, sequence, self.blocks, self._previewing))
        return [*sources, Lookup(ids)]

    def _is_token(self, token_id: int) -> bool:
        return token_id < _id_count(self._engine)


class _Drafter:
    """A smaller model's costs, and its sequence beside each of the larger one's, so that a chat reuses both."""

    def __init__(self, engine: Engine, draft: Engine, step: Step) -> None:
        self.shared_ids = min(_id_count(engine), _id_count(draft))
        self.costs = Costs(step, 0.0, min(draft.weight_bytes / engine.weight_bytes, 1.0))
        self.sequences: WeakKeyDictionary[Sequence, Sequence] = WeakKeyDictionary()


def _id_count(engine: Engine) -> int:
    return min(engine.image.id_limit, engine.image.vocabulary)
