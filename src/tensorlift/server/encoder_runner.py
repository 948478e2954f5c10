"""The two threads that run an encoder, one for small requests and one for large, and how the event loop talks to them.

They take turns on the team pass by pass. So a query waits for one pass of a large request, whose batches can then be
as large as is fastest.
"""

import numpy as np

from tensorlift.encoding.encoder import Encoder
from tensorlift.encoding.tokenizer import Tokens
from tensorlift.server.batcher import Batcher, Job
from tensorlift.server.errors import shutting_down
from tensorlift.server.settings import SMALL_REQUEST_TOKENS, Settings
from tensorlift.server.worker import Worker

# Enough for each thread to run a dozen solo passes.
_SOLO_TOKENS_PER_THREAD = 4096
_COUNTERS = ("batches", "encoded_texts", "encoded_tokens", "cancelled")


class EncoderRunner(Worker):
    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        self._engine = engine = encoder.engine
        batch_tokens = _SOLO_TOKENS_PER_THREAD * engine.threads if engine.solo_passes else engine.pass_rows
        self._small, self._large = Batcher(engine, engine.pass_rows), Batcher(engine, batch_tokens)
        super().__init__(settings, self._small.lane, self._large.lane)
        self._open: set[Job] = set()
        self._truncated = 0

    def stop(self) -> None:
        super().stop()
        for job in self._open:
            job.end(shutting_down())

    async def rows(self, tokens: Tokens) -> np.ndarray:
        """One for each text. Cancelling drops the texts that are not yet in a batch."""
        if self._is_stopped:
            raise shutting_down()
        self._truncated += tokens.cut
        self._open.add(job := Job(tokens, self._engine.width))
        (self._small if len(tokens.ids) <= SMALL_REQUEST_TOKENS else self._large).add(job)
        try:
            if error := await job.ended:
                raise error
        finally:
            self._open.remove(job)
        return job.rows

    def gauges(self) -> dict[str, int]:
        return {"encoding": len(self._open)}

    def counters(self) -> dict[str, int]:
        counts = {name: self._small.counts[name] + self._large.counts[name] for name in _COUNTERS}
        return counts | {"truncated_texts": self._truncated}
