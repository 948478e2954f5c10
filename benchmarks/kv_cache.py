"""Decode and prefill speed at a depth, with keys and values as floats and in 8 bits, in turns.

python benchmarks/kv_cache.py MODEL [--weights int4] [--depth 4096]

The state at that depth does not come from a prefill. One page is computed, and the others are copies of it, each in
memory of its own. No kernel's time depends on the values.
"""

import argparse
import time

from tables import header, row, summary

import tensorlift
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.compiler.settings import KV_TYPES
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.speed import random_ids
from tensorlift.runtime.state import State

# Long enough for the other engine's threads to stop spinning.
SPIN_SECONDS = 0.02


def state_at(engine: Engine, depth: int) -> State:
    if engine.image.recurrent_bytes or len(engine.image.pools) != 1:
        raise SystemExit("this needs a model whose only state is one pool of pages")
    state = engine.new_state()
    engine.run([Work(state, random_ids(engine, PAGE_TOKENS), 1)])
    state.begin_pass(depth - PAGE_TOKENS)
    state.end_pass(depth - PAGE_TOKENS)
    first, *others = state.blocks()
    for page in others:
        page[:] = first
    return state


def rate(engine: Engine, start: State, passes: int, rows: int) -> float:
    """Tokens per second. New pages are taken before the clock starts."""
    state, ids = start.fork(), random_ids(engine, rows)
    state.make_room(passes * rows)
    time.sleep(SPIN_SECONDS)
    started = time.perf_counter()
    for _ in range(passes):
        engine.run([Work(state, ids, 1)])
    return passes * rows / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--depth", type=int, default=4096, help=f"at least {PAGE_TOKENS}")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    if options.depth < PAGE_TOKENS or options.repeats < 1:
        parser.error(f"--depth must be at least {PAGE_TOKENS}, and --repeats at least 1")
    engines = [tensorlift.load(options.model, options.weights, threads=options.threads, kv=x).engine for x in KV_TYPES]
    sides = [(engine, state_at(engine, options.depth)) for engine in engines]
    print(header(["", *KV_TYPES, "Ratio, by pairs"]))
    floats, codes = (state.bytes / 1e6 for _, state in sides)
    print(row(["State, MB", f"{floats:.0f}", f"{codes:.0f}", f"{codes / floats:.3f}"]))
    for label, passes, rows in ("Decode", 12, 1), ("Passes of 4 tokens", 4, 4), ("Prefill of 128 tokens", 1, 128):
        rounds = [[rate(*side, passes, rows) for side in sides] for _ in range(1 + options.repeats)][1:]
        ratios = sorted(codes / floats for floats, codes in rounds)
        paired = f"{ratios[len(ratios) // 2]:.3f} ({ratios[0]:.3f}–{ratios[-1]:.3f})"
        print(row([f"{label}, tokens/s", *(summary(list(x)) for x in zip(*rounds, strict=True)), paired]), flush=True)


if __name__ == "__main__":
    main()
