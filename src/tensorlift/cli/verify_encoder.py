"""What `tensorlift verify` measures of an encoder."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, cycle, pairwise
from pydoc_data.topics import topics

import numpy as np

from tensorlift.backends.protocol import Progress
from tensorlift.encoding.encoder import Encoder
from tensorlift.encoding.inputs import Input
from tensorlift.encoding.tokenizer import Tokens
from tensorlift.reference.contract import relative_rms_error
from tensorlift.weights.precision import BITS

# The lengths of the texts, in turn: queries, sentences, paragraphs, and one that fills most contexts.
_WORDS = (3, 8, 20, 5, 60, 12, 30, 400)


def sample_tokens(encoder: Encoder, count: int) -> list[Tokens]:
    """One text in each, and at least `count` tokens in all."""
    found, total = list[Tokens](), 0
    for given in _inputs(in_pairs="embed" not in encoder.methods and not encoder.is_tagger):
        found += encoder.tokenize(encoder.methods[0], [given])
        if (total := total + len(found[-1].ids)) >= count:
            break
    return found


def encoder_errors(encoder: Encoder, texts: list[Tokens], dtype: str, progress: Progress) -> tuple[float, float]:
    """The relative RMS errors from transformers in float32: ours, and its own in `dtype`."""
    progress("Comparing with transformers", 0, None)
    from tensorlift.frontend.eager import eager_rows

    source = encoder.origin.source
    eager = partial(eager_rows, source.folder, texts=[(x.ids, x.marks) for x in texts], trusts_code=source.trusts_code)
    expected = eager("float32")
    theirs = expected if dtype == "float32" else eager("bfloat16", bits=8) if dtype in BITS else eager(dtype)
    ours = np.vstack([encoder.engine.encode(x.lengths, x.ids, **x.marks) for x in texts])
    return relative_rms_error(ours, expected), relative_rms_error(theirs, expected)


def _inputs(in_pairs: bool) -> Iterator[Input]:
    """Prose and code from the language reference that ships with Python. Pairs check the token types."""
    words = " ".join(topics.values()).split()
    for start, end in pairwise(accumulate(cycle(_WORDS), initial=0)):
        text, middle = (words[start % len(words) :] + words)[: end - start], (end - start) // 3
        yield (" ".join(text[:middle]), " ".join(text[middle:])) if in_pairs else " ".join(text)
