"""`tensorlift bench`."""

import sys
from collections import defaultdict
from statistics import median
from typing import Annotated, Any

import typer

from tensorlift.cli import options
from tensorlift.cli.output import ProgressBar, load_showing_progress, print_json, print_table
from tensorlift.decoding.drafting.advice import self_draft_advice
from tensorlift.errors import BadValueError
from tensorlift.runtime import speed
from tensorlift.runtime.sequence import Sequence


@options.grouped()
def bench(
    model: options.ModelName,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens to prefill.")] = 512,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode.")] = 64,
    depth: Annotated[int, typer.Option(min=0, help="Tokens in the sequence before each starts.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, help="The median of this many runs is reported.")] = 5,
    profile: Annotated[bool, typer.Option("--profile", help="Also show each kernel's time.")] = False,
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Measure prefill and decode speed, and their share of this machine's limits."""
    loaded = load_showing_progress(model, *loading)
    engine, start = loaded.engine, loaded.sequence()
    if (needed := depth + max(prompt_tokens, max_tokens)) > loaded.context:
        raise BadValueError(f"the benchmark needs {needed} tokens, but the model's context is {loaded.context}")
    phases = {"prefill": prompt_tokens, "decode": max_tokens}
    runs: dict[str, list[float]] = defaultdict(list)
    with ProgressBar() as progress:
        if depth:
            start.commit(speed.random_ids(engine, depth), progress=lambda *at: progress("Filling the context", *at))
        progress("Measuring", 0, repeats + 2)
        gauge, readings = speed.Gauge(engine), []
        for done in range(repeats + 1):
            progress("Measuring", done + 1, repeats + 2)
            readings.append(gauge.read())
            for phase, tokens in phases.items():
                runs[phase].append(speed.seconds(phase, start, speed.random_ids(engine, tokens)))
        limits = speed.Limits.median(readings)
        # The first run brings the weights into memory.
        results = {
            phase: _result(start, limits, phase, tokens, median(runs[phase][1:]), profile)
            for phase, tokens in phases.items()
        }
    if json:
        return print_json(
            {"target": engine.image.target, "threads": engine.threads, "limits": limits._asdict()} | results
        )
    print(f"{engine.image.target}, {engine.threads} threads: {limits}\n")
    _print_results(results)
    if advice := self_draft_advice(engine):
        print(f"\n{advice}", file=sys.stderr)


def _result(
    start: Sequence, limits: speed.Limits, phase: str, tokens: int, seconds: float, profile: bool
) -> dict[str, Any]:
    floors = limits.least_seconds(start.engine, phase, len(start), tokens)
    shares = speed.kernel_shares(phase, start, speed.random_ids(start.engine, tokens)) if profile else {}
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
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
