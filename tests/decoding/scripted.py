"""A stand-in for a model's sequence."""

import numpy as np

from tensorlift.decoding.generation import Generation
from tensorlift.decoding.sampling import Sampling

VOCABULARY = 49152
END = 2


class ScriptedSequence:
    """Favours script[n] after n tokens, and keeps a log of its passes."""

    def __init__(self, script, context=100):
        self.script, self.context, self.token_ids, self.passes = script, context, (), []

    def __len__(self):
        return len(self.token_ids)

    def rewind(self, length):
        self.token_ids = self.token_ids[:length]

    withhold = rewind

    def advance(self, *arguments, **options):
        return np.atleast_2d(self.commit(*arguments, **options))

    def release(self, token_id):
        self.token_ids += (token_id,)

    def commit(self, ids, all_logits=False, progress=None, rewindable=None):
        self.token_ids += tuple(ids)
        self.passes.append(list(ids))
        assert len(self) <= self.context
        if progress:
            progress(len(ids), len(ids))
        logits = np.zeros((len(ids) if all_logits else 1, VOCABULARY), np.float32)
        logits[range(len(logits)), self.script[len(self) - len(logits) + 1 : len(self) + 1]] = 1
        return logits if all_logits else logits[0]


def generation(sequence, prompt, **options):
    defaults = {"tokenizer": None, "sampling": Sampling(), "max_tokens": 50, "stop": (), "stop_ids": {END}}
    return Generation(sequence, prompt, **defaults | options)
