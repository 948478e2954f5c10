"""`tensorlift bench`."""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Annotated, Any, NamedTuple

import typer

from tensorlift.cli import options
from tensorlift.cli.output import ProgressBar, load_either, print_json, print_table
from tensorlift.decoding.drafting.advice import self_draft_advice
from tensorlift.errors import BadValueError
from tensorlift.model import Model
from tensorlift.runtime import speed
from tensorlift.runtime.encoding import EncoderEngine
from tensorlift.runtime.loaded import LoadedImage

PREFILL_TOKENS, DECODE_TOKENS = 512, 64
BATCH_TEXTS, TEXT_TOKENS, QUERY_TOKENS = 64, 128, 16


class Phase(NamedTuple):
    tokens: int
    seconds: Callable[[], float]
    least_seconds: Callable[[speed.Limits], dict[str, float]]  # by kernel
    shares: Callable[[], dict[str, float]]


@options.grouped()
def bench(
    model: options.ModelName,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"Tokens to prefill ({PREFILL_TOKENS}), or in each of an encoder's texts ({TEXT_TOKENS})."
        ),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help=f"Tokens to decode ({DECODE_TOKENS}).")] = None,
    depth: Annotated[int, typer.Option(min=0, help="Tokens in the sequence before each starts.")] = 0,
    texts: Annotated[
        int | None, typer.Option(min=1, max=1 << 14, help=f"Texts in an encoder's batch ({BATCH_TEXTS}).")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="The median of this many runs is reported.")] = 5,
    profile: Annotated[bool, typer.Option("--profile", help="Also show each kernel's time.")] = False,
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Measure the speed of prefill and decode, or of an encoder, and its share of this machine's limits."""
    loaded = load_either(model, loading)
    engine = loaded.engine
    with ProgressBar() as progress:
        if isinstance(loaded, Model):
            if texts:
                raise BadValueError(f"--texts is for encoders, and {model} is a language model")
            tokens = {"prefill": prompt_tokens or PREFILL_TOKENS, "decode": max_tokens or DECODE_TOKENS}
            phases = _generating(loaded, tokens, depth, progress)
        else:
            if max_tokens or depth:
                raise BadValueError(f"--max-tokens and --depth are for language models, and {model} is an encoder")
            phases = _encoding(loaded.engine, texts or BATCH_TEXTS, prompt_tokens or min(TEXT_TOKENS, loaded.context))
        limits, results = _measured(engine, phases, repeats, profile, progress)
    if json:
        return print_json(
            {"target": engine.image.target, "threads": engine.threads, "limits": limits._asdict()} | results
        )
    print(f"{engine.image.target}, {engine.threads} threads: {limits}\n")
    _print_results(results)
    if isinstance(loaded, Model) and (advice := self_draft_advice(loaded.engine)):
        print(f"\n{advice}", file=sys.stderr)


def _generating(model: Model, tokens: dict[str, int], depth: int, progress: ProgressBar) -> dict[str, Phase]:
    engine, start = model.engine, model.sequence()
    _check_fits(depth + max(tokens.values()), engine)
    if depth:
        start.commit(speed.random_ids(engine, depth), progress=partial(progress, "Filling the context"))

    def phase(name: str, count: int) -> Phase:
        run = name, start, speed.random_ids(engine, count)
        least = partial(speed.Limits.least_seconds, engine=engine, phase=name, depth=depth, tokens=count)
        return Phase(count, partial(speed.seconds, *run), least, partial(speed.kernel_shares, *run))

    return {name: phase(name, count) for name, count in tokens.items()}


def _encoding(engine: EncoderEngine, texts: int, length: int) -> dict[str, Phase]:
    _check_fits(length, engine)

    def phase(texts: int, length: int) -> Phase:
        run = engine, texts, length
        least = partial(speed.Limits.least_encoding_seconds, engine=engine, texts=texts, length=length)
        return Phase(texts * length, partial(speed.encoding_seconds, *run), least, partial(speed.encoding_shares, *run))

    return {"batch": phase(texts, length), "query": phase(1, min(QUERY_TOKENS, length))}


def _check_fits(tokens: int, engine: LoadedImage) -> None:
    if tokens > engine.image.context:
        raise BadValueError(f"the benchmark needs {tokens} tokens, but the model's context is {engine.image.context}")


def _measured(
    engine: LoadedImage, phases: dict[str, Phase], repeats: int, profile: bool, progress: ProgressBar
) -> tuple[speed.Limits, dict[str, Any]]:
    progress("Measuring", 0, repeats + 2)
    gauge, readings, runs = speed.Gauge(engine), [], defaultdict(list)
    for done in range(repeats + 1):
        progress("Measuring", done + 1, repeats + 2)
        readings.append(gauge.read())
        for name, phase in phases.items():
            runs[name].append(phase.seconds())
    limits = speed.Limits.median(readings)
    # The first run brings the weights into memory.
    return limits, {name: _result(phase, limits, median(runs[name][1:]), profile) for name, phase in phases.items()}


def _result(phase: Phase, limits: speed.Limits, seconds: float, profile: bool) -> dict[str, Any]:
    floors, shares = phase.least_seconds(limits), phase.shares() if profile else {}
    return {
        "tokens": phase.tokens,
        "tokens_per_second": phase.tokens / seconds,
        "share_of_limit": sum(floors.values()) / seconds,
        "kernels": [
            {"kernel": name, "seconds": share * seconds, "share_of_limit": floors[name] / (share * seconds)}
            for name, share in sorted(shares.items(), key=lambda item: -item[1])
            if share
        ],
    }


def _print_results(results: dict[str, Any]) -> None:
    rows = [
        (phase, x["tokens"], f"{x['tokens_per_second']:.1f}", f"{x['share_of_limit']:.0%}")
        for phase, x in results.items()
    ]
    print_table(["Phase", "Tokens", "Tokens/s", "Of the limit"], rows)
    for phase, result in results.items():
        if kernels := result["kernels"]:
            print()
            lines = [(x["kernel"], f"{1e3 * x['seconds']:.2f}", f"{x['share_of_limit']:.0%}") for x in kernels]
            print_table([f"Kernel in {phase}", "ms", "Of the limit"], lines)
