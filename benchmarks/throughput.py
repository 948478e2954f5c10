"""Prefill and decode speed beside OpenVINO, llama.cpp and transformers, in turns, on the same models and threads.

python benchmarks/throughput.py MODEL ... --llama-bench PATH --openvino-python PATH --chart docs/speed.svg
python benchmarks/throughput.py MODEL ... --llama-bench PATH --openvino-python PATH --phase prefill --prompt-tokens 4096
python benchmarks/throughput.py FILE.gguf --llama-bench PATH

transformers is a peer of the bf16 weights only. With --depth, llama.cpp is the only peer. So it is for a GGUF file,
which both engines run as it is.
"""

import argparse
import gc
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import chart
from llama_cpp_peer import TYPES, LlamaCpp
from openvino_peer import OpenVino, OpenVinoError
from tables import header, row, summary
from transformers_peer import Transformers

import tensorlift
from tensorlift.checkpoint.files import GGUF_SUFFIX
from tensorlift.checkpoint.source import locate
from tensorlift.runtime import speed

PHASES = ("prefill", "decode")
OURS = "tensorlift"
SHARE = "% of the limit"
PEERS = ("OpenVINO", "llama.cpp", "transformers")
COLUMNS = ["Weights", OURS, SHARE, *PEERS, "Ratio to the fastest peer"]
WARM_UP_TOKENS = {"prefill": 64, "decode": 4}
# Enough to read the weights back in, if they were paged out during another engine's turn.
PAGE_IN_TOKENS = 16
# Long enough for any engine's threads to stop spinning.
SPIN_SECONDS = 0.3

# From the tokens of each phase to their tokens per second.
Peer = Callable[[dict[str, int]], dict[str, float]]
# By phase and column, a figure for each round.
Cell = dict[tuple[str, str], list[float]]
# By model and weight type.
Cells = dict[tuple[str, str], Cell]


def note(text: str) -> None:
    print(f"<!-- {text} -->", flush=True)


def start_peers(
    name: str, weights: str, threads: int, options: argparse.Namespace, stack: ExitStack
) -> dict[str, Peer]:
    """Loads and warms up each peer that can run this cell. `stack` stops their processes."""
    peers: dict[str, Peer] = {}
    is_gguf = name.endswith(GGUF_SUFFIX)
    has_others = not options.depth and not is_gguf
    if options.openvino_python and has_others:
        openvino = OpenVino(options.openvino_python)
        try:
            rates = stack.enter_context(openvino.loaded(openvino.export(name, weights), threads))
            rates(WARM_UP_TOKENS)
            peers["OpenVINO"] = rates
        except OpenVinoError as error:
            note(f"OpenVINO is left out: {error}")
    if options.llama_bench:
        llama = LlamaCpp(options.llama_bench)
        gguf = locate(name).path if is_gguf else llama.gguf(name, weights)
        peers["llama.cpp"] = partial(llama.rates, gguf, threads, options.depth)
    if weights == "auto" and has_others:
        eager = Transformers(name, threads, options.phases)
        note("transformers runs " + " and ".join(f"{phase} in {dtype}" for phase, dtype in eager.dtypes.items()))
        peers["transformers"] = eager.rates
    return peers


def run_peers(peers: dict[str, Peer], tokens: dict[str, int], cell: Cell) -> None:
    """Adds a round of each peer to the cell, and drops one that fails."""
    for name, rates in list(peers.items()):
        try:
            for phase, rate in rates(tokens).items():
                cell[phase, name].append(rate)
        except OpenVinoError as error:
            note(f"{name} is left out from here on: {error}")
            del peers[name]
        time.sleep(SPIN_SECONDS)


