"""A stand-in for a model's engine."""

from types import SimpleNamespace

import numpy as np

from tensorlift import Model
from tensorlift.backends.cpu.memory import HostMemory
from tensorlift.runtime.engine import Engine

VOCABULARY = 49152
END = 2


class ScriptedEngine(Engine):
    """Favours script[n] after n tokens, and keeps a log of the tokens in each pass."""

    def __init__(self, script, context=100, vocabulary=VOCABULARY):
        self.script, self.passes = script, []
        self.memory, self.to_host, self.draw_rows = HostMemory(), np.asarray, None
        self.weight_bytes = 0
        sizes = {"context": context, "vocabulary": vocabulary, "id_limit": vocabulary, "max_rows": 512, "head": None}
        self.image = SimpleNamespace(**sizes, pools=(), recurrent_bytes=0, arena_bytes=0, previews=False, padding=())
        self.image.calls = ()

    def pass_rows(self, position, share=1.0):
        return 512

    def run(self, batch):
        self._check(batch)
        if committed := [token_id for work in batch if not work.previews for token_id in work.ids]:
            self.passes.append(committed)
        return np.concatenate([(self.preview if work.previews else self.commit)(work) for work in batch])

    def commit(self, work):
        work.state.end_pass(len(work.ids))
        logits, end = np.zeros((work.wanted, self.image.vocabulary), np.float32), work.state.length + 1
        logits[range(work.wanted), self.script[end - work.wanted : end]] = 1
        return logits


def generation(engine, prompt, max_tokens=50, tokenizer=None, blocks=None, decode="causal", **options):
    return Model(engine, tokenizer, {END}, blocks).stream(prompt, max_tokens, decode=decode, **options)
