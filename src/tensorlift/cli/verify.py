"""`tensorlift verify`."""

from contextlib import suppress
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
import typer

from tensorlift.checkpoint.source import Source
from tensorlift.cli import options
from tensorlift.cli.output import ProgressBar, load_either, print_json
from tensorlift.encoding.encoder import Encoder
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.model import Model
from tensorlift.reference.contract import FLOAT32_LIMIT, kl_divergences, relative_rms_error
from tensorlift.runtime.speed import random_ids
from tensorlift.weights.precision import BITS

# transformers holds all of a text's logits at once, so the tokens are cut into texts of this length.
TEXT_TOKENS = 1024
DECODED_TOKENS = 16
# transformers with rounded matrices keeps its activations whole, and quantising those adds as much error again.
QUANTISED_MARGIN = 2
# In a model that amplifies rounding, a few tokens decide the error, and two sound runs differ by about this factor.
ROUNDING_MARGIN = 3
# Past this, a limit made from transformers' own error would hide real faults.
CHAOTIC_ERROR = 1e-2


class Verdict(NamedTuple):
    measure: str
    error: float
    limit: float
    origin: str = ""  # of the limit
    note: str | None = None


@options.grouped(without=["long_rope", "kv"])
def verify(
    model: options.ModelName,
    tokens: Annotated[
        int, typer.Option(min=2, max=65536, help="A few outliers decide the mean of under 2,000.")
    ] = 2048,
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Compare logits or embeddings with transformers. Exits with 1 if they are outside the numerics contract."""
    loaded = load_either(model, loading)
    used = {call.cost.dtype for call in loaded.engine.image.calls}
    dtype = loading.weights if loading.weights in BITS else _coarsest(used | {loading.weights} - {"auto"})
    assert loaded.origin
    if (source := loaded.origin.source).is_export:
        raise BadValueError(
            f"{model} is an export, which has no code for transformers to run. Verify the checkpoint it was made from"
        )
    with ProgressBar() as progress:
        if isinstance(loaded, Model):
            count, verdict = _of_language_model(loaded, source, dtype, tokens, progress)
        else:
            count, verdict = _of_encoder(loaded, dtype, tokens, progress)
    measure, error, limit, origin, note = verdict
    passed = error <= limit
    if json:
        result = {"passed": passed, "dtype": dtype, "tokens": count, "measure": measure, "error": error}
        print_json(result | {"limit": limit, "note": note})
    else:
        origin = origin and f" ({origin})"
        print(f"{'PASS' if passed else 'FAIL'}: {measure} {error:.3g} over {count} tokens; limit {limit:.3g}{origin}")
        if note:
            print(note)
    raise typer.Exit(0 if passed else 1)


def _coarsest(used: set[str]) -> str:
    """Published formats keep their weights exactly, but may quantise the rows that meet them, as int8 does."""
    floats = ["bfloat16", "float16", "float32"]
    return min(used, key=floats.index) if used.issubset(floats) else "int8"


def _of_encoder(encoder: Encoder, dtype: str, tokens: int, progress: ProgressBar) -> tuple[int, Verdict]:
    from tensorlift.cli.verify_encoder import encoder_errors, sample_tokens

    texts = sample_tokens(encoder, tokens)
    count, (ours, theirs) = sum(len(x.ids) for x in texts), encoder_errors(encoder, texts, dtype, progress)
    if dtype == "float32":
        return count, Verdict("relative RMS error", ours, FLOAT32_LIMIT)
    if dtype in BITS:
        origin = f"{QUANTISED_MARGIN} times transformers' own rounded to {dtype}"
        return count, Verdict("relative RMS error from float32", ours, QUANTISED_MARGIN * theirs, origin)
    return count, Verdict("relative RMS error from float32", ours, theirs, f"transformers' own in {dtype}")


def _of_language_model(
    model: Model, source: Source, dtype: str, tokens: int, progress: ProgressBar
) -> tuple[int, Verdict]:
    ids, length = _sample_ids(model, tokens), min(TEXT_TOKENS, model.context)
    texts = [ids[start : start + length] for start in range(0, len(ids), length)]
    return len(ids), _verdict(model, source, dtype, texts, progress)


def _verdict(model: Model, source: Source, dtype: str, texts: list[list[int]], progress: ProgressBar) -> Verdict:
    error, limit = _errors(model, source, dtype, texts, progress)
    if dtype in BITS:
        origin = f"{QUANTISED_MARGIN} times transformers' own rounded to {dtype}"
        return Verdict("mean KL divergence from float32", error, QUANTISED_MARGIN * limit, origin)
    if dtype != "float32":
        return Verdict("mean KL divergence from float32", error, limit, f"transformers' own in {dtype}")
    verdict = Verdict("relative RMS error", error, limit)
    if error > limit:
        # A model that transformers cannot run in float64 keeps its first verdict.
        with suppress(TensorliftError):
            return _beside_float64(verdict, *_errors(model, source, "float64", texts, progress))
    return verdict


def _beside_float64(failed: Verdict, ours: float, theirs: float) -> Verdict:
    """`ours` and `theirs` are the errors of both float32 runs against float64."""
    limit = ROUNDING_MARGIN * theirs
    if not limit > failed.limit:
        return failed
    note = f"This model amplifies rounding: in float32, transformers itself is {theirs:.3g} from float64."
    if theirs > CHAOTIC_ERROR:
        return failed._replace(
            note=f"{note} We are {ours:.3g} from it. That is too far for any verdict on our kernels."
        )
    note += f" We are {failed.error:.3g} from its float32 logits, where other models get {failed.limit:g}."
    origin = f"{ROUNDING_MARGIN} times transformers' own in float32"
    return Verdict("relative RMS error from float64", ours, limit, origin, note)


def _sample_ids(model: Model, count: int) -> list[int]:
    """Prose and code from the language reference that ships with Python."""
    if model.tokenizer is None:
        return random_ids(model.engine, count)
    from pydoc_data.topics import topics

    return model.encode("\n".join(topics.values())[: 16 * count])[:count]


def _errors(model: Model, source: Source, dtype: str, texts: list[list[int]], progress: ProgressBar) -> list[float]:
    """Our error, and its limit or transformers' own, over all tokens."""
    progress("Comparing with transformers", 0, len(texts))
    from tensorlift.frontend.eager import eager_logits

    eager = partial(eager_logits, source.path, texts=texts, adapter=source.adapter, trusts_code=source.trusts_code)
    other = eager("bfloat16", bits=BITS[dtype][0]) if dtype in BITS else eager(dtype)
    errors = []
    for ids, expected in zip(texts, eager("float32"), strict=True):
        actual = _prefill_then_decode(model, ids)
        if dtype == "float32":
            errors.append((relative_rms_error(actual, expected), FLOAT32_LIMIT))
        elif dtype == "float64":
            exact = next(other)
            errors.append((relative_rms_error(actual, exact), relative_rms_error(expected, exact)))
        else:
            errors.append((kl_divergences(actual, expected).mean(), kl_divergences(next(other), expected).mean()))
        progress("Comparing with transformers", len(errors), len(texts))
    return np.average(errors, axis=0, weights=[len(text) for text in texts]).tolist()


def _prefill_then_decode(model: Model, ids: list[int]) -> np.ndarray:
    sequence, prompt = model.sequence(), max(1, len(ids) - DECODED_TOKENS)
    return np.vstack([sequence.commit(ids[:prompt], all_logits=True), *(sequence.commit([x]) for x in ids[prompt:])])
