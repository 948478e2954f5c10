"""`tensorlift bench`."""

from collections import defaultdict
from statistics import median
from typing import Annotated, Any

import typer

from tensorlift.cli import options
from tensorlift.cli.output import ProgressBar, load_showing_progress, print_json, print_table
from tensorlift.errors import BadValueError
from tensorlift.runtime import speed


def bench(
    model: options.ModelName,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens to prefill.")] = 512,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode.")] = 64,
    depth: Annotated[int, typer.Option(min=0, help="Tokens in the sequence before each starts.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, help="The median of this many runs is reported.")] = 5,
    profile: Annotated[bool, typer.Option("--profile", help="Also show each kernel's time.")] = False,
    weights: options.Weights = "auto",
    device: options.Device = "cpu",
    threads: options.Threads = None,
    context: options.Context = None,
    json: options.Json = False,
) -> None:
    """Measure prefill and decode speed, and their share of this machine's limits."""
    loaded = load_showing_progress(model, weights, device, threads, context)
    engine, start = loaded.engine, loaded.sequence()
    if (needed := depth + max(prompt_tokens, max_tokens)) > loaded.context:
        raise BadValueError(f"the benchmark needs {needed} tokens, but the model's context is {loaded.context}")
    results: dict[str, Any] = {}
    with ProgressBar() as progress:
        progress("Measuring this machine's limits", 0, None)
        limits = speed.Limits.measure(engine)
        if depth:
            start.commit(speed.random_ids(engine, depth), progress=lambda *at: progress("Filling the context", *at))
        for phase, tokens, timed, least in (
            ("prefill", prompt_tokens, speed.prefill_seconds, limits.prefill_seconds),
            ("decode", max_tokens, speed.decode_seconds, limits.decode_seconds),
        ):
            runs = []
            for done in range(repeats + 1):
                progress(f"Timing {phase}", done, repeats + 1)
                runs.append(timed(start, speed.random_ids(engine, tokens)))
            seconds = median(runs[1:])  # The first run brings the weights into memory.
            floors: dict[str, float] = defaultdict(float)
            for call in engine.image.calls:
                floors[call.kernel] += least(call, depth, tokens)
            shares = speed.kernel_shares(engine, depth, tokens, tokens if phase == "prefill" else 1) if profile else {}
            results[phase] = {
                "tokens": tokens,
                "tokens_per_second": tokens / seconds,
                "share_of_limit": sum(floors.values()) / seconds,
                "kernels": [
                    {"kernel": name, "seconds": share * seconds, "share_of_limit": floors[name] / (share * seconds)}
                    for name, share in sorted(shares.items(), key=lambda item: -item[1])
                    if share
                ],
            }
    if json:
        return print_json(
            {"target": engine.image.target, "threads": engine.threads, "limits": limits._asdict()} | results
        )
    rates = "".join(f", {rate / 1e9:.0f} Gop/s in {dtype}" for dtype, rate in limits.operations_per_second.items())
    print(f"{engine.image.target}, {engine.threads} threads: {limits.bytes_per_second / 1e9:.1f} GB/s{rates}\n")
    _print_results(results)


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