def measure(name: str, weights: str, options: argparse.Namespace) -> Cell:
    counts = {"prefill": options.prompt_tokens, "decode": options.decode_tokens}
    tokens = {phase: counts[phase] for phase in options.phases}
    model = tensorlift.load(name, weights, threads=options.threads)
    engine = model.engine
    start = model.sequence()
    if options.depth:
        start.commit(speed.random_ids(engine, options.depth))
    for phase in tokens:
        speed.seconds(phase, start, speed.random_ids(engine, WARM_UP_TOKENS[phase]))

    cell: Cell = defaultdict(list)
    gauge = speed.Gauge(engine)
    readings = []
    with ExitStack() as stack:
        peers = start_peers(name, weights, engine.threads, options, stack)
        for _ in range(options.repeats):
            model.sequence().commit(speed.random_ids(engine, PAGE_IN_TOKENS))
            for phase, count in tokens.items():
                before = gauge.read()
                seconds = speed.seconds(phase, start, speed.random_ids(engine, count))
                time.sleep(SPIN_SECONDS)
                limits = speed.Limits.median([before, gauge.read()])
                readings.append(limits)
                least_seconds = sum(limits.least_seconds(engine, phase, options.depth, count).values())
                cell[phase, OURS].append(count / seconds)
                cell[phase, SHARE].append(100 * least_seconds / seconds)
            run_peers(peers, tokens, cell)
    note(f"{engine.image.target}, {engine.threads} threads: {speed.Limits.median(readings)}")
    return cell


def medians(cell: Cell, phase: str) -> dict[str, float]:
    """Tokens per second of each engine that ran."""
    return {engine: median(cell[phase, engine]) for engine in (OURS, *PEERS) if cell[phase, engine]}


def figures(cell: Cell, phase: str) -> list[str]:
    rates = medians(cell, phase)
    ours = rates.pop(OURS)
    ratio = f"{ours / max(rates.values()):.2f}" if rates else ""
    return [*(summary(cell[phase, column]) for column in (OURS, SHARE, *PEERS)), ratio]


def report(cells: Cells, options: argparse.Namespace) -> None:
    panels = defaultdict(lambda: defaultdict(dict))
    for phase in options.phases:
        print(f"\n{header([phase.title(), *COLUMNS])}")
        for (model, weights), cell in cells.items():
            print(row([model, weights, *figures(cell, phase)]), flush=True)
            panels[model][phase][weights] = medians(cell, phase)
    if options.chart:
        chart.draw(panels, options.chart)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", help="bfloat16 checkpoints, or GGUF files")
    parser.add_argument("--weights", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--llama-bench", type=Path, help="build/bin/llama-bench, within llama.cpp's source")
    parser.add_argument("--openvino-python", type=Path, help="VENV/bin/python, set up as openvino_peer.py says")
    parser.add_argument("--phase", choices=PHASES, help="run only this one")
    parser.add_argument("--prompt-tokens", type=positive, default=512)
    parser.add_argument("--decode-tokens", type=positive, default=64)
    parser.add_argument("--depth", type=int, default=0, help="tokens in the sequence before each phase")
    parser.add_argument("--threads", type=positive)
    parser.add_argument("--repeats", type=positive, default=5)
    parser.add_argument("--chart", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    for program in (options.llama_bench, options.openvino_python):
        if program and not program.is_file():
            parser.error(f"{program} is not a file")
    options.phases = [options.phase] if options.phase else list(PHASES)
    return options


def main() -> None:
    options = parse_options()
    cells: Cells = {}
    print(header(["Phase", "Model", *COLUMNS]), flush=True)
    try:
        for name in options.models:
            is_gguf = name.endswith(GGUF_SUFFIX)
            for weights in ["auto"] if is_gguf else options.weights:
                key = Path(name).name, "as stored" if is_gguf else weights.replace("auto", "bf16")
                cells[key] = measure(name, weights, options)
                for phase in options.phases:
                    print(row([phase, *key, *figures(cells[key], phase)]), flush=True)
                # One cell's models must leave memory before the next cell's come.
                gc.collect()
    finally:
        # An interrupted run still reports the cells that it finished.
        if cells:
            report(cells, options)


if __name__ == "__main__":
    main()
