"""Prefill and decode speed beside transformers and llama.cpp, in alternation, on the same models and threads.

python benchmarks/throughput.py MODEL ... --llama-bench PATH --chart docs/speed.svg
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from llama_cpp_peer import TYPES, LlamaCpp

import tensorlift
from tensorlift.runtime import speed

TOKENS = {"prefill": 512, "decode": 64}
OURS, SHARE = "tensorlift", "share of the limit"
ENGINES = {OURS: "#d9480f", "llama.cpp": "#495057", "transformers": "#adb5bd"}
# Long enough for any engine's threads to stop spinning.
SPIN_SECONDS = 0.3

Rates = dict[str, float]
# By phase and engine, a figure for each round.
Cell = dict[tuple[str, str], list[float]]


@torch.inference_mode()
def transformers_rates(peer: torch.nn.Module, model: tensorlift.Model, tokens: dict[str, int] = TOKENS) -> Rates:
    rates = {}
    for phase, count in tokens.items():
        ids, cache, started = torch.tensor([speed.random_ids(model.engine, count)]), None, time.perf_counter()
        for piece in ids.split(1, dim=1) if phase == "decode" else [ids]:
            cache = peer(piece, cache=cache, use_cache=True, logits_to_keep=1).cache
        rates[phase] = count / (time.perf_counter() - started)
    return rates


def measure(name: str, weights: str, options: argparse.Namespace) -> Cell:
    model = tensorlift.load(name, weights, threads=options.threads)
    engine, start, depth = model.engine, model.sequence(), options.depth
    # Also brings the weights into memory.
    (start if depth else model.sequence()).commit(speed.random_ids(engine, depth or 64))
    peers: dict[str, Callable[[], Rates]] = {}
    if options.llama_bench:
        llama = LlamaCpp(options.llama_bench)
        peers["llama.cpp"] = partial(llama.rates, llama.gguf(name, weights), engine.threads, depth, **TOKENS)
    if weights == "auto" and not depth:
        torch.set_num_threads(engine.threads)
        peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
        transformers_rates(peer, model, {"prefill": 16, "decode": 4})
        peers["transformers"] = partial(transformers_rates, peer, model)
    cell: Cell = defaultdict(list)
    gauge, readings = speed.Gauge(engine), []
    for _ in range(options.repeats):
        for phase, count in TOKENS.items():
            before = gauge.read()
            seconds = speed.seconds(phase, start, speed.random_ids(engine, count))
            time.sleep(SPIN_SECONDS)
            readings.append(limits := speed.Limits.median([before, gauge.read()]))
            cell[phase, OURS].append(count / seconds)
            cell[phase, SHARE].append(100 * sum(limits.least_seconds(engine, phase, depth, count).values()) / seconds)
        for peer_name, rates in peers.items():
            for phase, rate in rates().items():
                cell[phase, peer_name].append(rate)
            time.sleep(SPIN_SECONDS)
    print(f"<!-- {engine.image.target}, {engine.threads} threads: {speed.Limits.median(readings)} -->", flush=True)
    return cell


def summary(runs: list[float]) -> str:
    digits = int(max(runs, default=0) < 100)
    return "{:.{n}f} ({:.{n}f}–{:.{n}f})".format(median(runs), min(runs), max(runs), n=digits) if runs else ""


def draw(cells: dict[tuple[str, str], Cell], path: Path) -> None:
    from matplotlib import pyplot

    models = list(dict.fromkeys(model for model, _ in cells))
    pyplot.rcParams.update(
        {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, grid = pyplot.subplots(2, len(models), figsize=(3.3 * len(models), 5), squeeze=False, layout="constrained")
    for phase, row in zip(TOKENS, grid, strict=True):
        row[0].set_ylabel(f"{phase}, tokens/s")
        for model, axes in zip(models, row, strict=True):
            by_type = {weights: cell for (name, weights), cell in cells.items() if name == model}
            for offset, (engine, colour) in enumerate(ENGINES.items()):
                bars = {
                    n + 0.3 * offset: median(x[phase, engine])
                    for n, x in enumerate(by_type.values())
                    if x[phase, engine]
                }
                axes.bar_label(
                    axes.bar(list(bars), list(bars.values()), 0.28, color=colour, label=engine), fmt="%.0f", size=7
                )
            axes.set_xticks([n + 0.15 for n in range(len(by_type))], list(by_type))
            axes.set_title(model if phase == "prefill" else "")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(ENGINES), frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", help="bfloat16 checkpoints")
    parser.add_argument("--weights", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--llama-bench", type=Path, help="build/bin/llama-bench, within llama.cpp's source")
    parser.add_argument("--depth", type=int, default=0, help="tokens in the sequence before each phase")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    cells = {
        (Path(name).name, weights.replace("auto", "bf16")): measure(name, weights, options)
        for name in options.models
        for weights in options.weights
    }
    columns = [OURS, SHARE, *list(ENGINES)[1:]]
    for phase in TOKENS:
        print(f"\n| {phase.title()} | Weights | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|")
        for key, cell in cells.items():
            print(f"| {' | '.join([*key, *(summary(cell[phase, column]) for column in columns)])} |")
    if options.chart:
        draw(cells, options.chart)


if __name__ == "__main__":
    main()
