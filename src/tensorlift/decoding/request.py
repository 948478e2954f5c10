"""A prompt and its options, checked against a model, from which any number of decoders can be made."""

from typing import NamedTuple

from msgspec import structs

from tensorlift.decoding.chat import Turn
from tensorlift.decoding.decoder import Decoder, Reply
from tensorlift.decoding.modes import Modes
from tensorlift.decoding.options import Options
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.decoding.scoring import Scorer
from tensorlift.decoding.steering import SteeredSampler, Steering
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.decoding.transcript import Transcript
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.sequence import Sequence


class Request(NamedTuple):
    engine: Engine
    tokenizer: Tokenizer | None
    modes: Modes
    options: Options
    turn: Turn
    sampling: Sampling
    steering: Steering
    suppressed: tuple[int, ...]
    stop: tuple[str, ...]
    stop_ids: frozenset[int]
    draft: Engine | None

    @property
    def ids(self) -> list[int]:
        return self.turn.ids

    def decoder(
        self,
        sequence: Sequence | None = None,
        *,
        room: int | None = None,  # for the reply, if less than the context leaves
        choice: int = 0,  # the number that its pieces bear
        seed_offset: int = 0,
        leader: Decoder | None = None,
        scorer: Scorer | None = None,
    ) -> Decoder:
        options, ids = self.options, self.ids
        budget = min(options.max_tokens, self.engine.image.context - len(ids) if room is None else room)
        parser = self.turn.new_parser()
        transcript = Transcript(self.tokenizer, ids, budget, self.stop, self.stop_ids, options.logprobs, choice, parser)
        sequence = Sequence(self.engine) if sequence is None else sequence
        reply = Reply(sequence, ids, self._sampler(seed_offset), transcript, leader, scorer)
        return self.modes.decoder(
            reply, options.decode, self.draft, options.draft_width, options.lossy, options.on_block
        )

    def _sampler(self, seed_offset: int) -> Sampler:
        sampling = self.sampling
        if sampling.seed is not None:
            sampling = structs.replace(sampling, seed=sampling.seed + seed_offset)
        if any(x is not None for x in self.steering):
            return SteeredSampler(sampling, self.steering, self.ids, self.engine.to_host, self.suppressed)
        return Sampler(sampling, self.engine.draw_rows, self.suppressed)
