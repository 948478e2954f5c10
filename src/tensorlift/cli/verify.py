"""`tensorlift verify`."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import numpy as np
import typer

from tensorlift.cli import options
from tensorlift.cli.output import ProgressBar, load_showing_progress, print_json
from tensorlift.model import Model
from tensorlift.reference.contract import FLOAT32_LIMIT, kl_divergences, relative_rms_error
from tensorlift.runtime.source import Source, locate
from tensorlift.runtime.speed import random_ids
from tensorlift.weights.precision import BITS

# transformers holds all of a text's logits at once, so the tokens are cut into texts of this length.
TEXT_TOKENS = 1024
DECODED_TOKENS = 16
# transformers with rounded matrices keeps its activations whole, and quantising those adds as much error again.
QUANTISED_MARGIN = 2


def verify(
    model: options.ModelName,
    tokens: Annotated[
        int, typer.Option(min=2, max=65536, help="A few outliers decide the mean of under 2,000.")
    ] = 2048,
    weights: options.Weights = "auto",
    device: options.Device = "cpu",
    threads: options.Threads = None,
    context: options.Context = None,
    json: options.Json = False,
    adapter: options.Adapter = None,
    revision: options.Revision = None,
) -> None:
    """Compare logits with transformers. Exits with 1 if they are outside the numerics contract."""
    loaded = load_showing_progress(model, weights, device, threads, context, adapter, revision)
    ids, length = _sample_ids(loaded, tokens), min(TEXT_TOKENS, loaded.context)
    texts = [ids[start : start + length] for start in range(0, len(ids), length)]
    used = {call.cost.dtype for call in loaded.engine.image.calls}
    dtype = weights if weights in BITS else min(used, key=["bfloat16", "float16", "float32"].index)
    with ProgressBar() as progress:
        errors = list(_errors(loaded, locate(model, adapter, revision), dtype, texts, progress))
    error, limit = np.average(errors, axis=0, weights=[len(text) for text in texts]).tolist()
    limit *= QUANTISED_MARGIN if dtype in BITS else 1
    measure = "relative RMS error" if dtype == "float32" else "mean KL divergence from float32"
    passed = error <= limit
    if json:
        print_json(
            {"passed": passed, "dtype": dtype, "tokens": len(ids), "measure": measure, "error": error, "limit": limit}
        )
    else:
        own = f"{QUANTISED_MARGIN} times transformers' own rounded to" if dtype in BITS else "transformers' own in"
        origin = "" if dtype == "float32" else f" ({own} {dtype})"
        print(
            f"{'PASS' if passed else 'FAIL'}: {measure} {error:.3g} over {len(ids)} tokens; limit {limit:.3g}{origin}"
        )
    raise typer.Exit(0 if passed else 1)


def _sample_ids(model: Model, count: int) -> list[int]:
    """Prose and code from the language reference that ships with Python."""
    if model.tokenizer is None:
        return random_ids(model.engine, count)
    from pydoc_data.topics import topics

    return model.encode("\n".join(topics.values())[: 16 * count])[:count]


def _errors(
    model: Model, source: Source, dtype: str, texts: list[list[int]], progress: ProgressBar
) -> Iterator[tuple[float, float]]:
    """For each text, our error and its limit."""
    progress("Comparing with transformers", 0, len(texts))
    from tensorlift.frontend.eager import eager_logits

    eager = partial(eager_logits, source.folder, texts=texts, adapter=source.adapter)
    rounded = eager("bfloat16", bits=BITS[dtype][0]) if dtype in BITS else eager(dtype)
    for done, (ids, expected) in enumerate(zip(texts, eager("float32"), strict=True), start=1):
        actual = _prefill_then_decode(model, ids)
        if dtype == "float32":
            yield relative_rms_error(actual, expected), FLOAT32_LIMIT
        else:
            yield kl_divergences(actual, expected).mean(), kl_divergences(next(rounded), expected).mean()
        progress("Comparing with transformers", done, len(texts))


def _prefill_then_decode(model: Model, ids: list[int]) -> np.ndarray:
    sequence, prompt = model.sequence(), max(1, len(ids) - DECODED_TOKENS)
    return np.vstack([sequence.commit(ids[:prompt], all_logits=True), *(sequence.commit([x]) for x in ids[prompt:])])
