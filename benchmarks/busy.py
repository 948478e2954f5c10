"""Speed on a busy machine: the default team of threads and one thread, in turns, beside processes that only spin.

python benchmarks/busy.py MODEL

The ratio is the team's speed over one thread's. Below 1, the team loses more by waiting for its members than it gains.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from tables import header, row, summary

import tensorlift
from tensorlift.runtime import speed
from tensorlift.weights.precision import WEIGHT_TYPES

# It also ends by itself once its parent is gone, in case the parent is killed before it can clean up.
BUSY_LOOP = """
import os, sys
print(flush=True)
while os.getppid() == int(sys.argv[1]):
    for _ in range(1_000_000):
        pass
"""
DECODE_TOKENS = 64
# Long enough for a team's threads to stop spinning.
SPIN_SECONDS = 0.1


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            command = [sys.executable, "-I", "-S", "-c", BUSY_LOOP, str(os.getpid())]
            child = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(child.kill)
            # It prints a line when it starts to spin.
            child.stdout.readline()
        yield


def decode_milliseconds(model: tensorlift.Model, seconds: float) -> float:
    """The mean for a token. It runs for a set time, since a token can take a hundred times as long as when idle."""
    ids = speed.random_ids(model.engine, DECODE_TOKENS)
    tokens = 0
    started = time.perf_counter()
    while True:
        # A fresh sequence now and then, so that a faster side does not attend to a longer context.
        sequence = model.sequence()
        for token in ids:
            sequence.commit([token])
            tokens += 1
            elapsed = time.perf_counter() - started
            if elapsed >= seconds:
                return 1000 * elapsed / tokens


def prefill_rate(model: tensorlift.Model, tokens: int) -> float:
    return tokens / speed.seconds("prefill", model.sequence(), speed.random_ids(model.engine, tokens))


def measure(team: tensorlift.Model, single: tensorlift.Model, options: argparse.Namespace) -> list[str]:
    """The figures of one row."""
    decode = defaultdict(list)
    prefill = defaultdict(list)
    for _ in range(options.repeats):
        for model in (team, single):
            decode[model].append(decode_milliseconds(model, options.seconds))
            prefill[model].append(prefill_rate(model, options.prompt_tokens))
            time.sleep(SPIN_SECONDS)
    decode_ratio = median(decode[single]) / median(decode[team])
    prefill_ratio = median(prefill[team]) / median(prefill[single])
    return [
        *(summary(decode[team]), summary(decode[single]), f"{decode_ratio:.2f}"),
        *(summary(prefill[team]), summary(prefill[single]), f"{prefill_ratio:.2f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", choices=WEIGHT_TYPES, default="int8")
    parser.add_argument("--busy", nargs="+", type=int, default=[0, 2, 4, 8], help="numbers of busy processes")
    parser.add_argument("--seconds", type=float, default=0.5, help="of decoding, for each side in each round")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    team = tensorlift.load(options.model, options.weights)
    single = tensorlift.load(options.model, options.weights, threads=1)
    for model in (team, single):
        # Brings the weights into memory.
        prefill_rate(model, options.prompt_tokens)

    print(f"<!-- {team.engine.image.target}, a team of {team.engine.threads} threads -->")
    decode_columns = ["Decode, ms per token", "On one thread", "Ratio"]
    prefill_columns = ["Prefill, tokens/s", "On one thread", "Ratio"]
    print(header(["Busy processes", *decode_columns, *prefill_columns]), flush=True)
    for count in options.busy:
        with busy_processes(count):
            figures = measure(team, single, options)
        print(row([str(count), *figures]), flush=True)


if __name__ == "__main__":
    main()
