"""What a pass over several rows costs, in decode steps, beside the least that this machine's arithmetic allows.

python benchmarks/hybrid.py FOLDER --previews
python benchmarks/blocks.py FOLDER [--profile]
"""

import argparse
import time
from collections import Counter
from functools import partial
from statistics import median

import numpy as np

import tensorlift
from tensorlift.runtime import speed
from tensorlift.runtime.engine import Work

DEPTH = 200


def step(sequence, ids):
    sequence.commit(ids[:1])


def verify(sequence, ids):
    """Keeps half. The step that follows is timed too, since it repeats the kept rows' recurrence."""
    sequence.commit(ids, all_logits=True, rewindable=len(ids) - 1)
    sequence.rewind(len(sequence) - len(ids) // 2)


def preview(sequence, ids):
    sequence.preview(ids)


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def in_steps(sequence, action, ids):
    before, itself, after = (seconds(each, sequence, ids) for each in (step, action, step))
    return (itself + after) / before - 1, before


def profile(sequence, ids, previews):
    engine = sequence.engine
    clock, cycles = np.zeros(len(engine.image.calls) + 1, np.int64), Counter()
    engine.run([Work(sequence.state.fork(), ids, len(ids), previews=previews)], clock)
    for call, spent in zip(engine.image.calls, np.diff(clock), strict=True):
        cycles[call.kernel] += spent
    return ", ".join(f"{kernel} {spent / cycles.total():.0%}" for kernel, spent in cycles.most_common(5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    model = tensorlift.load(arguments.model, arguments.weights)
    engine, sequence = model.engine, model.sequence()
    sequence.commit(speed.random_ids(engine, DEPTH), rewindable=0)
    limits = speed.Gauge(engine).read()
    least = partial(limits.least_seconds, engine, "prefill", DEPTH, 1)
    print(limits)
    for rows in arguments.rows:
        ids = speed.random_ids(engine, rows)
        for action in (verify, preview) if engine.image.previews else (verify,):
            costs, steps = zip(*(in_steps(sequence, action, ids) for _ in range(arguments.repeats)), strict=True)
            floor = rows * sum(least().values()) / median(steps)
            print(
                f"{action.__name__} {rows}: {median(costs):.2f} steps ({min(costs):.2f}–{max(costs):.2f}) "
                f"of {median(steps) * 1e3:.1f} ms; arithmetic alone {floor:.2f}"
            )
            if arguments.profile:
                print(" ", profile(sequence, ids, action is preview))
